"""`predict`: one program for each tile of each row, then a small merge.

The tile is fixed, so a row's result does not depend on the batch around it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lown_kernels.gpu.launching import jit, launch, option_arguments, read_option

_TILE = 4096
# A tile's record: its top logit, the sum over its other tokens, and the score, logit and place
# of the token that it would choose.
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
    records: tl.tensor, CONFIDENCE: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    start = tl.program_id(1) * TILE
    index = tl.arange(0, TILE)
    logits += row // inner * outer_stride + row % inner * inner_stride
    inside = start + index < vocab
    values = tl.load(logits + (start + index).to(tl.int64) * step, inside).to(tl.float32)
    values = tl.where(inside, values, LOWEST)
    if banned is not None:
        ban = row - row
        while ban < banned_count:
            place = tl.load(banned + ban * banned_step) - start
            if (place >= 0) & (place < TILE):
                values = tl.where(index == place.to(tl.int32), LOWEST, values)
            ban += 1

    ranked = tl.where(values == values, values, LOWEST)  # NaN shows in the sum, not the token
    top, top_place = _first_max(ranked, index)
    record = records + (row * tl.num_programs(1) + tl.program_id(1)) * FIELDS
    if CONFIDENCE:
        tl.store(record, top)
        tl.store(
            record + 1,
            tl.sum(
                tl.where((index == top_place) & (values == values), 0.0, _exp(values, top, SHIFT)),
                0,
            ),
        )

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
    tl.store(record + 2, score)
    tl.store(record + 3, logit)
    tl.store(record + 4, place_chosen.to(tl.float32))


@jit()
def merge_kernel(
    records: tl.tensor, tiles: tl.tensor, tokens_out: tl.tensor, confidence_out: tl.tensor,
    TILE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    tile = tl.arange(0, BLOCK)
    inside = tile < tiles
    records += row * tiles * FIELDS
    _, winner = _first_max(tl.load(records + tile * FIELDS + 2, inside, other=LOWEST), tile)
    tl.store(tokens_out + row, winner * TILE + tl.load(records + winner * FIELDS + 4).to(tl.int32))
    if confidence_out is not None:
        tops = tl.load(records + tile * FIELDS, inside, other=LOWEST)
        top, top_tile = _first_max(tops, tile)
        sums = tl.load(records + tile * FIELDS + 1, inside, other=0.0) * (1.0 / 2.0**SHIFT)
        # Relative to its own top, a tile sums to 1 + sums. The top tile's 1 is left out.
        beside_top = tl.where(
            tile == top_tile, sums * 2.0**SHIFT, (1 + sums) * _exp(tops, top, SHIFT)
        )
        others = tl.sum(beside_top, 0) * (1.0 / 2.0**SHIFT)
        series = others * (1 - others * (0.5 - others * (1.0 / 3)))
        log_total = tl.where(others < 0.01, series, tl.log(1 + others))
        # inf - inf makes the NaN that a row with +inf, or nothing allowed, must give.
        tl.store(confidence_out + row, tl.load(records + winner * FIELDS + 3) - top - log_total)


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
    tile = min(_TILE, max(triton.next_power_of_2(vocab), 128))
    tiles = triton.cdiv(vocab, tile)
    records = logits.new_empty((rows, tiles, FIELDS.value), dtype=torch.float32)
    sampling = isinstance(temperature, Tensor) or temperature > 0
    noise_options = (temperature, seed, offset) if sampling else (None, None, None)
    launch(
        tile_kernel,
        (rows, tiles),
        device,
        logits,
        *logits.stride(),
        inner,
        vocab,
        *option_arguments(banned),
        0 if banned is None else len(banned),
        *(argument for option in noise_options for argument in option_arguments(option)),
        records,
        CONFIDENCE=log_confidence is not None,
        TILE=tile,
        num_warps=max(tile // 512, 1),
    )
    block = max(triton.next_power_of_2(tiles), 32)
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
