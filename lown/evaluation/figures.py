"""The report's two figures, as SVG."""

import math
from collections.abc import Sequence
from html import escape

from lown.evaluation.comparison import Comparison
from lown.evaluation.measurements import ImageDependence

_ACCENT, _MUTED = "#c2410c", "#475569"


def _svg(width: int, height: int, title: str, body: Sequence[str]) -> str:
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        'role="img" font-family="sans-serif" font-size="12" '
        f'fill="#1e293b"><title>{escape(title)}</title>'
        f'<rect width="{width}" height="{height}" fill="white"/>\n' + "\n".join(body) + "\n</svg>\n"
    )


def _text(x: float, y: float, content: str, anchor: str = "middle", extra: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" {extra}>{escape(content)}</text>'


def _line(x1: float, y1: float, x2: float, y2: float, colour: str = "#e2e8f0") -> str:
    return f'<line x1="{x1:.0f}" y1="{y1:.0f}" x2="{x2:.0f}" y2="{y2:.0f}" stroke="{colour}"/>'


def score_against_flops(comparison: Comparison) -> str:
    """One panel for the score and, for demo scenes, one for grammar. FLOPs are on a log scale."""
    rows = comparison.rows
    panels = {comparison.metric: [row.score for row in rows]}
    if comparison.metric == "facts":
        panels["grammar"] = [row.grammar or 0.0 for row in rows]
    flops = [math.log2(max(row.relative_flops, 1e-3)) for row in rows]
    lowest, highest = math.floor(min(*flops, -2)), math.ceil(max(*flops, 0))
    colours = [_ACCENT if row.policy.startswith("lown") else _MUTED for row in rows]
    top, side, pitch = 24, 260, 330

    def marker(x: float, y: float, index: int) -> list[str]:
        circle = f'<circle cx="{x:.0f}" cy="{y:.0f}" r="8" fill="{colours[index]}" stroke="white"/>'
        return [circle, _text(x, y + 3.5, str(index + 1), extra='fill="white" font-size="10"')]

    body = []
    for panel, (name, scores) in enumerate(panels.items()):
        left = 56 + panel * pitch
        for tick in range(5):
            y = top + side * (1 - tick / 4)
            body += [
                _line(left, y, left + side, y),
                _text(left - 12, y + 4, f"{tick / 4:g}", "end"),
            ]
        for power in range(lowest, highest + 1):
            x = left + side * (power - lowest) / (highest - lowest)
            label = f"1/{2**-power}" if power < 0 else str(2**power)
            body += [_line(x, top, x, top + side), _text(x, top + side + 22, label)]
        body.append(_text(left + side / 2, top + side + 42, "FLOPs, relative to the baseline"))
        body.append(_text(-top - side / 2, left - 42, name, extra='transform="rotate(-90)"'))
        for index, (log_flops, score) in enumerate(zip(flops, scores, strict=True)):
            body += marker(
                left + side * (log_flops - lowest) / (highest - lowest),
                top + side * (1 - score),
                index,
            )
    legend = len(panels) * pitch + 24
    for index, row in enumerate(rows):
        body += [
            *marker(legend, top + 19 * index, index),
            _text(legend + 14, top + 19 * index + 4, row.policy, "start"),
        ]
    width = legend + 24 + 7 * max(len(row.policy) for row in rows)
    return _svg(width, max(top + side + 56, top + 19 * len(rows)), "Score against FLOPs", body)


def disagreement_map(dependence: ImageDependence) -> str:
    shares = dependence.disagreement
    steps, length = max(len(shares), 1), max(map(len, shares), default=1)
    left, top, width, height = 48, 8, 576, 300
    cell = f'width="{width / length:.2f}" height="{height / steps:.2f}"'
    body = ['<g shape-rendering="crispEdges">']
    for step, row in enumerate(shares):
        for position, share in enumerate(row):
            if share is not None:
                place = (
                    f'x="{left + width * position / length:.2f}" '
                    f'y="{top + height * step / steps:.2f}"'
                )
                body.append(
                    f'<rect {place} {cell} fill="{_ACCENT}" opacity="{0.08 + 0.92 * share:.2f}"/>'
                )
    body += [
        "</g>",
        _text(left + width / 2, top + height + 20, "position in the response"),
        _text(left, top + height + 20, "0", "start"),
        _text(left + width, top + height + 20, str(length - 1), "end"),
        _text(-top - height / 2, 20, "step", extra='transform="rotate(-90)"'),
        _text(left - 8, top + 10, "0", "end"),
        _text(left - 8, top + height, str(steps - 1), "end"),
    ]
    return _svg(left + width + 8, top + height + 32, "Disagreement by position and step", body)
