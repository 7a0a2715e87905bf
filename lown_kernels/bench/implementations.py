"""Turns a case's calls into the implementations that are compared, and checks their results."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lown_kernels import Decision
from lown_kernels.bench.cases import Calls

LOWN, EAGER, COMPILED = "lown", "eager", "torch.compile"
RECIPE, FLOOR = "published recipe", "memory floor"
IMPLEMENTATIONS = (LOWN, EAGER, COMPILED, RECIPE, FLOOR)
# A baseline may compute in 16 bits, and the dense matmul is not quantised.
_BASELINE_TOLERANCE = 0.03


class WrongResult(Exception):
    """An implementation does not give the reference's result, so its time would mean nothing."""


def implementation(name: str, calls: Calls) -> Callable[[], Any] | None:
    """Return the call to time, or `None` if the op has no such baseline."""
    if name == COMPILED:
        return partial(torch.compile(calls.eager.func, dynamic=False), *calls.eager.args)
    if name == FLOOR:
        return _plain_read(calls)
    return {LOWN: calls.op, EAGER: calls.eager, RECIPE: calls.recipe}[name]


def check_result(name: str, result: Any, calls: Calls) -> None:
    """Raise `WrongResult` unless the result is what the op's reference backend gives."""
    if name == FLOOR:
        return
    tolerance = calls.tolerance if name == LOWN else _BASELINE_TOLERANCE
    expected = _tensors(calls.op(backend="reference"))
    results = _tensors(result)
    if calls.is_sampled and name != LOWN:
        results, expected = results[1:], expected[1:]
    # A baseline may leave out the last results, such as the count of certified positions.
    for given, wanted in zip(results, expected, strict=name == LOWN):
        if not _is_close(given.to(wanted.device), wanted, tolerance):
            raise WrongResult("its result differs from the reference's")


def _is_close(given: Tensor, wanted: Tensor, tolerance: float) -> bool:
    if given.shape != wanted.shape:
        return False
    if wanted.dtype in (torch.bool, torch.int32, torch.int64):  # masks, counts and tokens
        return torch.equal(given, wanted)
    error = (given.float() - wanted.float()).norm()
    return bool(error <= tolerance * wanted.float().norm())


def _tensors(result: Any) -> list[Tensor]:
    if isinstance(result, Decision):
        return [result.unmask, result.needs_full, result.certified]
    return [result] if isinstance(result, Tensor) else list(result)


def _plain_read(calls: Calls) -> Callable[[], Tensor]:
    """Return a call that reads as many bytes as the op must read and write."""
    inputs = [argument for argument in calls.op.args if isinstance(argument, Tensor)]
    num_bytes = sum(tensor.nbytes for tensor in inputs)
    input_storages = {tensor.untyped_storage().data_ptr() for tensor in inputs}
    for output in _tensors(calls.op()):
        if output.untyped_storage().data_ptr() in input_storages:
            num_bytes -= output.nbytes  # a view of an input is neither read nor written
        else:
            num_bytes += output.nbytes
    return torch.ones(num_bytes // 4, device=inputs[0].device).amax
