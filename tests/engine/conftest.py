import pytest

from lown.engine.picture_cache import picture_cache
from lown.engine.runner import Runner
from support.helpers import answer
from support.requests import ragged_requests


@pytest.fixture(autouse=True)
def always_patient(patient):
    """Every test here expects requests to join at once."""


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
