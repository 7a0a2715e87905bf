import contextlib
import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import pytest
from PIL import Image

from lown.cli import info
from lown.cli.terminal import print_answer, printable, wrapped
from lown.demo import PICTURE
from lown.evaluation import demo_samples
from lown.text.tokenizer import Tokenizer
from support.helpers import answer, describes_the_picture, python

DEMO = ("generate", "--model", "demo", "--device", "cpu")


def test_the_demo_needs_nothing_else(cli):
    status, out, err = cli(*DEMO)
    assert status == 0
    assert describes_the_picture(out) and out.count("\n") == 1
    assert "knows only its own scenes" in err and "steps that read the image: " in err
    assert re.fullmatch(
        r"It took \d+ forwards, of which \d+ read the image: [\d.]+ GFLOPs in [\d.]+ s "
        r"\(cpp backend, cpu\)",
        err.splitlines()[-1],
    )


def test_json_is_the_python_result(cli, bundled):
    flags = (
        "--steps",
        12,
        "--temperature",
        0.7,
        "--seed",
        5,
        "--cache",
        "prefix",
        "--stop",
        "cross",
        "--draft",
        "9,2",
    )
    _, out, _ = cli(*DEMO, "What do you see?", "--image", PICTURE, *flags, "--json")
    expected = bundled.generate(
        "What do you see?",
        [PICTURE],
        steps=12,
        temperature=0.7,
        seed=5,
        cache="prefix",
        stop=["cross"],
        draft=[9, 2],
    )
    printed = json.loads(out)
    expected.cost.seconds = printed["cost"]["seconds"]
    assert printed == expected.to_dict()


def on_a_terminal(*arguments, columns=80):
    """Everything that the command writes to a terminal of this width."""
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": "", "COLUMNS": str(columns)}
    with subprocess.Popen(
        [sys.executable, "-m", "lown", *arguments], stdout=theirs, stderr=theirs, env=environment
    ) as process:
        os.close(theirs)
        screen = b""
        with contextlib.suppress(OSError):  # how Linux ends a terminal's output
            while chunk := os.read(ours, 65536):
                screen += chunk
    os.close(ours)
    assert process.returncode == 0
    return screen.decode()


def test_the_answer_fills_in_on_a_terminal():
    frames = on_a_terminal(*DEMO).split("\r\x1b[2K")  # which starts to erase one
    blanks = [frame.count("_") for frame in frames[1:-1]]
    assert len(set(blanks)) > 5 and blanks == sorted(blanks, reverse=True)
    assert re.search(r"\x1b\[1;33m \w[\w. ]*\x1b\[0m", frames[-1])


@pytest.mark.parametrize(
    ("pieces", "rows"),
    [
        (["the", " pur", "ple", " square"], ["the", "purple", "square"]),
        (["a", " b", " cdef", " g\nh"], ["a b cdef", "g", "h"]),
        (["a ", "0123456789"], ["a", "01234567", "89"]),
        (["猫猫猫猫猫"], ["猫猫猫猫", "猫"]),
    ],
)
def test_lines_wrap_between_words(pieces, rows):
    wrapped_rows = wrapped([(piece, "plain") for piece in pieces], columns=8)
    assert [row.plain for row in wrapped_rows] == rows


@pytest.mark.parametrize(("no_color", "line"), [("", "\x1b[1;33m[a]\x1b[0m 1\n"), ("1", "[a] 1\n")])
def test_no_color_leaves_out_every_style(monkeypatch, capsys, no_color, line):
    monkeypatch.setattr("lown.cli.terminal.is_terminal", lambda _: True)
    monkeypatch.setenv("NO_COLOR", no_color)
    print_answer([("[a]", "full"), (" 1", "plain")])
    assert capsys.readouterr().out == line


def test_the_demo_shows_three_decoders_on_the_first_unseen_scene(cli, bundled):
    status, out, err = cli("demo", "--device", "cpu")
    assert status == 0 and err.startswith("Loading") and "Legend" in out and "###" in out
    request = demo_samples(1)[0].request
    settings = ({}, {"fast": True}, {"policy": "baseline"})
    results = [answer(bundled, replace(request, **options)) for options in settings]
    for section, result in zip(out.split("\n\n")[-5:-2], results, strict=True):
        _, text, cost, _ = section.splitlines()
        share = result.cost.executed_flops / results[-1].cost.executed_flops
        assert text.strip() == result.text
        assert cost.startswith(f"  {result.cost.full_forwards} FULL + {result.cost.text_forwards} ")
        assert (f"({share:.2f} of the baseline's)" in cost) == (result is not results[-1])
    _, *lines = out.split("\n\n")[-2].splitlines()
    assert len(lines) == 4
    for prompt, line in zip(lines[::2], lines[1::2], strict=True):
        assert line == f"  {bundled.generate(prompt, request.images).text} (right)"


@pytest.mark.filterwarnings("ignore:lown is running its slower")
def test_the_demo_leaves_out_fast_where_there_is_no_cache(cli, without_extension):
    status, out, _ = cli("demo", "--device", "cpu")
    assert status == 0 and "With no flags" in out and "--fast" not in out


@pytest.mark.slow
def test_the_demo_draws_its_picture_and_fits_a_narrow_terminal():
    screen = on_a_terminal("demo", "--device", "cpu", "--pause", "0", columns=40)
    first_picture_row = screen.index("\x1b[38;5;")
    lines = re.sub(r"\x1b\[[?\d;]*[A-Za-z]", "", screen[first_picture_row:]).splitlines()
    assert lines.count("\u2580" * 36) == 18 and max(map(len, lines)) < 40
    assert "38;5;97;48;5;97m" in screen  # the purple square


def test_control_characters_do_not_reach_the_terminal(cli, monkeypatch):
    monkeypatch.setattr(Tokenizer, "decode", lambda _, ids: "\x1b]0;x\x07\x9b\r\u202e" * len(ids))
    for extra in ([], ["--json"]):
        _, out, err = cli(*DEMO, *extra)
        assert not re.search("[\x1b\x07\x9b\r\u202e]", out + err) and "]0;x" in out
    assert printable("猫\n\tb") == "猫\n\tb"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((*DEMO, "--gen-lenght", "4"), "did you mean '--gen-length'"),
        (("generat",), "invalid choice: 'generat' .*generate"),
        (("generate", "Hi"), "--model"),
        ((*DEMO, "two", "words"), "in quotes"),
        ((*DEMO, "--steps", "many"), "steps must be a whole number"),
        ((*DEMO, "--block-length", "7"), "must divide"),
        ((*DEMO, "--batch-size", "2"), "need --input"),
        ((*DEMO, "--image", "absent\x1b.png"), r"absent\\x1b.png: no such file"),
        ((*DEMO, "--image", "."), "a folder"),
        ((*DEMO, "--input", "a.jsonl"), "needs --output"),
        ((*DEMO, "--input", "a.jsonl", "--output", "a.jsonl"), "overwritten"),
        (("generate", "Hi", "--model", "./absent"), "no such folder"),
        (("generate", "Hi", "--model", "./absent", "--policy", "lwon"), "did you mean 'lown'"),
        (("evaluate", "--model", "./absent"), "give --data"),
        (("evaluate", "--model", "demo", "--policy", "lown,cahce=dual"), "did you mean 'cache'"),
        (("evaluate", "--model", "demo", "--policy", "lown,steps=T/5"), "5 does not divide"),
        (("evaluate", "--model", "demo", "--report", "absent/r.html"), "folder does not exist"),
        (("tune", "--model", "demo", "--tolerance", "5"), "such as 0.02 or 2%"),
        (("tune", "--model", "demo", "--limit", "1"), "too few samples"),
        (("demo", "--scene", "-1"), "at least 0"),
    ],
)
def test_bad_input_gets_one_line(cli, arguments, message):
    status, out, err = cli(*arguments)
    assert (status, out) == (2, "")
    assert re.fullmatch(f"lown: error: .*{message}.*\n", err)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_under_a_memory_cap(tmp_path):
    """With 300 MB to spare, what is past a limit is refused unallocated; the rest says so."""
    Image.new("1", (20000, 20000)).save(tmp_path / "over.png")
    Image.new("1", (15000, 15000)).save(tmp_path / "under.png")
    with (tmp_path / "line.jsonl").open("wb") as file:
        file.truncate(2**31)
    program = """
import resource
from lown.cli import main
demo = ["generate", "--model", "demo", "--device", "cpu"]
main(demo)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 300 * 2**20,) * 2)
images = ("--image over.png", "--image under.png")
for flags in (*images, "--gen-length 1000000000", "--input line.jsonl --output o.jsonl"):
    print(main(demo + flags.split()))
"""
    done = python("-c", program, cwd=tmp_path)
    assert done.stdout.endswith("2\n" * 4), done.stderr
    expected = [
        "over.png.*268,435,456 pixels",
        "out of memory",
        "at most 8192",
        "line.jsonl: line 1 is longer than",
    ]
    for line, message in zip(done.stderr.splitlines()[-4:], expected, strict=True):
        assert re.search(message, line)


@pytest.mark.parametrize("launch", [[sys.executable, "-m", "lown"], ["lown"]])
def test_ctrl_c_while_torch_is_imported_gets_one_line(tmp_path, launch):
    (tmp_path / "torch.py").write_text("import signal; signal.raise_signal(signal.SIGINT)")
    if shutil.which(launch[0]) is None:
        pytest.skip("the command is not installed")
    done = subprocess.run(
        [*launch, "info"],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (130, "lown: interrupted\n")


def test_info_tries_each_backend(cli, monkeypatch):
    status, out, _ = cli("info", "--device", "cpu", "--json")
    report = json.loads(out)
    assert (status, report["backend"], report["kv_views"]) == (0, "cpp", "works")
    assert all(op["cpp"] == op["reference"] == "works" for op in report["ops"].values())
    assert report["fast_paths"]["swiglu"] == "off: the backend is cpp"
    assert report["fast_paths"]["cuda_graphs"] == "off: the device is cpu"
    assert "VNNI" in report["w8a8"]["status"] and report["w8a8"]["speedups"] == {}
    monkeypatch.setattr(info, "predict", lambda logits, **_: (logits.argmax(-1), None))
    status, out, _ = cli("info", "--device", "cpu")
    assert status == 1 and "cpp: gave a wrong result" in out


def test_without_the_extension_everything_still_runs(cli, without_extension):
    status, out, err = cli(*DEMO)
    assert status == 0 and describes_the_picture(out)
    assert err.count("warning") == 1 and "(reference backend, cpu)" in err
    assert "cpp: backend 'cpp' cannot run: no compiler" in cli("info", "--device", "cpu")[1]
