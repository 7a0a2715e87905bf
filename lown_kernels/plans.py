"""Launch plans: a call with the signature of an earlier one repeats its launches, with no checks.

On a GPU a small op is nearly all host time, and most of that goes to checking its arguments and
finding its builds. Both depend only on the signature.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

_MOST_PLANS = 256
_PLAIN_TYPES = frozenset({int, float, bool, str, type(None)})


class Launched(NamedTuple):
    """A launch that has been made, and that `run(*arguments, stream=...)` makes again."""

    run: Callable[..., None]
    arguments: tuple


@dataclass(frozen=True)
class Plan:
    """The launches of one call, with the places of the tensors that change from call to call."""

    device: torch.device
    current_stream: Callable[[int], int]
    # Each new tensor's shape, strides and dtype. torch reads plain tuples faster than a `Size`.
    allocations: list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype] | None]
    # Each launch, with its tensors' places. An index counts the call's arguments, then allocations.
    launches: list[tuple[Callable[..., None], list, list[tuple[int, int]]]]

    def run(self, arguments: tuple) -> list[Any]:
        """Launch on new arguments, and return the tensors that were allocated."""
        device = self.device
        allocated = [
            each and torch.empty_strided(each[0], each[1], dtype=each[2], device=device)
            for each in self.allocations
        ]
        tensors = (*arguments, *allocated)
        stream = self.current_stream(device.index)
        for run, template, places in self.launches:
            filled = template.copy()
            for place, index in places:
                filled[place] = tensors[index]
            run(*filled, stream=stream)
        return allocated


class Plans:
    """One op's plans, by the signature of a call."""

    def __init__(self) -> None:
        self._plans: dict[tuple, Plan] = {}

    def find(self, arguments: tuple) -> Plan | None:
        first = arguments[0]
        if not self._plans or type(first) is not Tensor or not first.is_cuda:
            return None
        plan = self._plans.get(_signature(arguments))
        return plan if plan and plan.device.index == torch.cuda.current_device() else None

    def keep(
        self,
        arguments: tuple,
        allocated: Sequence[Tensor | None],
        launches: Sequence[Launched],
        current_stream: Callable[[int], int],
    ) -> None:
        """Remember a call that has passed its checks, and has made only these launches."""
        signature = _signature(arguments)
        if signature and (plan := _make_plan(arguments, allocated, launches, current_stream)):
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            self._plans[signature] = plan


def _signature(arguments: tuple) -> tuple:
    """Return all that checks and builds depend on, or nothing for an unusual argument."""
    signature: list = []
    for each in arguments:
        kind = type(each)
        if kind in _PLAIN_TYPES:
            signature += (kind, each)
        elif kind is Tensor and each.layout is torch.strided and not each.is_nested:
            signature += (each.shape, each.stride(), each.dtype, each.device)
            signature += (each.data_ptr() % 16, each.is_neg())
        else:
            return ()
    return tuple(signature)


def _make_plan(
    arguments: tuple,
    allocated: Sequence[Tensor | None],
    launches: Sequence[Launched],
    current_stream: Callable[[int], int],
) -> Plan | None:
    """Return `None` unless each launched tensor starts where exactly one of the call's does."""
    indices: dict[tuple, list[int]] = {}
    for index, each in enumerate((*arguments, *allocated)):
        if isinstance(each, Tensor):
            indices.setdefault((each.data_ptr(), each.dtype), []).append(index)

    planned = []
    for run, launched_arguments in launches:
        template, places = list(launched_arguments), []
        for place, each in enumerate(launched_arguments):
            if isinstance(each, Tensor):
                sources = indices.get((each.data_ptr(), each.dtype), [])
                if len(sources) != 1:
                    return None
                template[place] = None
                places.append((place, sources[0]))
        planned.append((run, template, places))
    allocations = [
        None if each is None else (tuple(each.shape), each.stride(), each.dtype)
        for each in allocated
    ]
    return Plan(arguments[0].device, current_stream, allocations, planned)
