import itertools
import math
import re
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from lown.evaluation import Sample, compare, demo_samples, tune
from lown.evaluation.figures import score_against_flops
from lown.evaluation.report import render_report
from support import cases
from support.checkpoints import read


@pytest.fixture(scope="module")
def comparison(demo):
    """Its rows are all but equal, and none is the reference."""
    samples = demo_samples(1, steps=6, cache="prefix")
    return compare(demo, samples, ["baseline", "period:1", "random:1"], batch_size=3)


def test_the_report_shows_the_baseline_the_settings_and_a_scale(demo, comparison):
    page = render_report(demo, comparison)
    assert re.search(r"<td>baseline, with no speed-up</td>(<td>[^<]*</td>){3}<td>1.000</td>", page)
    assert "<th>executed FLOPs</th>" in page and "peak memory" in page
    for setting in ("steps=6", "gen_length=48", "cache=prefix", "dtype=float32", "batch_size=3"):
        assert setting in page
    assert re.findall(r">(\d+)%</text>", page) == ["100", "75", "50", "25", "0"]


def test_the_baseline_is_not_shown_twice(demo):
    comparison = compare(demo, demo_samples(1, steps=2), ["lown", "baseline"])
    assert [row.policy for row in comparison.with_baseline().rows] == ["lown", "baseline"]


def test_equal_rows_do_not_hide_each_other_and_large_scores_stay_inside(comparison):
    rows = [replace(row, score=40.0, relative_flops=2.0) for row in comparison.rows]
    chart = ElementTree.fromstring(score_against_flops(replace(comparison, rows=rows)))
    circles = chart.findall("{*}circle")
    centres = [(float(circle.get("cx")), float(circle.get("cy"))) for circle in circles]
    assert len(centres) == 4 * 3
    closest = min(itertools.starmap(math.dist, itertools.combinations(centres, 2)))
    assert closest > 2 * float(circles[0].get("r"))
    assert max(x for x, _ in centres) < float(chart.get("width"))


@pytest.mark.parametrize("family", cases.FAMILIES)
@pytest.mark.slow
def test_every_family_can_be_tuned_and_reported(tiny, family):
    model = tiny(family)
    request = cases.request(family, read(family, "cases")[0])
    ladder = ["lown,accept=factor:1"]
    tuning = tune(model, [Sample(0, request), Sample(1, request)], ladder, tolerance=1)
    page = render_report(model, tuning.choosing)
    assert all(f"<td>{setting}</td>" in page for setting in ("baseline", *ladder))
    assert "<img" in page and f"family={family}" in page
