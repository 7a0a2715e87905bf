"""Several settings on the same samples, each beside the baseline."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from statistics import fmean
from typing import Any

from lown.demo.scenes import grammar_score
from lown.engine.budget import DEFAULT_BATCH_SIZE, Budget
from lown.evaluation.conditions import Conditions, differences
from lown.evaluation.metrics import MetricFunction
from lown.evaluation.run import Answer, Run, options_of
from lown.evaluation.samples import Sample
from lown.evaluation.scoring import choose_metric, share_of_baseline
from lown.evaluation.variants import REFERENCE, Variant
from lown.model import Model
from lown.request import Request


@dataclass(frozen=True)
class Row:
    """One setting's figures over all the samples."""

    policy: str  # the setting, as it was asked for
    score: float
    grammar: float | None  # demo scenes only
    share_of_baseline: float | None  # None if the baseline scored 0
    share_interval: tuple[float, float] | None
    relative_flops: float  # executed FLOPs over the baseline's
    relative_time: float | None  # None if its answers and the baseline's were not timed alike
    full_forwards: float  # the mean for a sample
    text_forwards: float
    resolved_policy: str  # with a matched probability filled in
    grammar_interval: tuple[float, float] | None = None  # as a share of the baseline's grammar
    unpicked: int | None = None  # for the metric choice, the answers that pick none, or several


@dataclass(frozen=True)
class Comparison:
    """A row for each setting that was asked for, and the answers behind them."""

    model: str
    metric: str
    rows: list[Row]
    samples: list[Sample]
    answers: list[list[Answer]]  # by row, then by sample
    # What every row is measured against, whether or not it is one of them.
    baseline: Row | None = None
    baseline_answers: list[Answer] = field(default_factory=list)
    baseline_scores: list[float] = field(default_factory=list)
    # How the model was loaded and run, and the options that all the samples share.
    settings: dict[str, Any] = field(default_factory=dict)
    peak_memory_bytes: int | None = None  # the highest among the processes that decoded it
    # Why each sample that is in no row could not be read, by its id.
    left_out: dict[str | int, str] = field(default_factory=dict)

    def with_baseline(self) -> "Comparison":
        """Return the comparison with the baseline as its first row if no row is the baseline."""
        if self.baseline is None or self.baseline_answers in self.answers:
            return self
        # A shared flag, such as a cache, can speed up a row that is named "baseline".
        is_name_taken = any(row.policy == self.baseline.policy for row in self.rows)
        name = "baseline, with no speed-up" if is_name_taken else self.baseline.policy
        return replace(
            self,
            rows=[replace(self.baseline, policy=name), *self.rows],
            answers=[self.baseline_answers, *self.answers],
        )

    def to_dict(self) -> dict[str, Any]:
        return {
            "rows": [asdict(row) for row in self.rows],
            "model": self.model,
            "metric": self.metric,
            "samples": len(self.samples),
            "baseline": asdict(self.baseline) if self.baseline else None,
            "settings": self.settings,
            "peak_memory_bytes": self.peak_memory_bytes,
            "left_out": self.left_out,
        }


def compare(
    model: Model,
    samples: Sequence[Sample],
    policies: Sequence[str] = ("baseline", "lown"),
    *,
    metric: str | MetricFunction | None = None,
    seed: int = 0,
    output: str | os.PathLike | None = None,
    batch_size: int = DEFAULT_BATCH_SIZE,
    max_batch_tokens: int | None = None,
    max_cache_bytes: int | None = None,
    progress: bool = False,
) -> Comparison:
    """Decode the samples under each setting, such as "lown" or "baseline,steps=T/2".

    The plain baseline always runs, as the reference. With `output`, records are appended there
    and a rerun resumes. Under torchrun, every process must call this, and each gets the result.

    `metric` is a name, or a function `metric(text, reference)` that returns a score of 0 or more.
    The references are a sample's answers, of which the best counts, or else the baseline's text.
    """
    budget = Budget(batch_size, max_batch_tokens, max_cache_bytes)
    variants = [Variant.parse(label) for label in policies]
    run = Run(model, samples, choose_metric(samples, metric), seed, budget, progress)
    with run.resumed(output):
        for variant in variants:
            run.check(variant)
        return compare_in(run, variants, run.readable)


def compare_in(run: Run, variants: Sequence[Variant], indices: Sequence[int]) -> Comparison:
    """Compare on the samples at `indices` of a run that has been resumed."""
    samples = [run.samples[index] for index in indices]
    baseline = run.answers(REFERENCE, indices)
    scorer = _Scorer(run, samples, baseline)  # a metric that fails does so before the other rows
    variants = [_resolved(run, variant, indices) for variant in variants]
    answers = [run.answers(variant, indices) for variant in variants]

    every_answer = [answer for row in (baseline, *answers) for answer in row]
    _warn_about_other_timings(every_answer, run.conditions)
    requests = [sample.request for sample in samples]
    peaks = [answer.peak_memory_bytes for answer in every_answer if answer.peak_memory_bytes]
    return Comparison(
        model=run.model.name,
        metric=run.metric.name,
        rows=[scorer.row(variant, row) for variant, row in zip(variants, answers, strict=True)],
        samples=samples,
        answers=answers,
        baseline=scorer.row(REFERENCE, baseline),
        baseline_answers=baseline,
        baseline_scores=scorer.baseline_scores,
        settings={**run.settings, **run.conditions, "options": shared_options(requests)},
        peak_memory_bytes=max(peaks, default=None),
        left_out=run.left_out,
    )


def shared_options(requests: Sequence[Request]) -> dict[str, Any]:
    """Return the decoding options that every request sets to the same value, but for the policy."""
    first, *others = map(options_of, requests)
    first.pop("policy", None)
    return {
        name: value
        for name, value in first.items()
        if all(options.get(name) == value for options in others)
    }


def _resolved(run: Run, variant: Variant, indices: Sequence[int]) -> Variant:
    """Return the variant, giving a bare random policy LOWN's share of FULL forwards."""
    if not variant.is_matched:
        return variant
    lown_forwards = _total(run.answers(variant, indices), "full_forwards")
    baseline_answers = run.answers(replace(variant, policy="baseline"), indices)
    share = lown_forwards / max(_total(baseline_answers, "full_forwards"), 1)
    return replace(variant, policy=f"random:{min(share, 1):.4f}")


class _Scorer:
    """Makes a row from a setting's answers, by holding them against the baseline's."""

    def __init__(self, run: Run, samples: Sequence[Sample], baseline: Sequence[Answer]) -> None:
        self._metric = run.metric
        self._seed = run.seed
        self._samples = samples
        self._baseline = baseline
        self._known_scores: dict[tuple[int, str], float] = {}  # a metric may be slow, or paid for
        self.baseline_scores = self._scores(baseline)

    def row(self, variant: Variant, answers: Sequence[Answer]) -> Row:
        baseline = self._baseline
        scores = self._scores(answers)
        share, interval = share_of_baseline(scores, self.baseline_scores, self._seed)
        grammar = grammar_interval = None
        if all(sample.scene for sample in self._samples):
            grammars = _grammars(answers)
            grammar = fmean(grammars)
            _, grammar_interval = share_of_baseline(grammars, _grammars(baseline), self._seed)
        baseline_flops = max(_total(baseline, "executed_flops"), 1)
        texts = [answer.text or "" for answer in answers]
        return Row(
            policy=variant.label,
            score=fmean(scores),
            grammar=grammar,
            share_of_baseline=share,
            share_interval=interval,
            relative_flops=_total(answers, "executed_flops") / baseline_flops,
            relative_time=_relative_time(answers, baseline),
            full_forwards=_total(answers, "full_forwards") / len(answers),
            text_forwards=_total(answers, "text_forwards") / len(answers),
            resolved_policy=variant.policy,
            grammar_interval=grammar_interval,
            unpicked=self._metric.count_unpicked(self._samples, texts),
        )

    def _scores(self, answers: Sequence[Answer]) -> list[float]:
        return [self._score(index, answer) for index, answer in enumerate(answers)]

    def _score(self, index: int, answer: Answer) -> float:
        baseline = self._baseline[index]
        if self._metric.compares_tokens:
            return float(answer.tokens == baseline.tokens)
        text = answer.text or ""
        if (index, text) not in self._known_scores:
            score = self._metric.score(self._samples[index], text, baseline.text or "")
            self._known_scores[index, text] = score
        return self._known_scores[index, text]


def _grammars(answers: Sequence[Answer]) -> list[float]:
    return [grammar_score(answer.text or "") for answer in answers]


def _total(answers: Sequence[Answer], name: str) -> float:
    return sum(answer.cost[name] for answer in answers)


def _relative_time(answers: Sequence[Answer], baseline: Sequence[Answer]) -> float | None:
    if any(answer.conditions != baseline[0].conditions for answer in (*answers, *baseline)):
        return None
    return _total(answers, "seconds") / _total(baseline, "seconds")


def _warn_about_other_timings(answers: Sequence[Answer], now: Conditions) -> None:
    if changes := differences((answer.conditions or {} for answer in answers), now):
        warnings.warn(
            f"some answers were timed under other conditions ({'; '.join(changes)}), and a row "
            "that would mix unlike times gets none: use another output file to time them anew",
            stacklevel=4,
        )
