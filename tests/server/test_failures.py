"""A client that leaves, a request that fails, and an engine that dies. Nothing hangs."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch

import lown
from lown.engine.budget import Budget
from lown.server import worker
from support.churn import fail_forwards
from support.servers import error_of, wait_until


def held(server):
    names = ("lown_live_requests", "lown_queue_length", "lown_cache_bytes")
    return [server.metric(name) for name in names]


def test_a_client_that_leaves_has_its_requests_aborted(serve, gate):
    server = serve(budget=Budget(batch_size=2), max_waiting=1)
    stream = server.ask(stream=True, n=3, own={"cache": "prefix"})
    wait_until(lambda: held(server)[:2] == [2, 1])
    assert server.metric("lown_cache_bytes") > 0
    stream.close()
    wait_until(lambda: held(server) == [0, 0, 0])

    with pytest.raises(openai.APITimeoutError):
        server.ask(timeout=0.3)
    wait_until(lambda: server.metric("lown_requests_total", outcome="disconnected") == 2)
    wait_until(lambda: held(server) == [0, 0, 0])
    assert server.service._places_taken == 0
    gate.set()
    assert server.ask(max_tokens=2).choices


@pytest.mark.parametrize(("error", "status"), [(torch.OutOfMemoryError, 503), (KeyError, 500)])
def test_a_failure_stays_with_its_request(serve, monkeypatch, error, status):
    server = serve()

    def has_three_tokens(sequences):
        return any(sequence.plan.settings.gen_length == 3 for sequence in sequences)

    fail_forwards(monkeypatch, has_three_tokens, error)
    assert error_of(server.post(max_tokens=3), status)["type"] == "server_error"
    with pytest.raises(openai.APIError, match=r"out of memory|KeyError"):
        list(server.ask(max_tokens=3, stream=True))
    with pytest.raises(openai.APIError, match=r"out of memory|KeyError"):
        list(server.openai.responses.create(model="", input="a", max_output_tokens=3, stream=True))
    wait_until(lambda: server.metric("lown_requests_total", outcome="failed") == 3)
    assert server.ask(max_tokens=2).choices


@pytest.mark.parametrize("error", [RuntimeError, SystemExit])
def test_the_engines_thread_dies(serve, gate, monkeypatch, caplog, error):
    def die(engine):
        raise error("injected")

    server = serve(budget=Budget(batch_size=1))
    assert server.http.get("/health").json() == {"status": "ok"}
    stream = server.ask(stream=True)
    with ThreadPoolExecutor(1) as client:
        waiting = client.submit(server.post)
        wait_until(lambda: held(server)[:2] == [1, 1])
        monkeypatch.setattr(lown.Engine, "step", die)
    assert error_of(waiting.result(), 503)["code"] == "engine_stopped"
    with pytest.raises(openai.APIError, match="the engine has stopped"):
        list(stream)
    error_of(server.http.get("/health"), 503)
    error_of(server.post(), 503)
    assert "injected" in caplog.text


def test_an_idle_server_returns_freed_memory_and_still_answers(serve, monkeypatch):
    returned = []
    return_memory = worker.return_freed_memory
    monkeypatch.setattr(worker, "IDLE_SECONDS", 0.01)
    monkeypatch.setattr(worker, "return_freed_memory", lambda: returned.append(return_memory()))
    server = serve()
    wait_until(lambda: len(returned) == 1)
    assert server.ask(max_tokens=2).choices
    wait_until(lambda: len(returned) > 1)
