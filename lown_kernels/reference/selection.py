"""The definition of `certify_and_select`."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad


def certify_and_select(
    tensors: Sequence[Tensor], options: Sequence[Tensor | int], return_order: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    text, anchor, confidence, response, candidates = (tensor.contiguous() for tensor in tensors)
    batch, length = text.shape
    k, fresh, whole_prefix, disagreement_first, also_top, repeatable = (
        option[:, None]
        if isinstance(option, Tensor)
        else torch.full((batch, 1), option, device=text.device)
        for option in options
    )
    count = candidates.sum(1, keepdim=True)
    need = torch.minimum(k.clamp(min=1), count)

    # Ascending sorts put NaN last, and stable ones keep the lower position first.
    missing = confidence.isnan()
    order = (-confidence).masked_fill(missing, 0).argsort(dim=1, stable=True)
    order = _stable_groups(order, 2 * ~candidates + missing)
    rank = order.argsort(1)

    disagrees = text != anchor
    fails = disagrees | (anchor < 0) | ~candidates
    for shift in (-1, 1):
        passed = _shifted(rank, shift, length) < rank
        neighbour = torch.where(passed, _shifted(anchor, shift, -1), _shifted(response, shift, -1))
        fails |= (neighbour == anchor) & (anchor != repeatable)
    certified = (~fails).gather(1, order).cumprod(1).sum(1, keepdim=True)

    promoted = candidates & disagrees & disagreement_first.bool()
    fresh_rank = _stable_groups(order, (~promoted).long()).argsort(1)
    when_fresh = (fresh_rank < need) | (candidates & (rank < also_top))
    when_stale = (certified >= need) & (rank < torch.where(whole_prefix.bool(), certified, need))
    in_order = torch.arange(length, device=text.device) < count
    return (
        torch.where(fresh.bool(), when_fresh, when_stale),
        (~fresh.bool() & (certified < need))[:, 0],
        certified[:, 0].int(),
        torch.where(in_order, order, -1) if return_order else None,
    )


def _stable_groups(order: Tensor, group: Tensor) -> Tensor:
    """Regroup `order` by ascending `group`, keeping the order within each."""
    return order.gather(1, group.gather(1, order).argsort(dim=1, stable=True))


def _shifted(rows: Tensor, shift: int, outside: int) -> Tensor:
    """Each position's neighbour at `shift`."""
    return pad(rows, (1, 1), value=outside)[:, 1 + shift : 1 + shift + rows.shape[1]]
