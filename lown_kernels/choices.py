"""A card's timings of an op's candidates, and the choice that follows from them."""

from typing import NamedTuple

# Timings this close may be noise, so the safer candidate is kept.
_NOISE = 1.03


class Choice(NamedTuple):
    """The candidate that runs at one size, and how it compares with the fastest of the others."""

    name: str
    runner_up: str | None  # `None` if no other candidate works
    speedup: float | None  # over the runner-up; just under 1 if the safer of the two was kept


class Timing(NamedTuple):
    """The milliseconds that each candidate takes at one size, the safest candidate first."""

    ms: dict[str, float]
    planning_ms: dict[str, float]  # for those that first make a plan for each new shape
    dense_ms: float | None  # of the 16-bit op that the candidates stand in for, if there is one

    def choose(self, calls: int = 1) -> Choice:
        """Return the best candidate for this many calls with one shape."""
        totals = {name: calls * ms + self.planning_ms.get(name, 0) for name, ms in self.ms.items()}
        least = min(totals.values())
        name = next(name for name, total in totals.items() if total <= _NOISE * least)
        own_total = totals.pop(name)
        if not totals:
            return Choice(name, None, None)
        runner_up = min(totals, key=totals.__getitem__)
        return Choice(name, runner_up, totals[runner_up] / own_total)
