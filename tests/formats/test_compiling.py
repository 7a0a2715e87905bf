"""What an automaton accepts, judged by the tokenizer, `jsonschema` and `re`."""

import datetime
import enum
import itertools
import json
import random
import re
import uuid
from typing import Any, Literal

import pydantic
import pytest
from tokenizers import decoders

from lown.formats import byte_automaton
from lown.formats.options import Format
from tests.formats.tokens import (
    BANNED,
    END,
    KINDS,
    SPECIAL,
    UNKNOWN,
    compile_for,
    make_tokens,
    random_answers,
    tokens_of,
)

pytest.importorskip("outlines_core")
jsonschema = pytest.importorskip("jsonschema")
AWKWARD = ["a", 'q"', "b\\", "é日", "x y", "a.b|c", "(", "\n", "type", "$ref", "a/~", ""]
LEAVES = [
    *({"type": name} for name in ("string", "integer", "number", "boolean", "null")),
    {"type": ["string", "null"], "minLength": 1, "maxLength": 3},
    {"type": "string", "pattern": r"^(a|b.)[^x]{1,2}\d$"},
    {"enum": [*AWKWARD, -1, 0.25, 123456789.012345, True, None]},
    {"type": "integer", "enum": [1, "1", True]},
    {"const": 'a"'},
    {"allOf": [{"$ref": "#/$defs/a~1b"}], "description": "a flag"},
    {"type": "object", "additionalProperties": False},
]


def random_schema(rng, depth):
    def parts():
        return [random_schema(rng, depth - 1) for _ in range(rng.randint(1, 3))]

    if depth == 0:
        return rng.choice(LEAVES)
    kind = rng.choice(["record", "record", "map", "array", "tuple", "union"])
    if kind == "record":
        properties = dict(zip(rng.sample(AWKWARD, 3), parts(), strict=False))
        required = [name for name in properties if rng.random() < 0.5]
        closed = rng.choice([{}, {"additionalProperties": False}])
        return {"type": "object", "properties": properties, "required": required, **closed}
    if kind == "map":
        return {"type": "object", "additionalProperties": parts()[0]}
    if kind == "array":
        bounds = rng.choice([{}, {"minItems": 2}, {"maxItems": 0}, {"minItems": 1, "maxItems": 2}])
        return {"type": ["array", "null"], "items": parts()[0], **bounds}
    if kind == "tuple":
        return {"type": "array", "prefixItems": parts(), "items": False}
    return {"anyOf": parts()}


def random_texts(kind, count=40, **options):
    tokens = tokens_of(kind)
    format = compile_for(tokens, **options)
    texts = []
    for answer in random_answers(format.automaton, random.Random(0), count):
        assert not {END, BANNED, SPECIAL, UNKNOWN} & {*answer}
        texts.append(tokens.tokenizer.decode(answer))
        assert format.fits(texts[-1])
    return texts


@pytest.mark.parametrize("seed", range(16))
def test_every_answer_is_valid_under_its_schema(seed):
    schema = random_schema(random.Random(seed), 2) | {"$defs": {"a/b": {"type": "boolean"}}}
    kind = ["byte-level", "metaspace", "llama", "fallback"][seed % 4]
    validator = jsonschema.Draft202012Validator(schema)
    for text in random_texts(kind, json_schema=schema):
        validator.validate(json.loads(text))


class Size(enum.Enum):
    SMALL = 1
    LARGE = 2


class Item(pydantic.BaseModel):
    colour: Literal["red", "blue"]
    kind: Literal["item"]
    size: Size = pydantic.Field(description="beside a reference")
    corner: tuple[int, float]


class Order(pydantic.BaseModel):
    items: list[Item]
    note: str | None = None
    day: datetime.date
    sent: datetime.datetime
    at: datetime.time
    key: uuid.UUID


def test_a_pydantic_class_parses_every_answer_also_in_openais_strict_form():
    strict = pytest.importorskip("openai").pydantic_function_tool(Order)["function"]["parameters"]
    for schema in (Order, strict):
        orders = map(Order.model_validate_json, random_texts("byte-level", json_schema=schema))
        assert {item.size for order in orders for item in order.items} == set(Size)


def test_a_date_is_one_of_the_calendar():
    format = compile_for(tokens_of("llama"), json_schema={"type": "string", "format": "date"})
    for year in (1900, 2000, 2023, 2024):
        days = (datetime.date(year, 1, 1) + datetime.timedelta(n) for n in range(366))
        spelled = (f"{year}-{month:02}-{day:02}" for month in range(14) for day in range(33))
        expected = [day.isoformat() for day in days if day.year == year]
        assert [text for text in spelled if format.fits(f'"{text}"')] == expected


def test_an_object_with_no_schema_nests_three_deep():
    tokens = tokens_of("byte-level")
    any_object = compile_for(tokens, json_schema={"type": "object"})
    assert any_object.fits('{"a": [{"b": 1.5}], "c": {"d": [null, "x"]}}')
    assert not any_object.fits('{"a": [[[1]]]}')
    assert not any_object.fits("[]")
    assert not any_object.fits("{   }")
    assert not any_object.fits(f'{{"a": {"1" * 5000}}}')

    class Loose(pydantic.BaseModel):
        first: Any
        second: dict[str, Any]

    assert all(map(Loose.model_validate_json, random_texts("byte-level", json_schema=Loose)))


REGEXES = [
    *("a|ab|abb", "^(a*?b)?$", r"\Aa$|^b\Z", r"[^a\d]{1,2}", ".?.", "(?s).a", r"\w\s?", r"\W\S?"),
    *(
        r"(?a)\w\D(?u:\d)?",
        r"(?a:\s)\s",
        "(?x) a \\  b  # c",
        r"[\]a-b&~-]{,2}",
        r"\101{",
        "[^\n]é+",
    ),
]


@pytest.mark.parametrize("regex", REGEXES)
def test_a_regex_means_what_fullmatch_means(regex):
    format = compile_for(tokens_of("fallback"), regex=regex)
    alphabet = "abA1 \n\x1c]&{é٣²\u0301😀"
    for length in range(4):
        for text in map("".join, itertools.product(alphabet, repeat=length)):
            assert format.fits(text) == bool(re.fullmatch(regex, text)), text
    assert all(re.fullmatch(regex, text) for text in random_texts("fallback", 10, regex=regex))


@pytest.mark.parametrize("kind", KINDS)
def test_tokens_are_accepted_exactly_when_their_decoded_text_fits(kind):
    tokens = tokens_of(kind)
    regex = "( ?red|a|é|日)( a|[.]|n't| b)?"
    automaton = compile_for(tokens, regex=regex).automaton
    vocab = tokens.tokenizer.get_vocab()
    ids = [i for name, i in vocab.items() if re.fullmatch(r"(##|[▁Ġ])?(red|[ab.]|)", name)]
    ids += [vocab[name] for name in ("n't", "a▁b", "a b", "Ã©", "æĹ", "¥", "▁▁") if name in vocab]
    answers = [answer for length in (1, 2, 3) for answer in itertools.product(ids, repeat=length)]
    fitting = [answer for answer in answers if re.fullmatch(regex, tokens.tokenizer.decode(answer))]
    assert fitting and fitting == list(filter(automaton.accepts, answers))


def test_a_first_word_may_have_the_space_that_the_decoder_drops():
    tokens = tokens_of("llama")
    automaton = compile_for(tokens, one_of=["yes", "no", "no red"]).automaton
    for names in (["▁yes"], ["no", "<end>", "red"], ["▁no", "▁red"]):
        assert automaton.accepts([tokens.tokenizer.token_to_id(name) for name in names])
    assert {*random_texts("llama", one_of=["yes", "no", "no red"])} == {"yes", "no", "no red"}


def test_what_the_tokens_cannot_spell_is_refused():
    with pytest.raises(ValueError, match="one_of holds 'é', which this model's tokens cannot"):
        compile_for(tokens_of("none"), one_of=["yes", "é"])
    with pytest.raises(ValueError, match="can spell no answer that fits regex"):
        compile_for(tokens_of("none"), regex="aé")
    with pytest.raises(ValueError, match="regex has a class with no character"):
        compile_for(tokens_of("none"), regex=r"a[^\s\S]")
    with pytest.raises(ValueError, match=r"this tokenizer, whose decoder is \[CTC\]"):
        compile_for(make_tokens(decoders.CTC(), ["a"]), one_of=["a"])


def test_a_format_past_a_limit_is_refused(monkeypatch):
    tokens = make_tokens(*KINDS["byte-level"])  # for which nothing is cached
    with pytest.raises(ValueError, match="one_of is too large, since it has 4001 states"):
        compile_for(tokens, one_of=["a" * 4000])
    monkeypatch.setattr("lown.formats.compiling.MAX_TOKEN_EDGES", 100)
    with pytest.raises(ValueError, match="its states allow over 100 tokens"):
        compile_for(tokens, regex=".+")
    monkeypatch.setattr("lown.formats.compiling.MAX_CPU_SECONDS", -1)
    with pytest.raises(ValueError, match="matching it with the vocabulary takes over -1 s"):
        compile_for(tokens, one_of=["a"])


@pytest.mark.skipif("sys.platform != 'linux'")
@pytest.mark.parametrize(
    ("limit", "value", "error", "words"),
    [
        ("MAX_CPU_SECONDS", 1, ValueError, "compiling it takes over 1 s"),
        ("MAX_MEMORY_BYTES", 2**25, ValueError, "or 0.03125 GiB"),
        ("MAX_WALL_SECONDS", 0.1, TimeoutError, "was stopped after 0.1 s"),
    ],
)
def test_compiling_is_stopped(monkeypatch, limit, value, error, words):
    monkeypatch.setattr(byte_automaton, limit, value)
    with pytest.raises(error, match=words):
        byte_automaton.byte_automaton(Format("regex", "[ab]*a[ab]{40}"))
