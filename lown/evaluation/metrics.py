"""The built-in metrics. Each scores a text against one reference, from 0 to 1."""

import functools
import math
import unicodedata
from collections.abc import Callable
from typing import Any

from lown.errors import install_advice

MetricFunction = Callable[[str, str], float]  # given the text and then the reference


def normalised(text: str) -> str:
    """Return the text in lower case, with single spaces and no final full stop."""
    composed = unicodedata.normalize("NFC", text)  # a Mac may save é as two characters
    return " ".join(composed.casefold().split()).removesuffix(".").strip()


def _number(text: str) -> float | None:
    try:
        value = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def _exact(text: str, answer: str) -> float:
    """Return 1 if they are equal. 42 equals 42.0, as which a spreadsheet may save it."""

    def plain(number: str) -> str:
        whole, point, fraction = number.partition(".")
        return (
            whole if point and whole.lstrip("-").isdigit() and not fraction.strip("0") else number
        )

    return float(plain(text) == plain(answer))


def _relaxed(text: str, answer: str) -> float:
    """Return ChartQA's score: numbers must match within 5%, and other answers exactly."""
    given, wanted = _number(text), _number(answer)
    if given is None or wanted is None:
        return float(text == answer)
    return float(abs(given - wanted) <= 0.05 * abs(wanted))


def _anls(text: str, answer: str) -> float:
    """Return DocVQA's score: 1 minus the normalised edit distance, or 0 from a distance of 0.5."""
    above = list(range(len(answer) + 1))
    for i, letter in enumerate(text, 1):
        row = [i]
        for j, other in enumerate(answer, 1):
            row.append(min(above[j] + 1, row[-1] + 1, above[j - 1] + (letter != other)))
        above = row
    distance = above[-1] / max(len(text), len(answer), 1)
    return 1 - distance if distance < 0.5 else 0.0


@functools.cache
def load_chrf() -> Any:
    """Return sacrebleu's scorer, with its default settings."""
    try:
        from sacrebleu.metrics import CHRF
    except ImportError:
        raise ValueError(f"for the metric chrf, {install_advice('chrf')}") from None
    return CHRF()


def _chrf(text: str, reference: str) -> float:
    """Return the F-score of character n-grams, for free text."""
    if text.split() == reference.split():  # sacrebleu gives two empty texts a score of 0
        return 1.0
    return load_chrf().sentence_score(text, [reference]).score / 100


def _on_normalised_text(function: MetricFunction) -> MetricFunction:
    return lambda text, reference: function(normalised(text), normalised(reference))


METRICS: dict[str, MetricFunction] = {
    "exact": _on_normalised_text(_exact),
    "relaxed": _on_normalised_text(_relaxed),
    "anls": _on_normalised_text(_anls),
    "chrf": _chrf,
}
