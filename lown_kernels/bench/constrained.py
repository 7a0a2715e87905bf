"""The automaton that `predict_constrained` is timed on, and its eager baseline."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lown_kernels.automaton import START_STATE, Automaton

# A JSON schema for a string and a list of labelled boxes has about these sizes.
_NUM_STATES, _NUM_CLASSES = 204, 141
_STATES_IN_STRINGS = range(10, _NUM_STATES, 50)
_SHARE_OF_SPECIAL_TOKENS = 0.05  # the others can stand only inside a string


def schema_like(vocab: int, banned: Sequence[int]) -> Automaton:
    """Return a chain of states that each take a few classes, and a few that take most tokens."""
    generator = torch.Generator().manual_seed(0)
    kinds = torch.randint(1, _NUM_CLASSES, (vocab,), generator=generator)
    kinds *= torch.rand(vocab, generator=generator) < _SHARE_OF_SPECIAL_TOKENS
    kinds[:_NUM_CLASSES] = torch.arange(_NUM_CLASSES)  # even a small vocabulary has each
    table = torch.full((_NUM_STATES, _NUM_CLASSES), -1)
    for state in range(_NUM_STATES - 1):
        if state in _STATES_IN_STRINGS:
            table[state] = state
        onward = torch.randperm(_NUM_CLASSES - 1, generator=generator)[:4] + 1
        table[state, onward] = (state + torch.arange(1, 5)).clamp(max=_NUM_STATES - 1)
    sources, tokens = (table >= 0)[:, kinds].nonzero().T
    return Automaton(
        sources,
        tokens,
        table[sources, kinds[tokens]],
        start=0,
        accepting=[_NUM_STATES - 1],
        end_tokens=[0],
        vocab_size=vocab,
        banned=banned,
    )


def eager(
    logits: Tensor, token_classes: Tensor, edges: Tensor, distances: Tensor
) -> tuple[Tensor, Tensor]:
    """Take each class's maximum, and then search. Only the chosen classes need their tokens."""
    logits = logits.float()
    by_class = logits.new_full((len(logits), _NUM_CLASSES + 2), -torch.inf)
    by_class.scatter_reduce_(1, token_classes.expand_as(logits), logits, "amax")
    row_max = by_class.amax(1, keepdim=True)
    chosen_classes = _search(row_max - by_class, edges, distances)
    chosen, tokens = logits.masked_fill(token_classes != chosen_classes, -torch.inf).max(1)
    scores = chosen - row_max[:, 0] - (logits - row_max).exp_().sum(1).log()
    return tokens[None], scores[None]


@torch.compiler.disable  # unrolled, its loops would take minutes to compile
def _search(costs: Tensor, edges: Tensor, distances: Tensor) -> Tensor:
    """Return the classes on the cheapest path, as a column."""
    sources, classes, targets = edges
    to_go = torch.where(distances == 0, 0.0, torch.inf)
    totals = []
    for edge_costs in costs[:, classes].flip(0):
        totals.append(edge_costs + to_go[targets])
        to_go = to_go.scatter_reduce(0, sources, totals[-1], "amin", include_self=False)
    state = torch.full_like(sources[:1], START_STATE)
    path = []
    for total in reversed(totals):
        path.append(total.masked_fill(sources != state, torch.inf).argmin(0, keepdim=True))
        state = targets[path[-1]]
    return classes[torch.stack(path)]
