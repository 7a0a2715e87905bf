"""The definitions of `select_top` and `select_confident`, and the order that selections share."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from lown_kernels.rules import GUESS, LOGARITHMS, Bounds, Rules


def select_top(
    confidence: Tensor,
    candidates: Tensor,
    k: Tensor | int,
    rule: Rules | None,
    scale: int,
    bound: Bounds | None,
) -> Tensor:
    """Return each row's first `k` candidates, or its sure ones if those are more."""
    order = by_confidence(confidence.contiguous(), candidates.contiguous())
    rank = order.argsort(1)
    has_rule = torch.zeros_like(candidates[:, :1])
    meets_rules = candidates
    if rule is not None:
        has_rule = is_on(rule, rank)
        meets_rules = is_sure(confidence, candidates, rank, rule, scale)
    if bound is not None:
        bounds = column(bound, rank, torch.float32)
        is_within = (_entropy_before(confidence, order, rank) <= bounds) & ~confidence.isnan()
        has_rule = has_rule | (bounds > 0)
        meets_rules = meets_rules & torch.where(bounds > 0, is_within, True)
    is_among_first = rank < column(k, rank, torch.int64)
    return candidates & (is_among_first | (has_rule & meets_rules))


def _entropy_before(confidence: Tensor, order: Tensor, rank: Tensor) -> Tensor:
    """Return, for each position, the sum of the entropies that come before it in the order."""
    entropy = (-confidence.float()).clamp(min=0).to(widest_float(confidence.device))
    running_sum = pad(entropy.gather(1, order), (1, 0)).cumsum(1)
    return running_sum.gather(1, rank)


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
