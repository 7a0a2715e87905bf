"""Which forward opens a step, and what the step may unmask."""

import random
from dataclasses import dataclass
from typing import Literal

from lown.errors import check_number, split_spec

View = Literal["full", "text"]


@dataclass(frozen=True)
class Policy:
    # Steps open with a TEXT-ONLY test of the anchor, and run FULL only if it fails.
    certifies: bool = False
    whole_prefix: bool = False
    disagreement_first: bool = False
    # Otherwise a step is FULL on every `period`-th step, with this probability, and else TEXT-ONLY.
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
