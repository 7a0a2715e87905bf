"""Single iterations, with and without each fast path. `python -m benchmarks.steps`

A time is that of `Engine.step`, from planning to the read. On a GPU it stands beside the floor:
the time of the matrix products and the attention alone, at this GPU's own measured rates.
"""

import functools
from collections.abc import Callable, Iterator
from unittest import mock

import torch

import lown
from benchmarks import plain
from benchmarks.baselines import softmax_in_float64
from benchmarks.measuring import median_seconds, model_arguments, seconds, store
from benchmarks.random_models import random_model, typical_request, variant
from benchmarks.scripted import KINDS, repeated_iteration
from lown.engine import runner
from lown.engine.planning import Plan, make_plan
from lown.evaluation.table import markdown_table
from lown.layers.fused import KERNEL_NAMES

Row = dict[str, float]  # milliseconds, by the iteration's name
_SECONDS_A_CELL = 0.3


def measure_rates() -> dict[str, float]:
    """FLOPs and bytes a second, each held for about a second, as a forward holds them."""
    matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    source, target = torch.empty(2, 2**30, dtype=torch.uint8, device="cuda")

    def rate(work: Callable[[], object], amount: int) -> float:
        work()
        calls = int(1 / seconds(work)) + 1
        return calls * amount / seconds(lambda: [work() is None for _ in range(calls)])

    return {
        "flops": rate(lambda: matrix @ matrix.T, 2 * 8192**3),
        "bytes": rate(lambda: target.copy_(source), 2 * source.nbytes),
    }


def rows_and_keys(plan: Plan, kind: str) -> tuple[int, int]:
    if kind == "TEXT-ONLY":
        return plan.text_length, plan.text_length
    return plan.full_length if kind == "FULL" else plan.settings.gen_length, plan.full_length


def floor(model: lown.Model, plan: Plan, rates: dict[str, float], kind: str, batch: int) -> float:
    """The layers, the attention and the head each take their arithmetic's time or their bytes'."""
    flops = model.parts.transformer.config.flop_model
    rows, keys = rows_and_keys(plan, kind)
    size = model.dtype.itemsize
    layer_weights = flops.layer_flops(1, 0) // 2
    cached_values = 2 * flops.layers * keys * flops.kv_width
    work = [
        (flops.layer_flops(batch * rows, 0), layer_weights * size),
        (flops.layer_flops(0, batch * rows * keys), batch * cached_values * size),
        (flops.head_flops(batch * plan.settings.gen_length), flops.width * flops.vocab * size),
    ]
    return sum(max(count / rates["flops"], moved / rates["bytes"]) for count, moved in work)


def timed(step: Callable[[], object], rounds: int) -> float:
    """Short iterations get more rounds."""
    return median_seconds(step, max(rounds, min(int(_SECONDS_A_CELL / seconds(step)), 30)))


def time_ours(
    model: lown.Model, request: lown.Request, rounds: int, kind: str, batch: int
) -> float:
    with repeated_iteration(model, request, kind, batch) as step:
        time = timed(step, rounds)
    if model.graphs and model.graphs.problem:
        raise RuntimeError(model.graphs.problem)
    return time


@torch.inference_mode()
def time_plain(model: lown.Model, plan: Plan, rounds: int, kind: str, batch: int) -> float:
    """The head and the float64 softmax run only on the response, which flatters this baseline."""
    transformer, config = model.parts.transformer, model.parts.transformer.config
    rows, keys = rows_and_keys(plan, kind)
    random = functools.partial(torch.randn, dtype=model.dtype, device=model.device)
    hidden = random(batch, rows, config.width)
    past = random(2, batch, config.kv_heads, keys - rows, config.head_dim) if keys > rows else None

    def step() -> None:
        states = plain.layers(transformer, hidden, past)[:, -plan.settings.gen_length :]
        softmax_in_float64(plain.logits(transformer, states.flatten(0, 1)))[0].cpu()

    step()
    return timed(step, rounds)


def variants(model: lown.Model) -> Iterator[tuple[str, lown.Model, tuple[str, ...]]]:
    """Each one's name, its model, and the kinds of iteration that it changes."""
    every, short = tuple(KINDS), ("TEXT-ONLY", "cached FULL")
    yield "lown", variant(model), every
    if model.device.type == "cuda":
        for name in ("add_rms_norm", "rotate_and_store", "swiglu"):
            yield f"without {name}", variant(model, (name,)), every
        yield "without graphs", variant(model, ("cuda_graphs",)), short
        yield "without graphs or attend", variant(model, ("attend",)), short
        yield "without graphs or any of the four", variant(model, KERNEL_NAMES), every
    yield "with compile=True", variant(model, compile=True), ("FULL",)


def main() -> None:
    args = model_arguments(__doc__, rounds=3)
    model, request = random_model(args.shape, args.device), typical_request(args.shape)
    on_gpu = model.device.type == "cuda"
    plan = make_plan(model.parts, request)
    batches = (1, 8) if on_gpu else (1,)
    columns = {f"{batch} x {kind}": (kind, batch) for batch in batches for kind in KINDS}
    table: dict[str, Row] = {}

    def add(
        name: str, time: Callable[[str, int], float], kinds: tuple[str, ...] = (*KINDS,)
    ) -> None:
        table[name] = {
            column: round(1000 * time(kind, batch), 2)
            for column, (kind, batch) in columns.items()
            if kind in kinds
        }
        print(name, table[name], flush=True)  # a run that is cut short keeps these

    if on_gpu:
        rates = measure_rates()
        print(f"{rates['flops'] / 1e12:.0f} TFLOP/s, {rates['bytes'] / 1e12:.2f} TB/s")
        store(args.json, "rates", rates)
        add("floor", functools.partial(floor, model, plan, rates))
    for name, changed, kinds in variants(model):
        add(name, functools.partial(time_ours, changed, request, args.rounds), kinds)
    add("plain eager layers", functools.partial(time_plain, model, plan, args.rounds))
    if on_gpu:
        with mock.patch.object(runner, "_FEWEST_STEPS_FOR_CUDNN", 10**9):
            time = functools.partial(time_ours, model, request, args.rounds)
            add("without cuDNN attention", time, ("FULL",))
        del model, changed, time
        half = random_model(args.shape, args.device, torch.float16)
        add("lown in float16", functools.partial(time_ours, half, request, args.rounds))

    store(args.json, "iteration_ms", table)
    rows = [
        [name, *(f"{row[column]:.1f}" if column in row else "-" for column in columns)]
        for name, row in table.items()
    ]
    print(markdown_table([[f"{args.shape} on {args.device}, ms", *columns], *rows]))


if __name__ == "__main__":
    main()
