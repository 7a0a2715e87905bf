"""The processes that torchrun started, or the only one."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from lown.errors import INPUT_ERRORS

Value = TypeVar("Value")

# A process that finishes early waits for the slowest, which may be hours behind.
_PATIENCE = timedelta(days=7)


def rank_and_size() -> tuple[int, int]:
    """Return the rank and the number of processes. A lone process may have one variable set."""
    rank, size = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
    if not rank or not size or int(size) <= 1:
        return 0, 1
    return int(rank), int(size)


def is_first_process() -> bool:
    return rank_and_size()[0] == 0


class Ranks:
    """This process's place among those that share a run, and the messages between them.

    With `is_alone` it acts as the only process, and so waits for no other.
    """

    def __init__(self, is_alone: bool = False) -> None:
        self.rank, self.size = (0, 1) if is_alone else rank_and_size()
        self.is_first = self.rank == 0
        self.is_first_on_machine = self.is_first or os.environ.get("LOCAL_RANK", "0") == "0"
        if self.size > 1:
            if not dist.is_initialized():
                dist.init_process_group("gloo", timeout=_PATIENCE)
            self._group: Any = dist.new_group(backend="gloo", timeout=_PATIENCE)

    def gather(self, value: Any) -> list[Any]:
        """Return every process's value on the first, and an empty list on the others."""
        if self.size == 1:
            return [value]
        values = [None] * self.size if self.is_first else None
        dist.gather_object(value, values, dst=0, group=self._group)
        return values or []

    def broadcast(self, value: Any) -> Any:
        """Return the first process's value."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, src=0, group=self._group)
        return box[0]

    def wait_for_all(self) -> None:
        if self.size > 1:
            dist.barrier(group=self._group)

    def run_on_first(self, function: Callable[[], Value]) -> Value:
        """Return what `function` gives on the first process. Its input error is raised on all."""
        outcome = self.broadcast(_outcome_of(function) if self.is_first else None)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def run_on_all(self, function: Callable[[], Value]) -> list[Value]:
        """Return what `function` gives on each process. An input error on any is raised on all."""
        outcomes = self.broadcast(self.gather(_outcome_of(function)))
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes


def _outcome_of(function: Callable[[], Value]) -> Value | Exception:
    try:
        return function()
    except INPUT_ERRORS as error:
        return error
