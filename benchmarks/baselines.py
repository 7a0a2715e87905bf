"""What a decoder would use in place of the two ops."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def sorted_select(
    text: Tensor,
    anchor: Tensor,
    confidence: Tensor,
    response: Tensor,
    candidates: Tensor,
    k: int,
    fresh: Tensor,
) -> tuple[Tensor, Tensor]:
    """LOWN's step in vectorised PyTorch, with one sort and none of the op's options."""
    order = confidence.masked_fill(~candidates, -torch.inf).argsort(
        dim=1, descending=True, stable=True
    )
    rank = torch.empty_like(order).scatter_(
        1, order, torch.arange(order.shape[1], device=order.device).expand_as(order)
    )
    left = (
        torch.where(rank[:, :-1] < rank[:, 1:], anchor[:, :-1], response[:, :-1]) == anchor[:, 1:]
    )
    right = (
        torch.where(rank[:, 1:] < rank[:, :-1], anchor[:, 1:], response[:, 1:]) == anchor[:, :-1]
    )
    agrees = text == anchor
    passes = candidates & agrees & ~(pad(left, (1, 0)) | pad(right, (0, 1)))
    certified = passes.gather(1, order).cumprod(1).sum(1, keepdim=True)
    need = candidates.sum(1, keepdim=True).clamp(max=k)
    priority = (rank + agrees * order.shape[1]).masked_fill(~candidates, 2 * order.shape[1])
    top = priority.topk(k, largest=False).indices
    when_fresh = torch.zeros_like(candidates).scatter_(1, top, True) & candidates
    enough = certified >= need
    return torch.where(fresh[:, None], when_fresh, (rank < certified) & enough), ~fresh & ~enough[
        :, 0
    ]


def softmax_in_float64(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The published decoders' recipe."""
    tokens = logits.argmax(-1)
    return tokens, logits.double().softmax(-1).gather(1, tokens[:, None])[:, 0]


def log_softmax_max(logits: Tensor) -> tuple[Tensor, Tensor]:
    scores, tokens = logits.log_softmax(-1, dtype=torch.float32).max(-1)
    return tokens, scores


def max_less_logsumexp(logits: Tensor) -> tuple[Tensor, Tensor]:
    top, tokens = (logits := logits.float()).max(-1)
    return tokens, -(logits - top[:, None]).exp_().sum(-1).log()


def softmax_and_sort(logits: Tensor, score: str) -> tuple[Tensor, Tensor]:
    """Dream's way to these scores: a whole softmax, and for the margin a whole sort of it."""
    probabilities = logits.softmax(-1)
    tokens = probabilities.argmax(-1)
    if score == "margin":
        falling = probabilities.sort(descending=True).values
        return tokens, falling[:, 0] - falling[:, 1]
    return tokens, (probabilities * (probabilities + 1e-10).log()).sum(-1)
