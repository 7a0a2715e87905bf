"""The same rows, with awkward cells, give the same requests in every form and every order."""

import csv
import json
import random

import pytest

from lown.evaluation import read_samples
from lown.vision.payloads import unwrap
from support.data_forms import write_tar
from support.helpers import write_jsonl

pyarrow = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")
pytest.importorskip("datasets", minversion="5.2")

TEXTS = [
    *("007", "1.50", "None", "nan", "NA", "2021-03-04", "yes", "3", "true", "1e3", "[2014, 2016]"),
    *(" and", "so ", 'a "b", c; d', "two\nlines", "two\r\nlines", "猫", "a\\b", "=1+1", "{x}"),
]
SPELLED_LISTS = {"['1/2', '0.5']": ("1/2", "0.5"), "['cat' 'kitten']": ("cat", "kitten")}
INSTRUCTION = "Answer with the option's letter from the given choices directly."


def draw_row(rng, number):
    """Return a row, and the prompt, the stop and the answers that it stands for."""
    question = rng.choice(TEXTS)
    stop = rng.choice([None, " and", "\n", " ", "007"])
    row = {"id": f"00{number}", "question": question, "stop": stop, "choices": None}
    if rng.random() < 0.6:
        answer = rng.choice([*TEXTS, *SPELLED_LISTS])
        return row | {"answer": answer}, (question, stop, SPELLED_LISTS.get(answer, (answer,)))
    choices = rng.sample(TEXTS, 3)
    index = rng.randrange(3)
    answer = rng.choice(["ABC"[index], str(index), choices[index]])
    lines = [f"{letter}. {choice.strip()}" for letter, choice in zip("ABC", choices, strict=True)]
    prompt = "\n".join([question, *lines, INSTRUCTION])
    return row | {"choices": choices, "answer": answer}, (prompt, stop, ("ABC"[index],))


def picture_of(row):
    return f"the picture of {row['id']}".encode()


def beside_pictures(folder, rows):
    for row in rows:
        (folder / f"{row['id']}.png").write_bytes(picture_of(row))
    return [row | {"file_name": f"{row['id']}.png"} for row in rows]


def write_table(path, rows):
    if path.suffix == ".jsonl":
        write_jsonl(path, [{k: v for k, v in row.items() if v is not None} for row in rows])
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows, indent=1))
    elif path.suffix == ".parquet":
        parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        with path.open("w", newline="", encoding="utf-8") as file:
            delimiter = "\t" if path.suffix == ".tsv" else ","
            writer = csv.DictWriter(file, list(rows[0]), delimiter=delimiter)
            writer.writeheader()
            writer.writerows(rows)


def write(form, folder, rows, rng):
    """Return the name to read. A form that opens with a slash is read through its folder."""
    path = folder / form.lstrip("/")
    if path.suffix == ".tar":
        files = [(f"{row['id']}.json", json.dumps(row).encode()) for row in rows]
        files += [(f"{row['id']}.png", picture_of(row)) for row in rows]
        write_tar(path, dict(rng.sample(files, len(files))))
    elif form == "held.parquet":
        write_table(path, [row | {"image": {"bytes": picture_of(row)}} for row in rows])
    else:
        write_table(path, beside_pictures(folder, rows))
    return folder if form.startswith("/") else path


@pytest.mark.parametrize(
    "form",
    [
        *("a.jsonl", "a.json", "a.csv", "a.tsv", "a.parquet", "held.parquet", "a.tar"),
        *("/metadata.jsonl", "/metadata.csv", "/metadata.parquet", "/test.jsonl", "/0.tar"),
    ],
)
def test_every_form_and_order_gives_the_rows_as_written(tmp_path, form):
    for seed in range(8):
        rng = random.Random(seed)
        drawn = [draw_row(rng, number) for number in range(rng.randint(1, 25))]
        expected = {row["id"]: (*meant, picture_of(row)) for row, meant in drawn}
        for order in range(2):
            folder = tmp_path / f"{seed}-{order}"
            folder.mkdir()
            rows = [row for row, _ in rng.sample(drawn, len(drawn))]
            samples = read_samples(write(form, folder, rows, rng), columns={"stop": "stop"})
            read = {}
            for sample in samples:
                request = sample.request
                image = unwrap(request.images)
                picture = image if isinstance(image, bytes) else image.read_bytes()
                read[sample.id] = (request.prompt, request.stop, sample.answers, picture)
            assert read == expected and len(samples) == len(rows)


@pytest.mark.parametrize("form", ["a.jsonl", "a.csv", "a.parquet", "a.tar", "/metadata.csv"])
@pytest.mark.parametrize("place", [0, 1])
def test_what_could_mean_two_things_is_refused_in_every_form_and_order(tmp_path, form, place):
    rows = [{"id": "clear", "question": "?", "choices": ["x", "y"], "answer": "1"}]
    rows.insert(place, {"id": "unclear", "question": "?", "choices": list("1234"), "answer": "2"})
    source = write(form, tmp_path, rows, random.Random(0))
    with pytest.raises(ValueError, match="give --answer-as text or index"):
        read_samples(source)
    settled = {sample.id: sample.answers for sample in read_samples(source, answer_as="index")}
    assert settled == {"clear": ("B",), "unclear": ("C",)}


def test_only_the_plural_name_makes_a_list_of_numbers(tmp_path):
    (tmp_path / "a.csv").write_text('question,answers\n?,"[2014, 2016]"\n')
    assert read_samples(tmp_path / "a.csv")[0].answers == ("2014", "2016")
    (sample,) = read_samples(tmp_path / "a.csv", columns={"answer": "answers"})
    assert sample.answers == ("[2014, 2016]",)
