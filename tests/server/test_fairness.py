"""No client holds up the others: by its uploads, its pictures, or a reply that it never reads."""

import threading
import tracemalloc

import pytest
from PIL import Image

from lown.engine.budget import Budget
from lown.server import chat_reply, prepare
from lown.server.config import ServerConfig
from lown.server.errors import ApiError
from lown.server.uploads import SMALL_BYTES, ByteBudget
from lown.vision.tiling import Tiling
from support.helpers import answer, demo_request
from support.servers import (
    PATIENCE,
    data_uri,
    error_of,
    image_part,
    joined,
    png,
    status_of,
    wait_until,
)


@pytest.mark.parametrize("stream", [True, False])
def test_a_reply_that_nobody_reads_is_dropped(serve, monkeypatch, stream):
    describe = chat_reply.Tracer.describe
    padding = {"padding": " " * 2**21}  # so that a few steps fill the system's buffers
    monkeypatch.setattr(chat_reply.Tracer, "describe", lambda *given: describe(*given) | padding)
    server = serve(budget=Budget(batch_size=1), max_waiting=0, send_seconds=0.1)
    with server.send_unread(stream=stream, trace=True, max_tokens=8, policy="baseline", n=2):
        wait_until(lambda: server.metric("lown_passes_total") > 0)
        wait_until(lambda: server.post(max_tokens=1).status_code == 200)
        server.close()
        wait_until(lambda: not server.connections)  # which would keep it from shutting down


def test_unfinished_uploads_are_bounded_and_leave_room_for_small_requests(serve, monkeypatch):
    monkeypatch.setattr(ServerConfig, "max_held_bytes", 8 * SMALL_BYTES)
    server = serve()
    upload = (f"Content-Length: {4 * SMALL_BYTES}", b" " * (3 * SMALL_BYTES))
    with server.begin_request(*upload), server.begin_request(*upload):
        wait_until(lambda: server.service.uploads.held == 6 * SMALL_BYTES)
        assert status_of(server.begin_request(*upload)) == 429
        assert server.post(max_tokens=1).status_code == 200
    wait_until(lambda: server.service.uploads.held == 0)


def test_a_short_request_gets_steps_of_its_own_beside_a_long_one(serve, gate, demo):
    server = serve()
    own = {"policy": "baseline", "ignore_eos": True}
    long = server.ask(stream=True, max_tokens=800, own=own | {"steps": 8})
    short = server.ask(stream=True, max_tokens=8, own=own)
    wait_until(lambda: server.metric("lown_live_requests") == 2)
    gate.set()
    assert (
        joined(short) == answer(demo, demo_request(gen_length=8, policy="baseline", stop=[])).text
    )
    assert joined(long)
    assert server.metric("lown_passes_total") > 8  # in lockstep, they would share all eight


def test_small_requests_are_bounded_too():
    budget = ByteBudget(100)
    with budget.account() as first, budget.account() as second:
        first(60)
        second(40)
        with pytest.raises(ApiError, match="too many uploads"):
            second(1)
    assert budget.held == 0


def test_photographs_delay_no_small_request_and_are_not_read_once_their_client_leaves(
    serve, monkeypatch
):
    started = []
    may_finish = threading.Event()
    padded_tiles = Tiling.padded_tiles

    def slowly(tiling, image):
        if image.width == 1200:
            started.append(image.size)
            assert may_finish.wait(PATIENCE)
        return padded_tiles(tiling, image)

    monkeypatch.setattr(Tiling, "padded_tiles", slowly)
    monkeypatch.setitem(prepare.THREADS, "photo", 2)
    server = serve()
    clients = []
    for height in range(900, 905):  # clients with the same picture would share its reading
        album = [image_part(data_uri(png(Image.new("1", (1200, height)))))] * 12
        clients.append(server.send_unread(messages=[{"role": "user", "content": album}]))
    try:
        wait_until(lambda: len(started) == 2 and server.service._places_taken == 5)
        assert server.post(max_tokens=1).status_code == 200
        for client in clients:
            client.close()
        wait_until(lambda: server.metric("lown_requests_total", outcome="disconnected") == 5)
    finally:
        may_finish.set()
    server.service.lanes.executors["photo"].shutdown()  # waits for all that is still queued
    assert len(started) == 2


@pytest.mark.parametrize("error", [MemoryError(), OSError("out of memory when reading image file")])
def test_a_picture_that_exhausts_memory_gets_503(server, monkeypatch, error):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr("lown.vision.images.upright_rgb", fail)
    assert error_of(server.post(), 503)["code"] == "out_of_memory"


def test_a_queued_request_does_not_hold_its_body(serve, gate):
    server = serve()
    size, count = 2**23, 4
    tracemalloc.start()
    try:
        queued = [server.send_unread(model="m" * size, user="u" * size) for _ in range(count)]
        wait_until(lambda: server.metric("lown_live_requests") == count)
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    for connection in queued:
        connection.close()
    assert held < size
