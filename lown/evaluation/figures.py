"""The report's two figures, as SVG."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape

from lown.evaluation.comparison import Comparison
from lown.evaluation.measurements import ImageDependence

SCORE_TITLE = "Executed FLOPs and score of each setting"
_ACCENT = "#c2410c"
_MUTED = "#475569"
_GRID = "#e2e8f0"
_STRIPE = "#f1f5f9"

# The chart's layout, in pixels.
_CHARACTER_WIDTH = 7
_LONGEST_LABEL = 70  # in characters
_HEADING_HEIGHT = 46
_ROW_HEIGHT = 24
_AXIS_WIDTH = 130
_PANEL_WIDTH = 200  # an axis, and the figures to its right


@dataclass(frozen=True)
class _Panel:
    """One column of the chart, with a value for each row."""

    title: str
    subtitle: str
    values: Sequence[float]


def _svg(width: int, height: int, title: str, body: Sequence[str]) -> str:
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        'role="img" font-family="sans-serif" font-size="12" '
        f'fill="#1e293b"><title>{escape(title)}</title>'
        f'<rect width="{width}" height="{height}" fill="white"/>\n' + "\n".join(body) + "\n</svg>\n"
    )


def _text(x: float, y: float, content: str, anchor: str = "middle", extra: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" {extra}>{escape(content)}</text>'


def _line(x1: float, y1: float, x2: float, y2: float, colour: str, width: int = 1) -> str:
    ends = f'x1="{x1:.0f}" y1="{y1:.0f}" x2="{x2:.0f}" y2="{y2:.0f}"'
    return f'<line {ends} stroke="{colour}" stroke-width="{width}"/>'


def _rectangle(x: float, y: float, width: float, height: float, fill: str, extra: str = "") -> str:
    place = f'x="{x:.2f}" y="{y:.2f}" width="{width:.2f}" height="{height:.2f}"'
    return f'<rect {place} fill="{fill}" {extra}/>'


def score_against_flops(
    comparison: Comparison, other_tasks: Mapping[str, Comparison] | None = None
) -> str:
    """Return a chart with a line for each setting, the costliest first, so none hides another."""
    rows = sorted(comparison.with_baseline().rows, key=lambda row: -row.relative_flops)
    panels = [
        _Panel("executed FLOPs", "of the baseline's", [row.relative_flops for row in rows]),
        _Panel(comparison.metric, "higher is better", [row.score for row in rows]),
    ]
    if all(row.grammar is not None for row in rows):
        panels.append(_Panel("grammar", "higher is better", [row.grammar or 0.0 for row in rows]))
    for title, other in (other_tasks or {}).items():
        # The baseline may be a row of one comparison, and added to another under its own name.
        assert other.baseline is not None
        by_setting = {row.policy: row for row in other.rows}
        scores = [by_setting.get(row.policy, other.baseline).score for row in rows]
        panels.append(_Panel(title, "higher is better", scores))
    labels = [_shortened(row.policy) for row in rows]
    colours = [_ACCENT if row.policy.startswith("lown") else _MUTED for row in rows]
    labels_width = 24 + _CHARACTER_WIDTH * max(map(len, labels))
    width = labels_width + _PANEL_WIDTH * len(panels)

    body = []
    for index, (label, colour) in enumerate(zip(labels, colours, strict=True)):
        top = _HEADING_HEIGHT + _ROW_HEIGHT * index
        if index % 2 == 0:
            body.append(_rectangle(0, top, width, _ROW_HEIGHT, _STRIPE))
        body.append(_text(8, top + 16, label, "start", f'fill="{colour}"'))
    for index, panel in enumerate(panels):
        body += _draw_panel(panel, labels_width + _PANEL_WIDTH * index, colours)
    height = _HEADING_HEIGHT + _ROW_HEIGHT * len(rows) + 24
    return _svg(width, height, SCORE_TITLE, body)


def _shortened(label: str) -> str:
    return label if len(label) <= _LONGEST_LABEL else f"{label[: _LONGEST_LABEL - 3]}..."


def _draw_panel(panel: _Panel, left: int, colours: Sequence[str]) -> list[str]:
    highest = max(1.0, *panel.values)
    bottom = _HEADING_HEIGHT + _ROW_HEIGHT * len(panel.values)
    body = [
        _text(left, 20, panel.title, "start", 'font-weight="bold"'),
        _text(left, 36, panel.subtitle, "start", f'fill="{_MUTED}"'),
    ]
    for share in (0, 0.5, 1):
        x = left + _AXIS_WIDTH * share
        body.append(_line(x, _HEADING_HEIGHT, x, bottom, _GRID))
        body.append(_text(x, bottom + 16, f"{highest * share:.3g}"))
    for index, (value, colour) in enumerate(zip(panel.values, colours, strict=True)):
        x = left + _AXIS_WIDTH * value / highest
        y = _HEADING_HEIGHT + _ROW_HEIGHT * (index + 0.5)
        body.append(_line(left, y, x, y, colour, width=2))
        body.append(f'<circle cx="{x:.0f}" cy="{y:.0f}" r="4" fill="{colour}"/>')
        body.append(_text(left + _AXIS_WIDTH + 12, y + 4, f"{value:.3f}", "start"))
    return body


def disagreement_map(dependence: ImageDependence) -> str:
    """Return a map with a cell for each step and position, beside the scale of its colours."""
    shares = dependence.disagreement
    steps = max(len(shares), 1)
    length = max(map(len, shares), default=1)
    left, top, width, height = 48, 8, 576, 300
    cell_width = width / length
    cell_height = height / steps
    body = ['<g shape-rendering="crispEdges">']
    for step, row in enumerate(shares):
        for position, share in enumerate(row):
            if share is not None:
                x = left + cell_width * position
                y = top + cell_height * step
                body.append(_cell(x, y, cell_width, cell_height, share))
    body += [
        "</g>",
        _text(left + width / 2, top + height + 20, "position in the response"),
        _text(left, top + height + 20, "0", "start"),
        _text(left + width, top + height + 20, str(length - 1), "end"),
        _text(-top - height / 2, 20, "step", extra='transform="rotate(-90)"'),
        _text(left - 8, top + 10, "0", "end"),
        _text(left - 8, top + height, str(steps - 1), "end"),
        *_scale(left + width + 24, top),
    ]
    return _svg(left + width + 180, top + height + 32, "Disagreement by position and step", body)


def _cell(x: float, y: float, width: float, height: float, share: float) -> str:
    # Even a share of 0 has a tint, which tells it from a position that is not masked.
    return _rectangle(x, y, width, height, _ACCENT, f'opacity="{0.08 + 0.92 * share:.2f}"')


def _scale(left: int, top: int) -> list[str]:
    body = [
        _text(left, top + 10, "samples in which", "start"),
        _text(left, top + 26, "the views disagree", "start"),
    ]
    y = top + 38
    for share in (1, 0.75, 0.5, 0.25, 0):
        body.append(_cell(left, y, 20, 20, share))
        body.append(_text(left + 28, y + 14, f"{share:.0%}", "start"))
        y += 20
    body.append(_rectangle(left, y + 10, 20, 20, "white", f'stroke="{_GRID}"'))
    body.append(_text(left + 28, y + 24, "not being decoded", "start"))
    return body
