"""Images by address. Every address here leads to a stand-in host that the test itself runs."""

import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from lown.server.config import MediaHost
from tests.helpers import answer, demo_request, scene
from tests.server.servers import error_of, png, question


class Pictures(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self.path)
        path, _, target = self.path.partition("?")
        self.send_response({"/go": 302, "/loop": 302, "/missing": 404}.get(path, 200))
        self.send_header("Location", target or "/loop")
        self.end_headers()
        with suppress(OSError):  # the server under test hangs up on the endless ones
            if path == "/scene.png":
                self.wfile.write(png(scene(0)))
            while path in ("/endless", "/slow"):
                self.wfile.write(b" " * (1 if path == "/slow" else 2**16))
                time.sleep(0.01)

    def log_message(self, *_):
        pass


@pytest.fixture
def host():
    with ThreadingHTTPServer(("127.0.0.1", 0), Pictures) as host:
        host.seen = []
        host.url = f"http://127.0.0.1:{host.server_port}"
        host.allowed = (MediaHost.parse(f"127.0.0.1:{host.server_port}"),)
        threading.Thread(target=host.serve_forever, args=(0.01,), daemon=True).start()
        yield host
        host.shutdown()


def refusal(server, url):
    error = error_of(server.post(messages=question(url=url)), 400)
    assert error["param"] == "messages[0].content[0].image_url"
    return error["message"]


def test_a_string_is_never_a_path(server, tmp_path):
    picture = tmp_path / "scene.png"
    scene(0).save(picture)
    for url in (str(picture), picture.as_uri(), "", "\0", "\ud7ff", "http://[", "data:"):
        assert "data URI" in refusal(server, url)


def test_nothing_is_fetched_from_a_host_that_is_not_named(serve, host):
    assert "--allow-media-host" in refusal(serve(), f"{host.url}/scene.png")
    other_port = serve(media_hosts=(MediaHost("127.0.0.1", host.server_port - 1),))
    assert "--allow-media-host" in refusal(other_port, f"{host.url}/scene.png")
    by_name = serve(media_hosts=(MediaHost("localhost", None),))
    disguised = f"http://localhost@127.0.0.1:{host.server_port}/scene.png"
    assert "--allow-media-host" in refusal(by_name, disguised)
    assert host.seen == []


def test_a_named_host_and_its_redirects(serve, host, demo, tmp_path):
    server = serve(media_hosts=host.allowed)
    expected = answer(demo, demo_request(gen_length=8)).text
    for path in ("/scene.png", "/go?/scene.png"):
        reply = server.ask(messages=question(url=host.url + path), max_tokens=8)
        assert reply.choices[0].message.content == expected

    host.seen.clear()
    unnamed = f"http://localhost:{host.server_port}/scene.png"
    assert "--allow-media-host" in refusal(server, f"{host.url}/go?{unnamed}")
    assert len(host.seen) == 1
    scene(0).save(tmp_path / "scene.png")
    assert "data URI" in refusal(server, f"{host.url}/go?{(tmp_path / 'scene.png').as_uri()}")
    assert "redirects more than 5" in refusal(server, f"{host.url}/loop")
    assert "answered 404" in refusal(server, f"{host.url}/missing")


def test_limits_on_size_and_time(serve, host):
    small = serve(media_hosts=host.allowed, max_request_bytes=100_000)
    assert "over 100,000 bytes" in refusal(small, f"{host.url}/endless")
    hasty = serve(media_hosts=host.allowed, media_seconds=0.2)
    assert "within 0.2 seconds" in refusal(hasty, f"{host.url}/slow")
