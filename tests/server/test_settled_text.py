"""A stream never sends text that a later step takes back."""

import random

import pytest

import lown
from lown.engine.settled_text import SettledText
from support.helpers import answer, demo_request
from support.vocabulary import BYTE_LEVEL, respelled

# In a byte-level vocabulary, "we have here" becomes the three bytes of "€", and "it" a byte that
# begins a character and is never followed by the rest of it.
BYTES = {"we": "â", "have": "Ĥ", "here": "¬", "it": "Ã"}


def stream(model, requests):
    """For each request, its pieces of text and its result."""
    engine = lown.Engine(model)
    plans = [engine.plan(request) for request in requests]
    texts = {engine.add_plan(plan): SettledText(model.parts, plan.settings) for plan in plans}
    pieces = {request_id: [] for request_id in texts}
    results = {}
    while len(engine):
        for event in engine.step():
            pieces[event.request_id].append(texts[event.request_id].take(event))
            results[event.request_id] = event.result
    return [(pieces[request_id], results[request_id]) for request_id in texts]


def left_to_right(**options):
    return demo_request(gen_length=24, block_length=1, policy="baseline", cache="prefix", **options)


@pytest.fixture
def byte_model(demo_copy):
    return respelled(demo_copy, BYTES, BYTE_LEVEL)


def test_a_character_is_sent_whole(byte_model):
    ((pieces, result),) = stream(byte_model, [left_to_right()])
    assert "€" in pieces and "\ufffd" in result.text
    assert pieces[pieces.index("€") - 2 :][:4] == ["", "", "€", "a"]
    assert "".join(pieces) == result.text


def test_the_start_of_a_stop_waits_and_is_sent_if_it_leads_nowhere(demo):
    words = answer(demo, left_to_right()).text.split()
    ids = demo.tokenizer.encode(" ".join(words[:4]))
    stops = [f"{words[1]} {words[2]} black", [*ids[1:3], *demo.tokenizer.encode("black")]]
    for pieces, _ in stream(demo, [left_to_right(stop=[stop]) for stop in stops]):
        assert pieces[1].strip() == pieces[2] == ""
        assert pieces[3].split() == words[1:4]


@pytest.mark.parametrize("model", ["demo", "byte_model"])
def test_pieces_join_to_the_answer_whatever_the_stop(request, model):
    model = request.getfixturevalue(model)
    rng = random.Random(0)
    requests = []
    for block_length in (1, 4, 24):
        options = {"gen_length": 24, "block_length": block_length, "cache": "prefix"}
        whole = answer(model, demo_request(**options))
        for _ in range(3):
            start = rng.randrange(len(whole.text) - 12)
            text = whole.text[start : start + rng.randint(3, 12)]
            start = rng.randrange(len(whole.tokens) - 3)
            ids = whole.tokens[start : start + 3]
            requests += [demo_request(stop=[stop], **options) for stop in (text, ids)]
    streamed = stream(model, requests)
    assert ["".join(pieces) for pieces, _ in streamed] == [result.text for _, result in streamed]
    assert all(result.finish_reason == "stop" for _, result in streamed)
