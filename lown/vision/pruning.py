"""Choosing which visual tokens to keep: RedVTP (arXiv:2511.12428), ZOO-Prune (arXiv:2509.24837)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, linear, normalize

from lown.errors import check_number, split_spec

ZOO_DIRECTIONS = 64
ZOO_STEP = 0.01
_ZOO_ELEMENTS_AT_ONCE = 2**19  # larger batches of nudges fall out of a CPU's cache


@dataclass(frozen=True)
class Pruning:
    """A pruner, and the share of the visual tokens that it keeps."""

    method: str
    ratio: float

    @classmethod
    def parse(cls, spec: object) -> "Pruning | None":
        if spec is None:
            return None
        method, ratio = split_spec("prune", spec, ("redvtp", "zoo"))
        ratio = check_number(f"the ratio R in prune '{method}:R'", ratio, 1)
        return cls(method, ratio) if ratio < 1 else None  # keeping all needs no scores

    def kept(self, tokens: int) -> int:
        return max(1, math.floor(self.ratio * tokens))


def most_attended(weights: Tensor, still_masked: Tensor, keep: int) -> Tensor:
    """Return RedVTP's picks, from [response, visual] attention and the masked rows' indices."""
    scores = weights.index_select(0, still_masked).sum(0)
    return scores.argsort(descending=True, stable=True)[:keep]


def zoo_directions(hidden_size: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    shape = (ZOO_DIRECTIONS, hidden_size)
    directions = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
    return normalize(directions, dim=1)


class Sensitivity:
    """ZOO-Prune's score: how far a token's projection moves when its feature is nudged."""

    def __init__(self, first: nn.Linear, second: nn.Linear) -> None:
        self._first = first.weight.float()
        self._bias = first.bias.float()
        # A GPU multiplies 16-bit matrices over ten times as fast as float32 ones.
        self._second = second.weight if second.weight.is_cuda else second.weight.float()
        directions = zoo_directions(self._first.shape[1]).to(self._first.device, non_blocking=True)
        # Both layers are linear, so the first runs once for all nudges, and the second once for
        # each pair of them.
        self._nudges = ZOO_STEP * linear(directions, self._first)[:, None]
        self.flops = 2 * ZOO_DIRECTIONS * self._first.numel()

    def __call__(self, features: Tensor) -> Tensor:
        """Return float32 scores [tiles, patches, 1] for features [tiles, patches, hidden_size]."""
        centre = linear(features.flatten(0, 1).float(), self._first, self._bias)
        total = centre.new_zeros(len(centre))
        for nudges in self._nudges.split(max(_ZOO_ELEMENTS_AT_ONCE // centre.numel(), 1)):
            # The difference needs float32. As a slope it is large enough to round to 16 bits.
            slope = gelu(centre + nudges).sub_(gelu(centre - nudges)).div_(2 * ZOO_STEP)
            moved = linear(slope.to(self._second.dtype), self._second)
            total += torch.linalg.vector_norm(moved, dim=-1, dtype=torch.float32).sum(0)
        self.flops += (
            2 * len(centre) * (self._first.numel() + ZOO_DIRECTIONS * self._second.numel())
        )
        return (total / ZOO_DIRECTIONS).view(*features.shape[:2], 1)


def sensitive_and_diverse(tokens: Tensor, sensitivity: Tensor, keep: int) -> Tensor:
    """Return ZOO-Prune's picks among [n, hidden_size] tokens, with no read from the device."""
    lowest, highest = sensitivity.aminmax()
    weight = torch.where(highest > lowest, (sensitivity - lowest) / (highest - lowest), 1.0)
    unit = normalize(tokens.float(), dim=1)
    picks = [weight.argmax(0, keepdim=True)]
    merit = torch.full_like(weight, torch.inf)
    for _ in range(keep - 1):
        distance = 1 - linear(unit.index_select(0, picks[-1]), unit)[0]
        merit = torch.minimum(merit, weight * distance).index_fill_(0, picks[-1], -torch.inf)
        picks.append(merit.argmax(0, keepdim=True))
    return torch.cat(picks)
