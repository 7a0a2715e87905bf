"""Fast-dLLM's parallel decoding (arXiv:2505.22618): how many confident positions a step takes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lown.errors import check_number, split_spec


@dataclass(frozen=True)
class Parallel:
    """A rule of the option `parallel` or `accept`. One of the two is set; 0 is off."""

    factor: float = 0.0
    threshold: float = 0.0

    @classmethod
    def parse(cls, spec: object, option: str = "parallel") -> "Parallel | None":
        if spec is None:
            return None
        kind, number = split_spec(option, spec, ("factor", "threshold"))
        if kind == "factor":
            return cls(factor=check_number(f"F in {option} 'factor:F'", number, 1e6))
        return cls(threshold=check_number(f"T in {option} 'threshold:T'", number, 1))


def parallel_counts(
    log_confidence: Tensor, candidates: Tensor, factor: Tensor, threshold: Tensor, masks: Tensor
) -> Tensor:
    """Each row's count, on the device; 0 where both rules are off.

    `factor`, `threshold` and `masks` (how many the whole response still has) are [batch].
    """
    falling = log_confidence.masked_fill(~candidates, -torch.inf).sort(descending=True).values
    is_candidate = falling > -torch.inf
    n = torch.arange(1, falling.shape[1] + 1, device=falling.device)
    within_factor = (n + 1) * -torch.expm1(falling) <= factor[:, None]
    by_factor = (within_factor & is_candidate).sum(1).clamp(min=1)
    # LLaDA-V's own code never leaves the response's last mask for a step of its own.
    by_factor += (by_factor == masks - 1) & (candidates.sum(1) == masks)
    by_threshold = (falling >= threshold.log()[:, None]).sum(1).clamp(min=1)
    return by_factor * (factor > 0) + by_threshold * (threshold > 0)
