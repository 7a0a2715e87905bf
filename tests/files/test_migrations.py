"""Records of format 1. The releases wrote those in format_1/ themselves, with these commands."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from support.editing import rewrite
from support.first_demo import FIRST_DEMO
from support.helpers import read_jsonl, write_jsonl
from support.stored_records import STORED, read_csv

DEMO = ("--model", FIRST_DEMO, "--device", "cpu")
SHORT = (*DEMO, "--gen-length", 8)
SAMPLED = (*SHORT, "--steps", 2, "--temperature", 0.5)
PAPERS_RULE = ("--accept", "all")
ONE_SCENE = ("--demo-task", "captions", "--limit", 1)
UNDER_THE_PAPERS_RULE = {
    "answers": ("generate", *DEMO, "--steps", 8, "--input", "requests.jsonl"),
    "evaluation": ("evaluate", *DEMO, "--steps", 2, *ONE_SCENE),
    "folder.677a586": ("generate", "What?", *SAMPLED, "--input", "*.png"),
}
for release in ("49acc08", "677a586", "1da96d3"):
    UNDER_THE_PAPERS_RULE |= {
        f"answers.{release}": ("generate", *SAMPLED, "--input", "pictures.csv"),
        f"evaluation.{release}": ("evaluate", *SAMPLED, "--data", "data.jsonl"),
    }
CAPTION = ("generate", "What?", *SHORT, "--input", "*.png")


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))


def is_unchanged(output):
    return Path(output).read_bytes() == (STORED / output).read_bytes()


@pytest.mark.parametrize("name", UNDER_THE_PAPERS_RULE)
def test_the_papers_rule_resumes_with_its_flag_and_the_refusal_names_it(cli, name):
    command = (*UNDER_THE_PAPERS_RULE[name], "--output", f"{name}.jsonl")
    status, _, err = cli(*command)
    assert status == 2 and "--accept all" in err
    assert cli(*command, *PAPERS_RULE)[0] == 0 and is_unchanged(f"{name}.jsonl")


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("accept", CAPTION),
        ("accept", (*CAPTION, "--accept", "factor:1")),
        ("baseline", (*CAPTION, "--policy", "baseline")),
        ("baseline", (*CAPTION, "--policy", "baseline", *PAPERS_RULE)),
        ("evaluation-accept", ("evaluate", *SHORT, *ONE_SCENE)),
        ("evaluation-accept", ("evaluate", *SHORT, *ONE_SCENE, "--accept", "factor:1")),
    ],
)
def test_answers_that_the_new_default_does_not_change_need_no_flag(cli, name, command):
    output = f"{name}.1da96d3.jsonl"
    assert cli(*command, "--output", output)[0] == 0 and is_unchanged(output)


@pytest.mark.parametrize("name", ["answers.49acc08", "answers.1da96d3", "evaluation.677a586"])
def test_the_first_demos_answers_are_not_taken_for_its_successors(cli, name):
    output = f"{name}.jsonl"
    command = (*UNDER_THE_PAPERS_RULE[name], *PAPERS_RULE, "--output", output)
    status, _, err = cli(*command, "--model", "demo")
    assert status == 2 and "written by the first demo model" in err and is_unchanged(output)


def test_answers_under_factor_1_are_not_taken_for_the_papers(cli):
    status, _, err = cli(*CAPTION, *PAPERS_RULE, "--output", "accept.1da96d3.jsonl")
    assert status == 2 and "accept was 'factor:1', now 'all'" in err


def test_an_older_evaluation_gains_a_row_under_the_new_default(cli):
    output = Path("evaluation.1da96d3.jsonl")
    command = (*UNDER_THE_PAPERS_RULE[output.stem], *PAPERS_RULE, "--output", output)
    for _ in range(2):
        assert cli(*command, "--policy", "lown", "--policy", "lown,accept=factor:1")[0] == 0
        assert output.read_bytes().startswith((STORED / output).read_bytes())
        added = read_jsonl(output)[4:]
        assert [(r["format_version"], r["options"]["accept"]) for r in added] == [
            (2, "factor:1")
        ] * 2


def test_an_older_answer_has_no_probability_in_the_table(cli):
    output, table = Path("accept.1da96d3.jsonl"), Path("table.1da96d3.csv")
    assert cli(*CAPTION, "--output", output, "--csv", table)[0] == 0
    (record,), (row,) = read_jsonl(output), read_csv(table)
    assert (record["format_version"], row["text"]) == (1, record["text"])
    assert row["lowest_probability"] == ""


def test_an_older_answer_that_was_cut_grows_and_its_table_is_replaced(cli):
    output, table = Path("accept.1da96d3.jsonl"), Path("table.1da96d3.csv")
    (cut,) = read_jsonl(output)
    assert cli(*CAPTION, "--max-tokens", 12, "--output", output, "--csv", table)[0] == 0
    (grown,) = read_jsonl(output)
    assert (grown["tokens"][:8], len(grown["tokens"])) == (cut["tokens"], 12)
    assert [row["text"] for row in read_csv(table)] == [grown["text"]]


@pytest.mark.filterwarnings("ignore:the data's field")
def test_records_written_without_the_choices_name_the_way_to_resume(cli):
    """The release that wrote these records did not read a column of choices."""
    output = "choices.677a586.jsonl"
    rerun = ("evaluate", *SAMPLED, *PAPERS_RULE, "--data", "choices.jsonl", "--output", output)
    status, _, err = cli(*rerun)
    assert status == 2 and "--column choices=" in err
    assert cli(*rerun, "--column", "choices=")[0] == 0 and is_unchanged(output)


def test_times_under_unknown_conditions_are_not_divided_into_new_ones(cli):
    command = (*UNDER_THE_PAPERS_RULE["evaluation.49acc08"], *PAPERS_RULE, "--json")
    policies = ("--policy", "lown", "--policy", "routing")
    _, out, err = cli(*command, *policies, "--output", "evaluation.49acc08.jsonl")
    older, newer = json.loads(out)["rows"]
    assert older["relative_time"] > 0 and newer["relative_time"] is None
    assert "backend was unknown" in err


def as_if_on_a_folder(output, folder, **settings):
    records = read_jsonl(output)
    for record in records:
        record["settings"] |= {"model": str(folder), **settings}
    write_jsonl(output, records)
    return (
        *UNDER_THE_PAPERS_RULE[output.stem],
        *PAPERS_RULE,
        "--model",
        folder,
        "--output",
        output,
    )


def test_a_record_from_before_the_digests_resumes_and_gains_an_answer(cli, demo_copy):
    output = Path("answers.49acc08.jsonl")
    command = as_if_on_a_folder(output, demo_copy)
    kept, dropped = read_jsonl(output)
    write_jsonl(output, [kept])
    assert cli(*command)[0] == 0
    old, new = read_jsonl(output)
    assert old == kept and new["id"] == dropped["id"] and "weights" not in new["settings"]


def test_an_older_record_still_tells_further_training(cli, demo_copy):
    # This is what 677a586 stored for a copy of the demo's checkpoint.
    command = as_if_on_a_folder(
        Path("answers.677a586.jsonl"), demo_copy, weights="4e67b1ca61e9186d"
    )
    assert cli(*command)[0] == 0
    rewrite(demo_copy, tensors={"model.mm_projector.2.bias": torch.ones(64)})
    status, _, err = cli(*command)
    assert status == 2 and "weights was" in err
