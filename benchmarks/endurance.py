"""Whether CUDA graphs survive a long day, at LLaDA-V's shape. `python -m benchmarks.endurance`

It is meant for the dry run, which computes no values and refuses a replay on a freed workspace.
With `DRY_CUDA_GB=23` the memory is that of a 24 GB card.
"""

import argparse
import random
from collections import Counter
from dataclasses import replace
from unittest import mock

import torch

import lown
from benchmarks.random_models import mixed_requests, variant
from benchmarks.scripted import model_to_time, the_authors_routes
from lown.engine import graphs
from lown.engine.runner import Pass, Runner

_FREE_ROWS = 128
_SAMPLERS = ({}, {"temperature": 1.0}, {"confidence": "entropy"}, {"accept": "all"})


def padding_share(model: lown.Model, gen_length: int, batch_size: int, cache: str | None) -> float:
    """Return the arithmetic that padding adds to a decode's short passes, beyond 128 rows."""
    flops, pack, totals = model.parts.transformer.config.flop_model, Runner._pack, Counter()

    def arithmetic(rows: int, logit_rows: int) -> int:
        layers = flops.layer_flops(max(rows, _FREE_ROWS), 0)
        return layers + flops.head_flops(max(logit_rows, _FREE_ROWS))

    def counted(runner: Runner, forwards: list, may_replay: bool) -> Pass:
        packed = pack(runner, forwards, may_replay)
        batch = packed.batch
        if packed.is_short:
            logit_rows = sum(len(forward.logit_rows) for forward in forwards)
            num_tokens = sum(forward.num_tokens for forward in forwards)
            totals["real"] += arithmetic(num_tokens, logit_rows)
            totals["padded"] += arithmetic(len(batch.token_ids), len(batch.logit_rows))
        return packed

    prompt = list(range(100, 141))  # one token past a bucket, which is the worst case
    request = lown.Request(prompt, gen_length=gen_length, steps=16, cache=cache, stop=[])
    with mock.patch.object(Runner, "_pack", counted):
        variant(model).generate_batch([request] * batch_size)
    return totals["padded"] / totals["real"] - 1


def small_card(model: lown.Model, seed: int) -> str:
    """Return the state of the graphs after a batch that nearly fills a 24 GB card."""
    fresh = variant(model)
    requests = [replace(each, gen_length=256, steps=4) for each in mixed_requests(16, seed)]
    for policy in ("baseline", "lown"):
        fresh.generate_batch([replace(each, policy=policy) for each in requests], 8)
    # Eight such requests have too many rows for a graph, so one more runs alone after them.
    fresh.generate(**vars(replace(requests[0], steps=16)))
    return f"{fresh.fast_paths['cuda_graphs']}, {fresh.graphs.captures} captured"


def long_day(model: lown.Model, count: int) -> None:
    rng, shapes, run = random.Random(0), set(), graphs.StepGraphs.run

    def noted(step_graphs: graphs.StepGraphs, arrays: dict, *others: object) -> object:
        shapes.add(tuple((name, array.shape) for name, array in arrays.items()))
        return run(step_graphs, arrays, *others)

    replay = mock.patch.object(
        graphs._Graph, "replay", autospec=True, side_effect=graphs._Graph.replay
    )
    with mock.patch.object(graphs.StepGraphs, "run", noted), replay as replays:
        for done in range(100, count + 1, 100):
            requests = [
                lown.Request(
                    list(range(100, 100 + rng.randint(5, 120))),
                    gen_length=rng.choice([16, 32, 64, 128]),
                    steps=4,
                    cache=rng.choice([None, "prefix"]),
                    stop=[],
                    **rng.choice(_SAMPLERS),
                )
                for _ in range(95)
            ]
            requests += [replace(each, steps=4) for each in mixed_requests(5, done)]
            rng.shuffle(requests)
            replays.reset_mock()
            model.generate_batch(requests, rng.choice([1, 2, 4]))
            if done % 300 == 0:
                torch.cuda.empty_cache()
            if done % 200 == 0:
                peak = torch.cuda.max_memory_reserved() / 1e9
                torch.cuda.reset_peak_memory_stats()
                print(
                    f"{done} requests: {len(shapes)} shapes, {model.graphs.captures} captures, "
                    f"{replays.call_count} replays in the last 100, graphs "
                    f"{model.fast_paths['cuda_graphs']}, {peak:.2f} GB reserved at the most",
                    flush=True,
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    args = parser.parse_args()
    with model_to_time("8b", "cuda") as model, the_authors_routes():
        for gen_length, batch_size in ((128, 1), (128, 2), (128, 3), (256, 1), (32, 4)):
            shares = [padding_share(model, gen_length, batch_size, c) for c in (None, "prefix")]
            print(
                f"{batch_size} x {gen_length} tokens: padding adds {shares[0]:.1%}, and "
                f"{shares[1]:.1%} with the prefix cache",
                flush=True,
            )
        for seed in range(5):
            print(f"A full card, run {seed + 1}: graphs {small_card(model, seed)}", flush=True)
        long_day(model, args.requests)


if __name__ == "__main__":
    main()
