"""The definition of `predict_constrained`.

A token's cost is how far its logit, with any noise, lies below the best at its position. So the
unconstrained path costs exactly 0, and costs stay small enough for float32.
"""

from collections.abc import Sequence
from math import inf, nan

import torch
from torch import Tensor

from lown_kernels.automaton import END_STATE
from lown_kernels.automaton_batch import AutomatonBatch
from lown_kernels.reference.noise import gumbel
from lown_kernels.reference.prediction import ban_mask, predict


def predict_constrained(
    logits: Tensor,
    response: Tensor,
    automata: AutomatonBatch,
    mask_id: int,
    cells: Tensor,
    max_tokens: Tensor,
    start: Tensor,
    banned: Tensor | None,
    noise: Sequence[Tensor],
) -> tuple[Tensor, Tensor, Tensor]:
    """Take [rows, vocab] logits. `noise` is empty, or each row's temperature, seed and offset."""
    batch, length = response.shape
    vocab, device = logits.shape[1], logits.device
    count, width = automata.distances.shape
    has_automaton = (automata.indices >= 0) & (automata.indices < count)
    indices = automata.indices * has_automaton
    token_classes = automata.token_classes[indices].long()
    is_in_response = (cells >= 0) & (cells < batch * length)
    cells = cells * is_in_response
    owners = cells // length

    # 1. Find each row's best token in each class.
    top_tokens, top_scores = predict(logits, banned, 0.0, 0, None, "probability")[:2]
    assert top_scores is not None
    logits = logits.float()
    noisy = _with_noise(logits, banned, noise)
    row_costs, row_tokens = _best_by_class(noisy, token_classes[owners], width)

    # 2. Lay those out by position. A mask with no logits takes any class, at no cost.
    classes = torch.arange(width, device=device)
    slots = torch.where(is_in_response, cells, batch * length)  # padding lands on a spare one
    costs = logits.new_zeros(batch * length + 1, width).index_copy(0, slots, row_costs)
    choices = classes.repeat(batch * length + 1, 1).index_copy(0, slots, row_tokens)
    is_written = response != mask_id
    written_classes = token_classes.gather(1, response.clamp(0, vocab - 1))
    written_classes.masked_fill_((response < 0) | (response >= vocab), -1)
    written_costs = torch.where(classes == written_classes[..., None], 0.0, inf).float()
    costs = written_costs.where(is_written[..., None], costs[:-1].view(batch, length, width))
    choices = response[..., None].where(is_written[..., None], choices[:-1].view_as(costs))

    # 3. Search.
    path, path_states, has_path = _viterbi(automata, indices, costs, choices, max_tokens, start)

    # 4. Give each row its token, and the model's own probability of that.
    is_on_path = is_in_response & has_automaton[owners] & (cells % length < max_tokens[owners])
    has_failed = is_on_path & ~has_path[owners]
    tokens = torch.where(is_on_path, path.take(cells), noisy.argmax(1)).masked_fill(has_failed, 0)
    chosen_logit, top_logit = logits.gather(1, torch.stack([tokens, top_tokens], 1)).T
    scores = (chosen_logit - top_logit) + top_scores
    scores = scores.masked_fill(is_on_path & is_written.take(cells), 0).masked_fill(has_failed, nan)
    return tokens, scores, torch.where(is_on_path & ~has_failed, path_states.take(cells), END_STATE)


def _with_noise(logits: Tensor, banned: Tensor | None, noise: Sequence[Tensor]) -> Tensor:
    """Return what ranks each row's tokens, in which NaN and banned tokens are -inf."""
    vocab = logits.shape[1]
    ranked = logits.masked_fill(logits.isnan(), -inf)
    if banned is not None:
        ranked = ranked.masked_fill(ban_mask(banned, vocab), -inf)
    if not noise:
        return ranked
    temperature, seed, offset = (option[:, None] for option in noise)
    return torch.where(temperature > 0, ranked + temperature * gumbel(seed, offset, vocab), ranked)


def _best_by_class(noisy: Tensor, classes: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Return the cost and the token of each class's best, as [rows, width]."""
    rows, vocab = noisy.shape
    best = noisy.new_full((rows, width), -inf).scatter_reduce(1, classes, noisy, "amax")
    ids = torch.arange(vocab, device=noisy.device)
    winners = torch.where(noisy == best.gather(1, classes), ids, vocab)
    tokens = classes.new_full((rows, width), vocab).scatter_reduce(1, classes, winners, "amin")
    row_best = best.amax(1, keepdim=True)
    costs = torch.where(best == row_best, 0.0, row_best - best)
    return costs.masked_fill(best == -inf, inf), tokens


def _viterbi(
    automata: AutomatonBatch,
    indices: Tensor,
    costs: Tensor,
    choices: Tensor,
    max_tokens: Tensor,
    start: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the cheapest path's tokens and states, [batch, length], and whether there is one."""
    batch, length, width = costs.shape
    sources, classes, targets = automata.edges.long()[:, None].expand(-1, batch, -1)
    offsets = automata.edge_offsets[indices]
    edge_ids = torch.arange(sources.shape[1], device=costs.device)
    is_foreign = (edge_ids < offsets[:, :1]) | (edge_ids >= offsets[:, -1:])

    def edge_totals(position: int, cost_after: Tensor) -> Tensor:
        totals = costs[:, position].gather(1, classes) + cost_after.gather(1, targets)
        return totals.masked_fill(is_foreign, inf)

    # Backwards: the least cost of finishing from each state, at each position.
    room = (max_tokens[:, None].clamp(min=length) - length).clamp(max=width)
    at_end = torch.where(automata.distances[indices] <= room, 0.0, inf).float()
    to_go = [at_end] * (length + 1)
    for position in reversed(range(length)):
        totals = edge_totals(position, to_go[position + 1])
        least = torch.full_like(at_end, inf).scatter_reduce(1, sources, totals, "amin")
        to_go[position] = torch.where(position < max_tokens[:, None], least, at_end)

    # Forwards: from the start, take the edge with that cost, and the lowest token among equals.
    state = start[:, None].clamp(0, width - 1)
    has_path = (to_go[0].gather(1, state)[:, 0] < inf) & (state[:, 0] == start)
    tokens, states = [], []
    for position in range(length):
        totals = edge_totals(position, to_go[position + 1])
        is_best = (sources == state) & (totals == to_go[position].gather(1, state))
        edge_tokens = choices[:, position].gather(1, classes).masked_fill(~is_best, 2**62)
        token, edge = edge_tokens.min(1, keepdim=True)
        tokens.append(token)
        states.append(state)
        state = targets.gather(1, edge)
    return torch.cat(tokens, 1), torch.cat(states, 1), has_path
