"""What a decoder would run in place of each op.

An *eager* baseline is the fastest plain PyTorch that we know for the job. A *recipe* follows the
method of the published decoders. Each returns what its op does, so that the two can be compared.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad


def predict_eager(logits: Tensor) -> tuple[Tensor, Tensor]:
    logits = logits.float()
    row_max, tokens = logits.max(-1)
    row_sum = (logits - row_max[:, None]).exp_().sum(-1)
    return tokens, -row_sum.log()


def predict_recipe(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Take a whole softmax in float64, and keep one entry of each row."""
    tokens = logits.argmax(-1)
    probabilities = logits.double().softmax(-1)
    return tokens, probabilities.gather(1, tokens[:, None])[:, 0].log()


def margin_eager(logits: Tensor) -> tuple[Tensor, Tensor]:
    top_two, tokens = logits.softmax(-1, dtype=torch.float32).topk(2)
    return tokens[:, 0], top_two[:, 0] - top_two[:, 1]


def margin_recipe(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Sort a whole softmax, as Dream's decoder does."""
    falling, tokens = logits.softmax(-1).sort(descending=True)
    return tokens[:, 0], falling[:, 0] - falling[:, 1]


def entropy_eager(logits: Tensor) -> tuple[Tensor, Tensor]:
    log_probabilities = logits.log_softmax(-1, dtype=torch.float32)
    return logits.argmax(-1), (log_probabilities.exp() * log_probabilities).sum(-1)


def entropy_recipe(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Take the logarithm of a whole softmax, as Dream's decoder does."""
    probabilities = logits.softmax(-1)
    return probabilities.argmax(-1), (probabilities * (probabilities + 1e-10).log()).sum(-1)


def sample_eager(logits: Tensor, top_k: int | None, top_p: float | None) -> tuple[Tensor, Tensor]:
    """Return a sample and the negative entropy. One uniform number a row beats `multinomial`."""
    tokens = None
    if top_k is not None:
        logits, tokens = logits.topk(top_k)
    elif top_p is not None:
        logits, tokens = logits.sort(descending=True)
    log_probabilities = logits.log_softmax(-1)
    probabilities = log_probabilities.exp()
    sums = probabilities.cumsum(-1)
    mass = sums[:, -1:]
    if top_p is not None:
        mass = sums.gather(1, torch.searchsorted(sums, top_p * mass))
    places = torch.searchsorted(sums, mass * torch.rand_like(mass))
    chosen = places if tokens is None else tokens.gather(1, places)
    return chosen[:, 0], (probabilities * log_probabilities).sum(-1)


def select_top_eager(confidence: Tensor, candidates: Tensor, k: int) -> Tensor:
    top = confidence.masked_fill(~candidates, -torch.inf).topk(k).indices
    return torch.zeros_like(candidates).scatter_(1, top, True) & candidates


def select_top_recipe(confidence: Tensor, candidates: Tensor, k: int) -> Tensor:
    """Take one `topk` for each row, as LLaDA's decoder does."""
    unmask = torch.zeros_like(candidates)
    for row, scores in enumerate(confidence.masked_fill(~candidates, -torch.inf)):
        unmask[row].index_fill_(0, scores.topk(k).indices, True)
    return unmask & candidates


def select_confident_eager(probabilities: Tensor, candidates: Tensor, factor: float) -> Tensor:
    falling, order = probabilities.masked_fill(~candidates, -torch.inf).sort(descending=True)
    counts = torch.arange(1, order.shape[1] + 1, device=order.device)
    is_taken = ((counts + 1) * (1 - falling) <= factor) | (counts == 1)
    return torch.zeros_like(candidates).scatter_(1, order, is_taken) & candidates


def select_confident_recipe(probabilities: Tensor, candidates: Tensor, factor: float) -> Tensor:
    """Sort each row and test one entry at a time on the host, as Fast-dLLM's decoder does."""
    unmask = torch.zeros_like(candidates)
    for row, scores in enumerate(probabilities.masked_fill(~candidates, -torch.inf)):
        falling, order = scores.sort(descending=True)
        count = 1
        while count < len(falling) and (count + 2) * (1 - falling[count]) <= factor:
            count += 1
        unmask[row, order[:count]] = True
    return unmask & candidates


def entropy_bound_eager(entropy: Tensor, candidates: Tensor, bound: float) -> Tensor:
    rising, order = entropy.masked_fill(~candidates, torch.inf).sort()
    sum_before = rising.cumsum(1) - rising
    return torch.zeros_like(candidates).scatter_(1, order, sum_before <= bound)


def certify_eager(
    text: Tensor,
    anchor: Tensor,
    log_confidence: Tensor,
    response: Tensor,
    candidates: Tensor,
    k: int,
    fresh: Tensor,
    factor: float,
) -> tuple[Tensor, Tensor]:
    """Take LOWN's step for a whole batch with one sort, accepting by the factor rule."""
    length = text.shape[1]
    scores = log_confidence.masked_fill(~candidates, -torch.inf)
    order = scores.argsort(descending=True, stable=True)
    positions = torch.arange(length, device=order.device).expand_as(order)
    rank = torch.empty_like(order).scatter_(1, order, positions)

    # A neighbour that comes earlier in the order has been written by the time of the test.
    left = torch.where(rank[:, :-1] < rank[:, 1:], anchor[:, :-1], response[:, :-1])
    right = torch.where(rank[:, 1:] < rank[:, :-1], anchor[:, 1:], response[:, 1:])
    repeats = pad(left == anchor[:, 1:], (1, 0)) | pad(right == anchor[:, :-1], (0, 1))
    agrees = text == anchor
    passes = candidates & agrees & ~repeats
    certified = passes.gather(1, order).cumprod(1).sum(1, keepdim=True)
    is_enough = certified >= candidates.sum(1, keepdim=True).clamp(max=k)
    is_sure = (rank + 2) * -log_confidence.expm1() <= factor
    when_stale = (rank < certified) & is_enough & (is_sure | (rank < k))

    disagreements_first = (rank + agrees * length).masked_fill(~candidates, 2 * length)
    top = disagreements_first.topk(k, largest=False).indices
    when_fresh = torch.zeros_like(candidates).scatter_(1, top, True) & candidates
    return torch.where(fresh[:, None], when_fresh, when_stale), ~fresh & ~is_enough[:, 0]


def certify_recipe(
    text: Tensor,
    anchor: Tensor,
    log_confidence: Tensor,
    response: Tensor,
    candidates: Tensor,
    k: int,
    fresh: Tensor,
    factor: float,
) -> tuple[Tensor, Tensor]:
    """Read every row to the host, and walk its candidates one at a time, as the paper does."""
    tensors = (text, anchor, log_confidence, response, candidates, fresh)
    unmask = torch.zeros(candidates.shape, dtype=torch.bool)
    needs_full = torch.zeros(fresh.shape, dtype=torch.bool)
    for row, lists in enumerate(zip(*(tensor.tolist() for tensor in tensors), strict=True)):
        chosen = _walk(k, factor, *lists)
        unmask[row, chosen] = True
        needs_full[row] = not chosen
    return unmask, needs_full


def _walk(
    k: int,
    factor: float,
    text: list[int],
    anchor: list[int],
    log_confidence: list[float],
    response: list[int],
    candidates: list[bool],
    fresh: bool,
) -> list[int]:
    """Return the positions that one row unmasks."""
    order = [position for position, is_candidate in enumerate(candidates) if is_candidate]
    order.sort(key=lambda position: -log_confidence[position])
    if fresh:
        return sorted(order, key=lambda position: text[position] == anchor[position])[:k]
    certified = []
    for position in order:
        neighbours = response[max(position - 1, 0) : position + 2]
        if text[position] != anchor[position] or anchor[position] in neighbours:
            break
        response[position] = anchor[position]
        certified.append(position)
    if len(certified) < min(k, len(order)):
        return []
    doubts = [-math.expm1(log_confidence[position]) for position in certified]
    num_sure = sum((n + 1) * doubt <= factor for n, doubt in enumerate(doubts, 1))
    return certified[: max(num_sure, k)]


def add_rms_norm_recipe(
    hidden: Tensor, update: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Take the norm one step at a time in float32, as Llama-style models do."""
    residual = hidden + update
    wide = residual.float()
    normed = wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt()
    return residual, weight * normed.to(residual.dtype)


def rotate_recipe(heads: Tensor, rotary: Tensor, kv_heads: int) -> tuple[Tensor, Tensor]:
    """Rotate the queries and then the keys by swapping their halves, as Llama-style models do."""
    cos, signed_sin = rotary.unbind(-3)

    def rotated(plain: Tensor) -> Tensor:
        first, second = plain.chunk(2, -1)
        return plain * cos + torch.cat([second, first], -1) * signed_sin

    return rotated(heads[:, : -2 * kv_heads]), rotated(heads[:, -2 * kv_heads : -kv_heads])


def w8a8_eager(
    values: Tensor, scales: Tensor, weight_values: Tensor, weight_scales: Tensor, dtype: torch.dtype
) -> Tensor:
    sums = torch._int_mm(values, weight_values.T)
    return (sums * scales[:, None] * weight_scales).to(dtype)
