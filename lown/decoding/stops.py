"""Finding where a response stops: at token ids, or at a string in its text."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np


def first_id_stop(response: np.ndarray, stops: Sequence[tuple[int, ...]], before: int) -> int:
    """Return the first position at which a stop starts, or `before` if none starts before it."""
    for stop in stops:
        for start in np.flatnonzero(response[:before] == stop[0]).tolist():
            if tuple(response[start : start + len(stop)].tolist()) == stop:
                before = start
                break
    return before


def unmasked_runs(response: np.ndarray, mask_id: int) -> Iterator[tuple[int, int]]:
    """Return the start and end of each run of unmasked tokens."""
    is_written = np.concatenate([[False], response != mask_id, [False]])
    edges = np.flatnonzero(is_written[1:] != is_written[:-1]).tolist()
    return zip(edges[::2], edges[1::2], strict=True)


@dataclass(frozen=True)
class TextStops:
    """Strings that end an answer, however the model has split them into tokens."""

    strings: tuple[str, ...]
    decode: Callable[[Sequence[int]], str]
    after: str = ""  # a start of the answer that was given, in which no string counts

    def first_character(self, text: str) -> int | None:
        start = len(self.after) if text.startswith(self.after) else 0
        places = [text.find(string, start) for string in self.strings]
        return min((place for place in places if place >= 0), default=None)

    def first_token(self, run: Sequence[int]) -> int | None:
        """Return the index of the first token of `run` in which a stop string starts, if any."""
        character = self.first_character(self.decode(run))
        if character is None:
            return None
        ends = range(1, len(run) + 1)
        return bisect_right(ends, character, key=lambda end: len(self.decode(run[:end])))
