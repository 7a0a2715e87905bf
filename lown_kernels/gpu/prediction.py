"""`predict`: one program for each tile of each row, then a small merge.

The tile is fixed, so a row's result does not depend on the batch around it. With `top_k` or
`top_p`, a launch before these finds the least logit that each row keeps.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lown_kernels.gpu.launching import (
    ceil_div,
    jit,
    launch,
    option_arguments,
    read_option,
)
from lown_kernels.gpu.logits import LOG2_E, NEG_INF, inverse_temperature, load_tile, row_offset
from lown_kernels.gpu.prediction_filters import FLOORS, SAMPLE_FLOOR, TOP_K_FLOOR, floor_kernel
from lown_kernels.plans import Launched
from lown_kernels.scores import SCORES
from lown_kernels.sizes import next_power_of_2

_MAX_BLOCK_N = 4096
# Each tile leaves the merge a record of these float32 fields.
MAX = tl.constexpr(0)  # its largest logit
OTHERS = tl.constexpr(1)  # the sum of exp(logit - max) over its other tokens, times SCALE
# For a margin, its second logit. For the entropy, the same sum with each term times (logit - max).
EXTRA = tl.constexpr(2)
# The token that the tile would choose: its logit with any noise, its own logit, and its place.
CHOICE_NOISY_LOGIT = tl.constexpr(3)
CHOICE_LOGIT = tl.constexpr(4)
CHOICE_PLACE = tl.constexpr(5)
ARGMAX_PLACE = tl.constexpr(6)
FIELDS = tl.constexpr(7)

PROBABILITY = tl.constexpr(SCORES.index("probability"))
MARGIN = tl.constexpr(SCORES.index("margin"))
ENTROPY = tl.constexpr(SCORES.index("entropy"))
# Terms are summed times this scale, so that ones below float32's range still add up.
LOG2_SCALE = tl.constexpr(64.0)
SCALE = tl.constexpr(2.0**64)
UNSCALE = tl.constexpr(2.0**-64)


@triton.jit
def _first_max(values: tl.tensor, places: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the largest value, and the first place that holds it."""
    maximum = tl.max(values, 0)
    return maximum, tl.min(tl.where(values == maximum, places, 2**30), 0)


@triton.jit
def _scaled_exp(logits: tl.tensor, maximum: tl.tensor, sharpness: tl.tensor) -> tl.tensor:
    """Return exp(sharpness * (logits - maximum)) times SCALE. It is 0 if both are -inf."""
    below_max = logits - tl.where(maximum == NEG_INF, 0.0, maximum)
    return tl.exp2(below_max * (sharpness * LOG2_E) + LOG2_SCALE)


@triton.jit
def _log1p(x: tl.tensor, one_plus_x: tl.tensor) -> tl.tensor:
    """Return log(1 + x), by its series where 1 + x has lost the digits of x."""
    series = x * (1 - x * (0.5 - x * (1.0 / 3)))
    return tl.where(tl.abs(x) < 0.01, series, tl.log(one_plus_x))


@triton.jit
def _gumbel(
    seed: tl.tensor, offset: tl.tensor, start: tl.tensor, BLOCK_N: tl.constexpr
) -> tl.tensor:
    """Return the noise of reference/noise.py for a tile. Each call of Philox serves four tokens."""
    group = (start // 4 + tl.arange(0, BLOCK_N // 4)).to(tl.uint32)
    zero = group * 0
    w0, w1, w2, w3 = tl.philox(
        seed, group, zero, zero + offset.to(tl.uint32), zero + (offset >> 32).to(tl.uint32)
    )
    words = tl.interleave(tl.interleave(w0, w2), tl.interleave(w1, w3))
    return -tl.log(-tl.log(((words >> 9).to(tl.float32) + 0.5) * (1.0 / 8388608)))


@jit("logits_ptr", "token_stride", "vocab")
def tile_kernel(
    logits_ptr: tl.tensor, outer_stride: tl.tensor, inner_stride: tl.tensor,
    token_stride: tl.tensor, num_inner: tl.tensor, vocab: tl.tensor,
    banned_ptr: tl.tensor, banned_stride: tl.tensor, num_banned: tl.tensor,
    temperature: tl.tensor, temperature_stride: tl.tensor,
    seed: tl.tensor, seed_stride: tl.tensor,
    offset: tl.tensor, offset_stride: tl.tensor,
    floors_ptr: tl.tensor, records_ptr: tl.tensor,
    WITH_SCORE: tl.constexpr, SCORE: tl.constexpr, TEMPERED: tl.constexpr,
    BLOCK_N: tl.constexpr, ROW_MULTIPLE: tl.constexpr,
) -> None:  # fmt: skip
    """Reduce one tile of one row of logits to its record."""
    row = tl.program_id(0).to(tl.int64)
    start = tl.program_id(1) * BLOCK_N
    place = tl.arange(0, BLOCK_N)
    record_ptr = records_ptr + (row * tl.num_programs(1) + tl.program_id(1)) * FIELDS

    # 1. Load.
    row_ptr = logits_ptr + row_offset(row, num_inner, outer_stride, inner_stride, ROW_MULTIPLE)
    logits = load_tile(
        row_ptr, token_stride, vocab, banned_ptr, banned_stride, num_banned, start, BLOCK_N
    )
    sharpness = 1.0
    if temperature is not None:
        row_temperature = read_option(temperature, temperature_stride, row).to(tl.float32)
        if TEMPERED:
            sharpness = inverse_temperature(row_temperature)

    # 2. Leave out the logits that the score does not span.
    if floors_ptr is not None:
        floor = tl.load(floors_ptr + row * FLOORS + (SAMPLE_FLOOR if TEMPERED else TOP_K_FLOOR))
        logits = tl.where(logits < floor, NEG_INF, logits)

    # 3. Sum the softmax's terms, less the top one. A NaN shows in the sum, and is never the top.
    is_number = logits == logits
    numbers = tl.where(is_number, logits, NEG_INF)
    tile_max, argmax = _first_max(numbers, place)
    tl.store(record_ptr + MAX, tile_max)
    tl.store(record_ptr + ARGMAX_PLACE, argmax.to(tl.float32))
    if WITH_SCORE:
        is_top = (place == argmax) & is_number
        terms = tl.where(is_top, 0.0, _scaled_exp(logits, tile_max, sharpness))
        tl.store(record_ptr + OTHERS, tl.sum(terms, 0))
        if SCORE == ENTROPY:
            weighted_terms = tl.where(terms > 0, terms * ((logits - tile_max) * sharpness), 0.0)
            tl.store(record_ptr + EXTRA, tl.sum(weighted_terms, 0))
        elif SCORE != PROBABILITY:
            tl.store(record_ptr + EXTRA, tl.max(tl.where(is_top, NEG_INF, numbers), 0))

    # 4. Choose a token: the top one, or with a temperature the top one after Gumbel noise.
    noisy_logit, logit, chosen_place = tile_max, tile_max, argmax
    if temperature is not None:
        needs_noise = row_temperature > 0
        if floors_ptr is not None:
            sample_floor = tl.load(floors_ptr + row * FLOORS + SAMPLE_FLOOR)
            numbers = tl.where(numbers < sample_floor, NEG_INF, numbers)
            noisy_logit = tl.where(tile_max < sample_floor, NEG_INF, tile_max)
            needs_noise &= tile_max >= sample_floor
        if needs_noise:
            stream = row
            if offset is not None:
                stream = read_option(offset, offset_stride, row).to(tl.int64)
            row_seed = read_option(seed, seed_stride, row).to(tl.int64)
            noise = _gumbel(row_seed, stream, start, BLOCK_N)
            noisy_logit, chosen_place = _first_max(numbers + row_temperature * noise, place)
            logit = tl.max(tl.where(place == chosen_place, numbers, NEG_INF), 0)
    tl.store(record_ptr + CHOICE_NOISY_LOGIT, noisy_logit)
    tl.store(record_ptr + CHOICE_LOGIT, logit)
    tl.store(record_ptr + CHOICE_PLACE, chosen_place.to(tl.float32))


@jit()
def merge_kernel(
    records_ptr: tl.tensor, num_tiles: tl.tensor,
    temperature: tl.tensor, temperature_stride: tl.tensor,
    tokens_ptr: tl.tensor, scores_ptr: tl.tensor, argmax_ptr: tl.tensor,
    SCORE: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Merge one row's records into its token and its score, at the temperature if one is given."""
    row = tl.program_id(0).to(tl.int64)
    tile = tl.arange(0, BLOCK)
    inside = tile < num_tiles
    records_ptr += row * num_tiles * FIELDS
    record_ptrs = records_ptr + tile * FIELDS

    # 1. Take the best of the tiles' choices.
    _, winner = _first_max(tl.load(record_ptrs + CHOICE_NOISY_LOGIT, inside, other=NEG_INF), tile)
    winner_ptr = records_ptr + winner * FIELDS
    tl.store(tokens_ptr + row, winner * BLOCK_N + tl.load(winner_ptr + CHOICE_PLACE).to(tl.int32))
    tile_maxes = tl.load(record_ptrs + MAX, inside, other=NEG_INF)
    row_max, top_tile = _first_max(tile_maxes, tile)
    if argmax_ptr is not None:
        argmax_place = tl.load(records_ptr + top_tile * FIELDS + ARGMAX_PLACE).to(tl.int32)
        tl.store(argmax_ptr + row, top_tile * BLOCK_N + argmax_place)

    if scores_ptr is not None:
        # 2. Sum the row's terms relative to its max, less the max's own 1, which would swamp them.
        sharpness = 1.0
        if temperature is not None:
            row_temperature = read_option(temperature, temperature_stride, row).to(tl.float32)
            sharpness = inverse_temperature(row_temperature)
        is_top_tile = tile == top_tile
        tile_others = tl.load(record_ptrs + OTHERS, inside, other=0.0) * UNSCALE
        tile_weights = _scaled_exp(tile_maxes, row_max, sharpness)
        tile_sums = tl.where(is_top_tile, tile_others * SCALE, (1 + tile_others) * tile_weights)
        others = tl.sum(tile_sums, 0) * UNSCALE
        log_sum = _log1p(others, 1 + others)

        # 3. Score.
        if SCORE == PROBABILITY:
            score = (tl.load(winner_ptr + CHOICE_LOGIT) - row_max) * sharpness - log_sum
        elif SCORE == ENTROPY:
            # Each tile weighed its terms by their distance below its own max, not the row's.
            weighted = tl.load(record_ptrs + EXTRA, inside, other=0.0)
            below_max = tl.where(tile_weights > 0, (tile_maxes - row_max) * sharpness, 0.0)
            reweighted = tile_weights * (weighted * UNSCALE + below_max * (1 + tile_others))
            weighted_sum = tl.sum(tl.where(is_top_tile, weighted, reweighted), 0) * UNSCALE
            score = weighted_sum / (1 + others) - log_sum
        else:
            tile_seconds = tl.load(record_ptrs + EXTRA, inside, other=NEG_INF)
            second = tl.max(tl.where(is_top_tile, tile_seconds, tile_maxes), 0)
            gap = (row_max - second) * sharpness
            second_term = _scaled_exp(second, row_max, sharpness) * UNSCALE
            # The top's lead is 1 - exp(-gap), which for a small gap needs its series.
            series = gap * (1 - gap * (0.5 - gap * (1.0 / 6 - gap * (1.0 / 24))))
            lead = tl.where(gap < 0.1, series, 1 - second_term)
            if SCORE == MARGIN:  # noqa: SIM108 (Triton drops the dead branch of a statement only)
                score = lead / (1 + others)
            else:
                score = _log1p(-second_term, lead) - log_sum
        is_finite = (row_max > NEG_INF) & (row_max < -NEG_INF)
        tl.store(scores_ptr + row, tl.where(is_finite, score, float("nan")))


def launch_prediction(
    logits: Tensor,
    banned: Tensor | None,
    temperature: Tensor | float,
    seed: Tensor | int,
    offset: Tensor | int | None,
    tokens: Tensor,
    confidence: Tensor | None,
    score_index: int = 0,
    top_k: Tensor | int | None = None,
    top_p: Tensor | float | None = None,
    tempered: bool = False,
    argmax: Tensor | None = None,
) -> tuple[tuple[Tensor, Tensor | None], list[Launched | None]]:
    """Take [outer, inner, vocab] logits, and return the scratch tensors and the launches."""
    outer, inner, vocab = logits.shape
    rows, device = outer * inner, logits.device
    block_n = min(_MAX_BLOCK_N, max(next_power_of_2(vocab), 128))
    tiles = ceil_div(vocab, block_n)
    records = logits.new_empty((rows, tiles, FIELDS.value), dtype=torch.float32)
    sampling = isinstance(temperature, Tensor) or temperature > 0
    noise_options = (temperature, seed, offset) if sampling else (None, None, None)
    top_p, tempered = (top_p, bool(tempered)) if sampling else (None, False)
    outer_stride, inner_stride, token_stride = logits.stride()
    rows_are_aligned = inner_stride % 8 == 0 and (outer == 1 or outer_stride % 8 == 0)
    row_multiple = 8 if rows_are_aligned else 1
    bans = (*option_arguments(banned), 0 if banned is None else len(banned))
    source = (logits, outer_stride, inner_stride, token_stride, inner, vocab, *bans)

    floors, launches = None, []
    if top_k is not None or top_p is not None:
        floors = logits.new_empty((rows, FLOORS.value), dtype=torch.float32)
        filtered = launch(
            floor_kernel,
            (rows,),
            device,
            *source,
            *option_arguments(None if top_p is None else temperature),
            *option_arguments(top_k),
            *option_arguments(top_p),
            floors,
            BLOCK_N=block_n,
            ROW_MULTIPLE=row_multiple,
            num_warps=max(block_n // 256, 1),  # with fewer, its shortlist spills on sm_80
        )
        launches.append(filtered)
    reduced = launch(
        tile_kernel,
        (rows, tiles),
        device,
        *source,
        *(argument for option in noise_options for argument in option_arguments(option)),
        floors,
        records,
        WITH_SCORE=confidence is not None,
        SCORE=score_index,
        TEMPERED=tempered,
        BLOCK_N=block_n,
        ROW_MULTIPLE=row_multiple,
        num_warps=max(block_n // 512, 1),
    )
    block = max(next_power_of_2(tiles), 32)
    merged = launch(
        merge_kernel,
        (rows,),
        device,
        records,
        tiles,
        *option_arguments(temperature if tempered else None),
        tokens,
        confidence,
        argmax,
        SCORE=score_index,
        BLOCK_N=block_n,
        BLOCK=block,
        num_warps=1,
    )
    return (records, floors), [*launches, reduced, merged]
