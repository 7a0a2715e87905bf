import codecs
import json
import random

import pytest

from lown.files.entries import Selection, read_entries
from lown.files.outputs import write_csv
from support.helpers import write_jsonl

ROWS = [
    {"prompt": 'Qu\'est-ce, là; "ça"?', "image": "in/a b.png", "answer": "42", "steps": 4},
    {"prompt": "猫", "image": "c.png", "answer": "cat"},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'prompt,image,answer,steps\n"Qu\'est-ce, là; ""ça""?",in/a b.png,42,4\n猫,c.png,cat,\n'


def separated(delimiter):
    return CSV.replace(",", delimiter).replace(f"ce{delimiter}", "ce,")


def entries(tmp_path, content, name="data.csv", is_scored=False):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_entries(tmp_path / name, {"steps": 8}, is_scored))


def name_for(text):
    return "data.json" if text.lstrip()[:1] in ("[", "{") else "data.txt"


LAYOUTS = {
    "JSON Lines": LINES,
    "blank lines": "\n \n" + LINES.replace("\n", "\n\n"),
    "array": json.dumps(ROWS),
    "indented array": json.dumps(ROWS, indent=2),
    "numbers as answers": LINES.replace('"42"', "42"),
    "steps from a data frame": LINES.replace('"steps": 4', '"steps": 4.0'),
    "steps as text": LINES.replace('"steps": 4', '"steps": "4"'),
    "key case": LINES.replace('"prompt"', '"Question"'),
    "backslashes": LINES.replace("in/", "in\\\\"),
    "CSV": CSV,
    "semicolons": separated(";"),
    "tabs": separated("\t"),
    "header case and spaces": CSV.replace("prompt,image,answer", " Prompt , Image Path,ANSWER "),
    "spaces after commas": CSV.replace(",", ", ").replace(",  ", ", "),
    "joined files": CSV.replace("猫", "\ufeffprompt,image,answer,steps\n猫"),
    "title row": "My questions,,,\n\n" + CSV + ",,,\n",
    "Excel's hint": "sep=;\n" + separated(";"),
    "whole number with a point": CSV.replace(",4\n", ",4.0\n"),
    "pandas index": "".join(
        f"{i},{line}\n" for i, line in zip(["", 0, 1], CSV.splitlines(), strict=True)
    ),
}
SAVINGS = {
    "UTF-8": str.encode,
    "mark and CRLF": lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
    "CR, no last newline": lambda text: text.rstrip("\n").replace("\n", "\r").encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 with no mark": lambda text: text.encode("utf-16-be"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.filterwarnings("ignore:The column 'steps'")
def test_ordinary_files_give_the_clean_result(tmp_path, layout, saving):
    text = LAYOUTS[layout]
    read = entries(tmp_path, SAVINGS[saving](text), name_for(text), is_scored=True)
    assert [
        (e.id, e.request.prompt, e.request.images, e.request.steps, e.answers) for e in read
    ] == [
        (0, ROWS[0]["prompt"], tmp_path / "in/a b.png", 4, ("42",)),
        (1, "猫", tmp_path / "c.png", 8, ("cat",)),
    ]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (b'{"prompt": "a"', "not valid JSON"),
        (b"[1]", "expected a JSON object"),
        (b'{"promt": "a"}', "did you mean 'prompt'"),
        (b'{"prompt": "a", "until": "."}', "did you mean 'stop'"),
        (b'{"prompt": "a", "prompt": "b"}', "given twice"),
        (b'{"prompt": "a", "question": "b"}', "choose one, as in --column prompt=prompt"),
        (b'{"prompt": "a", "id": 0}', "data.jsonl, line 1; to number the rows"),
        (b'{"prompt": "a", "confidence": 0.9}', "give --column confidence="),
        (b'{"prompt": "a", "photo": "1"}', "give --column image=photo"),
        (b'{"prompt": "a", "source": "a.jpg"}', "give --column image=source"),
        (b'{"prompt": "a", "option1": "x"}', "seems to hold choices"),
        (b'{"prompt": "a", "A": 1, "B": 2, "D": 4}', "no column 'c'"),
        (b'{"prompt": "a", "options": "7"}', "choices must be a list"),
        (b'{"prompt": "a", "options": "[1 2]"}', "write it in JSON"),
        (b'{"image": "a.png"}', "no prompt"),
        (b'{"prompt": ' + b"[" * 100000, "recursion"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_spoils_only_itself(tmp_path, bad, message):
    first, second, third = entries(
        tmp_path, b'{"prompt": "x"}\n\n' + bad + b'\n{"prompt": "y", "_note": 1}', "data.jsonl"
    )
    assert (first.request.prompt, third.request.prompt) == ("x", "y")
    assert second.line == 3 and message in str(second.request)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("a, b,1,2", "4 cells under 3 headers"),
        ("a", "1 cells under 3"),
        ('a,"0,5",2', "point for decimals"),
        ("a,0,1.5", "whole number"),
    ],
)
def test_an_ambiguous_row_names_its_line_and_cause(tmp_path, row, message):
    _, bad = entries(tmp_path, f'title\nprompt,temperature,steps\n"two\nlines",0,1\n{row}\n')
    assert bad.line == 5 and message in str(bad.request)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("[]", "no requests"),
        ("prompt\n", "no requests"),
        ("a,b\n1,2\n", "'prompt' column"),
        ('prompt\nx\n"never closed\n', "line 3.*stray quote"),
        ("prompt,Prompt\n", "two columns of line 1"),
        ('[\n{"prompt": "a"},\n', "neither a JSON array.*line 3"),
        (CSV.encode("utf-16")[:-1], "cut"),
        (b"prompt\ncaf\xe9\n", "not UTF-8"),
    ],
)
def test_a_bad_file_is_named(tmp_path, content, message):
    with pytest.raises(ValueError, match=rf"data\.(json|txt).*{message}"):
        entries(tmp_path, content, name_for(content) if isinstance(content, str) else "data.txt")


def test_fuzzed_files_are_read_or_named(tmp_path, recwarn):
    rng, outcomes = random.Random(0), set()
    for _ in range(1500):
        text = rng.choice(list(LAYOUTS.values()))
        content = bytearray(rng.choice(list(SAVINGS.values()))(text))
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(content))
            content[at : at + rng.randint(0, 3)] = bytes(
                rng.choices(b'{}[]",:;\n\r\t\0\xff\\1a', k=rng.randint(0, 3))
            )
        try:
            outcomes |= {
                type(entry.request).__name__
                for entry in entries(tmp_path, bytes(content), name_for(text))
            }
        except ValueError as error:
            assert name_for(text) in str(error)
    assert outcomes == {"Request", "ValueError", "NoPromptError"}
    # An undecodable byte in a column's name must not make a warning that no log can take.
    assert all(str(warning.message).encode() for warning in recwarn)


def test_csv_output_cannot_start_a_formula(tmp_path):
    write_csv(tmp_path / "a.csv", ["a"], [["=1+1"], [" @SUM(A1)"], ["-2"], ["x;=1"], [-2.5]])
    lines = (tmp_path / "a.csv").read_text("utf-8-sig").splitlines()
    assert lines == ['"a"', '"\'=1+1"', '"\' @SUM(A1)"', '"\'-2"', '"x;=1"', "-2.5"]


def test_each_row_takes_the_defaults_for_its_kind(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,image,video\na,a.png,\nb,,b.mp4\n")
    defaults = {"max_frames": 4, "image_mode": "pad", "max_pixels": 900}
    requests = [entry.request for entry in read_entries(tmp_path / "a.csv", defaults)]
    assert [(r.max_frames, r.image_mode, r.max_pixels) for r in requests] == [
        (None, "pad", 900),
        (4, None, None),
    ]


def test_a_data_set_may_have_other_fields_but_no_typos(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,category,anwser\na,charts,\nb,maps,\nc,,7\n")
    with pytest.warns(UserWarning, match="'category' is not used") as warned:
        first, _, third = read_entries(tmp_path / "a.csv", {}, is_scored=True)
    assert len(warned) == 1 and first.request.prompt == "a"
    assert "did you mean 'answer'" in str(third.request)


@pytest.mark.parametrize("column", ["file_name", "Filename", "img", "path"])
@pytest.mark.filterwarnings("error")
def test_the_usual_names_for_a_file_are_read(tmp_path, column):
    (tmp_path / "a.csv").write_text(f"{column},question\na.png,What?\nb.MP4,What?\n")
    picture, clip = (e.request for e in read_entries(tmp_path / "a.csv", {}, is_scored=True))
    assert (picture.images, picture.video) == (tmp_path / "a.png", None)
    assert (clip.images, clip.video) == (None, tmp_path / "b.MP4")


def test_beside_an_image_a_file_name_is_only_a_label(tmp_path):
    (tmp_path / "a.csv").write_text("file_name,image,question\nold.png,a.png,What?\n")
    with pytest.warns(UserWarning, match="'file_name' is not used"):
        (entry,) = read_entries(tmp_path / "a.csv", {}, is_scored=True)
    assert entry.request.images == tmp_path / "a.png"


@pytest.mark.parametrize(
    "content",
    [
        "in/a b.png\nc, d.mp4\nin/a b.png\n",
        '"in/a b.png"\r\n\r\n"c, d.mp4"\r\n"in/a b.png"',
        'Holiday\nfile_name\nin/a b.png\n"c, d.mp4"\nin/a b.png\n',
        "image;video\nin/a b.png;\n;c, d.mp4\nin/a b.png;\n",
        '{"image": "in/a b.png"}\n{"video": "c, d.mp4"}\n{"images": ["in/a b.png"]}\n',
    ],
)
def test_a_list_with_no_prompt_column(tmp_path, content):
    (tmp_path / name_for(content)).write_text(content)
    read = list(read_entries(tmp_path / name_for(content), {"prompt": "What?"}))
    assert [(entry.id, entry.request.prompt) for entry in read] == [
        ("in/a b.png", "What?"),
        ("c, d.mp4", "What?"),
        (2, "What?"),
    ]
    assert read[0].request.images == tmp_path / "in/a b.png"
    assert read[1].request.video == tmp_path / "c, d.mp4"


def test_a_rows_own_prompt_comes_first(tmp_path):
    (tmp_path / "a.csv").write_text("id,prompt,image\nx,Why?,a.png\ny,,b.png\nz,,\n")
    own, default, empty = read_entries(tmp_path / "a.csv", {"prompt": "What?"})
    assert (own.request.prompt, default.request.prompt, default.id) == ("Why?", "What?", "y")
    assert "no prompt, image or video" in str(empty.request)
    (tmp_path / "a.csv").write_text("prompt,image\nWhy?,a.png\n")
    with pytest.raises(ValueError, match=r"the prompt would not be used.*\{question\}"):
        list(read_entries(tmp_path / "a.csv", {"prompt": "What?"}))


def test_pictures_in_messages_and_cells_start_at_the_file(tmp_path):
    uri = "data:image/png;base64,AAAA"
    parts = [{"type": "image", "path": "a.png"}, {"type": "image_url", "image_url": {"url": uri}}]
    rows = [
        {"messages": [{"role": "user", "content": parts}]},
        {"prompt": "?", "images": [{"bytes": None, "path": "a.png"}, uri]},
    ]
    for entry in entries(tmp_path, json.dumps(rows), "data.json"):
        assert entry.request.images == [tmp_path / "a.png", uri]
        assert entry.labels == {"images": ["a.png", None]}


def test_a_prompt_may_add_to_each_rows_question(tmp_path):
    parts = [{"type": "text", "text": "Who?"}, {"type": "image"}]
    rows = [
        {"question": "Why {x}?"},
        {"messages": [{"role": "user", "content": parts}], "image": "a.png"},
        {"image": "a.png"},
    ]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    text, chat, bare = read_entries(path, {"prompt": '{question} Answer as {"a": 1}.'})
    assert text.request.prompt == 'Why {x}? Answer as {"a": 1}.'
    assert chat.request.prompt[0]["content"] == ['Who? Answer as {"a": 1}.', {"type": "image"}]
    assert "there is no prompt" in str(bare.request)


def test_a_column_that_labels_the_records_is_still_read(tmp_path):
    (tmp_path / "a.csv").write_text("file_name,question\na.png,Why?\n")
    selection = Selection(columns={"id": "file_name", "metadata": "question"})
    (entry,) = read_entries(tmp_path / "a.csv", {}, selection=selection)
    assert (entry.id, entry.labels["metadata"]) == ("a.png", "Why?")
    assert (entry.request.images, entry.request.prompt) == (tmp_path / "a.png", "Why?")


@pytest.mark.parametrize(
    ("content", "first_image"),
    [
        ("image,metadata\n1.png,a\n2.png,question\n", "1.png"),
        ("image,note\n1,a\n2,question\n", "1"),
        ("Images,\nFile,export\nimage,id\n1.png,a\n2.png,b\n", "1.png"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_the_first_row_that_can_be_a_header_is(tmp_path, content, first_image):
    (tmp_path / "a.csv").write_text(content)
    first, _ = read_entries(tmp_path / "a.csv", {"prompt": "What?"})
    assert first.request.images == tmp_path / first_image


def test_messages_in_a_cell_are_messages(tmp_path):
    turns = [{"role": "user", "content": "Why?"}]
    quoted = json.dumps(turns).replace('"', '""')
    in_json, in_python = entries(tmp_path, f'messages\n"{quoted}"\n"{turns}"\n')
    assert in_json.request.prompt == turns and "write it in JSON" in str(in_python.request)


def test_only_an_array_may_pass_the_longest_line(tmp_path, monkeypatch):
    monkeypatch.setattr("lown.files.tables._LONGEST_LINE", 30)
    assert len(entries(tmp_path, json.dumps([{"prompt": "Why?"}] * 9), "data.json")) == 9
    with pytest.raises(ValueError, match="line 2 is longer than 30"):
        entries(tmp_path, "prompt\n" + "Why? " * 9)
