"""Which forward opens a step, and what the step may unmask."""

import random
from dataclasses import dataclass
from typing import Literal

from lown.errors import check_number, split_spec

View = Literal["full", "text"]


@dataclass(frozen=True)
class Policy:
    """A value of the option `policy`."""

    # Whether a step opens with a TEXT-ONLY test of the anchor, and runs FULL only if that fails.
    certifies: bool = False
    # These two are the arguments of `certify_and_select`.
    whole_prefix: bool = False
    disagreement_first: bool = False
    # A policy that does not certify runs FULL on every `period`-th step, with this probability.
    # Its other steps are TEXT-ONLY.
    period: int = 1
    probability: float = 1.0

    @classmethod
    def parse(cls, spec: object) -> "Policy":
        kind, number = split_spec("policy", spec, [*_NAMED, "period", "random"])
        if kind == "period":
            if number is None or not number.is_integer() or number < 1:
                raise ValueError(
                    f"policy {spec!r} needs a whole period of 1 or more, as in 'period:2'"
                )
            return cls(period=int(number))
        if kind == "random":
            return cls(probability=check_number("P in policy 'random:P'", number, 1, zero=True))
        if number is not None:
            raise ValueError(f"policy {kind!r} takes no number")
        return _NAMED[kind]

    def first_view(self, step: int, rng: random.Random) -> View:
        """Return the view of the forward that opens this step."""
        if self.certifies:
            return "text"
        return "full" if step % self.period == 0 and rng.random() < self.probability else "text"


BASELINE = Policy()
_NAMED = {
    "lown": Policy(certifies=True, whole_prefix=True, disagreement_first=True),
    "baseline": BASELINE,
    "routing": Policy(certifies=True),
    "routing+order": Policy(certifies=True, disagreement_first=True),
}
