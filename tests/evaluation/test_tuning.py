import json
import shlex

import pytest

import lown
from lown.cli.tune import as_flags
from lown.evaluation import Sample, compare, demo_samples, tune
from lown.evaluation.ladder import default_ladder
from lown.evaluation.tuning import split
from lown.evaluation.variants import Variant
from support.helpers import answer, demo_request, read_jsonl, write_jsonl

TUNE = ("tune", "--model", "demo", "--device", "cpu")
# From the cheapest to the dearest. The suffix tells a scripted metric whose answer it sees.
CHEAP = "baseline,steps=1,suffix=red"
MIDDLE = "lown,steps=1,suffix=blue blue"
DEAR = "baseline,steps=2,suffix=green"


def scripted(model, count, scores, tolerance=0.5):
    """Tune where `scores[setting](half, place in that half)` is a sample's score, or else 1."""
    halves = split(count, seed=0)
    request = demo_request(gen_length=4, stop=[])
    samples = [Sample(index, request, (str(index),)) for index in range(count)]

    def metric(text, reference):
        half = int(int(reference) in halves[1])
        for setting, score in scores.items():
            if text.endswith(setting.rpartition("=")[2]):
                return score(half, halves[half].index(int(reference)))
        return 1

    return tune(model, samples, [DEAR, CHEAP, MIDDLE], tolerance=tolerance, metric=metric)


def test_the_cheapest_that_passes_is_confirmed_on_other_samples(demo):
    tuning = scripted(demo, 12, {CHEAP: lambda half, place: 0.4})
    assert (tuning.verdict, tuning.setting, tuning.uses_lown) == ("confirmed", MIDDLE, True)
    chosen_on = {sample.id for sample in tuning.choosing.samples}
    confirmed_on = {sample.id for sample in tuning.confirming.samples}
    assert chosen_on == set(range(12)) - confirmed_on and len(chosen_on) == 6
    assert [row.policy for row in tuning.confirming.rows] == [MIDDLE]


def test_the_interval_decides_and_not_the_mean(demo):
    tuning = scripted(demo, 12, {CHEAP: lambda half, place: place > 1})
    assert tuning.choosing.rows[1].share_of_baseline > 0.5
    assert (tuning.setting, tuning.undecided) == (MIDDLE, [CHEAP])


def test_a_pick_that_fails_on_the_other_half_gives_way_to_one_with_room_to_spare(demo):
    scores = {CHEAP: lambda half, place: 1 - half, MIDDLE: lambda half, place: 0.6}
    tuning = scripted(demo, 12, scores)
    assert [row.policy for row in tuning.confirming.rows] == [CHEAP, DEAR]
    assert (tuning.verdict, tuning.setting, tuning.uses_lown) == ("confirmed", DEAR, False)


@pytest.mark.parametrize(
    ("score", "verdict", "tries"),
    [
        (lambda half, place: 0.1, "none within tolerance", 0),
        (lambda half, place: 1 - half, "not confirmed", 2),
        (lambda half, place: place % 2, "too few samples", 0),
    ],
)
def test_with_no_winner_the_baseline_stays(demo, score, verdict, tries):
    tuning = scripted(demo, 12, dict.fromkeys([CHEAP, MIDDLE, DEAR], score))
    assert (tuning.verdict, tuning.options["policy"]) == (verdict, "baseline")
    assert "steps" not in tuning.options
    assert len(tuning.confirming.rows if tuning.confirming else []) == tries


def test_a_few_samples_that_all_agree_confirm_nothing(demo):
    tuning = scripted(demo, 4, {}, tolerance=0.05)
    assert tuning.confirming.rows[0].share_interval == (1, 1)
    assert (tuning.verdict, tuning.setting, tuning.samples_needed) == (
        "too few samples",
        CHEAP,
        120,
    )


def test_on_demo_scenes_grammar_must_hold_too(cli):
    flags = ("--limit", 4, "--steps", 12, "--policy", "baseline,steps=1", "--tolerance", 0.2)
    out = cli(*TUNE, *flags)[1]
    assert "no (grammar)" in out and out.endswith("\n--policy baseline --steps 12\n")


def test_the_halves_keep_their_samples_when_more_are_added():
    first, second = split(100, seed=3)
    assert split(41, seed=3) == ([i for i in first if i < 41], [i for i in second if i < 41])
    assert len(first) == 50 and {index % 2 for index in first} == {0, 1}


def test_the_ladder_has_each_speed_up_with_and_without_lown():
    ladder = [Variant.parse(label) for label in default_ladder(demo_samples(1), 48)]
    tried = {(v.policy, v.options.get("cache"), "parallel" in v.options) for v in ladder}
    assert len(tried) == 2 * 3 * 2
    assert not any("dual" in label for label in default_ladder(demo_samples(1), 16))


def test_the_flags_can_be_pasted_and_a_rerun_resumes(cli, bundled, tmp_path):
    output = tmp_path / "records.jsonl"
    flags = (*TUNE, "--limit", 2, "--steps", 6, "--tolerance", "100%", "--output", output)
    status, out, err = cli(*flags)
    assert status == 0 and "2 samples are too few to tell" in out
    assert "Left out baseline,steps=T/4" in err
    records = read_jsonl(output)
    write_jsonl(output, records[:5])
    printed = json.loads(cli(*flags, "--json")[1])
    assert printed["flags"] == out.splitlines()[-1]
    assert read_jsonl(output)[:5] == records[:5] and len(read_jsonl(output)) == len(records)
    assert ("does not use LOWN" in out) == printed["setting"].startswith("baseline")

    samples = demo_samples(1, steps=6)
    samples[0].request.images[0].save(tmp_path / "scene.png")
    pasted = shlex.split(printed["flags"])
    generated = cli("generate", *TUNE[1:], "--image", tmp_path / "scene.png", "--json", *pasted)
    ((measured,),) = compare(bundled, samples, [printed["setting"]]).answers
    assert json.loads(generated[1])["cost"]["executed_flops"] == measured.cost["executed_flops"]


def test_awkward_options_survive_a_shell(cli, bundled):
    options = {"steps": 3, "stop": ["a cross", "-"], "draft": [9, 2], "prefix_lm": True}
    pasted = shlex.split(as_flags(options))
    printed = json.loads(cli("generate", "What?", *TUNE[1:], "--json", *pasted)[1])
    assert printed["tokens"] == answer(bundled, lown.Request("What?", **options)).tokens
    assert as_flags({"stop": [], "suffix": "-it's"}) == "--no-stop --suffix='-it'\"'\"'s'"


def test_a_baseline_that_scores_nothing_is_refused_before_the_ladder(demo, tmp_path):
    samples = [Sample(index, demo_request(steps=2), ("a cat",)) for index in range(2)]
    with pytest.raises(ValueError, match=r"scores 0 .* chrf"):
        tune(demo, samples, output=tmp_path / "records.jsonl")
    assert len(read_jsonl(tmp_path / "records.jsonl")) == 1


def test_samples_that_are_left_out_do_not_count_as_evidence(demo):
    request = demo_request(gen_length=4, steps=2)
    samples = [Sample(index, request, "yes") for index in range(6)]
    samples[0] = Sample(0, lown.Request("What?", [b"no picture"], gen_length=4, steps=2), "yes")
    with pytest.warns(UserWarning, match="1 of 6 samples are left out"):
        tuning = tune(demo, samples, ["baseline,steps=1"], tolerance=1, metric=lambda *_: 1)
    assert (tuning.samples_needed, tuning.verdict) == (6, "too few samples")
