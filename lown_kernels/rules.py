"""How many positions are sure enough to write at once: Fast-dLLM's rules, and the entropy bound."""

import math
import reprlib
from typing import NamedTuple

import torch
from torch import Tensor

from lown_kernels.arguments import check_shape, check_tensor

# How the kernels are told what the confidences are.
PROBABILITIES, LOGARITHMS, GUESS = 0, 1, 2


class ConfidenceRule(NamedTuple):
    """The n-th highest probability c is sure if (n + 1) * (1 - c) <= factor and c >= threshold.

    In each, 0 is off.
    """

    factor: float
    threshold: float


# One rule for all rows, or a float32 [batch, 2] tensor of each row's factor and threshold.
Rules = ConfidenceRule | Tensor
# One entropy bound for all rows, or a float32 [batch] tensor in which 0 is off.
Bounds = float | Tensor


def parse_rule(text: object, name: str = "rule") -> ConfidenceRule:
    """Return the rule that "factor:F" or "threshold:T" states. An error calls the text `name`.

    Example:
        >>> torch.tensor([parse_rule("factor:2"), parse_rule("threshold:0.5")]).tolist()
        [[2.0, 0.0], [0.0, 0.5]]
    """
    kind, number = _kind_and_number(text)
    if kind == "factor" and 0 < number <= 1e6:
        return ConfidenceRule(number, 0.0)
    if kind == "threshold" and 0 < number <= 1:
        return ConfidenceRule(0.0, number)
    limits = {
        "factor": f"; F in {name} is a number in (0, 1e6]",
        "threshold": f"; T in {name} is a number in (0, 1]",
        "entropy": "; only select_confident takes an entropy bound",
    }
    raise ValueError(
        f"{name} must be 'factor:F' or 'threshold:T', not {reprlib.repr(text)}"
        + limits.get(kind, "")
    )


def _kind_and_number(text: object) -> tuple[str, float]:
    kind, _, digits = text.partition(":") if isinstance(text, str) else ("", "", "")
    try:
        return kind, float(digits)
    except ValueError:
        return kind, math.nan


def read_rule(name: str, rule: object, batch: int, device: torch.device) -> Rules:
    """Return the rule of an op's argument, which is a text or a [batch, 2] tensor."""
    if not isinstance(rule, Tensor):
        return parse_rule(rule, name)
    check_tensor(name, rule, (torch.float32,), device)
    check_shape(name, rule, [batch, 2])
    return rule.resolve_neg()


def read_rule_and_bound(
    rule: object, batch: int, device: torch.device
) -> tuple[Rules | None, Bounds | None]:
    """Return the two parts of `select_confident`'s rule, with `None` for one that it lacks."""
    if isinstance(rule, Tensor):
        check_tensor("rule", rule, (torch.float32,), device)
        if rule.dim() == 2 and rule.shape[1] == 3:
            return read_rule("rule", rule[:, :2], batch, device), rule[:, 2].resolve_neg()
        return read_rule("rule", rule, batch, device), None
    kind, number = _kind_and_number(rule)
    if kind in ("factor", "threshold"):
        return parse_rule(rule), None
    if kind == "entropy" and 0 < number <= 1e6:
        return None, number
    raise ValueError(
        "rule must be 'factor:F', 'threshold:T' or 'entropy:B' with B in (0, 1e6], not "
        + reprlib.repr(rule)
    )


def parse_if_text(name: str, rule: object) -> Rules | None:
    """Return what `read_rule` would, but leave the checks of a tensor to the extension."""
    return rule if rule is None or isinstance(rule, Tensor) else parse_rule(rule, name)


def read_scale(log: object) -> int:
    """Return the kernels' code for the argument `log`."""
    if log is None:
        return GUESS
    if not isinstance(log, bool):
        raise ValueError(f"log must be true or false, not {log!r}")
    return LOGARITHMS if log else PROBABILITIES


def split_rule(rule: str | Tensor | None) -> tuple[Tensor | None, str | None]:
    """Return a rule as the two arguments of a registered op, which has no type for either."""
    return (rule.detach(), None) if isinstance(rule, Tensor) else (None, rule)
