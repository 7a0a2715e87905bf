"""Scores from 0 to 1, and how sure a comparison of them is."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from lown.errors import check_choice
from lown.evaluation.samples import Sample

_RESAMPLES = 2000


def _normalised(text: str) -> str:
    return " ".join(text.casefold().split()).removesuffix(".").strip()


def _number(text: str) -> float | None:
    try:
        value = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def _exact(text: str, answer: str) -> float:
    """A whole number equals itself with a point and zeros, as a spreadsheet may save it."""

    def plain(number: str) -> str:
        whole, point, fraction = number.partition(".")
        return (
            whole if point and whole.lstrip("-").isdigit() and not fraction.strip("0") else number
        )

    return float(plain(text) == plain(answer))


def _relaxed(text: str, answer: str) -> float:
    """ChartQA's: numbers within 5%, and other answers exactly."""
    given, wanted = _number(text), _number(answer)
    if given is None or wanted is None:
        return float(text == answer)
    return float(abs(given - wanted) <= 0.05 * abs(wanted))


def _anls(text: str, answer: str) -> float:
    """DocVQA's: one less the normalised edit distance, and 0 from a distance of a half."""
    above = list(range(len(answer) + 1))
    for i, letter in enumerate(text, 1):
        row = [i]
        for j, other in enumerate(answer, 1):
            row.append(min(above[j] + 1, row[-1] + 1, above[j - 1] + (letter != other)))
        above = row
    distance = above[-1] / max(len(text), len(answer), 1)
    return 1 - distance if distance < 0.5 else 0.0


METRICS: dict[str, Callable[[str, str], float]] = {
    "exact": _exact,
    "relaxed": _relaxed,
    "anls": _anls,
}


def choose_metric(samples: Sequence[Sample], asked: str | None) -> str:
    """One of METRICS; or "facts" for demo scenes; or "agreement" with the baseline."""
    unanswered = [sample for sample in samples if not sample.answers]
    if not unanswered:
        return check_choice("metric", asked or "exact", METRICS)
    if asked or len(unanswered) < len(samples):
        where = unanswered[0].origin or f"sample {unanswered[0].id}"
        raise ValueError(
            f"{where}: there is no answer; give one for every sample, or for none and no metric"
        )
    return "facts" if all(sample.scene for sample in samples) else "agreement"


def score(metric: str, sample: Sample, text: str) -> float:
    if metric == "facts":
        assert sample.scene is not None
        return sample.scene.fact_score(text)
    return max(METRICS[metric](_normalised(text), _normalised(answer)) for answer in sample.answers)


def share_of_baseline(
    scores: Sequence[float], baseline: Sequence[float], seed: int
) -> tuple[float | None, tuple[float, float] | None]:
    """The ratio of the means, and its 95% interval from resampling the pairs."""
    pairs = np.array([scores, baseline])
    if pairs[1].sum() == 0:
        return None, None
    rng = np.random.default_rng(seed)
    sums = np.array(
        [pairs[:, rng.integers(len(scores), size=len(scores))].sum(1) for _ in range(_RESAMPLES)]
    )
    defined = sums[sums[:, 1] > 0]
    low, high = np.quantile(defined[:, 0] / defined[:, 1], [0.025, 0.975])
    return float(pairs[0].sum() / pairs[1].sum()), (float(low), float(high))
