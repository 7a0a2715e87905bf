"""A comparison as one HTML page that needs no other file and runs no script."""

import base64
import io
from dataclasses import replace
from html import escape

from lown import demo
from lown.engine.answer_text import text_pieces
from lown.engine.planning import make_plan
from lown.evaluation.comparison import Comparison
from lown.evaluation.figures import disagreement_map, score_against_flops
from lown.evaluation.measurements import image_dependence
from lown.evaluation.run import Answer
from lown.evaluation.samples import Sample
from lown.evaluation.table import comparison_cells
from lown.evaluation.variants import REFERENCE
from lown.model import Model

_SAMPLES_SHOWN = 8
_SAMPLES_MAPPED = 32
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1e293b }
body { max-width: 1040px; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .7rem; border-bottom: 1px solid #e2e8f0 }
th, td { text-align: left; vertical-align: top }
svg { max-width: 100%; height: auto }
mark { background: #fed7aa; border-radius: 3px }
section { display: flex; flex-wrap: wrap; gap: 1rem; margin: 1.5rem 0; align-items: flex-start }
section > div { flex: 1 1 24rem }
section td, section p { white-space: pre-wrap; overflow-wrap: anywhere; margin: 0 0 .4rem }
.wide { overflow-x: auto }
"""


def render_report(model: Model, comparison: Comparison) -> str:
    """Also measures image dependence, on the first few samples."""
    header, *rows = comparison_cells(comparison)
    table = "".join(
        "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) + "</tr>"
        for tag, row in [("th", header), *(("td", row) for row in rows)]
    )
    mapped = [
        REFERENCE.applied_to(s.request, model.parts.gen_length)
        for s in comparison.samples[:_SAMPLES_MAPPED]
    ]
    dependence = image_dependence(model, mapped)
    toy = (
        f"<p>{demo.NOTICE} It shows the mechanism, not the paper's accuracy.</p>"
        if model.name == "demo"
        else ""
    )
    shown = "\n".join(
        _sample(model, comparison, index)
        for index in range(min(_SAMPLES_SHOWN, len(comparison.samples)))
    )
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>lown: {escape(comparison.model)}</title><style>{_STYLE}</style></head><body>
<h1>{escape(comparison.model)} on {len(comparison.samples)} samples</h1>{toy}
<p>FLOPs and time are relative to what the baseline spent.
FULL and TEXT-ONLY are forwards a sample.</p>
<div class="wide"><table>{table}</table></div>
<h2>Score against FLOPs</h2>{score_against_flops(comparison)}
<h2>Where the image matters</h2>
<p>Along the baseline's path on the first {len(mapped)} samples, removing the image changes a
written token at {dependence.dependent_steps} of {dependence.steps} steps. The darker a cell, the
more often the views disagree there; white is not a candidate.</p>{disagreement_map(dependence)}
<h2>Sample answers</h2>
<p><mark>Marked</mark> tokens were written by a step that ran a FULL forward.</p>
{shown}
</body></html>
"""


def _sample(model: Model, comparison: Comparison, index: int) -> str:
    sample = comparison.samples[index]
    expected = f"<p>Expected: {escape(' / '.join(sample.answers))}</p>" if sample.answers else ""
    answers = "".join(
        f"<tr><th>{escape(row.policy)}</th><td>{_marked(model, answers[index])}</td></tr>"
        for row, answers in zip(comparison.rows, comparison.answers, strict=True)
    )
    prompt = escape(str(sample.request.prompt))
    words = f"<p><b>{prompt}</b></p>{expected}<table>{answers}</table>"
    return f"<section>{_thumbnails(model, sample)}<div>{words}</div></section>"


def _thumbnails(model: Model, sample: Sample) -> str:
    """Each image padded to a square, or a video's first frame."""
    request = (
        sample.request
        if sample.request.video is not None
        else replace(sample.request, image_mode="pad")
    )
    tags = []
    for visual in make_plan(model.parts, request).visuals[:4]:
        tile, encoded = visual.read_tiles()[0], io.BytesIO()
        tile.thumbnail((240, 240))
        tile.save(encoded, "JPEG", quality=90)
        source = f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"
        tags.append(f'<img src="{source}" alt="The image of sample {escape(str(sample.id))}">')
    return "".join(tags)


def _marked(model: Model, answer: Answer) -> str:
    pieces = text_pieces(model.parts, answer.tokens)
    full = set(answer.full_positions)
    return "".join(
        f"<mark>{escape(p)}</mark>" if i in full and p else escape(p) for i, p in enumerate(pieces)
    )
