"""A whole decode: a plain decoder, our baseline and LOWN. `python -m benchmarks.decode`

Random weights certify nothing, so LOWN replays the forward counts of the authors' example: 13 FULL
and 20 TEXT-ONLY in 32 steps. Every forward and kernel runs; only the choice of route is scripted.
It also times `fast=True`, and a photograph from its file to its answer. On a GPU it adds the floor,
the first call, and LOWN at each precision.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import replace

import torch

import lown
from benchmarks import plain
from benchmarks.floor import floor, measure_rates
from benchmarks.measuring import (
    extra_peak_bytes,
    median_seconds,
    model_parser,
    report_figure,
    seconds,
)
from benchmarks.pictures import photograph
from benchmarks.random_models import example_request, typical_request
from benchmarks.results import store
from benchmarks.scripted import model_to_time, the_authors_routes
from lown.engine.picture_cache import DEFAULT_CAPACITY_BYTES, picture_cache
from lown.engine.planning import make_plan
from lown.errors import one_line
from lown.evaluation.table import markdown_table
from lown_kernels.bench.baselines import predict_recipe

_OTHER_PRECISIONS = ("w8a8", "bfloat16", "fp8", "int8", "int4")


def replayed(model: lown.Model, request: lown.Request) -> lown.Result:
    with the_authors_routes():
        return model.generate(**vars(request))


@torch.inference_mode()
def plain_decode(model: lown.Model, request: lown.Request) -> list[int]:
    """What the published decoders do: the head and a float64 softmax on every position."""
    loaded, transformer = model.parts, model.parts.transformer
    prompt = plain.embedded_prompt(model, request)
    response = torch.full((loaded.gen_length,), model.mask_id, device=model.device)
    for _ in range(loaded.gen_length):
        hidden = torch.cat([prompt, transformer.embed(response)])
        logits = plain.logits(transformer, plain.layers(transformer, hidden[None])[0])
        logits[:, loaded.banned_ids] = -torch.inf
        tokens, confidence = (column[len(prompt) :] for column in predict_recipe(logits))
        best = confidence.masked_fill(response != model.mask_id, -torch.inf).argmax()
        response[best] = tokens[best]
    return response.tolist()


class Figures(dict):
    """Seconds by name. Each is printed and stored as it arrives."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._path = args.json

    def add(self, name: str, value: float) -> None:
        self[name] = value
        report_figure(name, value, "s")
        store(self._path, "decode_seconds", self)


def compare_decoders(args: argparse.Namespace, model: lown.Model, figures: Figures) -> None:
    request, results = example_request(args.shape), []
    figures.add("LOWN, first call", seconds(lambda: results.append(replayed(model, request))))
    cost, plan = results[0].cost, make_plan(model.parts, request)
    if args.device != "cpu":
        rates = measure_rates()
        store(args.json, "rates", rates)
        full, text = (floor(model, plan, rates, kind, 1) for kind in ("FULL", "TEXT-ONLY"))
        figures.add("LOWN's floor", cost.full_forwards * full + cost.text_forwards * text)

    decoders: dict[str, Callable[[], object]] = {
        "LOWN, replayed": lambda: replayed(model, request),
        "baseline": lambda: replayed(model, replace(request, policy="baseline")),
        "plain PyTorch": lambda: plain_decode(model, request),
    }
    times: dict[str, list[float]] = {name: [] for name in decoders}
    peaks = {}
    for _ in range(args.rounds):
        for name, decoder in decoders.items():
            peaks[name] = extra_peak_bytes(
                lambda n=name, d=decoder: times[n].append(seconds(d)), args.device
            )
            figures.add(name, statistics.median(times[name]))
    store(args.json, "decode_peak_bytes", peaks)

    flops, length = model.parts.transformer.config.flop_model, plan.full_length
    print(
        f"\n{args.shape} on {args.device} in {model.dtype}, random weights: "
        f"{flops.num_layers} layers, "
        f"head {flops.head_flops(length) / flops.paper_flops(length):.1%} of the FLOPs, visual "
        f"tokens {cost.visual_tokens / length:.1%} of {length}\n"
    )
    cells = [["decoder", "seconds", "of our baseline", "peak MiB over the weights"]]
    for name, peak in peaks.items():
        share = figures[name] / figures["baseline"]
        cells.append([name, f"{figures[name]:.2f}", f"{share:.3f}", f"{peak / 2**20:.0f}"])
    print(markdown_table(cells))
    print(
        f"\nLOWN replayed {cost.full_forwards} FULL + {cost.text_forwards} TEXT-ONLY forwards: "
        f"{cost.relative_flops:.3f} relative FLOPs. Its share of the time is "
        f"{figures['LOWN, replayed'] / figures['baseline'] / cost.relative_flops:.2f} times that.\n"
    )


def time_fast(args: argparse.Namespace, model: lown.Model, figures: Figures) -> None:
    """Time 128 tokens with `fast=True`: on a small picture, and twice on a photograph's file."""

    def time_request(name: str, request: lown.Request) -> None:
        replayed(model, request)  # captures the graphs
        figures.add(name, median_seconds(lambda: replayed(model, request), args.rounds))

    request = replace(typical_request(args.shape), fast=True)
    time_request("fast, 128 tokens", request)
    with photograph() as path:
        request = replace(request, images=[path])
        time_request("fast, from a 12-megapixel JPEG", request)
        picture_cache(model.parts).capacity_bytes = DEFAULT_CAPACITY_BYTES
        time_request("fast, a second question about it", request)


def time_precision(args: argparse.Namespace, precision: str, figures: Figures) -> None:
    request, started = example_request(args.shape), time.perf_counter()
    with model_to_time(args.shape, args.device, precision) as model:
        figures.add(f"{precision}, loading and compiling", time.perf_counter() - started)
        replayed(model, request)  # captures the graphs
        rounds = [seconds(lambda: replayed(model, request)) for _ in range(args.rounds)]
        figures.add(f"LOWN, {precision}", statistics.median(rounds))
        store(args.json, f"fast_paths, {precision}", model.fast_paths)


def main() -> int:
    args = model_parser(__doc__, rounds=3).parse_args()
    figures, started = Figures(args), time.perf_counter()
    with model_to_time(args.shape, args.device) as model:
        figures.add("loading and compiling", time.perf_counter() - started)
        compare_decoders(args, model, figures)
        time_fast(args, model, figures)
        store(args.json, "fast_paths", model.fast_paths)
    del model

    status = 0
    for precision in () if args.device == "cpu" else _OTHER_PRECISIONS:
        try:
            time_precision(args, precision, figures)
        except Exception as error:  # one precision must not cost the others
            print(f"{precision} is left out: {one_line(error)}", flush=True)
            is_refusal = isinstance(error, ValueError) and str(error).startswith("quantize")
            status |= not is_refusal
    return status


if __name__ == "__main__":
    raise SystemExit(main())
