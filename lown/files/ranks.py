"""The processes that torchrun started, or the only one."""

import os
from datetime import timedelta
from typing import Any

import torch.distributed as dist

# A process that finishes early waits for the slowest, which may be hours behind.
_PATIENCE = timedelta(days=7)


def _rank_and_size() -> tuple[int, int]:
    """A cluster may set one of the two variables for a lone process, so it takes both."""
    rank, size = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
    if not rank or not size or int(size) <= 1:
        return 0, 1
    return int(rank), int(size)


def is_first_process() -> bool:
    return _rank_and_size()[0] == 0


class Ranks:
    """This process's place among those that share a run, and the messages between them."""

    def __init__(self) -> None:
        self.rank, self.size = _rank_and_size()
        self.is_first = self.rank == 0
        self.is_first_on_machine = self.is_first or os.environ.get("LOCAL_RANK", "0") == "0"
        if self.size > 1:
            if not dist.is_initialized():
                dist.init_process_group("gloo", timeout=_PATIENCE)
            self._group: Any = dist.new_group(backend="gloo", timeout=_PATIENCE)

    def gather(self, value: Any) -> list[Any]:
        """Every process's value on the first, and an empty list on the others."""
        if self.size == 1:
            return [value]
        values = [None] * self.size if self.is_first else None
        dist.gather_object(value, values, dst=0, group=self._group)
        return values or []

    def broadcast(self, value: Any) -> Any:
        """The first process's value."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, src=0, group=self._group)
        return box[0]
