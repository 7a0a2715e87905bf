"""The definition of `certify_and_select`."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from lown_kernels.reference.ranking import by_confidence, column, is_on, is_sure, stable_groups
from lown_kernels.rules import Rules


def certify_and_select(
    tensors: Sequence[Tensor],
    options: Sequence[Tensor | int],
    accept: Rules | None,
    parallel: Rules | None,
    scale: int,
    return_order: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Return the fields of a `Decision`, by the four phases of the rule."""
    text, anchor, confidence, response, candidates = (tensor.contiguous() for tensor in tensors)
    length = text.shape[1]
    k, fresh, whole_prefix, disagreement_first, also_top, repeatable, take_last = (
        column(option, text, torch.int64) for option in options
    )
    count = candidates.sum(1, keepdim=True)
    need = torch.minimum(k.clamp(min=1), count)

    # 1. Compare the TEXT-ONLY tokens with the anchor's.
    disagrees = text != anchor

    # 2. Order the candidates by the anchor's confidence.
    order = by_confidence(confidence, candidates)
    rank = order.argsort(1)

    # 3. Certify every candidate that comes before the first to fail.
    fails = disagrees | (anchor < 0) | ~candidates
    for shift in (-1, 1):
        is_earlier = _shifted(rank, shift, length) < rank
        written, unwritten = _shifted(anchor, shift, -1), _shifted(response, shift, -1)
        neighbour = torch.where(is_earlier, written, unwritten)
        fails |= (neighbour == anchor) & (anchor != repeatable)
    certified = (~fails).gather(1, order).cumprod(1).sum(1, keepdim=True)

    # 4. Select, both as a fresh row would and as any other would.
    accepted = certified
    if accept is not None:
        sure = is_sure(confidence, candidates, rank, accept, scale)
        accepted = torch.maximum(need, (sure & (rank < certified)).sum(1, keepdim=True))
    if parallel is not None:
        sure = is_on(parallel, rank) & is_sure(confidence, candidates, rank, parallel, scale)
        also_top = torch.maximum(also_top, sure.sum(1, keepdim=True))
    also_top = torch.where(take_last.bool() & (also_top.clamp(min=0) == count - 1), count, also_top)
    promoted = candidates & disagrees & disagreement_first.bool()
    fresh_rank = stable_groups(order, (~promoted).long()).argsort(1)
    when_fresh = (fresh_rank < need) | (candidates & (rank < also_top))
    when_stale = (certified >= need) & (rank < torch.where(whole_prefix.bool(), accepted, need))
    in_order = torch.arange(length, device=text.device) < count
    return (
        torch.where(fresh.bool(), when_fresh, when_stale),
        (~fresh.bool() & (certified < need))[:, 0],
        certified[:, 0].int(),
        torch.where(in_order, order, -1) if return_order else None,
    )


def _shifted(rows: Tensor, shift: int, outside: int) -> Tensor:
    """Return each position's neighbour at `shift`."""
    return pad(rows, (1, 1), value=outside)[:, 1 + shift : 1 + shift + rows.shape[1]]
