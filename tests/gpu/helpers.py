import os
from contextlib import contextmanager

import pytest
import torch

from tests.helpers import answer, steps_of

needs_dry_run = pytest.mark.skipif(
    "DRY_CUDA_BUILD" not in os.environ, reason="needs the dry run's log or settings"
)
# The marks of a test in which no fast path may give up.
ON_THE_FAST_PATHS = [pytest.mark.gpu, pytest.mark.filterwarnings("error:lown is running")]


@contextmanager
def sync_mode(mode):
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def assert_as_on_the_cpu(results, cpu_model, requests):
    expected = [answer(cpu_model, request) for request in requests]
    assert [*map(steps_of, results)] == [*map(steps_of, expected)]
    for ours, theirs in zip(results, expected, strict=True):
        for step, cpu_step in zip(ours.trace, theirs.trace, strict=True):
            assert step.confidences == pytest.approx(cpu_step.confidences, rel=2e-3)
