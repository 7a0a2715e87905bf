"""The Responses API, through OpenAI's own client. Each answer must be `model.generate`'s."""

import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from lown.demo import PROMPT
from support.helpers import answer, demo_request, scene
from support.servers import RESPONSES, data_uri, error_of, png

PICTURE = {"type": "input_image", "image_url": data_uri(png(scene(0))), "detail": "auto"}
QUESTION = {"role": "user", "content": [PICTURE, {"type": "input_text", "text": PROMPT}]}


@pytest.mark.parametrize(
    ("fields", "options", "status"),
    [
        ({}, {}, "completed"),
        ({"max_output_tokens": 5}, {"gen_length": 5}, "incomplete"),
        ({"extra_body": {"block_length": 8}}, {"block_length": 8}, "completed"),
    ],
)
def test_whole_and_streamed(server, demo, fields, options, status):
    expected = answer(demo, demo_request(**options))
    chat_usage = server.ask(max_tokens=1).usage
    whole = server.openai.responses.create(model="any", input=[QUESTION], **fields)
    with server.openai.responses.stream(model="any", input=[QUESTION], **fields) as stream:
        events = list(stream)

    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert "".join(deltas) == expected.text and all(deltas)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.type.removeprefix("response.") for event in events] == [
        *("created", "in_progress", "output_item.added", "content_part.added"),
        *["output_text.delta"] * len(deltas),
        *("output_text.done", "content_part.done", "output_item.done", status),
    ]
    for response in (whole, events[-1].response):
        assert (response.output_text, response.status) == (expected.text, status)
        usage = response.usage
        assert usage.input_tokens == chat_usage.prompt_tokens
        assert usage.output_tokens == len(expected.tokens)
        assert usage.total_tokens == usage.input_tokens + usage.output_tokens


def test_the_replies_have_the_types_that_the_client_declares(server):
    body = {"input": PROMPT, "max_output_tokens": 2}
    Response.model_validate(server.http.post(RESPONSES, json=body).json())
    lines = server.http.post(RESPONSES, json=body | {"stream": True}).text.splitlines()
    events = [line.removeprefix("data: ") for line in lines if line.startswith("data: ")]
    assert len(list(map(TypeAdapter(ResponseStreamEvent).validate_json, events))) > 7


def test_instructions_and_an_output_handed_back(server, demo):
    ask = server.openai.responses.create
    first = ask(model="any", input=[QUESTION], max_output_tokens=4)
    items = [QUESTION, *first.output, {"role": "user", "content": "and?"}]
    second = ask(model="any", input=items, instructions="you can see", max_output_tokens=4)
    turns = [
        {"role": "system", "content": "you can see"},
        QUESTION,
        {"role": "assistant", "content": first.output_text},
        items[-1],
    ]
    expected = demo.generate(turns, gen_length=4)
    assert second.output_text == expected.text and not hasattr(second, "warnings")
    assert second.lown["executed_flops"] == expected.cost.executed_flops


def test_what_needs_state_is_refused(server):
    cases = {
        "previous_response_id": {"previous_response_id": "resp_1"},
        "conversation": {"conversation": "conv_1"},
        "background": {"background": True},
        "tool_choice": {"tool_choice": "required"},
        "n": {"n": 2},
        "input": {"input": None},
        "input[0]": {"input": [{"type": "item_reference", "id": "msg_1"}]},
    }
    for param, fields in cases.items():
        reply = server.http.post(RESPONSES, json={"input": "hi", **fields})
        assert error_of(reply, 400)["param"] == param
    tolerated = {"text": {"format": {"type": "text"}}, "background": False, "include": ["a"]}
    reply = server.http.post(RESPONSES, json={"input": "hi", "max_output_tokens": 1, **tolerated})
    assert reply.json()["warnings"] == ["include is ignored"]


def test_metadata_is_repeated(server):
    fields = {"model": "any", "input": "?", "max_output_tokens": 2}
    labels = {"job": "7"}
    assert server.openai.responses.create(**fields, metadata=labels).metadata == labels
    events = list(server.openai.responses.create(**fields, metadata=labels, stream=True))
    assert events[0].response.metadata == events[-1].response.metadata == labels
    too_long = server.http.post(RESPONSES, json=fields | {"metadata": {"job": "7" * 513}})
    assert error_of(too_long, 400)["param"] == "metadata"
