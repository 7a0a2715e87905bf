"""Single iterations, with and without each fast path. `python -m benchmarks.steps`

A time is that of `Engine.step`, from planning to the read. On a GPU it stands beside the floor:
the time of the matrix products and the attention alone, at this GPU's own measured rates.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from statistics import median

import torch

import lown
from benchmarks import plain
from benchmarks.baselines import softmax_in_float64
from benchmarks.measuring import model_arguments, seconds, store
from benchmarks.random_models import random_model, typical_request, variant
from benchmarks.scripted import KINDS, repeated_iteration
from lown.engine.planning import Plan, make_plan
from lown.evaluation.table import markdown_table
from lown.layers.fused import KERNEL_NAMES

Row = dict[str, float]  # milliseconds, by the variant's name
Step = Callable[[], AbstractContextManager[Callable[[], object]]]  # sets up an iteration to repeat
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


def in_turns(steps: Mapping[str, Step], rounds: int) -> Row:
    """Median times, taken in turns to spread the machine's drift. Short steps get more rounds."""
    with ExitStack() as held:
        ready = {name: held.enter_context(step()) for name, step in steps.items()}
        first = seconds(next(iter(ready.values())))
        rounds = max(rounds, min(int(_SECONDS_A_CELL / first), 30))
        turns = [{name: seconds(step) for name, step in ready.items()} for _ in range(rounds)]
    return {name: 1000 * median(turn[name] for turn in turns) for name in steps}


@contextmanager
def our_step(
    model: lown.Model, request: lown.Request, kind: str, batch: int
) -> Iterator[Callable[[], object]]:
    with repeated_iteration(model, request, kind, batch) as step:
        yield step
    if model.graphs and model.graphs.problem:
        raise RuntimeError(model.graphs.problem)


@contextmanager
def plain_step(
    model: lown.Model, plan: Plan, kind: str, batch: int
) -> Iterator[Callable[[], object]]:
    """The head and the float64 softmax run only on the response, which flatters this baseline."""
    transformer, config = model.parts.transformer, model.parts.transformer.config
    rows, keys = rows_and_keys(plan, kind)
    random = functools.partial(torch.randn, dtype=model.dtype, device=model.device)
    hidden = random(batch, rows, config.width)
    past = random(2, batch, config.kv_heads, keys - rows, config.head_dim) if keys > rows else None

    @torch.inference_mode()
    def step() -> None:
        states = plain.layers(transformer, hidden, past)[:, -plan.settings.gen_length :]
        softmax_in_float64(plain.logits(transformer, states.flatten(0, 1)))[0].cpu()

    step()
    yield step


def variants(model: lown.Model, request: lown.Request, kind: str, batch: int) -> dict[str, Step]:
    """The variants that change this kind of iteration. They share one set of weights."""

    def ours(changed: lown.Model, asked: lown.Request = request) -> Step:
        return functools.partial(our_step, changed, asked, kind, batch)

    steps = {"lown": ours(variant(model))}
    if model.device.type == "cuda":
        for name in ("add_rms_norm", "rotate_and_store", "swiglu"):
            steps[f"without {name}"] = ours(variant(model, (name,)))
        if kind == "FULL":  # a request with few steps stays on FlashAttention
            steps["without cuDNN attention"] = ours(model, replace(request, steps=2))
        else:
            steps["without graphs"] = ours(variant(model, ("cuda_graphs",)))
            steps["without graphs or attend"] = ours(variant(model, ("attend",)))
        steps["without graphs or the four kernels"] = ours(variant(model, KERNEL_NAMES))
    if kind == "FULL":
        steps["with compile=True"] = ours(variant(model, compile=True))
    plan = make_plan(model.parts, request)
    steps["plain eager layers"] = functools.partial(plain_step, model, plan, kind, batch)
    return steps


def main() -> None:
    args = model_arguments(__doc__, rounds=3)
    model, request = random_model(args.shape, args.device), typical_request(args.shape)
    on_gpu = model.device.type == "cuda"
    if on_gpu:
        rates = measure_rates()
        print(f"{rates['flops'] / 1e12:.0f} TFLOP/s, {rates['bytes'] / 1e12:.2f} TB/s")
        store(args.json, "rates", rates)
    iterations = [(kind, batch) for batch in ((1, 8) if on_gpu else (1,)) for kind in KINDS]
    columns: dict[str, Row] = {}

    def record(kind: str, batch: int, times: Row) -> None:
        column = columns.setdefault(f"{batch} x {kind}", {})
        column |= {name: round(time, 2) for name, time in times.items()}
        store(args.json, "iteration_ms", columns)  # a run that is cut short keeps these

    for kind, batch in iterations:
        if on_gpu:
            plan = make_plan(model.parts, request)
            record(kind, batch, {"floor": 1000 * floor(model, plan, rates, kind, batch)})
        steps = variants(model, request, kind, batch)
        # Eight requests' caches fit in memory for only one variant at a time.
        for group in [steps] if batch == 1 else [{name: steps[name]} for name in steps]:
            record(kind, batch, in_turns(group, args.rounds))
    if on_gpu:
        del model, steps, group
        half = random_model(args.shape, args.device, torch.float16)
        for kind, batch in iterations:
            step = functools.partial(our_step, half, request, kind, batch)
            record(kind, batch, in_turns({"lown in float16": step}, args.rounds))

    names = dict.fromkeys(name for column in columns.values() for name in column)
    rows = [
        [name, *(f"{column[name]:.1f}" if name in column else "-" for column in columns.values())]
        for name in names
    ]
    print(markdown_table([[f"{args.shape} on {args.device}, ms", *columns], *rows]))


if __name__ == "__main__":
    main()
