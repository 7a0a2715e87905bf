import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.evaluation import forked_harness


@pytest.fixture
def few_tasks(monkeypatch):
    """The lmms-eval processes that a test starts see only the tasks that the tests use.

    Those that `lown reproduce` starts are forked.
    """
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("few_tasks")), prepend=os.pathsep)
    stand_in = SimpleNamespace(**{**vars(subprocess), "run": forked_harness.run})
    monkeypatch.setattr("lown.evaluation.harness.reproduction.subprocess", stand_in)
