import threading
from contextlib import ExitStack

import pytest

import lown

for _library in ("fastapi", "uvicorn", "prometheus_client", "httpx", "openai"):
    pytest.importorskip(_library)


@pytest.fixture
def serve(demo):
    """Starts servers on threads of this process, and stops them after the test."""
    from tests.server.servers import on_a_thread

    with ExitStack() as servers:
        yield lambda model=demo, **config: servers.enter_context(on_a_thread(model, **config))


@pytest.fixture(scope="module")
def server(demo):
    """One server for a file's tests. A test that reads the metrics starts its own."""
    from tests.server.servers import on_a_thread

    with on_a_thread(demo) as running:
        yield running


@pytest.fixture
def gate(monkeypatch, serve):
    """While it is clear, a server's engine admits requests but runs no forward."""
    opened = threading.Event()
    run_forwards = lown.Engine._run_forwards

    def held(engine, jobs):
        if threading.current_thread().name != "lown-engine" or opened.wait(0.005):
            run_forwards(engine, jobs)

    monkeypatch.setattr(lown.Engine, "_run_forwards", held)
    yield opened
    opened.set()  # before `serve` stops its servers
