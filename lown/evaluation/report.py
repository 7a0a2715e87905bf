"""A comparison as one HTML page that needs no other file and runs no script."""

import base64
import io
from collections.abc import Mapping, Sequence
from html import escape

from lown import demo
from lown.engine.answer_text import text_pieces
from lown.engine.media import as_list, lift_media
from lown.engine.planning import make_plan
from lown.evaluation.comparison import Comparison
from lown.evaluation.figures import disagreement_map, score_against_flops
from lown.evaluation.measurements import image_dependence
from lown.evaluation.run import NO_IMAGES, Answer, options_of
from lown.evaluation.samples import Sample
from lown.evaluation.table import LEGEND, comparison_cells, left_out_line, peak_memory_line
from lown.evaluation.variants import REFERENCE
from lown.files.records import versions
from lown.model import Model
from lown.vision.sources import hold_image

_SAMPLES_SHOWN = 8
_IMAGES_SHOWN = 4  # for each sample
_SAMPLES_MAPPED = 32
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1e293b }
body { max-width: 1180px; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .7rem; border-bottom: 1px solid #e2e8f0 }
th, td { text-align: left; vertical-align: top }
svg { max-width: 100%; height: auto }
mark { background: #fed7aa; border-radius: 3px }
section { display: flex; flex-wrap: wrap; gap: 1rem; margin: 1.5rem 0; align-items: flex-start }
section > div { flex: 1 1 24rem }
section td, section p { white-space: pre-wrap; overflow-wrap: anywhere; margin: 0 0 .4rem }
.wide { overflow-x: auto }
.wide td + td { white-space: nowrap }
.wide td:first-child { min-width: 12rem; overflow-wrap: anywhere }
section th { width: 16rem; overflow-wrap: anywhere }
"""


def render_report(
    model: Model, comparison: Comparison, other_tasks: Mapping[str, Comparison] | None = None
) -> str:
    """Return the page. For its map, this measures image dependence on the first few samples."""
    comparison = comparison.with_baseline()
    tables = [_table(comparison)]
    for title, other in (other_tasks or {}).items():
        tables.append(f"<h2>On {title}</h2>{_table(other.with_baseline())}")
    mapped = [
        REFERENCE.applied_to(sample.request, model.parts.gen_length)
        for sample in comparison.samples[:_SAMPLES_MAPPED]
    ]
    dependence = image_dependence(model, mapped)
    notices = []
    if model.name == "demo":
        notices.append(f"<p>{demo.NOTICE} It shows the mechanism, not the paper's accuracy.</p>")
    if not any(answer.cost["visual_tokens"] for row in comparison.answers for answer in row):
        notices.append(f"<p><b>{escape(NO_IMAGES)}</b></p>")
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
<h1>{escape(comparison.model)} on {len(comparison.samples)} samples</h1>{"".join(notices)}
<p>The baseline reads the image at every step, and uses no speed-up. {LEGEND}
{escape(peak_memory_line(comparison))} {left_out_line(comparison)}</p>
{"".join(tables)}
<h2>Cost and score</h2>{score_against_flops(comparison, other_tasks)}
<h2>Settings</h2>{_settings(model, comparison)}
<h2>Where the image matters</h2>
<p>Along the baseline's path on the first {len(mapped)} samples, removing the image changes a
written token at {dependence.dependent_steps} of {dependence.steps} steps. The map shows where the
two views, with and without the image, predict different tokens.</p>{disagreement_map(dependence)}
<h2>Sample answers</h2>
<p><mark>Marked</mark> tokens were written by a step that ran a FULL forward.</p>
{shown}
</body></html>
"""


def _table(comparison: Comparison) -> str:
    header, *rows = comparison_cells(comparison)
    table = _table_row("th", header) + "".join(_table_row("td", row) for row in rows)
    return f'<div class="wide"><table>{table}</table></div>'


def _table_row(tag: str, cells: Sequence[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"


def _settings(model: Model, comparison: Comparison) -> str:
    """Return a table of what a reader needs to run the comparison again."""
    loading = dict(comparison.settings)
    shared = loading.pop("options", {})
    given = {name for sample in comparison.samples for name in options_of(sample.request)}
    varying = dict.fromkeys(sorted(given - {"policy", *shared}), "(each sample's own)")
    defaults = {"gen_length": model.parts.gen_length, "temperature": 0}
    options = {**defaults, **model.parts.family.option_defaults, **shared, **varying}
    for name in ("steps", "block_length"):
        options.setdefault(name, options["gen_length"])
    groups = {
        "decoding, unless a row says otherwise": options,
        "model and run": {**loading, "metric": comparison.metric},
        "versions": versions(),
    }
    rows = []
    for title, values in groups.items():
        listed = ", ".join(f"{name}={value}" for name, value in values.items() if value is not None)
        rows.append(f"<tr><th>{title}</th><td>{escape(listed)}</td></tr>")
    return f"<table>{''.join(rows)}</table>"


def _sample(model: Model, comparison: Comparison, index: int) -> str:
    sample = comparison.samples[index]
    expected = f"<p>Expected: {escape(' / '.join(sample.answers))}</p>" if sample.answers else ""
    answers = "".join(
        f"<tr><th>{escape(row.policy)}</th><td>{_marked(model, answers[index])}</td></tr>"
        for row, answers in zip(comparison.rows, comparison.answers, strict=True)
    )
    prompt = escape(str(lift_media(sample.request).prompt))
    words = f"<p><b>{prompt}</b></p>{expected}<table>{answers}</table>"
    return f"<section>{_thumbnails(model, sample)}<div>{words}</div></section>"


def _thumbnails(model: Model, sample: Sample) -> str:
    """Return tags that show each of a sample's images, or its video's first frame."""
    request = lift_media(sample.request)
    if request.video is None:
        pictures = [hold_image(image).read() for image in as_list(request.images)[:_IMAGES_SHOWN]]
    else:
        pictures = make_plan(model.parts, request).visuals[0].read_tiles()[:1]
    tags = []
    for picture in pictures:
        encoded = io.BytesIO()
        picture.thumbnail((240, 240))
        picture.save(encoded, "JPEG", quality=90)
        source = f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"
        tags.append(f'<img src="{source}" alt="The image of sample {escape(str(sample.id))}">')
    return "".join(tags)


def _marked(model: Model, answer: Answer) -> str:
    pieces = text_pieces(model.parts, answer.tokens)
    full = set(answer.full_positions)
    return "".join(
        f"<mark>{escape(p)}</mark>" if i in full and p else escape(p) for i, p in enumerate(pieces)
    )
