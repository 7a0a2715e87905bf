"""The definition of `predict`."""

import math

import torch
from torch import Tensor

from lown_kernels.reference.noise import gumbel

# Terms are summed times e^44, so that ones below float32's range still add up.
_SHIFT = 44.0


def ban_mask(banned: Tensor, vocab: int) -> Tensor:
    """Return bool [vocab], true at the banned ids. Ids outside it land on a spare entry."""
    slots = torch.where((banned >= 0) & (banned < vocab), banned, vocab).long()
    is_banned = torch.zeros(vocab + 1, dtype=torch.bool, device=banned.device)
    return is_banned.index_fill_(0, slots, True)[:vocab]


def predict(
    logits: Tensor,
    banned: Tensor | None,
    temperature: Tensor | float,
    seed: Tensor | int,
    offset: Tensor | int | None,
    score: str | None,
) -> tuple[Tensor, Tensor | None]:
    """Return the tokens and scores of [rows, vocab] logits. An option is a number or [rows]."""
    rows, vocab = logits.shape
    device = logits.device

    def column(option: Tensor | float, dtype: torch.dtype) -> Tensor:
        if isinstance(option, Tensor):
            return option.to(dtype)[:, None]
        return torch.full((rows, 1), option, dtype=dtype, device=device)

    logits = logits.float()
    if banned is not None:
        logits = logits.masked_fill(ban_mask(banned, vocab), -math.inf)
    ranked = logits.masked_fill(logits.isnan(), -math.inf)
    tokens = argmax = ranked.argmax(1, keepdim=True)
    if isinstance(temperature, Tensor) or temperature > 0:
        offset = torch.arange(rows, device=device) if offset is None else offset
        noise = gumbel(column(seed, torch.int64), column(offset, torch.int64), vocab)
        scale = column(temperature, torch.float32)
        tokens = torch.where(scale > 0, ranked + scale * noise, ranked).argmax(1, keepdim=True)
    if score is None:
        return tokens[:, 0], None
    return tokens[:, 0], _score(score, logits, argmax, tokens)[:, 0]


def _score(score: str, logits: Tensor, argmax: Tensor, tokens: Tensor) -> Tensor:
    """Return each row's score. The top token's term, 1, is kept apart: it would swamp the rest."""
    below_max = logits - logits.gather(1, argmax)
    terms = (below_max + _SHIFT).exp_().scatter_(1, argmax, 0.0)
    # A top logit that is not finite has left NaN in its own place.
    others = terms.sum(1, keepdim=True) * math.exp(-_SHIFT) + below_max.gather(1, argmax)
    log_sum = torch.log1p(others)
    if score == "probability":
        return below_max.gather(1, tokens) - log_sum
    if score == "entropy":
        weighted = torch.where(terms > 0, terms * below_max, 0).sum(1, keepdim=True)
        return weighted * math.exp(-_SHIFT) / (1 + others) - log_sum
    second = below_max.scatter_(1, argmax, -math.inf).amax(1, keepdim=True)
    lead = -torch.expm1(second)
    if score == "margin":
        return lead / (1 + others)
    return torch.where(lead < 0.5, lead.log(), torch.log1p(-second.exp())) - log_sum
