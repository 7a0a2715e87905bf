"""Single iterations, with and without each fast path. `python -m benchmarks.steps`

A time is that of `Engine.step`, from planning to the read. On a GPU it stands beside the floor of
`benchmarks.floor`, and `--without-each` also turns off one fast path at a time.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from statistics import median

import torch

import lown
from benchmarks import plain
from benchmarks.floor import floor, measure_rates, rows_and_keys
from benchmarks.measuring import model_parser, report_figure, seconds
from benchmarks.random_models import typical_request, variant
from benchmarks.results import store
from benchmarks.scripted import KINDS, model_to_time, repeated_iteration
from lown.engine.planning import Plan, make_plan
from lown.evaluation.table import markdown_table
from lown.layers.fused import KERNEL_NAMES
from lown_kernels.bench.baselines import predict_recipe

Row = dict[str, float]  # milliseconds, by the variant's name
Step = Callable[[], AbstractContextManager[Callable[[], object]]]  # sets up an iteration to repeat
_SECONDS_PER_CELL = 0.3


def in_turns(steps: Mapping[str, Step], rounds: int) -> Row:
    """Median times, taken in turns to spread the machine's drift. Short steps get more rounds."""
    with ExitStack() as held:
        ready = {name: held.enter_context(step()) for name, step in steps.items()}
        first = seconds(next(iter(ready.values())))
        rounds = max(rounds, min(int(_SECONDS_PER_CELL / first), 30))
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
    hidden = random(batch, rows, config.hidden_size)
    past = (
        random(2, batch, config.num_kv_heads, keys - rows, config.head_dim) if keys > rows else None
    )

    @torch.inference_mode()
    def step() -> None:
        states = plain.layers(transformer, hidden, past)[:, -plan.settings.gen_length :]
        predict_recipe(plain.logits(transformer, states.flatten(0, 1)))[0].cpu()

    step()
    yield step


def variants(
    model: lown.Model, request: lown.Request, kind: str, batch: int, without_each: bool
) -> dict[str, Step]:
    """Return the variants that change this kind of iteration. They share one set of weights."""

    def ours(*without: str) -> Step:
        return functools.partial(our_step, variant(model, without), request, kind, batch)

    steps = {model.quantize or "lown": ours()}
    if model.quantize:
        return steps
    plan = make_plan(model.parts, request)
    steps["plain eager layers"] = functools.partial(plain_step, model, plan, kind, batch)
    if without_each:
        steps |= {f"without {name}": ours(name) for name in KERNEL_NAMES}
        steps["without the four kernels"] = ours(*KERNEL_NAMES)
        if kind != "FULL":
            steps["without graphs"] = ours("cuda_graphs")
    return steps


def main() -> None:
    parser = model_parser(__doc__, rounds=3)
    parser.add_argument("--without-each", action="store_true", help="at batch 1 alone")
    args = parser.parse_args()
    request, on_gpu = typical_request(args.shape), args.device != "cpu"
    batches = (1, 8) if on_gpu and not args.without_each else (1,)
    iterations = [(kind, batch) for batch in batches for kind in KINDS]
    columns: dict[str, Row] = {}

    def record(kind: str, batch: int, times: Row) -> None:
        columns.setdefault(f"{batch} x {kind}", {}).update(times)
        for name, time in times.items():
            report_figure(f"{batch} x {kind}, {name}", time, "ms")
        store(args.json, "without_each_ms" if args.without_each else "iteration_ms", columns)

    def time_iterations(model: lown.Model) -> None:
        for kind, batch in iterations:
            steps = variants(model, request, kind, batch, args.without_each)
            # Eight requests' caches fit in memory for only one variant at a time.
            for group in [steps] if batch == 1 else [{name: steps[name]} for name in steps]:
                record(kind, batch, in_turns(group, args.rounds))

    with model_to_time(args.shape, args.device) as model:
        if on_gpu:
            rates, plan = measure_rates(), make_plan(model.parts, request)
            for kind, batch in iterations:
                record(kind, batch, {"floor": 1000 * floor(model, plan, rates, kind, batch)})
        time_iterations(model)
    if on_gpu and not args.without_each:
        del model
        with model_to_time(args.shape, args.device, "w8a8") as model:
            time_iterations(model)
    if not args.without_each:  # last, since compiling is slow
        with model_to_time(args.shape, args.device) as model:
            compiled = functools.partial(our_step, variant(model, compile=True), request, "FULL", 1)
            record("FULL", 1, in_turns({"with compile=True": compiled}, args.rounds))

    names = dict.fromkeys(name for column in columns.values() for name in column)
    rows = [
        [name, *(f"{column[name]:.1f}" if name in column else "-" for column in columns.values())]
        for name in names
    ]
    print(markdown_table([[f"{args.shape} on {args.device}, ms", *columns], *rows]))


if __name__ == "__main__":
    main()
