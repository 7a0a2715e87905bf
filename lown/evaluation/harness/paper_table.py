"""Our figures beside the paper's, as a table of text cells."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from lown.evaluation.harness import paper
from lown.evaluation.harness.paper import Benchmark


@dataclass(frozen=True)
class Outcome:
    benchmark: Benchmark
    scores: list[float] | None = None  # the baseline's, then LOWN's
    relative_flops: float | None = None  # executed FLOPs over the baseline's


def table_cells(outcomes: Sequence[Outcome]) -> list[list[str]]:
    """Return our figures beside the published ones, with averages over the rows that we scored."""

    def shown(values: Sequence[float | None] | None) -> list[str]:
        digits = (2, 2, 3)
        return [
            "-" if v is None else f"{v:.{d}f}"
            for v, d in zip(values or [None] * 3, digits, strict=True)
        ]

    cells = [
        [
            "benchmark",
            "baseline",
            "LOWN",
            "FLOPs",
            "published baseline",
            "published LOWN",
            "published FLOPs",
        ]
    ]
    for o in outcomes:
        cells.append(
            [
                o.benchmark.name,
                *shown([*(o.scores or (None, None)), o.relative_flops]),
                *shown(o.benchmark.published),
            ]
        )
    scored = [
        (o.benchmark, (*o.scores, o.relative_flops or 0.0))
        for o in outcomes
        if o.scores and o.scores[0]
    ]
    if scored:
        published = [
            (benchmark, benchmark.published) for benchmark, _ in scored if benchmark.published
        ]
        averages = [
            [
                100,
                fmean(paper.share_of_baseline(b, *row[:2]) for b, row in rows),
                fmean(row[2] for _, row in rows),
            ]
            if len(rows) == len(scored)
            else None
            for rows in (scored, published)
        ]
        cells.append([f"average of {len(scored)}, %", *shown(averages[0]), *shown(averages[1])])
    return cells
