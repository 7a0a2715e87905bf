import pytest

from lown.engine import scheduler
from lown.engine.picture_cache import picture_cache
from lown.engine.runner import Runner
from tests.engine.test_batching import ragged_requests
from tests.helpers import answer


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """However loaded the machine, a request joins as soon as there is room for it."""
    monkeypatch.setattr(scheduler, "PATIENCE_SECONDS", 60)


@pytest.fixture(autouse=True)
def every_picture_is_encoded(demo, monkeypatch):
    """These tests count and break the shared model's encodings, whatever ran before them."""
    monkeypatch.setattr(picture_cache(demo.parts), "capacity_bytes", 0)


@pytest.fixture(scope="session")
def solos(demo):
    """Requests with all kinds of options, each with the result that it gives alone."""
    return [(request, answer(demo, request)) for request in ragged_requests()]


@pytest.fixture
def live_states(monkeypatch):
    """For each pass, the views that its requests were due."""
    seen, run = [], Runner.run

    def spy(runner, sequences):
        seen.append([sequence.state.view for sequence in sequences])
        return run(runner, sequences)

    monkeypatch.setattr(Runner, "run", spy)
    return seen
