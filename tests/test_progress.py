import io
import sys
from types import SimpleNamespace

from lown.progress import Progress
from support.helpers import demo_request


def test_a_log_gets_an_occasional_line(capsys, monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("tqdm.std.time", lambda: clock.now)
    with Progress(1100, "captions", initial=1000) as shown:
        for _ in shown.track(range(100)):
            clock.now += 1
    err = capsys.readouterr().err
    assert "\r" not in err
    assert [line.split()[2] for line in err.splitlines()] == [
        f"{count}/1100" for count in (1030, 1060, 1090, 1100)
    ]
    assert "[00:30<01:10,  1.00request/s]" in err


def test_a_terminal_gets_a_bar(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", Terminal())
    with Progress(2) as shown:
        shown.update(2)
    assert "\r100%|" in sys.stderr.getvalue()


def test_generate_batch_shows_progress_when_asked(demo, capsys):
    requests = [demo_request(index, steps=1) for index in range(3)]
    demo.generate_batch(requests)
    assert capsys.readouterr().err == ""
    demo.generate_batch(requests, progress=True)
    assert "3/3" in capsys.readouterr().err
    demo.generate_batch(iter(requests), progress=True)
    assert "3request" in capsys.readouterr().err
