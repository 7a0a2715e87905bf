"""Engines whose route is scripted, since random weights certify nothing, and their models."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from unittest import mock

import numpy as np
import torch

import lown
from benchmarks.random_models import REAL, random_model
from lown.decoding import transfer
from lown.decoding.state import Prediction, State
from lown.devices import DTYPES
from lown.engine import scheduler
from lown.layers.fused import checked_kernels
from lown.layers.precisions import check_quantize
from lown.models.llada_v import LLADA_V
from lown.models.loading import gpu_dtype

# The options, and the view, of each kind of iteration.
KINDS = {
    "FULL": ({"policy": "baseline"}, "full"),
    "TEXT-ONLY": ({"policy": "lown"}, "text"),
    "cached FULL": ({"policy": "baseline", "cache": "prefix", "refresh_interval": 10**6}, "full"),
}
_WARM_UP_STEPS = 5  # fills the cache, and captures the graph
# Tokens that each step of the authors' example certifies; at 0 it runs FULL and writes one.
CERTIFIED = (0, 0, 3, 0, 0, 3, 0, 0, 3, 0, 0, 3, 0, 0, 3, 0, 0, 2, 0, 2)


@contextmanager
def repeated_iteration(
    model: lown.Model, request: lown.Request, kind: str, batch: int = 1
) -> Iterator[Callable[[], object]]:
    """Yields a warm engine's `step`. No state advances, so every call is the same iteration."""
    options, view = KINDS[kind]
    engine = lown.Engine(model, batch, max_batch_tokens=10**6)

    def step() -> None:
        if events := engine.step():
            raise RuntimeError(f"a held request ended: {events}")

    for _ in range(batch):
        engine.add(replace(request, **options))
    with (
        mock.patch.object(State, "advance", lambda *_, **__: None),
        mock.patch.object(scheduler, "PATIENCE_SECONDS", 60),
    ):
        for _ in range(1 if kind == "FULL" else _WARM_UP_STEPS):
            step()
        assert [each.state.view for each in engine._scheduler.live] == [view] * batch
        yield step
    engine.close()


@contextmanager
def the_authors_routes() -> Iterator[None]:
    """Every forward and kernel runs, and only how many tokens each step takes is scripted."""
    advance = State.advance

    def scripted(state: State, prediction: Prediction, cached: bool = False) -> None:
        unmask = prediction.unmask
        if state.view == "text":
            unmask = np.arange(len(unmask)) < CERTIFIED[len(state.trace) % len(CERTIFIED)]
        elif not unmask.any():  # nothing was computed, as on a dry run without values
            unmask = np.arange(len(unmask)) < state.k
        advance(state, prediction._replace(unmask=unmask), cached)

    with mock.patch.object(State, "advance", scripted):
        yield


@contextmanager
def no_values_on_the_dry_run(dtype: torch.dtype, quantize: str | None = None) -> Iterator[None]:
    """Let the dry run hold a model of LLaDA-V's size, by computing nothing. A GPU is left alone."""
    if "DRY_CUDA_BUILD" not in os.environ:
        yield
        return
    import dry_cuda

    # The kernels' own checks need values, and their results are kept. A quantiser's is left out.
    device, sizes = torch.device("cuda", 0), replace(REAL, quantize=quantize).layer_sizes
    checked_kernels("triton", device, dtype, sizes)
    download = transfer.download
    with (
        dry_cuda.values(False),
        mock.patch.object(transfer, "download", lambda tensor: np.zeros_like(download(tensor))),
        mock.patch("lown.model.check_quantize"),
        # The tuner checks at the real shapes, which the dry run would take hours to compute.
        mock.patch("lown_kernels.gpu.tuner._problem", return_value=None),
    ):
        yield


@contextmanager
def model_to_time(shape: str, device: str, precision: str | None = None) -> Iterator[lown.Model]:
    """Yield a random model at a dtype or a quantisation. By default it has LLaDA-V's own dtype."""
    quantize = None if precision in DTYPES else precision
    default_dtype = torch.float32 if device == "cpu" else gpu_dtype(LLADA_V, quantize)
    dtype = DTYPES.get(precision, default_dtype)
    if quantize and "DRY_CUDA_BUILD" not in os.environ:  # which cannot compute bitsandbytes' trial
        check_quantize(quantize, torch.device(device), dtype)
    with no_values_on_the_dry_run(dtype, quantize) if shape == "8b" else nullcontext():
        yield random_model(shape, device, dtype, quantize)
