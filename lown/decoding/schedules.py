"""How many positions each step of a block unmasks."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from lown.errors import check_integer, check_number, split_spec

CURVES = ("shift", "cosine", "logit_normal", "linear")  # LaViDa's


@dataclass(frozen=True)
class Schedule:
    """A named rule, or the kind "listed" with the caller's own counts."""

    kind: str = "uniform"
    shift: float = 3.0
    listed: tuple[int, ...] = ()

    @classmethod
    def parse(cls, spec: object) -> "Schedule":
        if spec is None:
            return cls()
        if hasattr(spec, "tolist"):
            spec = spec.tolist()
        if isinstance(spec, (list, tuple)):
            listed = tuple(check_integer("each count in schedule", count, 0) for count in spec)
            if not listed:
                raise ValueError("a listed schedule needs at least one count")
            return cls("listed", listed=listed)
        kind, shift = split_spec("schedule", spec, ("uniform", *CURVES, "dream"))
        if shift is None:
            return cls(kind)
        if kind != "shift":
            raise ValueError(f"schedule {kind!r} takes no number")
        return cls(kind, check_number("the schedule's shift", shift, 1e6))

    def counts_by_block(self, masks: Sequence[int], steps: int) -> list[list[int]]:
        """Return how many positions each step unmasks, for each block.

        `masks` holds each block's number of masks, and the blocks share `steps` equally.
        """
        if self.kind == "listed":
            return self._listed_by_block(masks)
        by_masks = {n: self.counts(n, steps // len(masks)) if n else [] for n in set(masks)}
        return [by_masks[n] for n in masks]

    def listed_steps(self, masks: Sequence[int]) -> int:
        """Return the number of steps of a list, which covers the response or else each block."""
        return len(self.listed) * (1 if sum(self.listed) == sum(masks) else len(masks))

    def _listed_by_block(self, masks: Sequence[int]) -> list[list[int]]:
        positive = [count for count in self.listed if count]
        total = sum(positive)
        if all(n == total for n in masks):
            return [positive] * len(masks)
        if total != sum(masks):
            raise ValueError(
                f"the schedule's counts sum to {total}, but the response has {sum(masks)} masks: "
                "they must sum to that, or to the masks of each block"
            )
        remaining = iter(positive)
        blocks = []
        for block, masks_left in enumerate(masks):
            counts = []
            while masks_left > 0:
                counts.append(next(remaining))
                masks_left -= counts[-1]
            if masks_left < 0:
                raise ValueError(f"a step of the schedule crosses the end of block {block}")
            blocks.append(counts)
        return blocks

    def counts(self, masks: int, steps: int) -> list[int]:
        """Return at most `steps` positive counts that sum to `masks`."""
        if self.kind == "dream":
            return _dream_counts(masks, steps)
        steps = min(steps, masks)
        if self.kind == "uniform":
            return [masks // steps + (step < masks % steps) for step in range(steps)]
        marks = (self._curve(steps).nan_to_num(1.0).clamp(0, 1) * masks).long()
        counts = marks.diff().clamp(min=1).tolist()
        # Raising each count to 1 may have added too many, which the larger counts give back.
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
        """Return LaViDa's curve at each step, in float32 as it does: float64 gives other counts."""
        # These are torch.linspace's values, spelled out since its rounding varies by processor.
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


def _dream_counts(masks: int, steps: int) -> list[int]:
    """Return the counts of Dream's schedule.

    Its time falls evenly from 1 to 0.001. A step from time t to time s unmasks the share
    1 - s / t of the masks that are left.
    """
    counts = []
    step = 0
    while masks > 1:
        # Skip to the first step whose count is not 0: there may be very many.
        step = max(step, -(-1000 * steps // 999) - masks)
        if step >= steps - 1:
            break
        counts.append(999 * masks // (1000 * steps - 999 * step))
        masks -= counts[-1]
        step += 1
    return [*counts, masks] if masks else counts
