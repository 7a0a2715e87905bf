"""An output replaces only lown's own earlier one, and only with a whole new one."""

import errno
import os

import pytest

from lown.files.outputs import write_csv, write_text
from support.first_demo import FIRST_DEMO
from support.helpers import answer, demo_request, read_jsonl, scene
from support.stored_records import read_csv

DEMO = ("--model", FIRST_DEMO, "--device", "cpu")
EVALUATE = ("evaluate", *DEMO, "--demo-task", "captions", "--limit", 1, "--gen-length", 2)
SCENES = (6, 4, 0)  # of one, two and three shapes, each of which takes 15 tokens


@pytest.fixture
def generate(cli, tmp_path):
    for index in range(3):
        scene(SCENES[index]).save(tmp_path / f"{index}.png")
    files = ("--input", tmp_path / "*.png", "--output", tmp_path / "answers.jsonl")
    return lambda *flags: cli("generate", "Describe the image.", *DEMO, *files, *flags)


@pytest.mark.parametrize(
    ("flag", "name", "content"),
    [
        ("--csv", "products.csv", "sku,price\n1,2\n"),
        ("--csv", "metadata.csv", "file_name,text\n0.png,mine\n"),
        ("--csv", "export.txt", '\ufeff"id","text"\n'),
        ("--csv", "table.csv", "setting,facts,time\n"),
        ("--report", "index.html", "<!doctype html>\n<title>My site</title>"),
        ("--figure", "logo.svg", '<svg xmlns="http://www.w3.org/2000/svg"/>'),
    ],
)
def test_the_users_own_file_is_refused(cli, generate, tmp_path, flag, name, content):
    path = tmp_path / name
    path.write_text(content)
    outcomes = [cli(*EVALUATE, flag, path), *[generate(flag, path) for _ in range(flag == "--csv")]]
    for status, _, err in outcomes:
        assert status == 2 and "would be overwritten" in err
    assert path.read_text() == content


@pytest.mark.parametrize("flag", ["--csv", "--report", "--figure"])
def test_an_evaluation_replaces_its_earlier_output_through_a_link(cli, tmp_path, flag):
    (tmp_path / "link").symlink_to("out")
    for policy in ("baseline", "routing"):
        assert cli(*EVALUATE, "--policy", policy, flag, tmp_path / "link")[0] == 0
    assert (tmp_path / "link").is_symlink() and "routing" in (tmp_path / "out").read_text()


def test_a_table_to_which_the_user_added_a_column_is_theirs(cli, generate, tmp_path):
    for number, run in enumerate([generate, lambda *flags: cli(*EVALUATE, *flags)]):
        table = tmp_path / f"{number}.csv"
        assert run("--gen-length", 2, "--csv", table)[0] == 0
        table.write_bytes(table.read_bytes().replace(b"\r\n", b",checked\r\n"))
        assert "would be overwritten" in run("--gen-length", 2, "--csv", table)[2]


def test_reproduce_spares_a_summary_of_the_users(cli, tmp_path):
    (tmp_path / "summary.json").write_text("{}")
    assert "would be overwritten" in cli("reproduce", "--output", tmp_path)[2]


@pytest.mark.parametrize(
    "write", [lambda path: write_csv(path, ["a"], [[1]]), lambda path: write_text(path, "new")]
)
def test_a_full_disk_leaves_the_earlier_file_whole(tmp_path, monkeypatch, write):
    def no_room(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "earlier").write_text("whole")
    monkeypatch.setattr(os, "fsync", no_room)
    with pytest.raises(OSError, match=r"earlier: cannot be written \(No space"):
        write(tmp_path / "earlier")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["whole"]


def test_cut_answers_are_counted_and_a_higher_ceiling_redoes_only_them(generate, demo, tmp_path):
    table, output = tmp_path / "a.csv", tmp_path / "answers.jsonl"
    flags = ("--csv", table, "--sidecar", "--gen-length", 40)
    status, _, err = generate(*flags)
    assert status == 0 and "1 of the answers are cut" in err and "raise --max-tokens" in err
    assert [row["finish_reason"] for row in read_csv(table)] == ["stop", "stop", "length"]
    finished = [record for record in read_jsonl(output) if record["id"] != "2.png"]

    status, _, err = generate(*flags, "--max-tokens", 44)
    *kept, redone = read_jsonl(output)
    assert status == 0 and "warning" not in err and kept == finished
    expected = answer(demo, demo_request(SCENES[2], gen_length=40, max_tokens=44))
    row = read_csv(table)[2]
    assert len(redone["tokens"]) > 40
    assert row["text"] == expected.text == (tmp_path / "2.txt").read_text()
    assert int(row["executed_flops"]) == expected.cost.executed_flops

    stored = output.read_bytes()
    for lower in ((), ("--max-tokens", 20)):
        status, _, err = generate(*flags, *lower)
        assert status == 2 and "a higher max_tokens" in err and output.read_bytes() == stored


def test_a_ceiling_that_shortened_the_response_leaves_no_answer_behind(generate, demo, tmp_path):
    """In a response of 20 tokens, the demo model leaves a shape out and then stops."""
    assert "1 of the answers are cut" in generate("--max-tokens", 20, "--sidecar")[2]
    assert "cut" not in generate("--sidecar")[2].replace(str(tmp_path), "")
    expected = [answer(demo, demo_request(index)).text for index in SCENES]
    assert sorted(each["text"] for each in read_jsonl(tmp_path / "answers.jsonl")) == sorted(
        expected
    )
    assert [(tmp_path / f"{index}.txt").read_text() for index in range(3)] == expected


def test_a_cut_answer_stays_if_the_longer_one_fails(generate, tmp_path):
    generate("--max-tokens", 4)
    cut = read_jsonl(tmp_path / "answers.jsonl")
    assert generate("--max-batch-tokens", 10)[0] == 1
    assert read_jsonl(tmp_path / "answers.jsonl")[:3] == cut


def test_an_evaluation_counts_its_cut_answers_and_lengthens_them(cli, tmp_path):
    output = tmp_path / "records.jsonl"
    flags = (*EVALUATE, "--output", output, "--policy", "lown", "--policy", "lown,max_tokens=3")
    assert "Under lown, 1 of 1 answers are cut" in cli(*flags)[2]
    assert cli(*flags, "--max-tokens", 5)[0] == 0
    lengths = {record["policy"]: len(record["tokens"]) for record in read_jsonl(output)}
    assert lengths == {"baseline": 5, "lown": 5, "lown,max_tokens=3": 3}
    assert len(read_jsonl(output)) == 3


def test_a_single_answer_that_is_cut_says_so(cli):
    assert (
        "cut at its limit of tokens: raise --max-tokens"
        in cli("generate", "--model", "demo", "--max-tokens", 3)[2]
    )
    assert "cut" not in cli("generate", "--model", "demo")[2]
