"""The chat API's answers, through OpenAI's own client. Each must be `model.generate`'s."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import pytest

from lown.demo import PROMPT
from lown.request import OPTIONS
from support.helpers import answer, demo_request, scene
from support.servers import data_uri, image_part, joined, png, question, wait_until


def without_time(cost):
    return {name: value for name, value in cost.items() if name != "seconds"}


def check_reply(reply, expected):
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason) == (expected.text, expected.finish_reason)
    assert without_time(reply.lown) == without_time(asdict(expected.cost))


def test_a_whole_reply(server, demo):
    expected = answer(demo, demo_request())
    reply = server.ask()
    check_reply(reply, expected)
    assert (reply.object, reply.model) == ("chat.completion", "demo")
    usage = reply.usage
    assert usage.completion_tokens == len(expected.tokens)
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens
    text_only = server.ask(messages=[{"role": "user", "content": PROMPT}], max_tokens=2)
    assert usage.prompt_tokens == text_only.usage.prompt_tokens + expected.cost.visual_tokens
    assert [model.id for model in server.openai.models.list()] == ["demo"]
    assert server.openai.models.retrieve("org/any").id == "demo"


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"max_tokens": 5}, {"gen_length": 5}),
        (
            {"max_completion_tokens": 6, "own": {"cache": "dual"}},
            {"gen_length": 6, "cache": "dual"},
        ),
        ({"temperature": 3, "seed": 7, "top_p": 0.9}, {"temperature": 3, "seed": 7, "top_p": 0.9}),
        ({"own": {"policy": "baseline", "steps": 6}}, {"policy": "baseline", "steps": 6}),
        ({"own": {"gen_length": 8, "suffix": "corner"}}, {"gen_length": 8, "suffix": "corner"}),
        ({"own": {"schedule": [40, 8], "top_k": 2}}, {"schedule": [40, 8], "top_k": 2}),
        ({"stop": ["it is near", "yellow"]}, {"stop": ["it is near", "yellow"]}),
        ({"stop": "it is near the bottom"}, {"stop": "it is near the bottom"}),
        ({"stop": "ner. we ha"}, {"stop": "ner. we ha"}),
        ({"stop": []}, {}),
        ({"stop": ["", "\n", "<|mdm_mask|>"], "temperature": 9, "top_p": 0}, {}),
        ({"stop": ["", "corner"]}, {"stop": "corner"}),
        ({"own": {"ignore_eos": True}}, {"stop": []}),
        ({"stop": "corner", "own": {"ignore_eos": True}}, {"stop": "corner"}),
        ({"own": {"stop": [[18]], "ignore_eos": True}}, {"stop": [[18]]}),
        (
            {"temperature": 3, "seed": -2, "max_tokens": 8},
            {"temperature": 3, "seed": 2**63 - 2, "gen_length": 8},
        ),
    ],
)
def test_options_whole_and_streamed(server, demo, fields, options):
    expected = answer(demo, demo_request(**options))
    check_reply(server.ask(**fields), expected)
    chunks = list(server.ask(stream=True, **fields))
    assert joined(chunks) == expected.text
    reasons = [chunk.choices[0].finish_reason for chunk in chunks]
    assert reasons == [None] * (len(chunks) - 1) + [expected.finish_reason]


def test_a_suffix_counts_as_prompt_and_not_as_completion(server):
    plain, with_suffix = (
        server.ask(max_tokens=4, own={"ignore_eos": True, "suffix": suffix}).usage
        for suffix in (None, "top left corner")
    )
    assert (plain.completion_tokens, with_suffix.completion_tokens) == (4, 4)
    assert with_suffix.prompt_tokens == plain.prompt_tokens + 3


def test_every_option_of_a_request_is_a_described_field(server):
    schemas = server.http.get("/openapi.json").json()["components"]["schemas"]
    for body in ("ChatRequest", "ResponsesRequest"):
        fields = schemas[body]["properties"]
        assert {name: fields[name]["description"] for name in OPTIONS} == {
            name: option.help for name, option in OPTIONS.items()
        }


def test_several_turns_and_images_with_the_answer_handed_back(server, demo):
    first = server.ask(max_tokens=4).choices[0].message
    later = ["and", {"type": "image"}, "?"]
    turns = [
        {"role": "system", "content": "you can see"},
        {"role": "user", "content": [{"type": "image"}, PROMPT]},
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": later},
    ]
    expected = demo.generate(turns, [scene(0), scene(1)], gen_length=8)
    texts = [{"type": "text", "text": text} for text in ("and", "?")]
    last = {"role": "user", "content": [texts[0], image_part(data_uri(png(scene(1)))), texts[1]]}
    for role, handed_back in [("system", first), ("developer", first.model_dump())]:
        messages = [{"role": role, "content": "you can see"}, *question(), handed_back, last]
        check_reply(server.ask(messages=messages, max_tokens=8), expected)


def test_a_stream_grows_and_ends_with_its_usage(server):
    blocks = {"block_length": 8}
    whole = server.ask(own=blocks)
    *chunks, last = server.ask(own=blocks, stream=True, stream_options={"include_usage": True})
    first = chunks[0].choices[0].delta
    assert first.role == "assistant" and first.content  # load testers time the first chunk
    assert sum(bool(chunk.choices[0].delta.content) for chunk in chunks) > 2
    assert (last.choices, last.usage) == ([], whole.usage)
    assert all(chunk.to_dict()["usage"] is None for chunk in chunks)
    assert without_time(chunks[-1].lown) == without_time(whole.lown)
    assert len({chunk.id for chunk in [*chunks, last]}) == 1
    assert server.post(stream=True, max_tokens=2).text.endswith("\n\ndata: [DONE]\n\n")


def test_each_choice_has_the_next_seed(server, demo):
    options = {"temperature": 5, "gen_length": 8}
    expected = [answer(demo, demo_request(seed=seed, **options)) for seed in (3, 4, 5)]
    texts = [result.text for result in expected]
    assert len(set(texts)) == 3
    reply = server.ask(n=3, seed=3, own=options)
    assert [(c.index, c.seed, c.message.content) for c in reply.choices] == [
        (index, 3 + index, text) for index, text in enumerate(texts)
    ]
    assert reply.usage.completion_tokens == sum(len(result.tokens) for result in expected)
    assert reply.lown["full_forwards"] == sum(result.cost.full_forwards for result in expected)
    chunks = list(server.ask(n=3, seed=3, own=options, stream=True))
    assert [joined(chunks, index) for index in range(3)] == texts
    assert len({choice.seed for choice in server.ask(n=2, own=options).choices}) == 2


def test_a_trace_gives_the_steps_and_spells_the_answer(server, demo):
    expected = answer(demo, demo_request())
    chunks = server.ask(stream=True, own={"trace": True})
    steps = [step for chunk in chunks for step in getattr(chunk.choices[0], "trace", [])]
    assert [(step["route"], step["positions"], step["tokens"]) for step in steps] == [
        (step.route, step.positions, step.tokens) for step in expected.trace
    ]
    pieces = {}
    for step in steps:
        pieces |= zip(step["positions"], step["pieces"], strict=True)
        pieces |= {int(position): piece for position, piece in step["revised"].items()}
    assert "".join(pieces[position] for position in range(steps[-1]["length"])) == expected.text
    assert server.ask(own={"trace": True}).choices[0].trace == steps


def test_the_servers_defaults_and_its_longest_answer(serve, demo):
    server = serve(defaults={"policy": "baseline", "steps": 2}, max_gen_length=8)
    lowered = answer(demo, demo_request(policy="baseline", steps=2, gen_length=8))
    assert lowered.finish_reason == "length"
    for fields in ({}, {"max_tokens": 10**30}, {"own": {"gen_length": 10**6, "steps": None}}):
        check_reply(server.ask(**fields), lowered)
    overridden = answer(demo, demo_request(steps=2, gen_length=4))
    check_reply(server.ask(max_tokens=4, own={"policy": "lown"}), overridden)


def test_every_client_is_told_of_an_option_that_does_nothing(server):
    fields = {"max_tokens": 2, "own": {"refresh_interval": 3}}
    for reply in (server.ask(n=2, **fields), next(server.ask(stream=True, **fields))):
        assert reply.warnings == ["refresh_interval has no effect without a cache"]
    assert not hasattr(server.ask(max_tokens=2), "warnings")


def test_clients_share_passes_and_the_metrics_count_them(serve, demo, gate):
    server = serve()
    expected = [answer(demo, demo_request(index, gen_length=16)) for index in range(8)]
    with ThreadPoolExecutor(8) as clients:
        replies = [clients.submit(server.ask, index, max_tokens=16) for index in range(8)]
        wait_until(lambda: server.metric("lown_live_requests") == 8)
        gate.set()
    for reply, result in zip(replies, expected, strict=True):
        check_reply(reply.result(), result)

    full = sum(result.cost.full_forwards for result in expected)
    text = sum(result.cost.text_forwards for result in expected)
    assert server.metric("lown_forwards_total", route="full") == full
    assert server.metric("lown_forwards_total", route="text") == text
    assert 0 < server.metric("lown_passes_total") < (full + text) / 3
    wait_until(lambda: server.metric("lown_requests_total", outcome="ok") == 8)
    assert server.metric("lown_request_seconds_count") == 8


def test_choices_start_in_order_as_openais_stream_helper_needs(server):
    fields = {"model": "any", "messages": question(), "n": 4, "temperature": 2, "max_tokens": 8}
    for seed in range(3):
        with server.openai.chat.completions.stream(seed=seed, **fields) as stream:
            chunks = [event.chunk for event in stream if event.type == "chunk"]
            streamed = stream.current_completion_snapshot
        starts = [chunk.choices[0].index for chunk in chunks if chunk.choices[0].delta.role]
        assert starts == [0, 1, 2, 3]
        whole = server.openai.chat.completions.create(seed=seed, **fields)
        for ours, expected in zip(streamed.choices, whole.choices, strict=True):
            assert ours.message.content == expected.message.content


def test_last_instructions_end_the_users_turn(server, demo):
    instructions = [{"role": "system", "content": "you"}, {"role": "developer", "content": "see"}]
    reply = server.ask(messages=[*question(), *instructions], max_tokens=4)
    check_reply(reply, demo.generate(f"{PROMPT}\nyou\nsee", [scene(0)], gen_length=4))
    check_reply(
        server.ask(messages=instructions[1:], max_tokens=4), demo.generate("see", gen_length=4)
    )
