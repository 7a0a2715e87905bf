"""Which metric scores a set of samples, and how sure a comparison of two scores is."""

import math
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lown.errors import check_choice
from lown.evaluation.choice import choice_score, choices_of, has_choices, picked_letter
from lown.evaluation.metrics import METRICS, MetricFunction, load_chrf
from lown.evaluation.samples import Sample

# The last three need more than two texts: a sample's choices, its scene, or the baseline's tokens.
METRIC_NAMES = (*METRICS, "choice", "facts", "agreement")
_RESAMPLES = 2000


@dataclass(frozen=True)
class Metric:
    """One of `METRIC_NAMES`, or the caller's own function under its name."""

    name: str
    own_function: MetricFunction | None = None

    @property
    def compares_tokens(self) -> bool:
        return self.own_function is None and self.name == "agreement"

    def score(self, sample: Sample, text: str, baseline_text: str) -> float:
        """Return the best score against the sample's answers, or else the baseline's text."""
        references = sample.answers or (baseline_text,)
        if self.own_function is not None:
            return max(self._call_own(sample, text, reference) for reference in references)
        if self.name == "facts":
            assert sample.scene is not None
            return sample.scene.fact_score(text)
        if self.name == "choice":
            choices = choices_of(sample)
            return max(choice_score(text, reference, choices) for reference in references)
        return max(METRICS[self.name](text, reference) for reference in references)

    def count_unpicked(self, samples: Sequence[Sample], texts: Sequence[str]) -> int | None:
        """Return how many texts pick none of their choices, or several, if the metric is choice."""
        if self.own_function is not None or self.name != "choice":
            return None
        count = 0
        for sample, text in zip(samples, texts, strict=True):
            choices = choices_of(sample)
            is_open = not all(has_choices(answer, choices) for answer in sample.answers)
            count += not is_open and picked_letter(text, choices) is None
        return count

    def score_for_record(self, sample: Sample, text: str) -> float | None:
        """Return the score, or None if it needs the baseline or the user's code, which may fail."""
        if self.own_function is not None or self.compares_tokens:
            return None
        return score(self.name, sample, text) if sample.answers or self.name == "facts" else None

    def _call_own(self, sample: Sample, text: str, reference: str) -> float:
        assert self.own_function is not None
        where = f"{sample.location}: the metric {self.name}(text, reference)"
        try:
            value = self.own_function(text, reference)
        except Exception as error:  # the caller's code may raise anything
            raise ValueError(f"{where} raised {type(error).__name__}: {error}") from error
        try:
            number = math.nan if isinstance(value, (str, bytes)) else float(value)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            number = math.nan
        if not 0 <= number < math.inf:
            raise ValueError(
                f"{where} returned {reprlib.repr(value)}: it must return a finite number of 0 or "
                "more, which is higher for a better text"
            )
        return number


def choose_metric(samples: Sequence[Sample], asked: str | MetricFunction | None) -> Metric:
    """Return the metric that was asked for, or else the one that suits the samples."""
    unanswered = [sample for sample in samples if not sample.answers]
    are_scenes = all(sample.scene for sample in samples)
    if asked is not None and not callable(asked):
        check_choice("metric", asked, METRIC_NAMES)
    if asked == "agreement":
        return Metric("agreement")
    if 0 < len(unanswered) < len(samples):
        raise ValueError(
            f"{unanswered[0].location}: there is no answer; give one for every sample, or for none"
        )
    if callable(asked):
        return Metric(getattr(asked, "__name__", type(asked).__name__), asked)
    if asked is None:
        if any(sample.choices or (sample.answers and choices_of(sample)) for sample in samples):
            return Metric("choice")
        if not unanswered:
            return Metric("exact")
        return Metric("facts" if are_scenes else "agreement")
    if asked == "chrf":
        load_chrf()  # a missing library should not wait for the decoding
    elif asked == "facts":
        if not are_scenes:
            raise ValueError("the metric facts applies only to the demo model's own scenes")
    elif unanswered and asked != "choice":
        raise ValueError(
            f"{unanswered[0].location}: there is no answer, which the metric {asked} needs; "
            "chrf, choice and agreement compare with the baseline's answer instead"
        )
    return Metric(asked)


def score(metric: str, sample: Sample, text: str) -> float:
    """Return a built-in metric's score on a sample that has answers, or a scene."""
    return Metric(metric).score(sample, text, baseline_text="")


def share_of_baseline(
    scores: Sequence[float], baseline: Sequence[float], seed: int
) -> tuple[float | None, tuple[float, float] | None]:
    """Return the ratio of the means, and its 95% interval from resampling the pairs."""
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
