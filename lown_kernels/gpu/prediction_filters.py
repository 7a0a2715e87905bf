"""`predict`'s `top_k` and `top_p`, with no sort: one program for each row.

Each filter keeps the logits from a floor up: the largest logit at which the weights, summed from
the top, reach a target. For `top_k` each logit weighs 1, and for `top_p` its probability.

One read of the row leaves a shortlist in registers: the two largest logits of each lane. The floor
is found by bisection, which reads the row again only for a pivot that the shortlist does not
cover. That happens when a filter keeps many hundreds of tokens.
"""

import triton
import triton.language as tl

from lown_kernels.gpu.launching import jit, read_option
from lown_kernels.gpu.logits import LOG2_E, NEG_INF, inverse_temperature, load_tile, row_offset

INF = tl.constexpr(float("inf"))
LOWEST_FINITE = tl.constexpr(-3.4028234663852886e38)
# A row's floors: that of `top_k` alone, and that of both filters.
TOP_K_FLOOR = tl.constexpr(0)
SAMPLE_FLOOR = tl.constexpr(1)
FLOORS = tl.constexpr(2)


@triton.jit
def _split(
    logits: tl.tensor, pivot: tl.tensor, row_max: tl.tensor, scale: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the weight of the logits from `pivot` up, the least of them, and the next logit."""
    is_above = logits >= pivot
    if scale is None:
        weights = is_above.to(tl.float32)
    else:
        weights = tl.where(is_above, tl.exp2((logits - row_max) * scale), 0.0)
    least_above = tl.min(tl.where(is_above, logits, INF), 0)
    return tl.sum(weights, 0), least_above, tl.max(tl.where(logits < pivot, logits, NEG_INF), 0)


@triton.jit
def _find_floor(
    row_ptr: tl.tensor, token_stride: tl.tensor, vocab: tl.tensor,
    banned_ptr: tl.tensor, banned_stride: tl.tensor, num_banned: tl.tensor,
    first: tl.tensor, second: tl.tensor, left_out_max: tl.tensor, row_max: tl.tensor,
    low: tl.tensor, scale: tl.tensor, share: tl.tensor, total: tl.tensor, BLOCK_N: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return the floor for a target of `share * total`, or `low` if the logits weigh less.

    A `total` of 0 stands for the weight of the logits from `low` up.
    """
    covered = tl.where(second > left_out_max, second, tl.where(first > left_out_max, first, INF))
    least_covered = tl.min(covered, 0)
    high = row_max
    while low < high:
        middle = 0.5 * low + 0.5 * high
        pivot = tl.where((low < middle) & (middle <= high), middle, high)
        # This pivot shows whether the shortlist holds the floor.
        pivot = tl.where((low < least_covered) & (least_covered <= high), least_covered, pivot)
        pivot = tl.where(total == 0, low, pivot)

        if pivot > left_out_max:
            weight, above, below = _split(first, pivot, row_max, scale)
            second_weight, second_above, second_below = _split(second, pivot, row_max, scale)
            weight += second_weight
            above = tl.minimum(above, second_above)
            below = tl.maximum(tl.maximum(below, second_below), left_out_max)
        else:
            weight = tl.zeros((), tl.float32)
            above, below = weight + INF, weight + NEG_INF
            tile = tl.zeros((), tl.int32)
            while tile * BLOCK_N < vocab:
                logits = load_tile(
                    row_ptr, token_stride, vocab, banned_ptr, banned_stride, num_banned,
                    tile * BLOCK_N, BLOCK_N,
                )  # fmt: skip
                tile_weight, tile_above, tile_below = _split(logits, pivot, row_max, scale)
                weight += tile_weight
                above, below = tl.minimum(above, tile_above), tl.maximum(below, tile_below)
                tile += 1

        # Each bound moves on to a logit, so the search ends when one value is left.
        total = tl.where(total == 0, weight, total)
        is_reached = weight >= share * total
        low = tl.where(is_reached, above, low)
        high = tl.where(is_reached, high, below)
    return low


@jit("logits_ptr", "token_stride", "vocab")
def floor_kernel(
    logits_ptr: tl.tensor, outer_stride: tl.tensor, inner_stride: tl.tensor,
    token_stride: tl.tensor, num_inner: tl.tensor, vocab: tl.tensor,
    banned_ptr: tl.tensor, banned_stride: tl.tensor, num_banned: tl.tensor,
    temperature: tl.tensor, temperature_stride: tl.tensor,
    top_k: tl.tensor, top_k_stride: tl.tensor,
    top_p: tl.tensor, top_p_stride: tl.tensor,
    floors_ptr: tl.tensor,
    BLOCK_N: tl.constexpr, ROW_MULTIPLE: tl.constexpr,
) -> None:  # fmt: skip
    """Write one row's floors. `top_p` comes with a temperature."""
    row = tl.program_id(0).to(tl.int64)
    row_ptr = logits_ptr + row_offset(row, num_inner, outer_stride, inner_stride, ROW_MULTIPLE)
    k = tl.zeros((), tl.int64)
    if top_k is not None:
        k = read_option(top_k, top_k_stride, row).to(tl.int64)
    has_top_k = (k > 0) & (k < vocab)
    has_filter = has_top_k
    if top_p is not None:
        p = read_option(top_p, top_p_stride, row).to(tl.float32)
        row_temperature = read_option(temperature, temperature_stride, row).to(tl.float32)
        scale = inverse_temperature(row_temperature) * LOG2_E
        has_top_p = (p < 1) & (row_temperature > 0)
        has_filter |= has_top_p

    # 1. Read the row into its shortlist. Each lane also sums its weights, relative to its max.
    first = tl.full((BLOCK_N,), NEG_INF, tl.float32)
    second = first
    left_out = first
    lane_weights = tl.zeros((BLOCK_N,), tl.float32)
    tile = tl.zeros((), tl.int32)
    while has_filter & (tile * BLOCK_N < vocab):
        logits = load_tile(
            row_ptr, token_stride, vocab, banned_ptr, banned_stride, num_banned,
            tile * BLOCK_N, BLOCK_N,
        )  # fmt: skip
        logits = tl.where(logits == logits, logits, NEG_INF)
        if top_p is not None:
            ratio = tl.where(logits > NEG_INF, tl.exp2(-tl.abs(logits - first) * scale), 0.0)
            lane_weights = tl.where(logits > first, lane_weights * ratio + 1, lane_weights + ratio)
        left_out = tl.maximum(left_out, tl.minimum(second, logits))
        second = tl.maximum(second, tl.minimum(first, logits))
        first = tl.maximum(first, logits)
        tile += 1
    row_max, left_out_max = tl.max(first, 0), tl.max(left_out, 0)
    is_finite = (row_max > NEG_INF) & (row_max < INF)
    if top_p is not None:
        total = tl.sum(lane_weights * tl.exp2((first - row_max) * scale), 0)

    # 2. Find the floor of top_k.
    floor = tl.full((), LOWEST_FINITE, tl.float32)
    if top_k is not None:  # noqa: SIM102 (the outer test is made when compiling)
        if has_top_k & is_finite:
            floor = _find_floor(
                row_ptr, token_stride, vocab, banned_ptr, banned_stride, num_banned, first, second,
                left_out_max, row_max, floor, None, 1.0, k.to(tl.float32), BLOCK_N,
            )  # fmt: skip
    tl.store(floors_ptr + row * FLOORS + TOP_K_FLOOR, floor)

    # 3. Find the floor of top_p, among the logits that top_k keeps.
    if top_p is not None:  # noqa: SIM102
        if has_top_p & is_finite:
            floor = _find_floor(
                row_ptr, token_stride, vocab, banned_ptr, banned_stride, num_banned, first, second,
                left_out_max, row_max, floor, scale, p, tl.where(has_top_k, 0.0, total), BLOCK_N,
            )  # fmt: skip
    tl.store(floors_ptr + row * FLOORS + SAMPLE_FLOOR, floor)
