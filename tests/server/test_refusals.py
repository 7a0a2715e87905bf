"""Bad requests, the limits and the key. Each refusal has OpenAI's shape and names its cause."""

import gc
import json
import tracemalloc
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from PIL import Image

from lown.engine.budget import Budget
from support.helpers import scene
from support.servers import (
    CHAT,
    RESPONSES,
    data_uri,
    error_of,
    png,
    question,
    status_of,
    wait_until,
)

TOOL = {"type": "function", "function": {"name": "f"}}
HELLO = {"role": "user", "content": "hello"}
ANSWER = {"role": "assistant", "content": "we"}


def saying(content):
    return {"messages": [{"role": "user", "content": content}]}


BAD_FIELDS = [
    ({"tools": [TOOL], "tool_choice": TOOL}, "tool_choice"),
    ({"guided_choice": ["a"]}, "guided_choice"),
    ({"bad_words": ["red"]}, "bad_words"),
    ({"grammar": "a+"}, "give a format as"),
    ({"allowed_token_ids": [9]}, "allowed_token_ids"),
    ({"stop_token_ids": [9]}, "stop_token_ids: use stop"),
    ({"min_tokens": 20}, "min_tokens"),
    ({"include_stop_str_in_output": True}, "include_stop_str_in_output"),
    ({"maxTokens": 3}, "did you mean 'max_tokens'"),
    ({"max_new_tokens": 3}, "did you mean 'max_tokens'"),
    ({f"field{index}": 1 for index in range(300)}, "over 256 fields"),
    ({"max_tokens": 1, "block_length": 2048}, "block_length must be at most 1024"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"logprobs": True, "top_logprobs": 1}, "does not support top_logprobs"),
    ({"logprobs": 5}, "logprobs: "),
    ({"frequency_penalty": 0.5}, "frequency_penalty"),
    ({"presence_penalty": -1}, "presence_penalty"),
    ({"logit_bias": {"1": 5}}, "logit_bias"),
    ({"stpes": 3}, "did you mean 'steps'"),
    ({"images": ["a.png"]}, "unknown field 'images'"),
    ({"video": "a.mp4"}, "unknown field 'video'"),
    ({"temperature": -1}, "temperature must be"),
    ({"temperature": "1"}, "temperature must be"),
    ({"policy": "basline"}, "did you mean 'baseline'"),
    ({"block_length": 7}, "block_length (7) must divide"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"max_tokens": True}, "max_tokens"),
    ({"max_tokens": 4, "max_output_tokens": 5}, "max_tokens and max_output_tokens"),
    ({"steps": 1025}, "steps must be at most 1024"),
    ({"n": 0}, "n: "),
    ({"n": 17}, "n: "),
    ({"stop": ["a"] * 33}, "at most 32"),
    ({"suffix": "a" * 70_000}, "suffix must take at most"),
    ({"draft": [10**6]}, "draft holds the id"),
    ({"messages": []}, "messages"),
    ({"messages": [{"role": "tool", "content": "x"}]}, "messages[0].role"),
    ({"messages": [{"role": "user"}]}, "messages[0].content"),
    ({"messages": [{"role": "assistant", "tool_calls": [TOOL]}, HELLO]}, "messages[0].tool_calls"),
    ({"messages": [ANSWER]}, "must end with the user's"),
    ({"messages": [HELLO, ANSWER], "draft": [7]}, "give only one"),
    ({"messages": [HELLO, ANSWER], "gen_length": 1}, "leaves no room"),
    ({"messages": [HELLO, {**question()[0], "role": "assistant"}]}, "only text"),
    (saying([{"type": "image"}]), "data URI"),
    (saying([{"type": "input_audio"}]), "input_audio"),
    (saying([{"type": "image", "path": "a.png"}]), "messages[0].content[0]"),
    (saying([{"type": "text", "text": 3}]), "messages[0].content[0].text"),
    (saying("red " * 20_000), "over this model's limit"),
    ({"messages": question(url="data:image/png;base64,@@")}, "base64"),
    ({"messages": question(url=data_uri(b"some text"))}, "not an image"),
    ({"messages": question(url=data_uri(png(scene(0))[:900]))}, "cut or damaged"),
]


def test_bad_fields_get_400_whole_or_streamed(serve):
    server = serve()
    for fields, cause in BAD_FIELDS:
        for stream in (False, True):
            with pytest.raises(openai.BadRequestError) as raised:
                server.ask(stream=stream, own=fields)
            assert cause in error_of(raised.value.response, 400)["message"], fields
    assert server.metric("lown_requests_total", outcome="invalid") == 2 * len(BAD_FIELDS)
    assert error_of(server.post(tool_choice="required"), 400)["param"] == "tool_choice"
    assert error_of(server.post(seed="1"), 400)["param"] == "seed"


def test_a_prompt_that_is_too_long_has_the_code_that_clients_act_on(server):
    too_many = {"messages": [{"role": "user", "content": ""}] * 43_000}
    for fields in (saying("red " * 20_000), saying("a" * 2_000_000), too_many):
        assert error_of(server.post(**fields), 400)["code"] == "context_length_exceeded"


def test_neutral_values_are_accepted(server):
    neutral = {"tools": [], "logprobs": False, "frequency_penalty": 0.0, "logit_bias": None}
    neutral |= {"response_format": {"type": "text"}, "user": "someone", "top_p": 1, "stop": None}
    neutral |= {"bad_words": [], "stop_token_ids": [], "min_tokens": 4, "ignore_eos": True}
    replies = [server.post(max_tokens=4, **fields).json() for fields in ({}, neutral)]
    assert replies[0]["choices"] == replies[1]["choices"] and "warnings" not in replies[1]


def test_bodies_that_are_no_request(server):
    valid = json.dumps({"messages": [HELLO]}).encode()
    bodies = [b"", b"{", b"[]", b"null", b"\xff\xfe\xfd", b"[" * 100_000, b"9" * 5000]
    bodies += [valid.replace(b"hello", b"\\ud800"), b'{"\\ud800": 1}', b'{"policy": "\\ud800"}']
    bodies += [valid[:-1] + b', "temperature": NaN}', valid[:-1] + b', "temperature": 1e999}']
    for body in bodies:
        headers = {"Content-Type": "application/json"}
        error_of(server.http.post(CHAT, content=body, headers=headers), 400)
    assert "131,072 commas" in error_of(server.post(messages=[{}] * 70_000), 400)["message"]
    # Another site's page can send plain text without asking, so that is no request either.
    as_text = server.http.post(CHAT, content=valid, headers={"Content-Type": "text/plain"})
    assert "application/json" in error_of(as_text, 400)["message"]
    error_of(server.http.get(CHAT), 405)
    advice = error_of(server.http.post("/v1/completions"), 404)["message"]
    assert CHAT in advice and RESPONSES in advice
    assert server.http.head("/health").status_code == 200
    error_of(server.http.get("/static/index.py"), 404)


def test_pixels_are_counted_before_they_are_decoded(serve, monkeypatch):
    server = serve(max_image_pixels=128 * 128)
    assert server.post(max_tokens=2).status_code == 200
    # Only the header is sent, so an attempt to decode it would give another error.
    header = data_uri(png(Image.new("RGB", (129, 128)))[:60])
    assert "16,384 pixels" in error_of(server.post(messages=question(url=header)), 400)["message"]
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert "16,384 pixels" in error_of(server.post(messages=question(url=header)), 400)["message"]


def test_a_request_over_the_engines_budget(serve):
    reply = serve(budget=Budget(max_batch_tokens=100)).post()
    assert "max_batch_tokens" in error_of(reply, 400)["message"]


def test_a_large_body_is_refused_before_it_is_read(serve):
    server = serve(max_request_bytes=10_000)
    assert status_of(server.begin_request("Content-Length: 10001")) == 413
    unfinished = b"2711\r\n" + b" " * 0x2711 + b"\r\n"
    assert status_of(server.begin_request("Transfer-Encoding: chunked", unfinished)) == 413
    assert "10,000 bytes" in error_of(server.post(**saying("a" * 20_000)), 413)["message"]
    assert server.post(max_tokens=2).status_code == 200

    # urllib asks for the connection to be closed, and reads nothing until all is sent.
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError, match="413"):
        direct.open(server.url + CHAT, b" " * 20_000_000)


def test_a_body_that_stops_arriving(serve):
    assert status_of(serve(stall_seconds=0.05).begin_request("Content-Length: 10", b"{")) == 408


def test_a_full_queue(serve, gate):
    server = serve(budget=Budget(batch_size=1), max_waiting=2)
    with ThreadPoolExecutor(3) as clients:
        replies = [clients.submit(server.ask, max_tokens=2) for _ in range(3)]
        wait_until(lambda: server.metric("lown_queue_length") == 2)
        try:
            with pytest.raises(openai.RateLimitError) as raised:
                server.ask(timeout=10)
            assert server.http.get("/health").status_code == 200
        finally:
            gate.set()
    assert raised.value.response.headers["Retry-After"] == "1"
    assert error_of(raised.value.response, 429)["code"] == "queue_full"
    assert all(reply.result().choices for reply in replies)
    assert server.metric("lown_requests_total", outcome="queue_full") == 1
    assert len(server.ask(n=4, max_tokens=2).choices) == 4  # more than it holds, but it is idle


def test_the_key(serve):
    server = serve(api_key="s3cret")
    with httpx.Client(base_url=server.url, trust_env=False) as stranger:
        for given in (b"", b"Bearer s3cre", b"Bearer s3crett", b"Basic s3cret", b"Bearer \xe9"):
            for method, path in [("POST", CHAT), ("GET", "/v1/models"), ("GET", "/metrics")]:
                reply = stranger.request(method, path, headers={b"Authorization": given})
                assert error_of(reply, 401)["code"] == "invalid_api_key"
        for path in ("/%761/models", "/v1/other"):
            error_of(stranger.get(path), 401)
        assert [stranger.get(path).status_code for path in ("/", "/health")] == [200, 200]
    with pytest.raises(openai.AuthenticationError):
        server.openai.with_options(api_key="wrong").models.list()
    assert server.ask(max_tokens=2).choices
    assert server.metric("lown_requests_total", outcome="unauthorized") == 5


def test_a_refused_body_is_freed_without_the_garbage_collector(server):
    large = "x" * 2**22
    picture = data_uri(large.encode())
    refused = [
        (CHAT, {"messages": question(), "stop": large}),
        (CHAT, {"messages": question(url=picture)}),
        (CHAT, {"messages": [{"role": large, "content": "?"}]}),
        (RESPONSES, {"input": "?", "instructions": large}),
        ("/v1/playground/preview", {"url": picture}),
    ]
    bodies = [(path, json.dumps(fields).encode()) for path, fields in refused]
    gc.disable()
    tracemalloc.start()
    try:
        for path, body in bodies:
            for _ in range(8):
                assert server.http.post(path, content=body).status_code == 400
            held, _ = tracemalloc.get_traced_memory()
            assert held < 6 * len(large), body[:80]  # the last one may not be freed yet
    finally:
        tracemalloc.stop()
        gc.enable()
