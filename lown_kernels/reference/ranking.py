"""The definitions of `select_top` and `select_confident`, and the order that selections share."""

import torch
from torch import Tensor

from lown_kernels.rules import GUESS, LOGARITHMS, Rules


def select_top(
    confidence: Tensor, candidates: Tensor, k: Tensor | int, rule: Rules | None, scale: int
) -> Tensor:
    """Return each row's first `k` candidates, or its sure ones if those are more."""
    rank = by_confidence(confidence.contiguous(), candidates.contiguous()).argsort(1)
    is_chosen = rank < column(k, rank, torch.int64)
    if rule is not None:
        is_chosen |= is_on(rule, rank) & is_sure(confidence, candidates, rank, rule, scale)
    return is_chosen & candidates


def column(option: Tensor | float, like: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a per-row option as [batch, 1]."""
    if isinstance(option, Tensor):
        return option[:, None]
    return torch.full((len(like), 1), option, dtype=dtype, device=like.device)


def by_confidence(confidence: Tensor, candidates: Tensor) -> Tensor:
    """Return the candidates by falling confidence with NaN last, and then the other positions."""
    missing = confidence.isnan()
    # A stable sort keeps the lower position first among equals.
    order = (-confidence).masked_fill(missing, 0).argsort(dim=1, stable=True)
    return stable_groups(order, 2 * ~candidates + missing)


def stable_groups(order: Tensor, group: Tensor) -> Tensor:
    """Return `order` regrouped by ascending `group`, keeping the order within each."""
    return order.gather(1, group.gather(1, order).argsort(dim=1, stable=True))


def _rule_columns(rule: Rules, like: Tensor) -> list[Tensor]:
    """Return the factors and the thresholds, each as [batch, 1]."""
    parts = rule.unbind(1) if isinstance(rule, Tensor) else rule
    return [column(part, like, torch.float32) for part in parts]


def is_on(rule: Rules, like: Tensor) -> Tensor:
    factor, threshold = _rule_columns(rule, like)
    return (factor > 0) | (threshold > 0)


def is_sure(
    confidence: Tensor, candidates: Tensor, rank: Tensor, rule: Rules, scale: int
) -> Tensor:
    """Return whether each position is a candidate that meets the rule at its rank."""
    factor, threshold = _rule_columns(rule, rank)
    values = confidence.float().to(widest_float(confidence.device))
    are_logarithms = torch.full_like(candidates[:, :1], scale == LOGARITHMS)
    if scale == GUESS:
        are_logarithms = ~(candidates & (values > 0)).any(1, keepdim=True)
    probability = torch.where(are_logarithms, values.exp(), values)
    doubt = torch.where(are_logarithms, -values.expm1(), 1 - values).float()
    n = rank + 1
    within_factor = (factor <= 0) | ((n + 1) * doubt <= factor)
    within_threshold = (threshold <= 0) | (probability >= threshold)
    return candidates & within_factor & within_threshold


def widest_float(device: torch.device) -> torch.dtype:
    """Return float64 where a device is sure to have it. Apple's GPUs and some others do not."""
    return torch.float64 if device.type in ("cpu", "cuda") else torch.float32
