"""The CSV's probabilities, and its columns for a schema's fields."""

import csv
import json
import math
from dataclasses import replace

import pytest

import lown
from lown.files.probabilities import field_probabilities, lowest_probability
from support.byte_model import write_byte_model
from support.helpers import read_jsonl, write_jsonl
from support.stored_records import read_csv


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_byte_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def parts(folder):
    return lown.load(folder, "cpu").parts


@pytest.fixture
def generate(cli, folder, tmp_path):
    """Answers these rows into a.jsonl and a.csv, and returns the status and the error output."""

    def run(rows, *flags):
        source = write_jsonl(tmp_path / "rows.jsonl", rows)
        files = ("--input", source, "--output", tmp_path / "a.jsonl", "--csv", tmp_path / "a.csv")
        model = ("--model", folder, "--device", "cpu", "--steps", 2)
        status, _, err = cli("generate", *model, *files, *flags)
        return status, err

    return run


def result_of(tokens, logprobs):
    return lown.Result(None, tokens, [], lown.Cost(), logprobs=logprobs)


def only(**values):
    """The schema that allows these fields' values, and no others."""
    properties = {name: {"const": value} for name, value in values.items()}
    return {"type": "object", "properties": properties, "required": list(values)}


def test_each_byte_of_a_value_counts_for_its_own_field_alone(parts):
    runs = [
        *[('{"a,": ', None), ('"€\\"}"', "a,"), (', "n":', None), ("-41,", "n")],
        *[('"deep" : ', None), ('{"n": [1]}', "deep"), (',"é":', None), ("null", "é"), ("}", None)],
    ]
    tokens = parts.tokenizer.encode("".join(text for text, _ in runs))
    owners = [owner for text, owner in runs for _ in text.encode()]
    for doubted, owner in enumerate(owners):
        logprobs = [-1.0 * (position == doubted) for position in range(len(tokens))]
        expected = {name: math.exp(-(name == owner)) for name in ("a,", "n", "deep", "é")}
        assert field_probabilities(parts, result_of(tokens, logprobs)) == expected


@pytest.mark.parametrize("text", ["{}", '[{"a": 1}]', '"{\\"a\\": 1}"', "1"])
def test_other_json_has_no_fields(parts, text):
    tokens = parts.tokenizer.encode(text)
    assert field_probabilities(parts, result_of(tokens, [0.0] * len(tokens))) == {}


def test_the_lowest_leaves_out_given_tokens_and_the_padding_after_the_text(parts):
    (end,) = parts.family.stops
    padding = replace(parts, family=replace(parts.family, stops=(), text_ends_at=(end,)))
    tokens = [*parts.tokenizer.encode("abc"), parts.token_ids[end], 0]
    assert lowest_probability(padding, result_of(tokens, [None, -2, -1, -3, -9])) == math.exp(-2)
    assert lowest_probability(padding, result_of([], [])) is None


def test_the_table_has_each_answers_lowest_probability_also_when_it_resumes(generate, tmp_path):
    rows = [{"prompt": "a", "gen_length": 4}, {"prompt": "b", "gen_length": 6}]
    assert generate(rows[:1])[0] == generate(rows)[0] == 0
    records = read_jsonl(tmp_path / "a.jsonl")
    assert all(len(record["logprobs"]) == len(record["tokens"]) for record in records)
    lowest = [float(row["lowest_probability"]) for row in read_csv(tmp_path / "a.csv")]
    assert lowest == [math.exp(min(record["logprobs"])) for record in records]


def test_each_field_has_a_column_with_its_probability_beside_it(generate, tmp_path):
    pytest.importorskip("outlines_core")
    awkward = {"text": "=1+1", "lowest": -3, "=a,\n": True, "n": None, "n_probability": 0.5}
    nested = {"properties": {"all": only(é=1)}, "required": ["all"]}
    rows = [
        {"prompt": "a", "json_schema": only(**awkward), "gen_length": 96},
        {"prompt": "b", "json_schema": nested},
        {"prompt": "c", "gen_length": 2},
        {"prompt": "d", "json_schema": only(text="far too long"), "gen_length": 2},
    ]
    for _ in range(2):  # the second run replaces the first one's table
        status, err = generate(rows)
        assert status == 1 and "shortest answer" in err
    with (tmp_path / "a.csv").open(newline="", encoding="utf-8-sig") as file:
        header, *cells = csv.reader(file, quoting=csv.QUOTE_NONNUMERIC)
    names = ["answer.text", "answer.lowest", "'=a,\n", "n", "answer.n_probability", "all"]
    assert header[5:17:2] == names and header[6:17:2] == [f"{name}_probability" for name in names]
    assert [row[5:17:2] for row in cells] == [
        ["'=1+1", -3, "true", "", 0.5, ""],
        ["", "", "", "", "", '{"é": 1}'],
        *[[""] * 6] * 2,
    ]
    assert json.loads(cells[0][1]) == awkward

    (record,) = (each for each in read_jsonl(tmp_path / "a.jsonl") if each["id"] == 0)
    start = record["text"].index('"=1+1"')
    assert cells[0][6] == math.exp(min(record["logprobs"][start : start + 6]))
    assert cells[0][6:17:2] == [*record["field_probabilities"].values(), ""]


def test_a_column_that_the_user_added_among_the_fields_is_safe(generate, tmp_path):
    rows, table = [{"prompt": "a", "gen_length": 2}], tmp_path / "a.csv"
    generate(rows)
    own = table.read_text()
    for added in ('"checked",', '"checked","by",'):
        table.write_text(own.replace('"full_forwards"', f'{added}"full_forwards"'))
        assert "would be overwritten" in generate(rows)[1]
