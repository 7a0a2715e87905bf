"""Under a format, a step writes only near the first mask, and never past its path's end.

A closing brace that is written early, far to the right, fixes the answer's length, and the model
then stuffs a string to fill it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic

import numpy as np
from torch import Tensor

from lown.decoding.state import State
from lown.layers.batch import Array
from lown_kernels import END_STATE, next_power_of_2

# The positions from the first mask on that a step may write, apart from tokens that the format
# forces, and from a leading run of sure ones. `python -m benchmarks.masked_model` compares sizes.
WINDOW = 2
_SURE = math.log(0.99)
_MIN_STATES = 256  # so that most formats share a CUDA graph


@dataclass(frozen=True)
class WindowTables(Generic[Array]):
    """What decides which candidates a step may write."""

    # [states, length]
    anchor_states: Array
    distances: Array  # from the first mask; 0 at a position that the window must not exclude
    # [states, states of an automaton]. A request with no format has neither kind.
    is_forced: Array
    has_ended: Array


def window_tables(
    states: Sequence[State], num_states: int, length: int
) -> WindowTables[np.ndarray] | None:
    """Return the tables, padded to these sizes, or `None` if no state has a format."""
    sizes = [state.settings.automaton.num_states for state in states if state.settings.automaton]
    if not sizes:
        return None
    anchor_states, distances = np.zeros((2, num_states, length), np.int64)
    width = next_power_of_2(max(*sizes, _MIN_STATES))
    is_forced, has_ended = np.zeros((2, num_states, width), bool)
    for row, state in enumerate(states):
        automaton = state.settings.automaton
        if automaton is None:
            continue
        anchor_states[row, : len(state.response)] = state.anchor_states
        # The schedule's count stays in reach, so that a decode takes no more than its steps.
        further = state.candidates[state.k :]
        distances[row, further] = further - state.candidates[0]
        is_forced[row, : automaton.num_states] = automaton.is_forced.numpy()
        has_ended[row, END_STATE] = True
    return WindowTables(anchor_states, distances, is_forced, has_ended)


def in_window(
    window: WindowTables[Tensor], candidates: Tensor, path_states: Tensor, log_confidence: Tensor
) -> Tensor:
    """Return the candidates that the step may write, by the path of its anchor."""
    is_forced = window.is_forced.gather(1, path_states)
    is_in_doubt = candidates & ~is_forced & (log_confidence < _SURE)
    is_before_any_doubt = is_in_doubt.cumsum(1) == 0
    is_free = candidates & (is_forced | is_before_any_doubt)
    is_near = window.distances - is_free.cumsum(1) < WINDOW
    return candidates & is_near & ~window.has_ended.gather(1, path_states)
