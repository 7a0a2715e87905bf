"""Finding the cheapest setting that keeps the baseline's score on the user's own samples."""

import math
import os
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from lown.decoding.policies import Policy
from lown.engine.budget import DEFAULT_BATCH_SIZE, Budget
from lown.errors import check_choice, check_number
from lown.evaluation.comparison import Comparison, Row, compare_in, shared_options
from lown.evaluation.ladder import default_ladder
from lown.evaluation.metrics import MetricFunction
from lown.evaluation.run import Run
from lown.evaluation.samples import Sample
from lown.evaluation.scoring import choose_metric
from lown.evaluation.variants import REFERENCE, Variant
from lown.model import Model

DEFAULT_TOLERANCE = 0.05
COSTS = ("flops", "time")
_ROUNDING = 1e-9
_TOO_FEW_SAMPLES = (
    "too few samples to tell: tuning needs some to choose on, and others to confirm on"
)

Verdict = Literal["confirmed", "too few samples", "not confirmed", "none within tolerance"]


@dataclass(frozen=True)
class Tuning:
    """What `tune` found. `options` are for `Model.generate` or `Request`."""

    verdict: Verdict
    # The setting that passed on both halves, however few their samples, or else "baseline".
    setting: str
    options: dict[str, Any]
    uses_lown: bool
    tolerance: float
    choosing: Comparison  # the whole ladder, on one half of the samples
    confirming: Comparison | None  # the picks, on the other half
    # Cheaper settings whose intervals reach both inside and outside the tolerance.
    undecided: list[str]
    # The fewest samples that could confirm any setting at this tolerance, if any number can.
    samples_needed: int | None
    skipped: dict[str, str]  # settings of the default ladder that cannot run here, and why

    def to_dict(self) -> dict[str, Any]:
        comparisons = {"choosing": self.choosing, "confirming": self.confirming}
        as_dicts = {name: each.to_dict() if each else None for name, each in comparisons.items()}
        return {**vars(self), **as_dicts}


def tune(
    model: Model,
    samples: Sequence[Sample],
    policies: Sequence[str] | None = None,
    *,
    tolerance: float = DEFAULT_TOLERANCE,
    metric: str | MetricFunction | None = None,
    cheapest_by: str = "flops",
    seed: int = 0,
    output: str | os.PathLike | None = None,
    batch_size: int = DEFAULT_BATCH_SIZE,
    max_batch_tokens: int | None = None,
    max_cache_bytes: int | None = None,
    progress: bool = False,
) -> Tuning:
    """Choose a setting on one half of the samples, and confirm it on the other half.

    Args:
        policies: the settings to try, as in `compare`. By default a ladder of up to fifteen.
        tolerance: the share of the baseline's score that may be lost. A setting passes if the
            whole 95% interval of its score is within that. On demo scenes, so must its grammar's.
        cheapest_by: "flops" for executed FLOPs, or "time".

    The other arguments are those of `compare`, whose records it can share.
    """
    tolerance = check_number("tolerance", tolerance, 1, zero=True)
    check_choice("cheapest_by", cheapest_by, COSTS)
    check_sample_count(samples)
    budget = Budget(batch_size, max_batch_tokens, max_cache_bytes)
    run = Run(model, samples, choose_metric(samples, metric), seed, budget, progress)

    with run.resumed(output):
        variants, skipped = _runnable(run, policies)
        first_half, second_half = _readable_halves(run)
        # The baseline goes first, so that a metric that cannot tell is refused early.
        _refuse_score_of_zero(compare_in(run, [], first_half))
        choosing = compare_in(run, variants, first_half)
        candidates = _cheaper_than_baseline(choosing.rows, cheapest_by)
        confirming = None
        tried: list[Variant] = []
        for row in _picks(candidates, tolerance):
            tried.append(_variant_of(row))
            confirming = compare_in(run, tried, second_half)
            if passes(confirming.rows[-1], tolerance):
                break

    held_out = {row.policy: row for row in confirming.rows} if confirming else {}
    winner = next((row for row in held_out.values() if passes(row, tolerance)), None)
    undecided = []
    for row in candidates:
        if winner and row.policy == winner.policy:
            break
        if _is_undecided(held_out.get(row.policy, row), tolerance):
            undecided.append(row.policy)
    needed = _samples_needed(choosing, tolerance)
    has_enough = needed is not None and len(run.readable) >= needed

    verdict: Verdict
    if winner:
        verdict = "confirmed" if has_enough else "too few samples"
    elif undecided or (needed is not None and not has_enough):
        verdict = "too few samples"
    else:
        verdict = "not confirmed" if held_out else "none within tolerance"
    variant = _variant_of(winner) if winner else REFERENCE
    return Tuning(
        verdict=verdict,
        setting=variant.label,
        options={"policy": variant.policy, **_shared_under(variant, run)},
        uses_lown=Policy.parse(variant.policy).certifies,
        tolerance=tolerance,
        choosing=choosing,
        confirming=confirming,
        undecided=undecided,
        samples_needed=needed,
        skipped=skipped,
    )


def check_sample_count(samples: Sequence[Sample]) -> None:
    if len(samples) < 2:
        raise ValueError(_TOO_FEW_SAMPLES)


def split(count: int, seed: int) -> tuple[list[int], list[int]]:
    """Return two halves of `range(count)`. Each consecutive pair is split at random.

    So sorted data is shared evenly, and a sample keeps its side when more are added after it.
    """
    coin = random.Random(seed)
    halves: tuple[list[int], list[int]] = ([], [])
    side = 0
    for index in range(count):
        side = coin.getrandbits(1) if index % 2 == 0 else 1 - side
        halves[side].append(index)
    return halves


def _readable_halves(run: Run) -> list[list[int]]:
    """Return the halves without the samples that are left out, so mending one moves no other."""
    readable = set(run.readable)
    halves = [[i for i in half if i in readable] for half in split(len(run.samples), run.seed)]
    if not all(halves):
        raise ValueError(_TOO_FEW_SAMPLES)
    return halves


def passes(row: Row, tolerance: float) -> bool:
    """Return whether the whole of each of its intervals is within the tolerance, or above it."""
    intervals = _intervals(row)
    return bool(intervals) and all(_is_within(low, tolerance) for low, _ in intervals)


def _is_undecided(row: Row, tolerance: float) -> bool:
    could_pass = all(_is_within(high, tolerance) for _, high in _intervals(row))
    return could_pass and not passes(row, tolerance)


def _is_within(share: float, tolerance: float) -> bool:
    return share >= 1 - tolerance - _ROUNDING


def _intervals(row: Row) -> list[tuple[float, float]]:
    if row.share_interval is None:
        return []
    return [interval for interval in (row.share_interval, row.grammar_interval) if interval]


def _cheaper_than_baseline(rows: Sequence[Row], cheapest_by: str) -> list[Row]:
    """Return the rows that cost less than the baseline, the cheapest first."""

    def cost(row: Row) -> float:
        if cheapest_by == "flops":
            return row.relative_flops
        if row.relative_time is None:
            raise ValueError(
                "the records hold times from unlike conditions, so none can be called the fastest: "
                "use another output file"
            )
        return row.relative_time

    return sorted((row for row in rows if cost(row) < 1), key=cost)


def _picks(candidates: Sequence[Row], tolerance: float) -> list[Row]:
    """Return the cheapest row that passes, and a fallback, preferably one with room to spare.

    There are no more than two. A bad setting passes one end of a 95% interval 2.5% of the time, so
    two tries on the same samples keep that risk to 5%.
    """
    passing = [row for row in candidates if passes(row, tolerance)]
    safer = [row for row in passing[1:] if passes(row, tolerance / 2)]
    return passing[:1] + (safer or passing[1:])[:1]


def _samples_needed(choosing: Comparison, tolerance: float) -> int | None:
    """Return the fewest samples on which a setting that never differs could be confirmed.

    A bootstrap sees no risk where no sample differs. But n such samples only show, with 95%
    confidence, that under 3/n of all answers do. A sample that the baseline fails shows nothing.
    """
    if tolerance == 0:
        return None
    scores = choosing.baseline_scores
    informative_share = sum(score > 0 for score in scores) / len(scores)
    return 2 * math.ceil(3 / tolerance / informative_share - _ROUNDING)


def _refuse_score_of_zero(comparison: Comparison) -> None:
    if not any(comparison.baseline_scores):
        raise ValueError(
            f"the baseline scores 0 under the metric {comparison.metric} on all "
            f"{len(comparison.samples)} samples to choose on, so there is no score to keep: the "
            "samples are too few, or free text needs the metric chrf"
        )


def _runnable(run: Run, policies: Sequence[str] | None) -> tuple[list[Variant], dict[str, str]]:
    """Return the settings to try, and why any of the default ladder's are left out."""
    labels = policies or default_ladder(run.samples, run.model.parts.gen_length)
    variants = []
    skipped = {}
    for label in dict.fromkeys(labels):
        variant = Variant.parse(label)
        try:
            run.check(variant)
            if variant.step_divisor > 1 and "steps" not in _shared_under(variant, run):
                raise ValueError(f"no flag can say {label!r}, since the samples' steps differ")
        except ValueError as error:
            if policies:
                raise
            skipped[label] = str(error)
        else:
            variants.append(variant)
    return variants, skipped


def _variant_of(row: Row) -> Variant:
    return replace(Variant.parse(row.policy), policy=row.resolved_policy)


def _shared_under(variant: Variant, run: Run) -> dict[str, Any]:
    length = run.model.parts.gen_length
    return shared_options([variant.applied_to(sample.request, length) for sample in run.samples])
