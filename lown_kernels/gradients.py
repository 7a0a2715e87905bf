"""The ops that have no gradient: a backward pass through one raises, and never leaves a gap.

The forward pass still runs, since much inference is written without `torch.no_grad()`.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from lown_kernels.arguments import library
from lown_kernels.recipes import QuantizedRows

Result = TypeVar("Result", bound=Tensor | QuantizedRows | None)


def without_gradient(op: str, result: Result, *inputs: Tensor | None) -> Result:
    """Return the result of `op`, linked to any input that needs a gradient by a step that fails."""
    if not torch.is_grad_enabled():
        return result
    sources = _needing_gradient(inputs)
    if not sources or result is None:
        return result
    if isinstance(result, QuantizedRows):
        values, scales = (without_gradient(op, part, *sources) for part in result)
        return QuantizedRows(values, scales)  # type: ignore[return-value]
    assert isinstance(result, Tensor)
    if not result.is_floating_point():
        return result
    return torch.ops.lown.without_gradient(result, sources, op)


def refuse_gradient(op: str, *arguments: object) -> None:
    """Raise at once if an argument needs a gradient, for a call that has no result to link."""
    if torch.is_grad_enabled() and _needing_gradient(arguments):
        raise _no_gradient(op)


def refusing_gradient(op: str, run: Callable) -> Callable:
    """Return `run` for `torch.ops.lown`, where torch would only warn of a missing gradient."""

    def checked_run(*arguments: object) -> Any:
        refuse_gradient(f"torch.ops.lown.{op}", *arguments)
        return run(*arguments)

    return checked_run


def _needing_gradient(arguments: tuple) -> list[Tensor]:
    return [each for each in arguments if isinstance(each, Tensor) and each.requires_grad]


def _no_gradient(op: str) -> RuntimeError:
    return RuntimeError(
        f"{op} computes no gradient, and one of its inputs needs one. Detach that input, or make "
        "the call under torch.no_grad()"
    )


def _copy(result: Tensor, sources: list[Tensor], op: str) -> Tensor:
    return result.clone()  # a registered op may return no input


def _keep_sources(ctx: Any, inputs: tuple, output: Tensor) -> None:
    _, sources, ctx.op = inputs
    ctx.sources = [(source.shape, source.dtype) for source in sources]


def _backward(ctx: Any, gradient: Tensor) -> tuple:
    # A compiler traces this along with the forward pass, so only a second op can raise later.
    zero = torch.ops.lown.require_zero_gradient(gradient, ctx.op)
    return None, [zero.to(dtype).expand(shape) for shape, dtype in ctx.sources], None


def _require_zero(gradient: Tensor, op: str) -> Tensor:
    # A compiled function sends zeros back through each output that the loss does not use.
    if gradient.float().any():
        raise _no_gradient(op)
    return _zero(gradient, op)


def _zero(gradient: Tensor, op: str) -> Tensor:
    return gradient.new_zeros((), dtype=torch.float32)


library.define("without_gradient(Tensor result, Tensor[] sources, str op) -> Tensor")
library.impl("without_gradient", _copy, "CompositeExplicitAutograd")
torch.library.register_fake("lown::without_gradient", _copy, lib=library)
torch.library.register_autograd(
    "lown::without_gradient", _backward, setup_context=_keep_sources, lib=library
)
library.define("require_zero_gradient(Tensor gradient, str op) -> Tensor")
library.impl("require_zero_gradient", _require_zero, "CompositeExplicitAutograd")
torch.library.register_fake("lown::require_zero_gradient", _zero, lib=library)
