"""How `predict`'s kernels read a row of logits."""

import triton
import triton.language as tl

from lown_kernels.scores import TEMPERATURE_RANGE

NEG_INF = tl.constexpr(float("-inf"))
LOG2_E = tl.constexpr(1.4426950408889634)
LEAST_TEMPERATURE = tl.constexpr(TEMPERATURE_RANGE[0])
MOST_TEMPERATURE = tl.constexpr(TEMPERATURE_RANGE[1])


@triton.jit
def row_offset(
    row: tl.tensor, num_inner: tl.tensor, outer_stride: tl.tensor, inner_stride: tl.tensor,
    ROW_MULTIPLE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return where a row starts, in a form that shows the compiler its alignment."""
    offset = row // num_inner * outer_stride + row % num_inner * inner_stride
    return offset // ROW_MULTIPLE * ROW_MULTIPLE


@triton.jit
def load_tile(
    row_ptr: tl.tensor, token_stride: tl.tensor, vocab: tl.tensor,
    banned_ptr: tl.tensor, banned_stride: tl.tensor, num_banned: tl.tensor,
    start: tl.tensor, BLOCK_N: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return a tile of logits as float32, with -inf at each ban and beyond the vocabulary."""
    place = tl.arange(0, BLOCK_N)
    logit_ptrs = row_ptr + (start + place).to(tl.int64) * token_stride
    # Loads are wide only where the compiler sees an aligned row and no mask.
    if start + BLOCK_N <= vocab:
        logits = tl.load(logit_ptrs).to(tl.float32)
    else:
        inside = start + place < vocab
        logits = tl.where(inside, tl.load(logit_ptrs, inside).to(tl.float32), NEG_INF)

    if banned_ptr is not None:
        ban = tl.zeros((), tl.int64)
        while ban < num_banned:
            banned_place = tl.load(banned_ptr + ban * banned_stride) - start
            if (banned_place >= 0) & (banned_place < BLOCK_N):
                logits = tl.where(place == banned_place.to(tl.int32), NEG_INF, logits)
            ban += 1
    return logits


@triton.jit
def inverse_temperature(temperature: tl.tensor) -> tl.tensor:
    """Return what a row's logits are multiplied by: 1 if the row is greedy."""
    clamped = tl.minimum(tl.maximum(temperature, LEAST_TEMPERATURE), MOST_TEMPERATURE)
    return tl.where(temperature > 0, 1 / clamped, 1.0)
