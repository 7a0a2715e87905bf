"""What a decode returns."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from lown.decoding.cost import Cost
from lown.decoding.policies import View


@dataclass
class Step:
    """One step of a decode."""

    route: View  # "full" if the step looked at the image
    positions: list[int]  # ascending, from the start of the response
    tokens: list[int]
    # Each is between 0 and 1, and comes from the forward that predicted the token. It is the
    # token's probability or, by the option `confidence`, its margin or exp(-entropy).
    confidences: list[float]
    block: int
    need: int  # how many positions the schedule asked for
    anchor_age: int  # steps since that forward
    cached: bool  # the step's last forward reused keys and values
    logprobs: list[float] = field(default_factory=list)  # as in `Result`

    def copy(self) -> "Step":
        """Return a copy that shares no list with this step."""
        return replace(
            self,
            positions=list(self.positions),
            tokens=list(self.tokens),
            confidences=list(self.confidences),
            logprobs=list(self.logprobs),
        )


@dataclass
class Result:
    """An answer, with how it was decoded and what that cost."""

    text: str | None  # None without a tokenizer
    tokens: list[int]  # the response, cut before the stop, then the suffix
    trace: list[Step]
    cost: Cost
    seed: int | None = None  # as given, or as drawn for a decode that needed one
    # "length" if the answer was cut at `max_tokens` or at a fixed `gen_length`.
    finish_reason: Literal["stop", "length"] = "length"
    # Each token's log-probability in the forward that predicted it, whatever the sampler. It is
    # None for a token of the draft or the suffix, which no forward predicted.
    logprobs: list[float | None] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)
