"""How many positions each step of a block unmasks."""

import itertools
import math
from dataclasses import dataclass

import torch

from lown.errors import check_number, split_spec


@dataclass(frozen=True)
class Schedule:
    kind: str = "uniform"
    shift: float = 3.0

    @classmethod
    def parse(cls, spec: object) -> "Schedule":
        if spec is None:
            return cls()
        kind, shift = split_spec(
            "schedule", spec, ("uniform", "shift", "cosine", "logit_normal", "linear")
        )
        if shift is None:
            return cls(kind)
        if kind != "shift":
            raise ValueError(f"schedule {kind!r} takes no number")
        return cls(kind, check_number("the schedule's shift", shift, 1e6))

    def counts(self, masks: int, steps: int) -> list[int]:
        """Positive counts that sum to `masks`, in at most `steps` steps."""
        steps = min(steps, masks)
        if self.kind == "uniform":
            return [masks // steps + (step < masks % steps) for step in range(steps)]
        marks = (self._curve(steps).nan_to_num(1.0).clamp(0, 1) * masks).long()
        counts = marks.diff().clamp(min=1).tolist()
        excess = sum(counts) - masks
        for step in itertools.cycle(range(steps)):
            if excess <= 0:
                break
            if counts[step] > 1:
                counts[step] -= 1
                excess -= 1
        counts[-1] -= excess
        return counts[::-1]

    def _curve(self, steps: int) -> torch.Tensor:
        """LaViDa's curves, in its float32 arithmetic: float64 gives other counts."""
        # torch.linspace's values, spelled out because its rounding depends on the processor.
        gap = torch.tensor(1 / steps, dtype=torch.float32).item()
        points = [
            gap * i if i < (steps + 1) // 2 else 1 - gap * (steps - i) for i in range(steps + 1)
        ]
        t = torch.tensor(points, dtype=torch.float32, device="cpu")
        if self.kind == "shift":
            return self.shift * t / (1 + (self.shift - 1) * t)
        if self.kind == "cosine":
            return 1 - 0.5 * (1 + torch.cos(math.pi * t))
        if self.kind == "logit_normal":
            return 0.5 * (1 + torch.erf(torch.log(t / (1 - t)) / math.sqrt(2)))
        return t
