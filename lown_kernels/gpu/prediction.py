"""`predict`: one program for each tile of each row, then a small merge.

The tile is fixed, so a row's result does not depend on the batch around it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lown_kernels.gpu.launching import (
    ceil_div,
    jit,
    launch,
    next_power_of_2,
    option_arguments,
    read_option,
)

_TILE = 4096
# A tile's record: its top logit, the sum over its other tokens, and the score, logit and place
# of the token that it would choose.
TOP, OTHERS, SCORE, LOGIT, PLACE = (tl.constexpr(field) for field in range(5))
FIELDS = tl.constexpr(5)
LOWEST = tl.constexpr(float("-inf"))
# Terms are summed times 2^64, so that ones below float32's range still add up.
SHIFT = tl.constexpr(64.0)


@triton.jit
def _first_max(values: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    top = tl.max(values, 0)
    return top, tl.min(tl.where(values == top, index, 2**30), 0)


@triton.jit
def _exp(values: tl.tensor, top: tl.tensor, shift: tl.constexpr) -> tl.tensor:
    return tl.exp2((values - tl.where(top == LOWEST, 0.0, top)) * 1.4426950408889634 + shift)


@triton.jit
def _gumbel(seed: tl.tensor, offset: tl.tensor, start: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """The noise of reference/noise.py."""
    group = (start // 4 + tl.arange(0, TILE // 4)).to(tl.uint32)
    zero = group * 0
    w0, w1, w2, w3 = tl.philox(
        seed, group, zero, zero + offset.to(tl.uint32), zero + (offset >> 32).to(tl.uint32)
    )
    words = tl.interleave(tl.interleave(w0, w2), tl.interleave(w1, w3))
    return -tl.log(-tl.log(((words >> 9).to(tl.float32) + 0.5) * (1.0 / 8388608)))


@jit("logits", "step", "vocab")
def tile_kernel(
    logits: tl.tensor, outer_stride: tl.tensor, inner_stride: tl.tensor, step: tl.tensor,
    inner: tl.tensor, vocab: tl.tensor,
    banned: tl.tensor, banned_step: tl.tensor, banned_count: tl.tensor,
    temperature: tl.tensor, temperature_step: tl.tensor,
    seed: tl.tensor, seed_step: tl.tensor,
    offset: tl.tensor, offset_step: tl.tensor,
    records: tl.tensor, CONFIDENCE: tl.constexpr, TILE: tl.constexpr, ROW_MULTIPLE: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    start = tl.program_id(1) * TILE
    index = tl.arange(0, TILE)
    row_start = row // inner * outer_stride + row % inner * inner_stride
    # Loads are wide only where the compiler sees an aligned row and no mask.
    pointers = logits + row_start // ROW_MULTIPLE * ROW_MULTIPLE
    pointers += (start + index).to(tl.int64) * step
    if start + TILE <= vocab:
        values = tl.load(pointers).to(tl.float32)
    else:
        inside = start + index < vocab
        values = tl.where(inside, tl.load(pointers, inside).to(tl.float32), LOWEST)
    if banned is not None:
        ban = tl.zeros((), tl.int64)
        while ban < banned_count:
            place = tl.load(banned + ban * banned_step) - start
            if (place >= 0) & (place < TILE):
                values = tl.where(index == place.to(tl.int32), LOWEST, values)
            ban += 1

    ranked = tl.where(values == values, values, LOWEST)  # NaN shows in the sum, not the token
    top, top_place = _first_max(ranked, index)
    record = records + (row * tl.num_programs(1) + tl.program_id(1)) * FIELDS
    if CONFIDENCE:
        is_top = (index == top_place) & (values == values)
        tl.store(record + TOP, top)
        tl.store(record + OTHERS, tl.sum(tl.where(is_top, 0.0, _exp(values, top, SHIFT)), 0))

    score, logit, place_chosen = top, top, top_place
    if temperature is not None:
        scale = read_option(temperature, temperature_step, row).to(tl.float32)
        if scale > 0:
            stream = row
            if offset is not None:
                stream = read_option(offset, offset_step, row).to(tl.int64)
            noise = _gumbel(read_option(seed, seed_step, row).to(tl.int64), stream, start, TILE)
            score, place_chosen = _first_max(ranked + scale * noise, index)
            logit = tl.max(tl.where(index == place_chosen, ranked, LOWEST), 0)
    tl.store(record + SCORE, score)
    tl.store(record + LOGIT, logit)
    tl.store(record + PLACE, place_chosen.to(tl.float32))


@jit()
def merge_kernel(
    records: tl.tensor, tiles: tl.tensor, tokens_out: tl.tensor, confidence_out: tl.tensor,
    TILE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    tile = tl.arange(0, BLOCK)
    inside = tile < tiles
    records += row * tiles * FIELDS
    _, winner = _first_max(tl.load(records + tile * FIELDS + SCORE, inside, other=LOWEST), tile)
    place = tl.load(records + winner * FIELDS + PLACE).to(tl.int32)
    tl.store(tokens_out + row, winner * TILE + place)
    if confidence_out is not None:
        tops = tl.load(records + tile * FIELDS + TOP, inside, other=LOWEST)
        top, top_tile = _first_max(tops, tile)
        sums = tl.load(records + tile * FIELDS + OTHERS, inside, other=0.0) * (1.0 / 2.0**SHIFT)
        # Relative to its own top, a tile sums to 1 + sums. The top tile's 1 is left out.
        beside_top = tl.where(
            tile == top_tile, sums * 2.0**SHIFT, (1 + sums) * _exp(tops, top, SHIFT)
        )
        others = tl.sum(beside_top, 0) * (1.0 / 2.0**SHIFT)
        series = others * (1 - others * (0.5 - others * (1.0 / 3)))
        log_total = tl.where(others < 0.01, series, tl.log(1 + others))
        # inf - inf makes the NaN that a row with +inf, or nothing allowed, must give.
        logit = tl.load(records + winner * FIELDS + LOGIT)
        tl.store(confidence_out + row, logit - top - log_total)


def launch_prediction(
    logits: Tensor,
    banned: Tensor | None,
    temperature: Tensor | float,
    seed: Tensor | int,
    offset: Tensor | int | None,
    tokens: Tensor,
    log_confidence: Tensor | None,
) -> None:
    """Takes [outer, inner, vocab] logits, and options that are numbers or flat tensors."""
    outer, inner, vocab = logits.shape
    rows, device = outer * inner, logits.device
    tile = min(_TILE, max(next_power_of_2(vocab), 128))
    tiles = ceil_div(vocab, tile)
    records = logits.new_empty((rows, tiles, FIELDS.value), dtype=torch.float32)
    sampling = isinstance(temperature, Tensor) or temperature > 0
    noise_options = (temperature, seed, offset) if sampling else (None, None, None)
    outer_stride, inner_stride, step = logits.stride()
    rows_are_aligned = inner_stride % 8 == 0 and (outer == 1 or outer_stride % 8 == 0)
    launch(
        tile_kernel,
        (rows, tiles),
        device,
        logits,
        outer_stride,
        inner_stride,
        step,
        inner,
        vocab,
        *option_arguments(banned),
        0 if banned is None else len(banned),
        *(argument for option in noise_options for argument in option_arguments(option)),
        records,
        CONFIDENCE=log_confidence is not None,
        TILE=tile,
        ROW_MULTIPLE=8 if rows_are_aligned else 1,
        num_warps=max(tile // 512, 1),
    )
    block = max(next_power_of_2(tiles), 32)
    launch(
        merge_kernel,
        (rows,),
        device,
        records,
        tiles,
        tokens,
        log_confidence,
        TILE=tile,
        BLOCK=block,
        num_warps=1,
    )
