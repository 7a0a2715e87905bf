"""What front ends and SDKs really send: fields that lown lacks, lengths, and a started answer."""

import random
from dataclasses import replace

import pytest

import lown
from lown.demo import PROMPT
from lown.engine.planning import check_options
from lown.server.config import ServerConfig
from lown.server.lengths import fit_lengths
from lown.server.schema import ChatRequest
from support.helpers import answer, demo_request
from support.servers import joined, question
from support.vocabulary import respelled

TOOL = {"type": "function", "function": {"name": "f"}}


def whole_and_streamed(server, **fields):
    """Return the whole reply, after checking that a stream gives the same."""
    reply = server.ask(**fields)
    *chunks, last = server.ask(stream=True, stream_options={"include_usage": True}, **fields)
    assert joined(chunks) == reply.choices[0].message.content
    assert chunks[-1].choices[0].finish_reason == reply.choices[0].finish_reason
    assert last.usage == reply.usage
    return reply


def test_what_cannot_make_the_answer_wrong_is_ignored_and_named(server):
    ignored = {"tools": [TOOL], "seed": -1, "top_k": -1, "max_tokens": -1, "store": True}
    ignored |= {"chat_template_kwargs": {}, "prompt_cache_options": {"ttl": "30m"}, "top_a": 0}
    ignored |= {"stream_options": {"continuous_usage_stats": True}}
    plain = server.post(gen_length=4).json()
    reply = server.post(gen_length=4, tool_choice="auto", **ignored).json()
    assert reply["choices"] == plain["choices"]
    assert all(name in notice for name, notice in zip(ignored, reply["warnings"], strict=True))
    assert "max_new_tokens" in server.post(max_tokens=2, max_new_tokens=2).json()["warnings"][0]

    earlier = {"role": "assistant", "content": "a", "reasoning_content": "hm"}
    reply = server.ask(messages=[*question(), earlier, *question()], max_tokens=1)
    assert reply.warnings == ["'reasoning_content' in a message is ignored"]


def test_two_texts_in_a_row_are_two_lines(server):
    def prompt_tokens(*texts):
        content = [{"type": "text", "text": text} for text in texts]
        reply = server.ask(messages=[{"role": "user", "content": content}], max_tokens=1)
        return reply.usage.prompt_tokens

    assert prompt_tokens("red", "", "square") == prompt_tokens("red\nsquare")
    assert prompt_tokens("redsquare") == prompt_tokens("red\nsquare") - 1


def test_a_length_is_rounded_up_to_the_servers_blocks_and_the_answer_cut(serve, demo):
    server = serve(defaults={"block_length": 16, "suffix": "."})
    for max_tokens, gen_length in [(1, 16), (20, 32)]:
        decoded = answer(demo, demo_request(gen_length=gen_length, block_length=16, suffix="."))
        reply = whole_and_streamed(server, max_tokens=max_tokens)
        (choice,) = reply.choices
        shown = [*decoded.tokens[:max_tokens], decoded.tokens[-1]]
        assert choice.message.content == demo.tokenizer.decode(shown)
        assert (choice.finish_reason, reply.usage.completion_tokens) == ("length", max_tokens)
    assert server.ask(max_tokens=20, stop="square").choices[0].finish_reason == "stop"


def test_a_high_max_tokens_costs_nothing_until_it_is_needed(server):
    plain, high = (whole_and_streamed(server, **fields) for fields in ({}, {"max_tokens": 1024}))
    assert (high.choices, high.usage) == (plain.choices, plain.usage)
    assert high.lown["executed_flops"] == plain.lown["executed_flops"]
    assert not hasattr(high, "warnings")


@pytest.mark.parametrize("max_tokens", [9, 11, 1024])
def test_a_response_grows_as_it_does_in_python(server, demo, max_tokens):
    expected = answer(demo, demo_request(gen_length=4, max_tokens=max_tokens, cache="dual"))
    own = {"gen_length": 4, "cache": "dual"}
    reply = whole_and_streamed(server, max_tokens=max_tokens, own=own)
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason) == (expected.text, expected.finish_reason)
    assert reply.usage.completion_tokens == len(expected.tokens) > 8
    assert reply.usage.prompt_tokens == server.ask(max_tokens=1).usage.prompt_tokens


def test_a_started_answer_grows_and_a_suffix_says_that_it_does_not(serve):
    server = serve(defaults={"gen_length": 8})
    messages = [*question(), {"role": "assistant", "content": "you can"}]
    grown = whole_and_streamed(server, messages=messages, max_tokens=12)
    assert grown.usage.completion_tokens == 12 and not hasattr(grown, "warnings")
    fixed = server.ask(max_tokens=12, own={"suffix": "."})
    assert fixed.usage.completion_tokens == 8 and "a suffix does not grow" in fixed.warnings[0]


def test_any_max_tokens_fits_any_servers_settings():
    rng = random.Random(0)
    for _ in range(300):
        block_length = rng.choice([1, 5, 16])
        num_blocks = rng.randint(1, 4)
        own_length = block_length * num_blocks
        defaults = {"gen_length": own_length, "steps": num_blocks * rng.randint(1, block_length)}
        defaults |= rng.choice([{}, {"block_length": block_length}])
        config = ServerConfig(defaults, max_gen_length=rng.randint(own_length, 300))
        max_tokens = rng.randint(1, 400)
        lengths = fit_lengths(ChatRequest(messages=[], max_tokens=max_tokens), config, 128, 0)

        request = lown.Request("", **defaults)
        check_options(replace(request, gen_length=lengths.gen_length, steps=lengths.steps))
        assert lengths.max_tokens == min(max_tokens, config.max_gen_length)
        assert lengths.gen_length <= config.max_gen_length
        assert abs(lengths.gen_length - min(max_tokens, own_length)) < block_length
        assert lengths.gen_length * defaults["steps"] <= lengths.steps * own_length


def test_a_long_response_keeps_the_tokens_a_step_and_draws_a_warning(serve, caplog):
    server = serve(defaults={"gen_length": 8, "steps": 2, "policy": "baseline", "stop": []})
    twice = server.ask(max_tokens=16)
    assert twice.lown["full_forwards"] == 4 and not hasattr(twice, "warnings")
    for _ in range(2):
        (notice,) = server.ask(max_tokens=17).warnings
        assert "--max-gen-length" in notice
    assert caplog.text.count("--max-gen-length") == 1
    assert server.ask(max_tokens=16, own={"steps": 2}).lown["full_forwards"] == 2


def test_a_servers_listed_schedule_fixes_its_length(serve):
    server = serve(defaults={"gen_length": 8, "schedule": [6, 2], "stop": []})
    assert [server.ask(max_tokens=n).usage.completion_tokens for n in (3, 20)] == [3, 8]


def started(text):
    return [*question(), {"role": "assistant", "content": text}]


@pytest.mark.parametrize("start", ["we have here", "We have here "])
def test_the_assistants_last_message_starts_the_answer(server, demo, start):
    expected = answer(demo, demo_request(draft=demo.tokenizer.encode(start)))
    reply = whole_and_streamed(server, messages=started(start))
    assert start.lower() + reply.choices[0].message.content == expected.text
    assert reply.usage.completion_tokens == len(expected.tokens) - 3
    assert reply.usage.prompt_tokens == server.ask(max_tokens=1).usage.prompt_tokens + 3


def test_max_tokens_and_stops_apply_to_the_continuation_alone(server):
    messages = started("we have here a purple square and it is near the top right corner.")
    assert whole_and_streamed(server, messages=messages, max_tokens=2).usage.completion_tokens == 2
    text = server.ask(messages=messages).choices[0].message.content
    stopped = whole_and_streamed(server, messages=messages, stop="near").choices[0]
    assert stopped.message.content == text[: text.index("near")]


def test_a_trace_decodes_each_token_a_few_times_however_many_masks_there_are(demo_copy):
    model = respelled(demo_copy, {})
    response = [*model.tokenizer.encode(PROMPT), *[model.mask_id] * 1000, 7]
    pieces = model.tokenizer.pieces(response)
    assert "".join(pieces) == model.tokenizer.decode(response)
    calls = model.tokenizer._decode_window.cache_info()
    assert calls.hits + calls.misses < 20
