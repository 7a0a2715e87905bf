"""Decoding under a format. `jsonschema` and `re` judge the answers, and know no automaton."""

import math
from dataclasses import replace

import pytest
import torch
from tokenizers import Tokenizer, decoders, models

import lown
from lown.formats.compiling import CompiledFormat
from support.helpers import steps_of

pytest.importorskip("jsonschema")

from support.format_mixes import FAMILIES, answers, fits, mixed_request, with_tokenizer

END, MASK = 0, 1
LETTERS = "abcd()"
TOKENIZER = Tokenizer(
    models.WordLevel({name: index for index, name in enumerate(["<e>", "<m>", *LETTERS])}, "<e>")
)
TOKENIZER.decoder = decoders.ByteLevel()


def logits_of(*rows, width=8):
    """Each row gives the logits of some letters, or of "$" for the end. The others are 0."""
    logits = torch.zeros(len(rows), width)
    for position, row in enumerate(rows):
        for letter, logit in row.items():
            logits[position, END if letter == "$" else 2 + LETTERS.index(letter)] = logit
    return logits


def decode(logits, **options):
    options = {"gen_length": len(logits), "stop": [[END]], "tokenizer": TOKENIZER} | options
    return lown.decode(lambda ids, _: logits[: len(ids)], mask_id=MASK, device="cpu", **options)


def outlines():
    pytest.importorskip("outlines_core")


@pytest.mark.filterwarnings("ignore::UserWarning")  # some mixes have an idle option
@pytest.mark.parametrize("family", FAMILIES)
def test_every_mix_fits_and_is_the_same_in_a_batch_and_alone(tiny, tmp_path, family):
    outlines()
    model = with_tokenizer(tiny(family), tmp_path)
    requests = [mixed_request(seed) for seed in range(FAMILIES.index(family), 50, len(FAMILIES))]
    plain = replace(requests[0], json_schema=None, regex=None, one_of=None)
    *results, plain_result = answers(model, [*requests, plain])
    for request, result in zip(requests, results, strict=True):
        assert fits(request, result), (request, result)
        assert result.finish_reason in ("stop", "length") and max(result.logprobs, default=0) <= 0
    alone = answers(model, [*requests[:2], plain], batch_size=1)
    assert [*map(steps_of, alone)] == [*map(steps_of, [*results[:2], plain_result])]


@pytest.mark.parametrize("width", [8, 16])  # many heads are wider than their tokenizer
@pytest.mark.parametrize("steps", [1, 3])
def test_the_answer_is_the_likeliest_whole_one_with_the_models_own_probabilities(steps, width):
    logits = logits_of({"a": 3, "b": 2}, {"c": 1, "d": 4}, {"$": 1}, width=width)
    result = decode(logits, one_of=["ac", "bd"], steps=steps)
    assert (result.text, result.finish_reason) == ("bd", "stop")
    expected = logits.index_fill(1, torch.tensor(MASK), -math.inf).log_softmax(1)
    assert result.logprobs == pytest.approx(expected[[0, 1], result.tokens].tolist(), abs=1e-5)


@pytest.mark.parametrize("policy", ["baseline", "lown"])
def test_a_sure_closing_mark_waits_until_it_is_near(policy):
    outlines()
    letters = [{"a": 1 + position / 100} for position in range(14)]
    result = decode(logits_of({}, *letters, {")": 9}), regex=r"\([ab]*\)", policy=policy, steps=16)
    assert result.text == f"({'a' * 14})"
    masks = set(range(16))
    for step in result.trace:
        assert max(step.positions) - min(masks) <= 2  # the forced "(" does not count
        masks -= set(step.positions)


def test_a_run_of_forced_tokens_is_written_at_once():
    text = "abcd" * 3
    logits = logits_of(*({letter: 20} for letter in f"{text}$"), *[{}] * 3)
    result = decode(logits, one_of=[text], steps=16, policy="baseline", parallel="threshold:0.9")
    assert [step.positions for step in result.trace] == [list(range(13))]


def test_only_a_leading_run_of_sure_tokens_widens_the_window():
    outlines()
    logits = logits_of(*[{"a": 20}] * 5, {"a": 1}, {"a": 1}, *[{"a": 20}] * 3)
    result = decode(logits, regex="[ab]{10}", policy="baseline", parallel="threshold:0.9")
    assert result.trace[0].positions == [0, 1, 2, 3, 4]


def test_a_response_grows_and_its_answer_closes_by_max_tokens():
    outlines()
    logits = logits_of(*[{"a": 5}] * 12)
    result = decode(logits, regex=r"\(a*\)", gen_length=4, max_tokens=10)
    assert result.text == f"({'a' * 8})"


def test_top_k_shapes_the_draw_and_cannot_cut_off_the_format():
    logits = logits_of({"a": 3, "b": 2.9, "c": 2.8}, {"a": 9, "b": 9})
    sampler = {"temperature": 5.0, "top_k": 2}
    results = [decode(logits, one_of=["ad", "bd", "cd"], seed=n, **sampler) for n in range(20)]
    assert {result.text for result in results} == {"ad", "bd"}
    expected = logits.index_fill(1, torch.tensor(MASK), -math.inf).log_softmax(1)
    for result in results:
        assert result.logprobs == pytest.approx(expected[[0, 1], result.tokens].tolist(), abs=1e-5)


def test_an_answer_that_does_not_fit_is_never_returned(demo, monkeypatch):
    monkeypatch.setattr(CompiledFormat, "fits", lambda *_: False)
    with pytest.raises(ValueError, match="does not fit one_of"):
        demo.generate("What?", one_of=["red"], gen_length=2)
    with pytest.raises(ValueError, match="does not fit one_of"):
        decode(logits_of({}), one_of=["a"])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tokenizer": None}, "one_of needs tokenizer="),
        ({"stop": None}, "needs the model's end tokens as stop"),
        ({"stop": [[END, 2]]}, "needs the model's end tokens as stop"),
        ({"one_of": None}, "tokenizer is only for"),
        ({"one_of": ["abc"]}, "has 3 tokens, and the limit is 2"),
        ({"draft": [2]}, "draft"),
    ],
)
def test_decode_refuses_before_any_forward(options, words):
    with pytest.raises(ValueError, match=words):
        decode([None] * 2, **{"one_of": ["a"]} | options)
