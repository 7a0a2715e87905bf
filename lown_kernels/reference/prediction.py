"""The definition of `predict`."""

import math

import torch
from torch import Tensor

from lown_kernels.reference.noise import gumbel
from lown_kernels.scores import TEMPERATURE_RANGE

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
    top_k: Tensor | int | None = None,
    top_p: Tensor | float | None = None,
    tempered: bool = False,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Return the tokens, scores and argmax of [rows, vocab] logits.

    An option is a number or [rows].
    """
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
    if top_k is not None:
        k = column(top_k, torch.int64)
        is_cut = (k > 0) & (ranked < _floor(ranked, torch.ones_like(ranked), k))
        ranked = ranked.masked_fill(is_cut, -math.inf)
    scale: Tensor | float = 1.0
    scored = ranked
    if isinstance(temperature, Tensor) or temperature > 0:
        temperatures = column(temperature, torch.float32)
        is_sampled = temperatures > 0
        inverse = torch.where(is_sampled, 1 / temperatures.clamp(*TEMPERATURE_RANGE), 1.0)
        if top_p is not None:
            ranked = _keep_nucleus(ranked, inverse, column(top_p, torch.float32), is_sampled)
        offset = torch.arange(rows, device=device) if offset is None else offset
        noise = gumbel(column(seed, torch.int64), column(offset, torch.int64), vocab)
        noisy = torch.where(is_sampled, ranked + temperatures * noise, ranked)
        tokens = noisy.argmax(1, keepdim=True)
        if tempered:
            scored, scale = ranked, inverse
    if score is None:
        return tokens[:, 0], None, argmax[:, 0]
    scored = torch.where(logits.isnan(), logits, scored)
    below_max = (scored - scored.gather(1, argmax)) * scale
    return tokens[:, 0], _score(score, below_max, argmax, tokens)[:, 0], argmax[:, 0]


def _keep_nucleus(logits: Tensor, scale: Tensor, top_p: Tensor, is_sampled: Tensor) -> Tensor:
    """Keep the fewest top logits whose tempered probabilities sum to `top_p`, and their ties."""
    weights = ((logits - logits.amax(1, keepdim=True)) * scale).exp()
    # The top token, whose weight is 1, always stays.
    target = (top_p * weights.sum(1, keepdim=True)).clamp(min=1)
    is_cut = is_sampled & (top_p < 1) & (logits < _floor(logits, weights, target))
    return logits.masked_fill(is_cut, -math.inf)


def _floor(logits: Tensor, weights: Tensor, target: Tensor) -> Tensor:
    """Return each row's largest logit at which the weights, summed from the top, reach `target`.

    It is found a bit at a time. If they never reach it, it is NaN, which no logit is below.
    """

    def as_float(ordinal: Tensor) -> Tensor:
        return torch.where(ordinal < 0, ordinal ^ 0x7FFFFFFF, ordinal).int().view(torch.float32)

    ordinal = torch.full_like(target, -(2**31), dtype=torch.int64)
    for bit in reversed(range(32)):
        higher = ordinal + 2**bit
        weight = torch.where(logits >= as_float(higher), weights, 0).sum(1, keepdim=True)
        ordinal = torch.where(weight >= target, higher, ordinal)
    return as_float(ordinal)


def _score(score: str, below_max: Tensor, argmax: Tensor, tokens: Tensor) -> Tensor:
    """Return each row's score. The top token's term, 1, is kept apart: it would swamp the rest."""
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
