"""A comparison as a table of text cells, for the terminal, the docs and the report."""

from collections.abc import Mapping, Sequence

from lown.evaluation.comparison import Comparison, Row
from lown.evaluation.samples import DEMO_TASKS

LEGEND = (
    "Executed FLOPs and time are shares of what the baseline spent on the same samples. FULL and "
    "TEXT-ONLY are the forwards with and without the image, for an average sample."
)
_LAST_COLUMNS = ["of baseline (95% interval)", "executed FLOPs", "time", "FULL", "TEXT-ONLY"]


def comparison_cells(
    comparison: Comparison, other_tasks: Mapping[str, Comparison] | None = None
) -> list[list[str]]:
    """Return the header, and then a row for each setting.

    Each other task has the same settings, and adds their scores and FLOPs as the last columns.
    """
    header = ["setting", comparison.metric]
    if any(row.grammar is not None for row in comparison.rows):
        header.append("grammar")
    if any(row.unpicked is not None for row in comparison.rows):
        header.append("picked none")
    header += _LAST_COLUMNS
    rows = [_row_cells(row) for row in comparison.rows]
    for title, other in (other_tasks or {}).items():
        header += [title, f"{title}: executed FLOPs"]
        for cells, row in zip(rows, other.rows, strict=True):
            cells += [f"{row.score:.3f}", f"{row.relative_flops:.3f}"]
    return [header, *rows]


def is_comparison_header(header: Sequence[str]) -> bool:
    """Return whether these are the columns of `comparison_cells`, under any metric."""
    optional = ("grammar", "picked none", *DEMO_TASKS.values())
    after_metric = [
        name for name in header[2:] if name.removesuffix(": executed FLOPs") not in optional
    ]
    return header[0] == "setting" and after_metric == _LAST_COLUMNS


def _row_cells(row: Row) -> list[str]:
    is_matched = not row.policy.startswith(row.resolved_policy)
    setting = f"{row.policy} ({row.resolved_policy})" if is_matched else row.policy
    share = "-"
    if row.share_interval is not None:
        low, high = row.share_interval
        share = f"{row.share_of_baseline:.1%} ({low:.1%} to {high:.1%})"
    cells = [setting, f"{row.score:.3f}"]
    if row.grammar is not None:
        cells.append(f"{row.grammar:.3f}")
    if row.unpicked is not None:
        cells.append(str(row.unpicked))
    return [
        *cells,
        share,
        f"{row.relative_flops:.3f}",
        "-" if row.relative_time is None else f"{row.relative_time:.3f}",
        f"{row.full_forwards:.1f}",
        f"{row.text_forwards:.1f}",
    ]


def peak_memory_line(comparison: Comparison) -> str:
    peak = comparison.peak_memory_bytes
    if peak is None:
        return "The peak memory was not recorded."
    device = comparison.settings["device"]
    return f"The peak memory was {peak / 1e9:.2f} GB ({device}), the model included."


def left_out_line(comparison: Comparison) -> str:
    """Return a sentence that counts the samples that could not be read, or else empty text."""
    count = len(comparison.left_out)
    return (
        f"Samples that could not be read, and are left out of every row: {count}." if count else ""
    )


def markdown_table(cells: Sequence[Sequence[str]]) -> str:
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    rows = [cells[0], ["-" * width for width in widths], *cells[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)
