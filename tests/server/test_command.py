"""`lown serve` itself: its flags, its log and its signals."""

import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from PIL import Image

import lown
from lown.server import listening
from support.helpers import answer, demo_request, python
from support.servers import (
    data_uri,
    error_of,
    in_a_process,
    joined,
    png,
    question,
    wait_until,
)


def is_refused(server):
    try:
        httpx.get(f"{server.url}/health", trust_env=False)
    except httpx.TransportError as error:
        return isinstance(error, httpx.ConnectError)
    return False


def test_a_real_process_from_its_flags_to_sigterm(bundled, tmp_path):
    flags = (
        "--batch-size=1",
        "--policy=baseline",
        "--max-gen-length=24",
        "--max-image-pixels=20000",
        "--allow-origin=https://App.example:443/",
    )
    expected = answer(bundled, demo_request(policy="baseline", gen_length=24)).text
    with in_a_process(tmp_path / "log", *flags, key="s3cret") as server:
        error_of(server.http.get("/v1/models", headers={"Authorization": ""}), 401)
        from_a_page = server.http.get("/v1/models", headers={"Origin": "https://app.example"})
        assert from_a_page.headers["Access-Control-Allow-Origin"] == "https://app.example"
        large = question(url=data_uri(png(Image.new("RGB", (300, 300)))))
        assert "20,000 pixels" in error_of(server.post(messages=large), 400)["message"]
        private = [{"role": "user", "content": "<image> a private question"}]
        assert server.ask(messages=private, max_tokens=2).choices

        # With one live at a time, the signal finds one request running and the rest waiting.
        stream = server.ask(stream=True, n=3)
        with ThreadPoolExecutor(1) as client:
            whole = client.submit(server.ask, n=4)
            wait_until(lambda: server.metric("lown_queue_length") >= 3)
            server.process.send_signal(signal.SIGTERM)
            wait_until(lambda: is_refused(server))
        chunks = list(stream)
        assert [joined(chunks, index) for index in range(3)] == [expected] * 3
        assert [choice.message.content for choice in whole.result().choices] == [expected] * 4
        assert server.process.wait(60) == 0
    (only_line,) = server.log.read_text().splitlines()
    assert only_line.startswith("Serving demo")
    assert not any(word in only_line for word in ("private", "base64", "s3cret", "API key"))


# A server with no model, which starts far sooner. It is signalled by a request that never ends.
SIGNALLED_TWICE = """
import asyncio, signal, socket, fastapi
from lown.server import listening

app = fastapi.FastAPI()

@app.get("/")
async def never_ends():
    for _ in range(2):
        print("running", flush=True)
        signal.raise_signal(signal.SIGTERM)
        await asyncio.sleep(0.3)
    await asyncio.sleep(30)

def ask():
    client.connect(bound.getsockname())
    client.sendall(b"GET / HTTP/1.1\\r\\nHost: x\\r\\n\\r\\n")

bound, client = listening.bind("127.0.0.1", 0), socket.socket()
listening.Server(app, ask, 60).run_until_signalled(bound)
"""


def test_a_second_signal_ends_it_at_once():
    ended = python("-c", SIGNALLED_TWICE, cwd=Path(__file__).parents[2])
    assert (ended.returncode, ended.stderr) == (128 + signal.SIGTERM, "")
    assert ended.stdout == "running\n" * 2


@pytest.fixture
def no_loading(monkeypatch):
    def load(*_, **__):
        raise ValueError("the model would load now")

    monkeypatch.setattr(lown, "load", load)
    monkeypatch.delenv("LOWN_API_KEY", raising=False)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--port", 70000], "--port"),
        (["--max-waiting", -1], "--max-waiting"),
        (["--max-gen-length", 0], "--max-gen-length"),
        (["--gen-length", 2000], "over --max-gen-length"),
        (["--temperature", -1], "temperature"),
        (["--batch-size", 0], "batch_size"),
        (["--allow-origin", "example.com"], "--allow-origin"),
        (["--allow-origin", "https://example.com/page"], "--allow-origin"),
        (["--api-key", ""], "API key"),
        (["--allow-media-host", "https://example.com"], "--allow-media-host"),
        (["--allow-media-host", "*"], "--allow-media-host"),
    ],
)
def test_bad_flags_are_refused_before_the_model_loads(cli, no_loading, flags, cause):
    status, _, err = cli("serve", "--model", "demo", "--port", 0, *flags)
    assert status == 2 and cause in err


def test_a_port_in_use_is_refused_before_the_model_loads(cli, no_loading):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, err = cli("serve", "--model", "demo", "--port", taken.getsockname()[1])
    assert status == 2 and "choose another --host or --port" in err


def test_beyond_loopback_it_starts_only_with_a_key_or_no_auth(cli, no_loading):
    def outcome(*flags):
        # The model never loads, so the socket never listens.
        return cli("serve", "--model", "demo", "--port", 0, *flags)[2]

    for host in ("0.0.0.0", ""):
        assert "--no-auth" in outcome("--host", host)
    for flags in (("--api-key", "k"), ("--no-auth",), ("--host", "127.0.0.1")):
        assert "would load now" in outcome("--host", "0.0.0.0", *flags)
    assert "give only one" in outcome("--api-key", "k", "--no-auth")


def test_without_the_extra_it_says_what_to_install(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    status, _, err = cli("serve", "--model", "demo")
    assert status == 2 and 'pip install ".[serve]"' in err


def test_a_checkpoint_without_a_tokenizer(cli, tiny_folder):
    status, _, err = cli("serve", "--model", tiny_folder("llada-v"), "--device", "cpu", "--port", 0)
    assert status == 2 and "no tokenizer.json" in err


def test_connections_do_not_wait_to_fill_a_packet():
    # asyncio turns off Nagle's algorithm only for a socket that names its protocol.
    with listening.bind("127.0.0.1", 0) as bound:
        assert bound.proto == socket.IPPROTO_TCP
