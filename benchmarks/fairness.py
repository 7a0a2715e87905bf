"""What one demanding client costs the others. `benchmarks.serving` runs these cases.

During each case, one thread asks for `/health`, one sends small requests, and one reads the
server's memory.
"""

import io
import json
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import psutil
from PIL import Image

from benchmarks.measuring import seconds
from lown.server.config import ServerConfig
from lown.server.worker import IDLE_SECONDS
from support.servers import (
    CHAT,
    RESPONSES,
    Running,
    data_uri,
    image_part,
    png,
    question,
    status_of,
    wait_until,
)

# Hundreds of steps, so that the client can leave, or the queue fill, long before the end.
ENDLESS = {
    "gen_length": 256,
    "ignore_eos": True,
    "policy": "baseline",
    "cache": "dual",
    "block_length": 32,
}
CASE_SECONDS = 5
MAX_HEALTH_MS = 100
MAX_SLOWDOWN = 5
MAX_GROWTH_MIB = 1024
Demand = Callable[[], None]  # one round of a case. It is repeated for CASE_SECONDS


def send(server: Running, body: bytes, **options):
    return server.begin_request(f"Content-Length: {len(body)}", body, **options)


def encoded(content: list, **fields: object) -> bytes:
    return json.dumps({"messages": [{"role": "user", "content": content}], **fields}).encode()


def larger_cache(server: Running) -> Demand:
    """A small cached request is live when a larger one arrives."""
    small = {**ENDLESS, "messages": [{"role": "user", "content": "hello"}], "gen_length": 128}

    def demand() -> None:
        with server.http.stream("POST", CHAT, json=small | {"stream": True}):
            larger = server.post(messages=question() * 3, cache="prefix", gen_length=48, steps=8)
            larger.raise_for_status()

    return demand


def long_trace(server: Running) -> Demand:
    """A stream of 1,024 tokens, with its trace."""
    body = {"messages": question(), "max_tokens": 1024, "stream": True, "trace": True}

    def demand() -> None:
        deadline = time.monotonic() + CASE_SECONDS
        with server.http.stream("POST", CHAT, json=body | {"ignore_eos": True}) as reply:
            for _ in reply.raise_for_status().iter_raw():
                if time.monotonic() > deadline:
                    break

    return demand


def many_messages(server: Running) -> Demand:
    """43,000 empty messages, and then 8,192, the most that are read."""
    empty = {"role": "user", "content": ""}
    bodies = [json.dumps({"messages": [empty] * count}).encode() for count in (43_000, 8_192)]

    def demand() -> None:
        assert [status_of(send(server, body)) for body in bodies] == [400, 400]

    return demand


def unread_streams(server: Running) -> Demand:
    """Five streams of 12 MB that nobody reads, until the server drops them."""
    # The Responses API repeats the instructions three times, and JSON takes six bytes for each.
    fields = {"input": "hello", "instructions": "\u3000" * 700_000, "max_output_tokens": 8}
    body = json.dumps(fields | {"stream": True}, ensure_ascii=False).encode()

    def demand() -> None:
        dropped = server.metric("lown_requests_total", outcome="disconnected")
        with ExitStack() as streams:
            for _ in range(5):
                streams.enter_context(send(server, body, path=RESPONSES, receive_bytes=4096))
            time.sleep(ServerConfig.send_seconds)
            wait_until(
                lambda: server.metric("lown_requests_total", outcome="disconnected") == dropped + 5
            )

    return demand


def unfinished_uploads(server: Running) -> Demand:
    """24 uploads that stop after 60 MiB."""
    body = b" " * (60 * 2**20)

    def demand() -> None:
        with ExitStack() as uploads:
            for _ in range(24):
                with suppress(ConnectionError):  # the server refuses most, and may hang up
                    upload = server.begin_request(f"Content-Length: {len(body) + 1}", body)
                    uploads.enter_context(upload)

    return demand


def padded_strip(server: Running) -> Demand:
    """Four clients send a small PNG of 16,384 by 4,096 pixels, to be padded."""
    strip = image_part(data_uri(png(Image.new("1", (16_384, 4_096)))))
    body = encoded([strip], image_mode="pad", max_tokens=1)

    def demand() -> None:
        clients = [send(server, body) for _ in range(4)]
        assert list(map(status_of, clients)) == [200] * 4

    return demand


def abandoned_photographs(server: Running) -> Demand:
    """Four clients send twelve photographs of 12 megapixels, and leave after a second."""
    noise = np.random.default_rng(0).integers(256, size=(500, 667, 3), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(noise).resize((4000, 3000)).save(file, "JPEG", quality=70)
    body = encoded([image_part(data_uri(file.getvalue()))] * 12, max_tokens=1)

    def demand() -> None:
        with ExitStack() as clients:
            for _ in range(4):
                clients.enter_context(send(server, body))
            time.sleep(1)

    return demand


def foreign_page(server: Running) -> Demand:
    """A page of another origin asks again and again."""

    def demand() -> None:
        reply = server.http.post(CHAT, json={}, headers={"Origin": "https://other.example"})
        assert reply.status_code == 403

    return demand


CASES = {
    case.__name__.replace("_", " "): case
    for case in (
        *(larger_cache, long_trace, many_messages, unread_streams),
        *(unfinished_uploads, padded_strip, abandoned_photographs, foreign_page),
    )
}


@contextmanager
def sampling(probe: Callable[[], float], pause_seconds: float) -> Iterator[list[float]]:
    """Yield a list that a thread fills with the probe's values until the block ends."""
    values: list[float] = []
    done = threading.Event()

    def sample() -> None:
        while not done.wait(pause_seconds):
            values.append(probe())

    with ThreadPoolExecutor(1) as thread:
        sampler = thread.submit(sample)
        try:
            yield values
        finally:
            done.set()
        sampler.result()


def measure(server: Running, case: Callable[[Running], Demand]) -> dict:
    """Return the three figures of one case, and whether they meet their targets."""
    demand = case(server)
    process = psutil.Process(server.process.pid)
    small_body = {"messages": question()}

    def small_request() -> float:
        return seconds(lambda: server.http.post(CHAT, json=small_body).raise_for_status())

    def health_ms() -> float:
        return 1000 * seconds(lambda: server.http.get("/health").raise_for_status())

    def resident_mib() -> float:
        return process.memory_info().rss / 2**20

    alone = statistics.median(small_request() for _ in range(7))
    time.sleep(2 * IDLE_SECONDS)
    at_rest = resident_mib()
    with (
        sampling(health_ms, 0.02) as health,
        sampling(small_request, 0.1) as small,
        sampling(resident_mib, 0.02) as memory,
    ):
        deadline = time.monotonic() + CASE_SECONDS
        while time.monotonic() < deadline:
            demand()
    figures = {
        "health_median_ms": round(statistics.median(health), 1),
        "health_longest_ms": round(max(health), 1),
        "small_alone_ms": round(1000 * alone),
        "small_median_slowdown": round(statistics.median(small) / alone, 1),
        "small_worst_slowdown": round(max(small) / alone, 1),
        "memory_growth_mib": round(max(memory) - at_rest),
    }
    is_met = (
        figures["health_longest_ms"] <= MAX_HEALTH_MS
        and figures["small_worst_slowdown"] <= MAX_SLOWDOWN
        and figures["memory_growth_mib"] <= MAX_GROWTH_MIB
    )
    return figures | {"met": is_met}
