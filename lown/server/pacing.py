"""Steps of their own for short requests, so that they do not go at the pace of a long one."""

from collections.abc import Mapping

_LENGTH_RATIO = 3  # a request is short if another is at least this many times as long
_TIME_SHARE = 0.5  # after a step of all the requests, the short ones get this share of its time


class Pacer:
    """Chooses the requests of each step. Long ones keep at least two thirds of the time."""

    def __init__(self) -> None:
        self._seconds_left = 0.0  # for steps of the short requests alone

    def choose(self, lengths: Mapping[int, int]) -> set[int] | None:
        """Return the ids that the next step runs, or None for all. `lengths` are tokens, by id."""
        if self._seconds_left <= 0 or not lengths:
            return None
        longest = max(lengths.values())
        short_ids = {key for key, length in lengths.items() if length * _LENGTH_RATIO <= longest}
        return short_ids or None

    def record(self, chosen: set[int] | None, seconds: float, ran_a_pass: bool) -> None:
        """Take note of a step, given what `choose` returned for it."""
        if chosen is None:
            self._seconds_left = _TIME_SHARE * seconds
        elif ran_a_pass:
            self._seconds_left -= seconds
        else:  # the short requests are still in the queue
            self._seconds_left = 0
