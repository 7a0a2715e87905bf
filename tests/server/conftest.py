import threading
from contextlib import ExitStack

import pytest

import lown
from support.byte_model import write_byte_model
from support.first_demo import FIRST_DEMO

for _library in ("fastapi", "uvicorn", "prometheus_client", "httpx", "openai"):
    pytest.importorskip(_library)


@pytest.fixture(scope="session")
def demo():
    """The first demo model, under the name for which the playground offers its examples."""
    model = lown.load(FIRST_DEMO, "cpu")
    model.name = "demo"
    return model


@pytest.fixture
def serve(demo):
    """Starts servers on threads of this process, and stops them after the test."""
    from support.servers import on_a_thread

    with ExitStack() as servers:
        yield lambda model=demo, **config: servers.enter_context(on_a_thread(model, **config))


@pytest.fixture(scope="module")
def server(demo):
    """One server for a file's tests. A test that reads the metrics starts its own."""
    from support.servers import on_a_thread

    with on_a_thread(demo) as running:
        yield running


@pytest.fixture(scope="session")
def any_text_model(tmp_path_factory):
    return lown.load(write_byte_model(tmp_path_factory.mktemp("model")), "cpu")


@pytest.fixture
def gate(monkeypatch, serve):
    """While it is clear, a server's engine admits requests but runs no forward."""
    opened = threading.Event()
    step = lown.Engine.step

    def held(engine, only=None):
        is_open = threading.current_thread().name != "lown-engine" or opened.wait(0.005)
        return step(engine, only=only if is_open else ())

    monkeypatch.setattr(lown.Engine, "step", held)
    yield opened
    opened.set()  # before `serve` stops its servers
