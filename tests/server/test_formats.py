"""Answers in a given format, through OpenAI's own client, from a model with random weights."""

import json
import re
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import pytest
from pydantic import BaseModel

from lown.engine.budget import Budget
from lown.formats import byte_automaton, cache
from lown.server.prepare import THREADS
from support.servers import PATIENCE, RESPONSES, error_of, joined, question, wait_until

pytest.importorskip("outlines_core")
HELLO = [{"role": "user", "content": "hello"}]
QUICK = {"gen_length": 64, "steps": 8}


class Shape(BaseModel):
    colour: Literal["red", "grün"]


class Seen(BaseModel):
    shape: Shape
    is_big: bool


def chat_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "any", "schema": schema}}


@pytest.fixture(scope="module")
def server(any_text_model):
    from support.servers import on_a_thread

    with on_a_thread(any_text_model) as running:
        yield running


def test_chat_parses_into_a_pydantic_class(server):
    completions = server.openai.chat.completions
    asked = {"model": "any", "messages": question(), "response_format": Seen, "extra_body": QUICK}
    whole = completions.parse(**asked, logprobs=True)
    with completions.stream(**asked) as stream:
        streamed = stream.get_final_completion()
    (choice,) = whole.choices
    assert isinstance(choice.message.parsed, Seen) and not hasattr(whole, "warnings")
    assert streamed.choices[0].message.parsed == choice.message.parsed
    assert "".join(entry.token for entry in choice.logprobs.content) == choice.message.content


def test_responses_parses_into_a_pydantic_class(server):
    asked = {"model": "any", "input": "hello", "text_format": Seen, "extra_body": QUICK}
    whole = server.openai.responses.parse(**asked)
    with server.openai.responses.stream(**asked) as stream:
        streamed = stream.get_final_response()
    assert isinstance(whole.output_parsed, Seen) and streamed.output_parsed == whole.output_parsed
    assert (whole.status, whole.text.format.name) == ("completed", "Seen")


def test_json_object_is_any_object(server):
    short = {"max_tokens": 16, "steps": 4}
    chat = server.ask(response_format={"type": "json_object"}, own=short)
    text = {"format": {"type": "json_object"}}
    response = server.openai.responses.create(model="any", input="hi", text=text, extra_body=short)
    for answer in (chat.choices[0].message.content, response.output_text):
        assert isinstance(json.loads(answer), dict)


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"choice": ["yes", "nö"], "grammar": None}}, "yes|nö"),
        ({"structured_outputs": {"regex": "[a-c]{3}"}}, "[a-c]{3}"),
        ({"structured_outputs": {"json": '{"type": "boolean"}'}}, "true|false"),
        ({"regex": "[a-c]{3}", "response_format": {"type": "text"}}, "[a-c]{3}"),
        ({"one_of": ["yes", "nö"], "json_schema": {}}, "yes|nö"),
        # The shortest answer needs the response to grow.
        ({"one_of": ["abcdefghij"], "gen_length": 4, "max_tokens": 12}, "abcdefghij"),
    ],
)
def test_vllms_fields_and_lowns_own(server, fields, pattern):
    chunks = list(server.ask(stream=True, own={"gen_length": 8} | fields))
    assert re.fullmatch(pattern, joined(chunks))


def test_a_clients_format_replaces_the_servers(serve, any_text_model):
    server = serve(any_text_model, defaults={"one_of": ["ours"], "gen_length": 8})
    replies = [server.ask(), server.ask(response_format=chat_format({"const": "a"}))]
    assert [reply.choices[0].message.content for reply in replies] == ["ours", '"a"']


BOUNDED = {"type": "integer", "minimum": 3}
RECURSIVE = {"type": "array", "items": {"$ref": "#"}}
DEEP = {"default": json.loads("[" * 200 + "]" * 200)}
STARTED = [*HELLO, {"role": "assistant", "content": "y"}]
BAD_FORMATS = [
    ({"response_format": chat_format(BOUNDED)}, "response_format", "minimum"),
    ({"response_format": chat_format(RECURSIVE)}, "response_format", "recursive"),
    ({"response_format": chat_format({"const": "a" * 70_000})}, "response_format", "at most"),
    ({"response_format": chat_format(DEEP)}, "response_format", "at most 128 deep"),
    ({"response_format": {"type": "json_schema"}}, "response_format", "'schema'"),
    ({"response_format": {"type": "json_object", "schema": {}}}, "response_format", "no other"),
    ({"response_format": {"type": "yaml"}}, "response_format", "not 'yaml'"),
    ({"response_format": "json"}, "response_format", "dictionary"),
    ({"text": {"format": {"type": "json_schema", "schema": BOUNDED}}}, "text.format", "minimum"),
    ({"text": {"format": "json"}}, "text.format", "must be an object"),
    ({"structured_outputs": {"regex": "(a"}}, "structured_outputs.regex", "not a valid regex"),
    ({"structured_outputs": {"choice": "ab"}}, "structured_outputs.choice", "a list of texts"),
    ({"structured_outputs": {"grammar": "a"}}, "structured_outputs.grammar", "not support"),
    ({"one_of": ["a"], "response_format": {"type": "json_object"}}, "response_format", "one_of"),
    ({"one_of": ["a" * 5000]}, "one_of", "too large"),
    ({"one_of": ["yes"], "stop": "e"}, "one_of", "could cut short"),
    ({"one_of": ["yes"], "ignore_eos": True}, "one_of", "ignore_eos"),
    ({"one_of": ["yes"], "messages": STARTED, "input": STARTED}, "one_of", "is started"),
    ({"one_of": ["yes"], "max_tokens": 2}, None, "has 3 tokens, and the limit is 2"),
]


def test_a_bad_format_gets_400_before_any_forward(serve, any_text_model):
    server = serve(any_text_model)
    for fields, param, cause in BAD_FORMATS:
        fields = {"stream": True, **fields}
        for reply in (
            server.post(**fields),
            server.http.post(RESPONSES, json={"input": "hello"} | fields),
        ):
            error = error_of(reply, 400)
            assert error["param"] == param and cause in error["message"], fields
    assert server.metric("lown_passes_total") == 0


def test_a_format_that_outgrows_the_servers_budget_is_refused(serve, any_text_model):
    server = serve(any_text_model, budget=Budget(max_batch_tokens=64))
    too_long = server.post(messages=HELLO, one_of=["a" * 60], gen_length=8, max_tokens=100)
    assert "--max-batch-tokens" in error_of(too_long, 400)["message"]
    assert server.post(messages=HELLO, max_tokens=1).status_code == 200


def test_a_compile_holds_up_no_other_client(server, monkeypatch):
    def text_of(**fields):
        return server.ask(messages=HELLO, max_tokens=8, own=fields).choices[0].message.content

    def compile_format(format, tokens):
        if format.value == ("held",):
            assert released.wait(PATIENCE)
        return real_compile(format, tokens)

    def compiled(format, tokens):
        arrived.append(format)
        return cache.compiled(format, tokens)

    released, real_compile, arrived = threading.Event(), cache.compile_format, []
    assert text_of(one_of=["known"]) == "known"
    monkeypatch.setattr(cache, "compile_format", compile_format)
    monkeypatch.setattr("lown.engine.answer_format.compiled", compiled)
    num_held = THREADS["light"] + 1
    with ThreadPoolExecutor(num_held) as clients:
        held = [clients.submit(text_of, one_of=["held"]) for _ in range(num_held)]
        try:
            wait_until(lambda: len(arrived) == num_held)
            assert text_of() is not None
            assert [text_of(one_of=[text]) for text in ("known", "new")] == ["known", "new"]
            assert not any(reply.done() for reply in held)
        finally:
            released.set()
    assert [reply.result() for reply in held] == ["held"] * num_held


def test_a_client_that_leaves_stops_its_compile(server, monkeypatch, tmp_path):
    def start_child(*arguments, **options):
        children.append(subprocess.Popen(*arguments, **options))
        return children[-1]

    children = []
    (tmp_path / "endless.py").write_text(f"import time; time.sleep({2 * PATIENCE})")
    with monkeypatch.context() as patch:
        patch.setattr(byte_automaton, "Popen", start_child)
        patch.setattr(byte_automaton, "MAX_WALL_SECONDS", 2 * PATIENCE)
        patch.setattr(byte_automaton.outlines_process, "__file__", str(tmp_path / "endless.py"))
        with server.send_unread(regex="gone"):
            wait_until(lambda: children)
        wait_until(lambda: children[0].returncode is not None)
    # The format is not remembered as a bad one.
    assert server.ask(max_tokens=8, own={"regex": "gone"}).choices[0].message.content == "gone"
