"""Each op on each backend beside its baselines: `make bench`. conftest.py prints the ratios."""

import timeit
from collections.abc import Callable
from functools import partial
from statistics import median

import pytest
import torch

from benchmarks import baselines
from lown_kernels import certify_and_select, extension, predict
from tests.kernels.walk import walk

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCAB = 126349
DREAM_VOCAB = 152064
SCORED = ("margin", "entropy")
OURS = ["triton"] if DEVICE == "cuda" else ["cpp", "cpp, 2 threads"]
COMMON = [*OURS, "reference", "eager", "torch.compile", "published recipe", "memory read"]
OLDER_PROCESSORS = (
    [] if DEVICE == "cuda" else [f"cpp, {name}" for name in extension.native.instruction_sets()[1:]]
)
FASTEST = extension.instruction_set
target = pytest.mark.target


def configure(name: str) -> None:
    torch.set_num_threads(2 if "2 threads" in name else 1)
    extension.instruction_set = name.removeprefix("cpp, ") if name in OLDER_PROCESSORS else FASTEST


def run(benchmark: Callable, name: str, functions: dict[str, Callable]) -> object:
    """Times one implementation, the Python call and (on a GPU) the wait included."""

    def finished(name: str) -> Callable:
        function = functions[name.partition(",")[0]]
        return (lambda: (function(), torch.cuda.synchronize())) if DEVICE == "cuda" else function

    configure(name)
    torch.compiler.reset()
    result = functions[name.partition(",")[0]]()  # compiles
    benchmark(finished(name))
    # A shared machine's speed drifts by more than some of these gaps, so the ratio comes from
    # short turns beside the default backend.
    pair = [timeit.Timer(finished(n), partial(configure, n)) for n in (name, OURS[0])]
    calls = [max(int(0.004 / min(timer.repeat(2, 1))), 1) for timer in pair]
    turns = [[timer.timeit(n) / n for timer, n in zip(pair, calls, strict=True)] for _ in range(9)]
    benchmark.extra_info.update(
        implementation=name, ratio=median(theirs / ours for theirs, ours in turns)
    )
    return result


@pytest.mark.parametrize("name", COMMON)
@pytest.mark.parametrize(
    ("batch", "length"),
    [
        (1, 16),
        pytest.param(1, 128, marks=target),
        (1, 1024),
        pytest.param(32, 128, marks=target),
        (64, 16),
        (64, 1024),
    ],
)
def test_certify_and_select(benchmark, batch, length, name):
    if DEVICE == "cuda" and name == "torch.compile" and batch > 1:
        pytest.skip("this baseline takes 50 s to compile for a GPU")
    torch.manual_seed(0)
    anchor, candidates = torch.randint(1, VOCAB, (batch, length)), torch.rand(batch, length) < 0.7
    text = anchor + (torch.rand(batch, length) < 0.1)
    tensors = [
        t.to(DEVICE)
        for t in (text, anchor, torch.rand(batch, length), anchor * ~candidates, candidates)
    ]
    fresh = torch.arange(batch, device=DEVICE) % 2 == 0
    same_bytes = torch.zeros(sum(t.nbytes for t in tensors) // 4, device=DEVICE)
    functions = {
        **{
            b: partial(certify_and_select, *tensors, 2, fresh=fresh, backend=b)
            for b in ("triton", "cpp", "reference")
        },
        "eager": partial(baselines.sorted_select, *tensors, 2, fresh),
        "torch.compile": partial(
            torch.compile(baselines.sorted_select, dynamic=False), *tensors, 2, fresh
        ),
        "published recipe": lambda: [
            walk(*row[:5], 2, row[5])
            for row in zip(*(t.tolist() for t in (*tensors, fresh)), strict=True)
        ],
        "memory read": same_bytes.amax,
    }
    benchmark.group = f"certify_and_select, {batch} x {length}"
    result = run(benchmark, name, functions)
    if name in ("eager", "torch.compile"):  # a baseline must do the same job
        ours = functions["reference"]()
        assert torch.equal(result[0], ours.unmask) and torch.equal(result[1], ours.needs_full)


@pytest.mark.parametrize("name", [*COMMON, "eager 2", *OLDER_PROCESSORS])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "rows", [16, pytest.param(32, marks=target), pytest.param(128, marks=target), 512]
)
def test_predict(benchmark, rows, dtype, name):
    torch.manual_seed(0)
    logits = (2 * torch.randn(rows, VOCAB, device=DEVICE)).to(getattr(torch, dtype))
    banned = torch.tensor([126080, 126081, 126336, 126346, 126347], device=DEVICE)
    functions = {
        **{
            b: partial(predict, logits, banned=banned, backend=b)
            for b in ("triton", "cpp", "reference")
        },
        "eager": partial(baselines.log_softmax_max, logits),
        "eager 2": partial(baselines.max_less_logsumexp, logits),
        "torch.compile": partial(
            torch.compile(baselines.max_less_logsumexp, dynamic=False), logits
        ),
        "published recipe": partial(baselines.softmax_in_float64, logits),
        "memory read": logits.flatten().view(torch.float32).amax,
    }
    benchmark.group = f"predict, {rows} rows, {dtype}"
    result = run(benchmark, name, functions)
    if name == "memory read":
        return
    exact = logits.double()
    if name.partition(",")[0] in ("triton", "cpp", "reference"):  # the baselines have no bans
        exact[:, banned] = -torch.inf
    tokens, scores = result
    log_confidence = scores.log() if name == "published recipe" else scores.double()
    assert torch.equal(exact.gather(1, tokens[:, None])[:, 0], exact.amax(-1))
    torch.testing.assert_close(log_confidence, exact.log_softmax(-1).amax(-1), rtol=1e-4, atol=0)


@target
@pytest.mark.parametrize("name", [OURS[0], *SCORED, *(f"{s} by softmax" for s in SCORED)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_scores(benchmark, dtype, name):
    torch.manual_seed(0)
    logits = (2 * torch.randn(32, DREAM_VOCAB, device=DEVICE)).to(getattr(torch, dtype))
    functions = {OURS[0]: partial(predict, logits)}
    for score in SCORED:
        functions[score] = partial(predict, logits, score=score)
        functions[f"{score} by softmax"] = partial(baselines.softmax_and_sort, logits, score)
    benchmark.group = f"predict's scores, 32 x {DREAM_VOCAB}, {dtype}"
    _, scores = run(benchmark, name, functions)
    if name in SCORED:
        exact = baselines.softmax_and_sort(logits.double(), name)[1]
        torch.testing.assert_close(scores.double(), exact, rtol=1e-4, atol=0)
