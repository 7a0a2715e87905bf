"""Real servers on loopback, on a thread or in a process, and ways to talk to them."""

import base64
import io
import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from lown.demo import PROMPT
from lown.server import listening
from lown.server.app import make_app
from lown.server.config import ServerConfig
from support.helpers import scene

CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
PATIENCE = 120  # seconds. Only a hang takes this long


class Running:
    """A server, with two clients for it."""

    def __init__(self, url, key=None):
        self.url = url
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=url, headers=headers, timeout=PATIENCE, trust_env=False)
        self.openai = openai.OpenAI(
            base_url=f"{url}/v1", api_key=key or "none", max_retries=0, timeout=PATIENCE
        )

    def ask(self, index=0, *, messages=None, own=None, **fields):
        """`own` holds lown's own fields."""
        return self.openai.chat.completions.create(
            model="any", messages=messages or question(index), extra_body=own, **fields
        )

    def post(self, **fields):
        return self.http.post(CHAT, json={"messages": question(), **fields})

    def begin_request(self, headers, body=b"", receive_bytes=None, path=CHAT):
        """Send a request's headers and this much of its body. Returns the open connection."""
        address = httpx.URL(self.url)
        connection = socket.socket()
        if receive_bytes:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_bytes)
        connection.settimeout(PATIENCE)
        connection.connect((address.host, address.port))
        connection.sendall(f"POST {path} HTTP/1.1\r\nHost: x\r\n{headers}\r\n\r\n".encode() + body)
        return connection

    def send_unread(self, **fields):
        """Send a whole request, and read nothing. Returns the open connection."""
        body = json.dumps({"messages": question(), **fields}).encode()
        return self.begin_request(f"Content-Length: {len(body)}", body, receive_bytes=4096)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        (value,) = (each.value for each in samples if (each.name, each.labels) == (name, labels))
        return value

    def close(self):
        self.http.close()
        self.openai.close()


@contextmanager
def on_a_thread(model, **config):
    ready = threading.Event()
    app = make_app(model, ServerConfig(**config))
    server = listening.Server(app, ready.set, app.state.service.config.send_seconds)
    with listening.bind("127.0.0.1", 0) as bound:
        running = Running(listening.url_of(bound), config.get("api_key"))
        running.service = app.state.service
        running.connections = server.server_state.connections
        thread = threading.Thread(target=server.run, args=([bound],), daemon=True)
        thread.start()
        assert ready.wait(PATIENCE)
        try:
            yield running
        finally:
            running.close()
            server.should_exit = True
            thread.join(PATIENCE)
            assert not thread.is_alive()


@contextmanager
def in_a_process(log, *flags, key=None, model="demo"):
    """`lown serve`, with all that it prints in the file `log`."""
    command = [sys.executable, "-m", "lown", "serve", "--model", str(model), "--device", "cpu"]
    environment = os.environ | {"LOWN_API_KEY": key or ""}
    with log.open("w") as output:
        process = subprocess.Popen(
            [*command, "--port", "0", *flags],
            stdout=output,
            stderr=output,
            env=environment,
            cwd=Path(__file__).parents[1],
        )
    try:
        wait_until(lambda: "(the API)" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        running = Running(re.search(r"Serving demo at (\S+)", log.read_text())[1], key)
        running.process = process
        running.log = log
        yield running
        running.close()
    finally:
        process.kill()
        process.wait()


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def png(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def data_uri(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def image_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def question(index=0, url=None):
    picture = image_part(data_uri(png(scene(index))) if url is None else url)
    return [{"role": "user", "content": [picture, {"type": "text", "text": PROMPT}]}]


def status_of(connection):
    """Wait for a reply, close the connection, and return the reply's status."""
    with connection, connection.makefile("rb") as reply:
        return int(reply.readline().split()[1])


def joined(chunks, index=0):
    choices = [choice for chunk in chunks for choice in chunk.choices if choice.index == index]
    return "".join(choice.delta.content or "" for choice in choices)


def error_of(reply, status):
    """The error in a reply, after checking its status and that it has OpenAI's shape."""
    assert reply.status_code == status, reply.text
    error = reply.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error
