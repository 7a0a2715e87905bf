"""A comparison as a table of text cells, for the terminal, the docs and the report."""

from collections.abc import Sequence

from lown.evaluation.comparison import Comparison


def comparison_cells(comparison: Comparison) -> list[list[str]]:
    """The header, then a row for each setting."""
    has_grammar = comparison.metric == "facts"
    header = [
        "setting",
        comparison.metric,
        *["grammar"] * has_grammar,
        "of baseline (95% interval)",
    ]
    cells = [[*header, "FLOPs", "time", "FULL", "TEXT-ONLY"]]
    for row in comparison.rows:
        share = "-"
        if row.share_interval is not None:
            low, high = row.share_interval
            share = f"{row.share_of_baseline:.1%} ({low:.1%} to {high:.1%})"
        matched = not row.policy.startswith(row.resolved_policy)
        cells.append(
            [
                f"{row.policy} ({row.resolved_policy})" if matched else row.policy,
                f"{row.score:.3f}",
                *([f"{row.grammar:.3f}"] if has_grammar else []),
                share,
                f"{row.relative_flops:.3f}",
                f"{row.relative_time:.3f}",
                f"{row.full_forwards:.1f}",
                f"{row.text_forwards:.1f}",
            ]
        )
    return cells


def markdown_table(cells: Sequence[Sequence[str]]) -> str:
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    rows = [cells[0], ["-" * width for width in widths], *cells[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)
