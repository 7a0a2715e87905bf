import os
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch

import lown
from lown.decoding import transfer
from lown.decoding.state import State
from lown.text.chat import PLACEHOLDER
from support.helpers import answer, scene, steps_of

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
            assert step.logprobs == pytest.approx(cpu_step.logprobs, abs=2e-3)


def short(index, gen_length=5, **options):
    """A request that repeats one short forward, whatever the model predicts.

    The dry run remembers its launches, so a test is fastest with requests that another has used.
    """
    options = {"policy": "period:99", "stop": [], **options}
    return lown.Request([10, PLACEHOLDER, 11], [scene(index)], gen_length=gen_length, **options)


def cached(index, gen_length=5):
    return short(index, gen_length, policy="baseline", cache="prefix")


def events_of_a_step(model, requests, steps_before):
    """No value is computed: every read gives zeros, and each step unmasks one position."""
    import dry_cuda

    def advance(state, prediction, cached):
        real_advance(
            state, prediction._replace(unmask=np.arange(len(prediction.tokens)) == 0), cached
        )

    download, real_advance = transfer.download, State.advance
    engine = lown.Engine(model)
    for request in requests:
        engine.add(request)
    with (
        dry_cuda.values(False),
        mock.patch.object(transfer, "download", lambda tensor: np.zeros_like(download(tensor))),
        mock.patch.object(State, "advance", advance),
    ):
        for _ in range(steps_before):
            engine.step()
        with dry_cuda.log() as events:
            engine.step()
    return events
