"""Images and video. Every address here leads to a stand-in host that the test itself runs."""

import tempfile
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import numpy as np
import pytest
from PIL import Image

from lown.demo import PROMPT
from lown.server.config import MediaHost
from lown.vision.images import read_image
from support.documents import pdf, tiff
from support.helpers import answer, demo_request, scene
from support.servers import data_uri, error_of, png, question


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
            if path == "/video":
                self.wfile.write(self.server.video)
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


def test_a_data_uri_with_no_subtype(server):
    url = data_uri(png(scene(0))).replace("image/png", "image")
    replies = [server.post(messages=each, max_tokens=4) for each in (question(url=url), question())]
    assert replies[0].json()["choices"] == replies[1].json()["choices"]


def test_a_notice_from_reading_the_pixels_reaches_the_client(server):
    dark = Image.fromarray(np.arange(1024, dtype=np.uint16).reshape(32, 32))
    (notice,) = server.ask(messages=question(url=data_uri(png(dark))), max_tokens=1).warnings
    assert "read as 10 bits" in notice


def about_video(url):
    video = {"type": "video_url", "video_url": {"url": url}}
    return [{"role": "user", "content": [video, {"type": "text", "text": PROMPT}]}]


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """The folder in which the server keeps a video while it reads it."""
    monkeypatch.setattr(tempfile, "tempdir", tempfile.mkdtemp(dir=tmp_path))
    return tmp_path / tempfile.tempdir


def write_video(path):
    frames = [scene(index) for index in range(6)]
    if path.suffix == ".gif":
        frames[0].save(path, save_all=True, append_images=frames[1:])
        return path
    av = pytest.importorskip("av")
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", rate=2, width=128, height=128)
        for frame in [*map(av.VideoFrame.from_image, frames), None]:
            container.mux(stream.encode(frame))
    return path


@pytest.mark.parametrize("suffix", [".mp4", ".gif"])
def test_a_video_has_the_answer_of_its_file(serve, host, demo, tmp_path, scratch, suffix):
    path = write_video(tmp_path / f"clip{suffix}")
    host.video = path.read_bytes()
    # Each default applies only to its own kind of request.
    server = serve(media_hosts=host.allowed, defaults={"max_frames": 3, "image_mode": "pad"})
    expected = demo.generate(PROMPT, video=path, max_frames=3, gen_length=4)
    for url in (data_uri(host.video), f"{host.url}/video"):
        reply = server.ask(messages=about_video(url), max_tokens=4)
        assert reply.choices[0].message.content == expected.text
        assert reply.lown["visual_tokens"] == expected.cost.visual_tokens
    assert server.ask(max_tokens=1).choices

    small = serve(max_image_pixels=100)
    error = error_of(small.post(messages=about_video(data_uri(host.video))), 400)
    assert "100 pixels" in error["message"] and error["code"] == "invalid_video"
    assert not list(scratch.iterdir())


def test_a_video_never_leads_to_a_file_or_an_unnamed_host(server, host, tmp_path, scratch):
    path = write_video(tmp_path / "clip.mp4")
    gif = write_video(tmp_path / "clip.gif").read_bytes()
    cases = {
        str(path): "data URI",
        path.as_uri(): "data URI",
        f"{host.url}/video": "--allow-media-host",
        data_uri(b"ffconcat version 1.0\nfile video\n"): "not a video",
        data_uri(b"YUV4MPEG2 W2 H2 F1:1\nFRAME\n123456"): "not a video",  # FFmpeg can read it
        data_uri(gif[: len(gif) // 2]): "the video: ",
    }
    for url, cause in cases.items():
        message = error_of(server.post(messages=about_video(url)), 400)["message"]
        assert cause in message and str(scratch) not in message
    assert host.seen == []


def about_images(*files):
    parts = [{"type": "image_url", "image_url": {"url": data_uri(file)}} for file in files]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": PROMPT}]}]


@pytest.mark.parametrize("write", [tiff, pdf])
def test_a_file_is_all_its_pages(server, demo, write):
    files = [write(scene(0), scene(1)), png(scene(2))]
    expected = demo.generate(PROMPT, files, gen_length=4)
    reply = server.ask(messages=about_images(*files), max_tokens=4)
    assert reply.choices[0].message.content == expected.text
    assert reply.lown["visual_tokens"] == expected.cost.visual_tokens == 3 * 256


@pytest.mark.parametrize("write", [tiff, pdf])
def test_the_limits_hold_for_every_page(serve, monkeypatch, write):
    small, dot = serve(max_image_pixels=100), Image.new("L", (2, 2))
    large_last = write(dot, scene(0))
    assert "100 pixels" in refusal(small, data_uri(large_last))
    if write is tiff:
        error = error_of(small.post(messages=about_video(data_uri(large_last))), 400)
        assert "100 pixels" in error["message"]
    monkeypatch.setattr("lown.server.prepare.MAX_FRAMES", 3)
    error = error_of(small.post(messages=about_images(write(dot, dot), write(dot, dot))), 400)
    assert "each page" in error["message"] and "content[1]" in error["param"]


@pytest.mark.parametrize("write", [tiff, pdf])
def test_the_preview_is_the_first_page(server, write):
    content = write(scene(0), Image.new("RGB", (9, 9)))
    reply = httpx.post(f"{server.url}/v1/playground/preview", json={"url": data_uri(content)})
    assert read_image(reply.json()["url"]).tobytes() == read_image(content).tobytes()


def test_an_animations_frames_have_a_lower_limit(server):
    large = data_uri(png(Image.new("1", (4097, 4096))))
    error = error_of(server.post(messages=about_video(large)), 400)
    assert "16,777,216 pixels" in error["message"]
