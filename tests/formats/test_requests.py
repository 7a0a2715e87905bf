"""A format as an option of a request, a flag and a column."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

import lown
from lown.cli import arguments
from lown.engine.planning import make_plan
from lown.files.entries import read_entries
from lown.formats import cache
from support.byte_tokenizer import load_byte_tokenizer
from support.first_demo import FIRST_DEMO
from tests.formats.tokens import KINDS, compile_for, make_tokens

COLOURS = ["red", "blue"]
ORDERS = [{"properties": {name: {"type": "null"} for name in names}} for names in ("ab", "ba")]


def test_the_plan_has_the_automaton(demo):
    assert make_plan(demo.parts, lown.Request("red")).format is None
    plan = make_plan(demo.parts, lown.Request("red", one_of=COLOURS, stop="green"))
    automaton = plan.format.automaton
    red, green = demo.tokenizer.encode("red green")
    assert automaton.accepts([red, *demo.parts.ids_of(demo.parts.family.stops)])
    assert not automaton.accepts([green])
    assert plan.format.fits("red") and not plan.format.fits("red ")
    assert make_plan(demo.parts, lown.Request("blue", one_of=COLOURS)).format is plan.format


@pytest.mark.parametrize("family", ["llada-v", "lavida", "vidlada", "dream-vl", "mmada"])
def test_no_family_may_write_a_control_token_in_its_format(tiny, tmp_path, family):
    pytest.importorskip("outlines_core")
    parts = replace(tiny(family).parts, tokenizer=load_byte_tokenizer(tmp_path))
    automaton = make_plan(parts, lown.Request([3], regex="(?s).+")).format.automaton
    ends = parts.ids_of((*parts.family.stops, *parts.family.text_ends_at))
    assert ends and {*automaton.end_tokens} == {*ends}
    assert automaton.accepts(parts.tokenizer.encode("é <|eot_id|>"))
    assert not any(automaton.accepts([token]) for token in parts.token_ids.values())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"stop": "d b"}, "the stop 'd b' could cut short an answer that fits one_of"),
        ({"stop": []}, "stop cannot be empty or hold token ids"),
        ({"stop": [[7]]}, "stop cannot be empty or hold token ids"),
        ({"max_tokens": 2}, "has 3 tokens, and the limit is 2: raise max_tokens"),
        ({"gen_length": 2}, "has 3 tokens, and the limit is 2: raise gen_length"),
    ],
)
def test_what_leaves_a_format_no_way_is_refused_before_any_forward(demo, options, words):
    with pytest.raises(ValueError, match=words):
        lown.Engine(demo).plan(lown.Request("red", one_of=["red blue red"], **options))


def test_a_response_must_be_able_to_grow_to_the_shortest_answer(demo):
    request = lown.Request("red", one_of=["red blue red"], gen_length=2, max_tokens=3)
    plan = lown.Engine(demo).plan(request)
    with pytest.raises(ValueError, match="the limit is 2: raise max_batch_tokens"):
        lown.Engine(demo, max_batch_tokens=plan.full_length).plan(request)


def test_a_format_needs_a_tokenizer(demo):
    with pytest.raises(ValueError, match="one_of needs a tokenizer"):
        make_plan(replace(demo.parts, tokenizer=None), lown.Request([7], one_of=COLOURS))


def test_a_slow_format_is_compiled_once_and_stalls_no_other(monkeypatch):
    tokens = make_tokens(*KINDS["none"])
    has_started, may_end, calls = threading.Event(), threading.Event(), []

    def compile_format(format, _):
        calls.append(format.value)
        if format.value == ("slow",):
            has_started.set()
            assert may_end.wait(60)
            raise ValueError("too slow")
        return format

    monkeypatch.setattr(cache, "compile_format", compile_format)
    with ThreadPoolExecutor() as pool:
        slow = [pool.submit(compile_for, tokens, one_of=["slow"]) for _ in range(2)]
        assert has_started.wait(60)
        compile_for(tokens, one_of=["quick"])
        may_end.set()
    assert [str(each.exception()) for each in slow] == ["too slow"] * 2
    assert calls == [("slow",), ("quick",)]

    for number in range(cache.MAX_FORMATS):
        compile_for(tokens, one_of=[str(number)])
    compile_for(tokens, one_of=["quick"])
    assert calls.count(("quick",)) == 2


def flags(*words):
    parser = arguments.Parser()
    arguments.add_decoding_arguments(parser)
    return arguments.request_options(parser.parse_args(words))


def test_the_flags(tmp_path):
    path = tmp_path / "schema.json"
    text = '{"const": "é"}'
    path.write_text(text, encoding="utf-16")
    assert (
        flags("--json-schema", str(path)) == flags("--json-schema", text) == {"json_schema": text}
    )
    path.write_text("{'const': 1}")
    with pytest.raises(ValueError, match=r"schema\.json: the schema is not valid JSON: .* line 1"):
        flags("--json-schema", str(path))
    repeated = flags("--one-of", "red", "--one-of", "blue")
    assert repeated == flags("--one-of", json.dumps(COLOURS)) == {"one_of": COLOURS}
    with pytest.raises(ValueError, match="one_of must be a JSON list"):
        flags("--one-of", "red,blue")


def test_the_columns(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text('prompt,regex,one_of,json_schema\na, b ,,\na, ,"[""red""]",\na,,,{}\n')
    requests = [entry.request for entry in read_entries(path, {})]
    formats = [(each.regex, each.one_of, each.json_schema) for each in requests]
    assert formats == [(" b ", None, None), (None, ["red"], None), (None, None, "{}")]


def test_a_rows_fingerprint_follows_the_order_of_its_schemas_keys(tmp_path):
    path = tmp_path / "rows.jsonl"
    schemas = [*ORDERS, json.dumps(ORDERS[0], indent=1)]
    path.write_text("\n".join(json.dumps({"prompt": "a", "json_schema": s}) for s in schemas))
    first, reordered, respelled = (entry.fingerprint for entry in read_entries(path, {}))
    assert first == respelled != reordered


def test_resuming_notices_a_changed_format(cli, tmp_path):
    rows, records = tmp_path / "rows.jsonl", tmp_path / "records.jsonl"
    rows.write_text('{"prompt": "red"}\n')
    command = [
        "generate",
        "--model",
        FIRST_DEMO,
        "--input",
        rows,
        "--output",
        records,
        "--steps",
        1,
    ]
    assert cli(*command, "--one-of", json.dumps(COLOURS))[0] == 0
    assert json.loads(records.read_text())["settings"]["one_of"] == COLOURS
    assert cli(*command, "--one-of", json.dumps(COLOURS))[0] == 0
    status, _, errors = cli(*command, "--one-of", '["red"]')
    assert status and "other settings (one_of was" in errors
