"""Several settings on the same samples, each beside the baseline."""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from lown.demo.scenes import grammar_score
from lown.engine.scheduler import DEFAULT_BATCH_SIZE
from lown.errors import check_integer
from lown.evaluation import scoring
from lown.evaluation.run import Answer, Run
from lown.evaluation.samples import Sample
from lown.evaluation.variants import REFERENCE, Variant
from lown.files.answering import run_settings
from lown.files.journal import Journal
from lown.files.ranks import Ranks
from lown.model import Model


@dataclass(frozen=True)
class Row:
    policy: str  # the setting, as it was asked for
    score: float
    grammar: float | None  # demo scenes only
    share_of_baseline: float | None  # None if the baseline scored 0
    share_interval: tuple[float, float] | None
    relative_flops: float  # executed FLOPs over the baseline's
    relative_time: float
    full_forwards: float  # the mean for a sample
    text_forwards: float
    resolved_policy: str  # with a matched probability filled in


@dataclass(frozen=True)
class Comparison:
    model: str
    metric: str
    rows: list[Row]
    samples: list[Sample]
    answers: list[list[Answer]]  # by row, then by sample

    def to_dict(self) -> dict[str, Any]:
        rows = [asdict(row) for row in self.rows]
        return {
            "rows": rows,
            "model": self.model,
            "metric": self.metric,
            "samples": len(self.samples),
        }


def compare(
    model: Model,
    samples: Sequence[Sample],
    policies: Sequence[str] = ("baseline", "lown"),
    *,
    metric: str | None = None,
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
    """
    if not samples or len({str(sample.id) for sample in samples}) < len(samples):
        raise ValueError("there must be at least one sample, and each must have an id of its own")
    metric = scoring.choose_metric(samples, metric)
    if metric != "agreement" and model.parts.tokenizer is None:
        raise ValueError(f"{model.name} has no tokenizer, so its answers cannot be scored as text")
    variants = [Variant.parse(label) for label in policies]
    budget = {
        "batch_size": batch_size,
        "max_batch_tokens": max_batch_tokens,
        "max_cache_bytes": max_cache_bytes,
    }
    ranks = Ranks()
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(output or Path(scratch) / "records.jsonl")
        journal = Journal(
            path,
            "evaluation",
            run_settings(model, {"seed": check_integer("seed", seed, 0)}),
            ranks,
            Answer.from_record,
        )
        run = Run(model, samples, metric, seed, budget, journal, ranks, progress)
        for variant in (REFERENCE, *variants):
            run.check(variant)
        with journal.resumed(lambda done: run.refuse_changed_samples(done, path)):
            baseline = run.answers(REFERENCE)
            for index, variant in enumerate(variants):
                if variant.is_matched:
                    spent = _total(run.answers(variant), "full_forwards") / _total(
                        run.answers(replace(variant, policy="baseline")), "full_forwards"
                    )
                    variants[index] = replace(variant, policy=f"random:{min(spent, 1):.4f}")
            answers = [run.answers(variant) for variant in variants]
    rows = [
        _row(s, each, baseline, samples, metric, seed)
        for s, each in zip(variants, answers, strict=True)
    ]
    return Comparison(model.name, metric, rows, list(samples), answers)


def _total(answers: Sequence[Answer], name: str) -> float:
    return sum(answer.cost[name] for answer in answers)


def _row(
    variant: Variant,
    answers: Sequence[Answer],
    baseline: Sequence[Answer],
    samples: Sequence[Sample],
    metric: str,
    seed: int,
) -> Row:
    def scores(given: Sequence[Answer]) -> list[float]:
        if metric == "agreement":
            return [float(a.tokens == b.tokens) for a, b in zip(given, baseline, strict=True)]
        return [scoring.score(metric, s, a.text or "") for s, a in zip(samples, given, strict=True)]

    own = scores(answers)
    share, interval = scoring.share_of_baseline(own, scores(baseline), seed)
    return Row(
        policy=variant.label,
        score=fmean(own),
        grammar=fmean(grammar_score(a.text or "") for a in answers) if metric == "facts" else None,
        share_of_baseline=share,
        share_interval=interval,
        relative_flops=_total(answers, "executed_flops")
        / max(_total(baseline, "executed_flops"), 1),
        relative_time=_total(answers, "seconds") / _total(baseline, "seconds"),
        full_forwards=_total(answers, "full_forwards") / len(answers),
        text_forwards=_total(answers, "text_forwards") / len(answers),
        resolved_policy=variant.policy,
    )
