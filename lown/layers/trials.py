"""Small inputs that reach each build of a kernel, and the comparison with its reference."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from lown.errors import one_line
from lown.layers.linear import HEAD_ROW_MULTIPLE
from lown_kernels import (
    Automaton,
    AutomatonBatch,
    QuantizedRows,
    certify_and_select,
    predict,
    predict_constrained,
    quantize_rows,
)

Rows = Tensor | QuantizedRows
# On Triton, the engine pads responses to at least this length, so that they share one build of the
# selection kernel.
MIN_PADDED_LENGTH = 512
_TRIAL_ROWS = 5
_TRIAL_KEYS = 600  # enough for `attend` to split them
_TRIAL_OUTPUTS = 48
# The last bit of a 16-bit value can move its eight-bit value by a whole step. So rounded rows are
# compared by the norm of their difference, and not value by value.
_LARGEST_ROUNDED_ERROR = 0.05


@dataclass(frozen=True)
class LayerSizes:
    """The sizes that the kernels are built for."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    intermediate_size: int
    vocab_size: int
    rotate_in_float32: bool = False
    recipe: str | None = None  # how `quantize_rows` rounds the matmuls' inputs, if it does

    @property
    def matrix_shapes(self) -> list[tuple[int, int]]:
        """The (outputs, inputs) of a block's four matmuls."""
        hidden_size = self.num_heads * self.head_dim
        qkv_size = hidden_size + 2 * self.num_kv_heads * self.head_dim
        return [
            (qkv_size, hidden_size),
            (hidden_size, hidden_size),
            (2 * self.intermediate_size, hidden_size),
            (hidden_size, self.intermediate_size),
        ]


def try_predict(
    padded_logits: Tensor, vocab: int, options: dict[str, Any], *, backend: str
) -> tuple[Tensor, ...]:
    """Call `predict` as the engine does: on a slice of the padded head's output."""
    return predict(padded_logits[:, :vocab], **options, backend=backend)


def try_constrained(
    padded_logits: Tensor,
    vocab: int,
    response: Tensor,
    automata: AutomatonBatch,
    options: dict[str, Any],
    *,
    backend: str,
) -> tuple[Tensor, ...]:
    """Call `predict_constrained` as the engine does. The mask is 0."""
    logits = padded_logits[:, :vocab]
    return predict_constrained(logits, response, automata, mask_id=0, **options, backend=backend)


def try_selection(
    tokens: Tensor, confidence: Tensor, fresh: Tensor, rules: Tensor, *, backend: str
) -> tuple[Tensor, ...]:
    """Call `certify_and_select` as the engine does: with each option given by request."""
    text, anchor, response = tokens
    k = fresh.long() + 1
    decision = certify_and_select(
        *(text, anchor, confidence, response, response < 0, k),
        fresh=fresh,
        whole_prefix=~fresh,
        disagreement_first=fresh,
        also_top=k - 2,
        repeatable_token=-k,
        accept=rules,
        parallel=rules.flip(0),
        take_last=fresh,
        log=True,
        backend=backend,
    )
    return decision.unmask, decision.needs_full, decision.certified


def trial_arguments(sizes: LayerSizes, dtype: torch.dtype) -> dict[str, list[tuple]]:
    """Return, for each kernel, arguments on the CPU that reach each of its builds."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(dtype)

    def indices(*values: int) -> Tensor:
        return torch.tensor(values, device="cpu")

    rows = _TRIAL_ROWS
    hidden, update = random(2, rows, sizes.num_heads * sizes.head_dim)
    weight = random(sizes.num_heads * sizes.head_dim)
    heads = random(rows, sizes.num_heads + 2 * sizes.num_kv_heads, sizes.head_dim)
    cos, sin = random(2, rows, sizes.head_dim // 2).clamp(-1, 1)
    rotary = torch.cat([cos, cos, -sin, sin], 1).view(rows, 2, 1, sizes.head_dim)
    if sizes.rotate_in_float32:
        rotary = rotary.float()
    arena = random(2, _TRIAL_KEYS, sizes.num_kv_heads, sizes.head_dim)
    queries = 3 * random(rows, sizes.num_heads, sizes.head_dim)  # so that few keys dominate
    offsets, starts = indices(0, 2, rows), indices(0, 3)
    recipe = sizes.recipe
    depths = (sizes.num_heads * sizes.head_dim, sizes.intermediate_size)

    def matmul(depth: int) -> tuple:
        inputs = quantize_rows(random(rows, depth), backend="reference")
        weights = quantize_rows(random(_TRIAL_OUTPUTS, depth), backend="reference")
        return (*inputs, *weights, random(_TRIAL_OUTPUTS), dtype)

    logits = random(1, sizes.vocab_size + -sizes.vocab_size % HEAD_ROW_MULTIPLE)
    one = torch.ones(1, dtype=torch.float32, device="cpu")
    noise = {"temperature": one, "seed": indices(3), "offset": indices(5)}
    top_k, top_p = {"top_k": indices(5)}, {"top_p": one / 8}
    scores = [{"score": score} for score in ("probability", "log_margin", "entropy")]
    samplers: list[dict[str, Any]] = [*scores, *({**noise, **score} for score in scores)]
    samplers += [top_k, noise | top_p, noise | top_k | top_p]

    # The answer is 1, 2 or else 2, 1, and only its second position has logits.
    edges = indices(0, 0, 1, 2), indices(1, 2, 2, 1), indices(1, 2, 3, 3)
    automaton = Automaton(
        *edges, start=0, accepting=[3], end_tokens=[3], vocab_size=sizes.vocab_size
    )
    under_format = (indices(0, 0)[None], AutomatonBatch.stack([automaton]))
    path_options = {"banned": indices(0), "cells": indices(1)}

    # Three requests: one fresh, one that certifies a long prefix, and one whose rule accepts less.
    anchor = torch.arange(MIN_PADDED_LENGTH, device="cpu").expand(3, -1)
    tokens = torch.stack([anchor.where(anchor % 100 != 7, 0), anchor, torch.full_like(anchor, -1)])
    confidence = -random(3, MIN_PADDED_LENGTH).float().abs()
    rules = indices(0, 0, 0, 0, 1, 0).view(3, 2).float()

    return {
        "predict": [
            (logits, sizes.vocab_size, {"banned": indices(0), **sampler}) for sampler in samplers
        ],
        "predict_constrained": [
            (logits, sizes.vocab_size, *under_format, options)
            for options in (path_options, path_options | noise)
        ],
        "certify_and_select": [(tokens, confidence, indices(1, 0, 0).bool(), rules)],
        "add_rms_norm": [
            (hidden, update, weight, 1e-5, recipe),
            (hidden, None, weight, 1e-5, recipe),
            *([(hidden, update, weight, 1e-5, None)] if recipe else []),  # the norm before the head
        ],
        "rotate_and_store": [
            (heads, rotary, sizes.num_kv_heads, None, None),
            (heads, rotary, sizes.num_kv_heads, arena[:, :9].contiguous(), indices(7, 0, 3, 4, 8)),
        ],
        "swiglu": [(random(rows, 2 * sizes.intermediate_size), recipe)],
        "attend": [
            (queries, *arena, offsets, starts, indices(2, _TRIAL_KEYS - 3), rows),
            (queries, *arena[:, :9], offsets, starts, indices(2, 6), rows),
        ],
        "quantize_rows": [(hidden, recipe)],
        "w8a8_matmul": [matmul(depth) for depth in depths] if recipe == "w8a8" else [],
    }


def trial_problem(
    kernel: Callable,
    its_reference: Callable,
    trials: list[tuple],
    device: torch.device,
    dtype: torch.dtype,
) -> str | None:
    """Return how the kernel fails its trials on the device, or `None` if it passes them."""
    for arguments in trials:
        expected = _outputs(its_reference, arguments, torch.device("cpu"))
        try:
            actual = _outputs(kernel, arguments, device)
        except Exception as error:  # the compiler's and the driver's errors have no common base
            return f"it failed on {device} ({one_line(error)})"
        if not all(_agree(*pair, dtype) for pair in zip(actual, expected, strict=True)):
            return f"it did not match its reference on {device}"
    return None


def _outputs(function: Callable, arguments: tuple, device: torch.device) -> list[Rows]:
    """Return the function's results, and the arguments that it may have written, on the CPU."""
    copies = tree_map_only(Tensor, lambda tensor: tensor.to(device, copy=True), arguments)
    returned = function(*copies)
    outputs = [returned] if isinstance(returned, (Tensor, QuantizedRows)) else list(returned)
    outputs += [copy for copy in copies[1:] if isinstance(copy, Tensor)]
    return [tree_map(lambda tensor: tensor.cpu(), output) for output in outputs]


def _agree(ours: Rows, theirs: Rows, dtype: torch.dtype) -> bool:
    if isinstance(ours, Tensor) and isinstance(theirs, Tensor):
        if not ours.is_floating_point():
            return torch.equal(ours, theirs)
        tolerance = max(8 * torch.finfo(dtype).eps, 1e-4)
        return torch.allclose(ours.float(), theirs.float(), rtol=tolerance, atol=tolerance)
    our_rows, their_rows = (values.float() * scales[:, None] for values, scales in (ours, theirs))
    errors = (our_rows - their_rows).norm(dim=1) / their_rows.norm(dim=1)
    return bool(errors.max() <= _LARGEST_ROUNDED_ERROR)
