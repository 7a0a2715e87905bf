"""OpenAI's `logprobs` on both routes, through its own client. They must be `model.generate`'s."""

import random
from dataclasses import replace

import pytest
from openai.types.responses import Response

import lown
from lown.engine.planning import make_plan
from lown.engine.settled_text import SettledText
from lown.models.llada import RELEASED_IDS
from lown.server.logprobs import SettledLogprobs
from support.byte_tokenizer import load_byte_tokenizer
from support.helpers import answer, demo_request
from support.servers import RESPONSES, error_of, question
from tests.server.test_responses import QUESTION

INCLUDE = ["message.output_text.logprobs"]
SHORT = {"gen_length": 12, "block_length": 4}


def whole_and_streamed(server, messages=None, **fields):
    """Each choice of a reply that is sent whole, and then each that the client has put together."""
    asked = {"model": "any", "messages": messages or question(), "logprobs": True}
    asked["extra_body"] = SHORT | fields
    whole = server.openai.chat.completions.create(**asked)
    with server.openai.chat.completions.stream(**asked) as stream:
        streamed = stream.until_done().current_completion_snapshot
    return [*whole.choices, *streamed.choices]


def check_entries(entries, text, logprobs):
    assert [entry.logprob for entry in entries] == pytest.approx(logprobs, abs=1e-4)
    assert "".join(entry.token for entry in entries) == text
    assert bytes(byte for entry in entries for byte in entry.bytes) == text.encode()
    assert all(entry.top_logprobs == [] for entry in entries)


def test_each_choice_has_its_own_whole_and_streamed(server, demo):
    sampler = {"temperature": 1.5, "top_k": 3, "confidence": "margin"}
    expected = [answer(demo, demo_request(seed=seed, **SHORT, **sampler)) for seed in (5, 6)]
    choices = whole_and_streamed(server, n=2, seed=5, top_logprobs=0, **sampler)
    for choice, result in zip(choices, expected * 2, strict=True):
        check_entries(choice.logprobs.content, result.text, result.logprobs)
    assert server.ask(max_tokens=2).choices[0].logprobs is None


def test_a_chunk_has_the_entries_of_its_own_text(server):
    chunks = server.ask(stream=True, logprobs=True, own=SHORT)
    choices = [chunk.choices[0] for chunk in chunks if chunk.choices[0].delta.content]
    assert len(choices) >= 3
    for choice in choices:
        assert "".join(entry.token for entry in choice.logprobs.content) == choice.delta.content


@pytest.mark.parametrize("seed", range(5))
def test_a_split_character_goes_to_its_last_token_in_any_order_of_writing(demo, tmp_path, seed):
    tokenizer = load_byte_tokenizer(tmp_path)
    token_ids = {name: tokenizer.token_id(name) for name in RELEASED_IDS}
    parts = replace(demo.parts, tokenizer=tokenizer, token_ids=token_ids)
    tokens = tokenizer.encode("€ aé")
    response = [parts.mask_id] * len(tokens)
    settings = make_plan(parts, lown.Request([0])).settings
    settled_text, settled_logprobs = SettledText(parts, settings), SettledLogprobs(parts)
    text, entries = "", []
    for position in random.Random(seed).sample(range(len(tokens)), len(tokens)):
        response[position] = tokens[position]
        step = lown.Step("full", [position], [tokens[position]], [], 0, 1, 0, False, [-position])
        event = lown.Event(0, step, response=list(response))
        text += settled_text.take(event)
        entries += settled_logprobs.take(event, text, reply_start=0)
        assert bytes(byte for entry in entries for byte in entry["bytes"]) == text.encode()
    assert [entry["token"] for entry in entries] == ["", "", "€", " ", "a", "", "é"]
    assert [entry["logprob"] for entry in entries] == [0, -1, -2, -3, -4, -5, -6]


def test_what_the_client_gave_and_what_a_stop_cut_have_no_entry(server, demo):
    plain = answer(demo, demo_request(**SHORT))
    start = demo.tokenizer.decode(plain.tokens[:2])
    started = [*question(), {"role": "assistant", "content": f"{start} "}]
    expected = answer(demo, demo_request(draft=plain.tokens[:2], **SHORT))
    for choice in whole_and_streamed(server, started):
        check_entries(choice.logprobs.content, choice.message.content, expected.logprobs[2:])

    stop = demo.tokenizer.decode(plain.tokens[:7])[-5:]
    for options in ({"stop": [stop]}, {"suffix": plain.tokens[:2]}):
        expected = answer(demo, demo_request(**SHORT, **options))
        written = [logprob for logprob in expected.logprobs if logprob is not None]
        text = demo.tokenizer.decode(expected.tokens[: len(written)])
        for choice in whole_and_streamed(server, **options):
            check_entries(choice.logprobs.content, text, written)


def test_the_responses_api_sends_them_if_they_are_included(server, demo):
    expected = answer(demo, demo_request(**SHORT))
    asked = {"model": "any", "input": [QUESTION], "extra_body": SHORT}
    whole = server.openai.responses.create(**asked, include=INCLUDE)
    events = list(server.openai.responses.create(**asked, include=INCLUDE, stream=True))
    for response in (whole, events[-1].response):
        Response.model_validate(response.to_dict())
        check_entries(response.output[0].content[0].logprobs, expected.text, expected.logprobs)
        assert not hasattr(response, "warnings")
    for kind in ("response.output_text.delta", "response.output_text.done"):
        entries = [entry for event in events if event.type == kind for entry in event.logprobs]
        check_entries(entries, expected.text, expected.logprobs)
    assert server.openai.responses.create(**asked).output[0].content[0].logprobs == []


def test_what_the_responses_api_cannot_give_is_named(server):
    body = {"input": "hi", "max_output_tokens": 1, "include": [*INCLUDE, "reasoning"]}
    (warning,) = server.http.post(RESPONSES, json=body).json()["warnings"]
    assert warning == f"include is ignored, except for {INCLUDE[0]}"
    for name, value in [("top_logprobs", 2), ("logprobs", True)]:
        refusal = server.http.post(RESPONSES, json=body | {name: value})
        assert error_of(refusal, 400)["param"] == name
