"""The processes that torchrun started, or the only one."""

import os
from datetime import timedelta
from typing import Any

import torch.distributed as dist

# A process that finishes early waits for the slowest, which may be hours behind.
_PATIENCE = timedelta(days=7)


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


class Ranks:
    def __init__(self) -> None:
        self.size = int(os.environ.get("WORLD_SIZE", "1")) if "RANK" in os.environ else 1
        self.rank = int(os.environ["RANK"]) if self.size > 1 else 0
        self.is_first = self.rank == 0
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
