"""`lown serve` on loopback with the demo model: throughput, batching, endurance and fairness.

The server is a process of its own. This process holds the clients, and the model that gives the
baselines and the right answers. It exits with 1 if a target is missed.
"""

import argparse
import json
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch

import lown
from benchmarks import fairness
from benchmarks.fairness import ENDLESS
from benchmarks.measuring import seconds
from benchmarks.results import store
from lown.demo import PROMPT
from lown.server.worker import IDLE_SECONDS
from support.first_demo import FIRST_DEMO
from support.helpers import drain, scene
from support.servers import CHAT, Running, in_a_process, png, question, wait_until

CLIENTS = 16
MAX_WAITING = 16
# More pictures than the model keeps encoded, so that neither side is spared the vision tower.
PICTURES = 96
BAD_FIELDS = [
    {"temperature": -1},
    {"logprobs": True},
    {"block_length": 7},
    {"messages": []},
    {"messages": question(url="data:image/png;base64,AAAA")},
]
MOST_GROWTH = 0.02  # of the server's memory, for it to count as level


class Bench:
    """The same questions, as requests for the model and as messages for the server."""

    def __init__(self, server: Running) -> None:
        self.server = server
        self.model = lown.load(FIRST_DEMO, "cpu")
        self.pictures = [png(scene(index)) for index in range(PICTURES)]
        self.messages = [question(index) for index in range(PICTURES)]

    def requests(self, count: int, **options: object) -> list[lown.Request]:
        return [lown.Request(PROMPT, [picture], **options) for picture in self.pictures[:count]]

    def body(self, index: int, **fields: object) -> dict:
        return {"messages": self.messages[index % PICTURES], **fields}

    def ask(self, index: int, **fields: object) -> str:
        reply = self.server.http.post(CHAT, json=self.body(index, **fields))
        return reply.raise_for_status().json()["choices"][0]["message"]["content"]

    def open_stream(self, index: int, **fields: object):
        return self.server.http.stream("POST", CHAT, json=self.body(index, stream=True, **fields))

    def ask_streamed(self, index: int, **fields: object) -> str:
        with self.open_stream(index, **fields) as reply:
            lines = [line for line in reply.iter_lines() if line.startswith("data: {")]
        chunks = [json.loads(line.removeprefix("data: ")) for line in lines]
        return "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)


def throughput(bench: Bench, rounds: int) -> dict:
    """Answers a second with 16 clients, in turns with `generate_batch` at batch 16."""
    requests = bench.requests(PICTURES)
    expected = [result.text for result in bench.model.generate_batch(requests, CLIENTS)]

    def through(ask) -> None:
        with ThreadPoolExecutor(CLIENTS) as clients:
            assert list(clients.map(ask, range(PICTURES))) == expected

    ways = {
        "generate_batch": lambda: bench.model.generate_batch(requests, CLIENTS),
        "whole": lambda: through(bench.ask),
        "streamed": lambda: through(bench.ask_streamed),
    }
    ways["whole"]()  # the server's first requests are slower
    rates = {name: [] for name in ways}
    for _ in range(rounds):
        for name, run in ways.items():
            rates[name].append(PICTURES / seconds(run))

    figures = {"generate_batch_per_second": round(statistics.median(rates["generate_batch"]), 1)}
    for name in ("whole", "streamed"):
        pairs = zip(rates[name], rates["generate_batch"], strict=True)
        shares = sorted(round(served / direct, 2) for served, direct in pairs)
        figures[f"{name}_share"] = statistics.median(shares)
        figures[f"{name}_range"] = [shares[0], shares[-1]]
    return figures | {"met": min(figures["whole_share"], figures["streamed_share"]) >= 0.85}


def batching(bench: Bench, rounds: int) -> dict:
    """The transformer's passes for 8 clients that start together, against one batch of 8."""
    engine = lown.Engine(bench.model, batch_size=8)
    for request in bench.requests(8):
        engine.add(request)
    drain(engine)

    together = threading.Barrier(8)

    def client(index: int) -> None:
        together.wait()
        bench.ask(index)

    passes = []
    for _ in range(rounds):
        before = bench.server.metric("lown_passes_total")
        with ThreadPoolExecutor(8) as clients:
            list(clients.map(client, range(8)))
        passes.append(int(bench.server.metric("lown_passes_total") - before))
    worst = round(max(passes) / engine.stats.passes, 2)
    return {"one_batch": engine.stats.passes, "served": passes, "worst": worst, "met": worst <= 1.5}


def endurance(bench: Bench, count: int) -> dict:
    """A tenth of the requests are bad, and a tenth are dropped after their first step."""
    server = bench.server
    options = {"gen_length": 16, "cache": "prefix"}
    expected = [bench.model.generate(**vars(each)) for each in bench.requests(PICTURES, **options)]

    def client(index: int) -> bool:
        if index % 10 == 3:
            fields = BAD_FIELDS[index // 10 % len(BAD_FIELDS)]
            return server.http.post(CHAT, json=bench.body(index, **fields)).status_code == 400
        if index % 10 == 7:
            with bench.open_stream(index, trace=True, **ENDLESS) as reply:
                return any('"positions"' in line for line in reply.iter_lines())
        ask = bench.ask_streamed if index % 2 else bench.ask
        return ask(index, **options) == expected[index % PICTURES].text

    def resident_mebibytes() -> int:
        return round(server.metric("process_resident_memory_bytes") / 2**20)

    right = 0
    # The memory after each tenth of the run: at once, and when what was freed has been returned.
    at_once = []
    at_rest = []
    with ThreadPoolExecutor(CLIENTS) as clients:
        for start in range(0, count, count // 10):
            right += sum(clients.map(client, range(start, start + count // 10)))
            wait_until(lambda: server.metric("lown_live_requests") == 0)
            at_once.append(resident_mebibytes())
            time.sleep(2 * IDLE_SECONDS)
            at_rest.append(resident_mebibytes())
    aborted = int(server.metric("lown_requests_total", outcome="disconnected"))
    cache_bytes = int(server.metric("lown_cache_bytes"))
    is_level = statistics.median(at_rest[-3:]) <= at_rest[0] * (1 + MOST_GROWTH)
    return {
        "as_expected": right,
        "aborted": aborted,
        "cache_bytes_left": cache_bytes,
        "mebibytes_at_once": at_once,
        "mebibytes_at_rest": at_rest,
        "met": (right, aborted, cache_bytes) == (count, count // 10, 0) and is_level,
    }


def health(bench: Bench) -> dict:
    """`/health`, between two requests that are both refused for a full queue."""
    with ExitStack() as streams:
        for index in range(CLIENTS + MAX_WAITING):
            streams.enter_context(bench.open_stream(index, **ENDLESS)).raise_for_status()
        statuses = [bench.server.post().status_code]
        waits = []
        for _ in range(50):
            started = time.perf_counter()
            statuses.append(bench.server.http.get("/health").status_code)
            waits.append(1000 * (time.perf_counter() - started))
        statuses.append(bench.server.post().status_code)
    return {
        "median_ms": round(statistics.median(waits), 1),
        "longest_ms": round(max(waits), 1),
        "met": statuses == [429, *[200] * 50, 429],
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--requests", type=int, default=2000, help="for the endurance run")
    parser.add_argument("--only", help="run only the measures with this word in their names")
    parser.add_argument("--json", type=Path, help="add the results to this file")
    args = parser.parse_args()
    if args.rounds < 1 or args.requests < 100 or args.requests % 100:
        parser.error("--rounds must be at least 1, and --requests a multiple of 100")

    print(f"torch threads: {torch.get_num_threads()}")
    flags = (f"--batch-size={CLIENTS}", f"--max-waiting={MAX_WAITING}")
    results = {}
    with (
        tempfile.TemporaryDirectory() as folder,
        in_a_process(Path(folder, "log"), *flags, model=FIRST_DEMO) as server,
    ):
        bench = Bench(server)
        # Endurance goes first, so that its first tenth is the server's first requests.
        measures = {
            "endurance": lambda: endurance(bench, args.requests),
            "throughput": lambda: throughput(bench, args.rounds),
            "batching": lambda: batching(bench, args.rounds),
            "health": lambda: health(bench),
        }
        for name, case in fairness.CASES.items():
            measures[f"fairness, {name}"] = partial(fairness.measure, server, case)
        for name, measure in measures.items():
            if args.only and args.only not in name:
                continue
            results[name] = measure()
            print(f"{name}: {json.dumps(results[name])}", flush=True)
    store(args.json, "serving", results)
    return 0 if all(figures["met"] for figures in results.values()) else 1


if __name__ == "__main__":
    raise SystemExit(main())
