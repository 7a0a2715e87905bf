"""The ops and the sizes that are timed. The widths are LLaDA-V's."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

import lown_kernels as ops
from lown_kernels.bench import baselines, constrained
from lown_kernels.reference import normalisation, quantization, rotary, swiglu

VOCAB = 126349
BANNED = [126080, 126081, 126336, 126346, 126347]
HIDDEN_SIZE, INTERMEDIATE_SIZE, NUM_HEADS, HEAD_DIM = 4096, 12288, 32, 128
# The rows of a TEXT-ONLY forward, and of a FULL one.
SHORT, LONG = 168, 3097


@dataclass(frozen=True)
class Calls:
    """An op and its baselines, each bound to the same inputs."""

    op: partial
    eager: partial
    recipe: partial | None = None
    # A recipe that reads values back to the host cannot be captured in a CUDA graph.
    recipe_reads_back: bool = False
    # How far the op's result may be from its reference's, as a share of the result's norm.
    tolerance: float = 0.0
    # A baseline that samples draws its own noise, so its tokens are not compared.
    is_sampled: bool = False


@dataclass(frozen=True)
class Case:
    """One op at one size."""

    op: str
    size: str
    make_calls: Callable[[torch.device], Calls]


def model_dtype(device: torch.device) -> torch.dtype:
    """Return the dtype that a model runs in on this device."""
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16


def _random(device: torch.device, *shape: int) -> Tensor:
    return torch.randn(shape, device=device, dtype=model_dtype(device))


def _predict(rows: int, dtype: str, score: str, device: torch.device) -> Calls:
    # A padded head's output starts each row at a multiple of 8 elements.
    padded = 2 * torch.randn(rows, VOCAB + -VOCAB % 8, device=device)
    # With a clear winner that is not banned, the baselines need no bans and meet no ties.
    padded[:, BANNED] = -100.0
    padded.scatter_(1, torch.randint(min(BANNED), (rows, 1), device=device), 14.0)
    logits = padded.to(getattr(torch, dtype))[:, :VOCAB]
    eager, recipe = {
        "probability": (baselines.predict_eager, baselines.predict_recipe),
        "margin": (baselines.margin_eager, baselines.margin_recipe),
        "entropy": (baselines.entropy_eager, baselines.entropy_recipe),
    }[score]
    op = partial(ops.predict, logits, banned=torch.tensor(BANNED, device=device), score=score)
    return Calls(op, partial(eager, logits), partial(recipe, logits), tolerance=1e-4)


def _sample(rows: int, shape: str, options: dict[str, Any], device: torch.device) -> Calls:
    """The score is the entropy, which can be compared whichever token is drawn."""
    padded = 2 * torch.randn(rows, VOCAB + -VOCAB % 8, device=device)
    if shape == "peaked":
        padded.scatter_(1, torch.randint(VOCAB, (rows, 2), device=device), 22.0)
    logits = padded[:, :VOCAB]
    op = partial(ops.predict, logits, temperature=1.0, seed=0, score="entropy", **options)
    eager = partial(baselines.sample_eager, logits, options.get("top_k"), options.get("top_p"))
    return Calls(op, eager, tolerance=1e-4, is_sampled=True)


def _predict_constrained(rows: int, dtype: str, device: torch.device) -> Calls:
    logits = _predict(rows, dtype, "probability", device).op.args[0]
    automaton = constrained.schema_like(VOCAB, BANNED)
    automata = ops.AutomatonBatch.stack([automaton], device)
    response = torch.full((1, rows), BANNED[0], device=device)
    options: dict[str, Any] = {"mask_id": BANNED[0], "banned": torch.tensor(BANNED, device=device)}
    op = partial(ops.predict_constrained, logits[None], response, automata, **options)
    logits[torch.arange(rows, device=device), op()[0][0]] += 1  # so that no other path ties
    tables = (automaton.token_classes, automaton.edges, automaton.distances)
    eager = partial(constrained.eager, logits, *(table.long().to(device) for table in tables))
    return Calls(op, eager, tolerance=1e-4)


def _confidences(batch: int, length: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return probabilities with no ties, and a mask in which about 70% are candidates."""
    ranks = torch.rand(batch, length, device=device).argsort(1)
    probabilities = 1 - (ranks + 0.37) / (2 * length)
    return probabilities, torch.rand(batch, length, device=device) < 0.7


def _select_top(batch: int, length: int, device: torch.device) -> Calls:
    inputs = (*_confidences(batch, length, device), 2)
    functions = (ops.select_top, baselines.select_top_eager, baselines.select_top_recipe)
    op, eager, recipe = (partial(function, *inputs) for function in functions)
    return Calls(op, eager, recipe)


def _select_confident(batch: int, length: int, device: torch.device) -> Calls:
    inputs = _confidences(batch, length, device)
    return Calls(
        partial(ops.select_confident, *inputs, "factor:1", log=False),
        partial(baselines.select_confident_eager, *inputs, 1.0),
        partial(baselines.select_confident_recipe, *inputs, 1.0),
        recipe_reads_back=True,
    )


def _entropy_bound(batch: int, length: int, device: torch.device) -> Calls:
    probabilities, candidates = _confidences(batch, length, device)
    entropy = 1 - probabilities
    return Calls(
        partial(ops.select_confident, -entropy, candidates, "entropy:0.1"),
        partial(baselines.entropy_bound_eager, entropy, candidates, 0.1),
    )


def _certify_and_select(batch: int, length: int, device: torch.device) -> Calls:
    """The op is called as the engine calls it by default, with each option given by row."""
    probabilities, candidates = _confidences(batch, length, device)
    anchor = torch.randint(1, VOCAB, (batch, length), device=device)
    text = anchor + (torch.rand(batch, length, device=device) < 0.1)
    response = anchor * ~candidates  # 0 is the mask
    fresh = torch.arange(batch, device=device) % 2 == 1
    inputs = (text, anchor, probabilities.log(), response, candidates)
    k, factor = 2, 1.0
    options = {
        "k": k,
        "whole_prefix": True,
        "disagreement_first": True,
        "also_top": 0,
        "repeatable_token": -1,
        "take_last": False,
        "accept": [factor, 0.0],
        "parallel": [0.0, 0.0],
    }
    by_row: dict[str, Any] = {
        name: torch.tensor([value] * batch, device=device) for name, value in options.items()
    }
    return Calls(
        partial(ops.certify_and_select, *inputs, **by_row, fresh=fresh, log=True),
        partial(baselines.certify_eager, *inputs, k, fresh, factor),
        partial(baselines.certify_recipe, *inputs, k, fresh, factor),
        recipe_reads_back=True,
    )


def _add_rms_norm(rows: int, device: torch.device) -> Calls:
    hidden, update = _random(device, rows, HIDDEN_SIZE), _random(device, rows, HIDDEN_SIZE)
    inputs = (hidden, update, _random(device, HIDDEN_SIZE), 1e-5)
    functions = (ops.add_rms_norm, normalisation.add_rms_norm, baselines.add_rms_norm_recipe)
    op, eager, recipe = (partial(function, *inputs) for function in functions)
    return Calls(op, eager, recipe, tolerance=0.01)


def _rotate_eager(heads: Tensor, angles: Tensor, kv_heads: int) -> tuple[Tensor, ...]:
    return rotary.rotate_and_store(heads, angles, kv_heads, None, None).chunk(2, 1)


def _rotate_and_store(rows: int, device: torch.device) -> Calls:
    heads = _random(device, rows, 3 * NUM_HEADS, HEAD_DIM)
    inputs = (heads, _random(device, rows, 2, 1, HEAD_DIM).clamp(-1, 1), NUM_HEADS)
    functions = (ops.rotate_and_store, _rotate_eager, baselines.rotate_recipe)
    op, eager, recipe = (partial(function, *inputs) for function in functions)
    return Calls(op, eager, recipe, tolerance=0.01)


def _swiglu(rows: int, device: torch.device) -> Calls:
    gate_up = _random(device, rows, 2 * INTERMEDIATE_SIZE)
    return Calls(partial(ops.swiglu, gate_up), partial(swiglu.swiglu, gate_up), tolerance=0.01)


def _attend(requests: int, rows: int, keys: int, device: torch.device) -> Calls:
    queries = _random(device, requests * rows, NUM_HEADS, HEAD_DIM)
    arena = _random(device, 2, requests * keys, NUM_HEADS, HEAD_DIM)
    tensors = (queries, arena[0], arena[1])
    query_offsets = [request * rows for request in range(requests + 1)]
    key_starts = [request * keys for request in range(requests)]
    ranges = (query_offsets, key_starts, [keys] * requests)
    offsets, starts, lengths = (torch.tensor(each, device=device) for each in ranges)
    return Calls(
        partial(ops.attend, *tensors, offsets, starts, lengths, rows),
        partial(ops.attend_each, *tensors, *ranges),
        tolerance=0.01,
    )


def _quantize_rows(rows: int, device: torch.device) -> Calls:
    inputs = (_random(device, rows, HIDDEN_SIZE), "w8a8")
    return Calls(partial(ops.quantize_rows, *inputs), partial(quantization.quantize_rows, *inputs))


def _w8a8_matmul(rows: int, device: torch.device) -> Calls:
    """The recipe is the dense matmul, which the published models run."""
    hidden, weight = _random(device, rows, HIDDEN_SIZE), _random(device, HIDDEN_SIZE, HIDDEN_SIZE)
    rounded = (*ops.quantize_rows(hidden), *ops.quantize_rows(weight))
    return Calls(
        partial(ops.w8a8_matmul, *rounded, dtype=hidden.dtype),
        partial(baselines.w8a8_eager, *rounded, hidden.dtype),
        partial(linear, hidden, weight),
    )


def _cases(op: str, make_calls: Callable[..., Calls], label: str, *sizes: Any) -> list[Case]:
    sizes = tuple(size if isinstance(size, tuple) else (size,) for size in sizes)
    return [Case(op, label.format(*size), partial(make_calls, *size)) for size in sizes]


_LOGITS = [
    (128, "bfloat16", "probability"),
    (128, "float32", "probability"),
    (32, "bfloat16", "probability"),
    (32, "bfloat16", "margin"),
    (32, "bfloat16", "entropy"),
]
_SAMPLERS: dict[str, dict[str, Any]] = {
    "sampled": {},
    "top_k=50": {"top_k": 50},
    "top_p=0.9": {"top_p": 0.9},
}
_CONSTRAINED = [(128, "bfloat16"), (128, "float32")]
_BATCHES = [(1, 128), (32, 128)]
_ATTENTION = [(1, SHORT, SHORT), (8, SHORT, SHORT), (1, 128, LONG), (1, LONG, LONG)]
CASES = [
    *_cases("predict", _predict, "{} rows of {}, {}", *_LOGITS),
    *(
        Case("predict", f"32 {shape} rows of float32, {name}", partial(_sample, 32, shape, options))
        for shape in ("flat", "peaked")
        for name, options in _SAMPLERS.items()
    ),
    *_cases("predict_constrained", _predict_constrained, "{} rows of {}", *_CONSTRAINED),
    *_cases("certify_and_select", _certify_and_select, "{} x {}", *_BATCHES),
    *_cases("select_top", _select_top, "{} x {}", *_BATCHES),
    *_cases("select_confident", _select_confident, "{} x {}", *_BATCHES),
    *_cases("select_confident", _entropy_bound, "{} x {}, entropy bound", (1, 256)),
    *_cases("add_rms_norm", _add_rms_norm, "{} rows", SHORT, LONG),
    *_cases("rotate_and_store", _rotate_and_store, "{} rows", SHORT, LONG),
    *_cases("swiglu", _swiglu, "{} rows", SHORT, LONG),
    *_cases("attend", _attend, "{} x {} rows on {} keys", *_ATTENTION),
    *_cases("quantize_rows", _quantize_rows, "{} rows", SHORT, LONG),
    *_cases("w8a8_matmul", _w8a8_matmul, "{} rows", SHORT, LONG),
]
OPS = list(dict.fromkeys(case.op for case in CASES))
# The first size of each op.
QUICK_CASES = [next(case for case in CASES if case.op == op) for op in OPS]
