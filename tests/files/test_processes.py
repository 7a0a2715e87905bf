"""Two processes under torchrun. They take long to start, so one start runs every command."""

import json
import shutil

from support.first_demo import FIRST_DEMO
from support.helpers import read_jsonl, scene, torchrun, write_jsonl, write_requests

DEMO = ("--model", FIRST_DEMO, "--device", "cpu", "--steps", 8)


def rows_of(printed):
    return [row | {"relative_time": None} for row in printed["rows"]], printed["left_out"]


def texts(path):
    return sorted((record["id"], record["text"]) for record in read_jsonl(path))


def test_two_processes_do_as_one(cli, tmp_path):
    requests = write_requests(tmp_path, 7)
    generate = ("generate", *DEMO, "--input", requests, "--output")
    cli(*generate, tmp_path / "one.jsonl")
    # A killed process has left its shard behind.
    shard = write_jsonl(tmp_path / "two.jsonl.rank3", read_jsonl(tmp_path / "one.jsonl")[:2])
    left = shard.read_text()

    # The second process checks the second record, and reads the second sample.
    edited = shutil.copytree(tmp_path, tmp_path / "edited")
    scene(9).save(edited / f"{read_jsonl(shard)[1]['id']}.png")
    refused = (
        "generate",
        *DEMO,
        "--input",
        edited / requests.name,
        "--output",
        edited / "one.jsonl",
    )
    damaged = shutil.copytree(edited, tmp_path / "damaged")
    (damaged / "1.png").write_text("no picture")
    unrecorded = ("evaluate", *DEMO, "--json", "--data", damaged / requests.name, "--limit", 4)

    sampled = ("--limit", 5, "--temperature", 0.5, "--policy", "lown", "--policy", "random")
    evaluate = ("evaluate", *DEMO, "--demo-task", "captions", "--json", *sampled, "--output")
    expected = [cli(*unrecorded)[1], cli(*evaluate, tmp_path / "whole.jsonl")[1]]
    records = read_jsonl(tmp_path / "whole.jsonl")
    assert len(records) == 15 and {"versions", "settings", "options", "score"} <= set(records[0])
    begun = write_jsonl(tmp_path / "begun.jsonl", records[:3])

    commands = [refused, (*generate, tmp_path / "two.jsonl"), unrecorded, (*evaluate, begun)]
    done = torchrun("tests.files.commands", json.dumps([[*map(str, each)] for each in commands]))
    printed = list(map(json.loads, done.stdout.splitlines()))
    assert [each["status"] for each in printed if "status" in each] == [2, 0, 0, 0], done.stderr
    assert done.stderr.count("is about another image") == 2

    assert texts(tmp_path / "two.jsonl") == texts(tmp_path / "one.jsonl")
    assert (tmp_path / "two.jsonl").read_text().startswith(left)
    assert [path.name for path in tmp_path.glob("two*")] == ["two.jsonl"]
    tables = [rows_of(each) for each in printed if "rows" in each]
    assert tables == [rows_of(json.loads(each)) for each in expected] and "1" in tables[0][1]
    assert read_jsonl(begun)[:3] == records[:3] and len(read_jsonl(begun)) == 15
    assert "seed was" in cli(*evaluate, begun, "--seed", 1)[2]
