"""Tokens and traces against those of each family's own code. See data/*/README.md."""

import pytest

import lown
from lown.decoding.schedules import Schedule
from lown.layers.flops import FlopModel
from support import cases
from support.checkpoints import read
from support.helpers import write_jsonl


@pytest.mark.parametrize(("family", "case"), cases.params(*cases.FAMILIES))
def test_baseline(tiny, family, case):
    model, expected = tiny(family), case["expected"]["baseline"]
    result = model.generate(**vars(cases.request(family, case, policy="baseline")))
    assert model.family == family
    assert result.tokens == expected["tokens"] and result.text is None
    unmasked = expected.get("unmasked") or [step["positions"] for step in expected["trace"]]
    assert [step.positions for step in result.trace] == unmasked
    assert result.cost.visual_tokens == case["expected"]["visual_tokens"]


@pytest.mark.parametrize("family", cases.FAMILIES)
def test_lown_alone(tiny, family):
    """The batch below holds every case to the same expectations."""
    case = min(read(family, "cases"), key=lambda case: case["expected"]["visual_tokens"] or 1e9)
    result = tiny(family).generate(**vars(cases.request(family, case)))
    cases.check_lown(result, case["expected"]["lown"])


@pytest.mark.parametrize("family", cases.FAMILIES)
def test_all_cases_in_one_batch(tiny, family):
    every = read(family, "cases")
    results = tiny(family).generate_batch([cases.request(family, case) for case in every], 5)
    for result, case in zip(results, every, strict=True):
        cases.check_lown(result, case["expected"]["lown"])


@pytest.mark.parametrize(("family", "case"), cases.params("llada-v", file="fast_dllm"))
def test_fast_dllm(tiny, family, case):
    result = tiny(family).generate(**vars(cases.request(family, case, policy="baseline")))
    assert result.tokens == case["expected"]["tokens"]
    steps = [
        {"refresh": not s.cached, "positions": s.positions, "tokens": s.tokens}
        for s in result.trace
    ]
    assert steps == case["expected"]["trace"]


def test_lavida_schedules():
    for row in read("lavida", "schedules"):
        spec = f"shift:{row['shift']}" if row["shift"] else row["schedule"]
        steps_that_run = [count for count in row["expected"] if count]
        assert Schedule.parse(spec).counts(row["masks"], row["steps"]) == steps_that_run, row


def test_dream_schedules():
    for case in read("dream-vl", "cases"):
        written = [count for count in case["expected"]["upstream_counts"] if count]
        counts = Schedule.parse("dream").counts(sum(written), case["options"]["steps"])
        assert counts == written == case["expected"]["schedule"][0], case["name"]


def test_cost_formula_gives_the_authors_counts():
    """From their run of LLaDA-V on COCO image 285 (hyeon9698/LOWN, assets/bear.json)."""
    flops = FlopModel(
        num_layers=32, hidden_size=4096, kv_size=4096, intermediate_size=12288, vocab_size=126349
    )
    full, text = flops.paper_flops(3576), flops.paper_flops(93)
    assert (full, text) == (60321929822208, 1398948175872)
    assert 32 * flops.head_flops(3576) == 118442956947456
    layers = 13 * flops.layer_flops(3576, 3576**2) + 20 * flops.layer_flops(93, 93**2)
    assert layers == 762121405071360
    assert round((13 * full + 20 * text) / (32 * full), 5) == 0.42074


@pytest.mark.parametrize(("family", "name"), [("dream-vl", "entropy"), ("mmada", "padding")])
def test_a_loop_of_ones_own(tiny, family, name):
    model, case = tiny(family), cases.named(family, name)
    forward = model.prepare(case["input_ids"], cases.request(family, case).images)
    options = {key: value for key, value in case["options"].items() if key != "images"}
    padding = read(family, "config")["pad_token_id"]
    result = lown.decode(
        forward, accept="all", mask_id=model.mask_id, repeatable_token=padding, **options
    )
    cases.check_lown(result, case["expected"]["lown"])


@pytest.mark.parametrize("family", ["dream-vl", "mmada"])
def test_evaluate_writes_its_report(cli, tiny_folder, tmp_path, family):
    folder, case = tiny_folder(family), read(family, "cases")[0]
    request = cases.request(family, case)
    row = {"prompt": request.prompt, "image": str(request.images[0]), "gen_length": 1}
    data, report = write_jsonl(tmp_path / "data.jsonl", [row]), tmp_path / "report.html"
    second = ["--image-tokenizer", folder / "image_tokenizer"] if family == "mmada" else []
    status, table, errors = cli(
        "evaluate", "--model", folder, *second, "--data", data, "--report", report
    )
    assert status == 0 and "| lown " in table, errors
    assert "data:image/jpeg" in report.read_text()
