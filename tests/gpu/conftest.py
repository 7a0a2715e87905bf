import pytest
import torch

import lown
from support.first_demo import FIRST_DEMO


@pytest.fixture(autouse=True)
def always_patient(patient):
    """Every test here expects requests to join at once."""


@pytest.fixture(autouse=True)
def exact_float32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def model():
    """The demo model with no graph captured yet. A fast path that gives up fails the test."""
    loaded = lown.load(FIRST_DEMO, "cuda", "float32")
    assert set(loaded.fast_paths.values()) == {"in use"}
    return loaded
