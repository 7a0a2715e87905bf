"""One row of a comparison, as in "lown,cache=prefix,steps=T/2"."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from lown.decoding.policies import Policy
from lown.request import OPTIONS, Request, lengths_of, read_option
from lown.text import readers

_MATCHED = ("random", "random:matched")
# A comma before a bare number continues a list, as in "schedule=8,4,4".
_SEPARATOR = re.compile(r",(?!\s*\d+\s*\]?\s*(?:,|$))")


@dataclass(frozen=True)
class Variant:
    """A policy, and the options that it changes in every request."""

    label: str
    policy: str
    options: dict[str, Any] = field(default_factory=dict)
    step_divisor: int = 1

    @classmethod
    def parse(cls, label: str) -> "Variant":
        policy, *pairs = (part.strip() for part in _SEPARATOR.split(label))
        if policy not in _MATCHED:
            Policy.parse(policy)
        options, divisor = {}, 1
        for pair in pairs:
            name, equals, text = (part.strip() for part in pair.partition("="))
            name = name.replace("-", "_")
            if not equals and name in OPTIONS and OPTIONS[name].reader is readers.FLAG:
                equals, text = "=", "true"  # as in "lown,fast"
            if not equals or name in ("prompt", "images", "video", "policy"):
                raise ValueError(
                    f"in the setting {label!r}, {pair!r} is not an option=value, as in "
                    "'lown,cache=prefix'"
                )
            if name == "steps" and (fraction := re.fullmatch(r"T/([1-9]\d{0,5})", text)):
                divisor = int(fraction[1])
            else:
                options[name] = read_option(name, text)
        return cls(label, policy, options, divisor)

    @property
    def is_matched(self) -> bool:
        """Whether its policy is random, at the share of FULL forwards that LOWN uses."""
        return self.policy in _MATCHED

    def applied_to(self, request: Request, default_length: int) -> Request:
        changed = replace(
            request, policy="lown" if self.is_matched else self.policy, **self.options
        )
        if self.step_divisor == 1:
            return changed
        steps = changed.steps or lengths_of(changed, default_length).gen_length
        if not isinstance(steps, int) or steps % self.step_divisor:
            raise ValueError(
                f"in the setting {self.label!r}, {self.step_divisor} does not divide the {steps} "
                "steps"
            )
        return replace(changed, steps=steps // self.step_divisor)


# What every row is measured against: the baseline, with every speed-up at its default.
REFERENCE = Variant(
    "baseline",
    "baseline",
    {name: option.default for name, option in OPTIONS.items() if option.speed_up},
)
