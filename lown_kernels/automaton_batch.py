"""The automata of a batch of responses, side by side in a few tensors."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lown_kernels.automaton import Automaton
from lown_kernels.sizes import next_power_of_2

NO_AUTOMATON = -1
# Sizes are padded to powers of two from these up, so that one CUDA graph serves many formats.
_MIN_WIDTH = 256
_MIN_EDGES = 2048


class AutomatonBatch(NamedTuple):
    """Make one with `stack`. Its `width` is at least any automaton's states, and its classes."""

    indices: Tensor  # int64 [batch]: each response's automaton, or -1
    token_classes: Tensor  # int16 [automata, vocab]
    distances: Tensor  # int16 [automata, width]
    edge_offsets: Tensor  # int64 [automata, width + 1]: where each state's edges start
    edges: Tensor  # int16 [3, edges], of all the automata end to end

    @classmethod
    def stack(
        cls, automata: Sequence[Automaton | None], device: torch.device | str = "cpu"
    ) -> "AutomatonBatch":
        """Take each response's automaton, or `None`. One that recurs is held only once."""
        if not all(each is None or isinstance(each, Automaton) for each in automata):
            raise ValueError("each of automata must be an Automaton or None")
        distinct = [each for each in dict.fromkeys(automata) if each is not None]
        vocab_sizes = sorted({each.vocab_size for each in distinct})
        if len(vocab_sizes) != 1:
            raise ValueError(
                f"a batch needs at least one automaton, and one vocab_size, not {vocab_sizes}"
            )
        count = next_power_of_2(len(distinct))
        widest = max(max(each.num_states, each.num_classes) for each in distinct)
        width = next_power_of_2(max(widest, _MIN_WIDTH))
        num_edges = next_power_of_2(max(sum(each.num_edges for each in distinct), _MIN_EDGES))
        indices = [NO_AUTOMATON if each is None else distinct.index(each) for each in automata]

        with torch.device("cpu"):
            batch = cls(
                indices=torch.tensor(indices),
                token_classes=torch.zeros(count, vocab_sizes[0], dtype=torch.int16),
                distances=torch.zeros(count, width, dtype=torch.int16),
                edge_offsets=torch.zeros(count, width + 1, dtype=torch.int64),
                edges=torch.zeros(3, num_edges, dtype=torch.int16),
            )
            states = torch.arange(width + 1, dtype=torch.int16)
        first_edge = 0
        for index, each in enumerate(distinct):
            batch.token_classes[index] = each.token_classes
            batch.distances[index, : each.num_states] = each.distances
            batch.edge_offsets[index] = first_edge + torch.searchsorted(each.edges[0], states)
            batch.edges[:, first_edge : first_edge + each.num_edges] = each.edges
            first_edge += each.num_edges
        return cls(*(tensor.to(device) for tensor in batch))
