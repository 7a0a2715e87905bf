"""`attend`: one program for each tile of queries, head and share of the keys, then a merge.

Every length is read on the device, so one launch, and one CUDA graph, serves any requests.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from lown_kernels.gpu.launching import (
    INTERPRETED,
    NEEDS_CONSTANT_BOUNDS,
    architecture,
    ceil_div,
    contiguous,
    jit,
    launch,
    multiprocessors,
    readable_rows,
)
from lown_kernels.sizes import next_power_of_2

LOWEST = tl.constexpr(float("-inf"))
LOOPS_BY_WHILE = tl.constexpr(NEEDS_CONSTANT_BOUNDS)
MOST_SPLITS = tl.constexpr(8)
_LOG2_E = 1.4426950408889634
_FEWEST_KEYS_PER_SPLIT = 256
_MERGED_AT_ONCE = 512  # output elements for one program of the merge


@dataclass(frozen=True)
class Tiles:
    """How one program is shaped."""

    queries: int
    keys: int
    warps: int
    stages: int
    per_multiprocessor: int  # programs that fit at once, by their registers and shared memory


@triton.jit
def _pick(values: tl.tensor, is_wanted: tl.tensor) -> tl.tensor:
    """Return the one wanted value, or 0 if none is wanted."""
    return tl.sum(tl.where(is_wanted, values, 0), 0)


@triton.jit
def _add_keys(
    weighted: tl.tensor, total: tl.tensor, top: tl.tensor, queries: tl.tensor, scale: tl.tensor,
    key_ptrs: tl.tensor, value_ptrs: tl.tensor, in_head: tl.tensor, is_key: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Return the online softmax after one more tile. `is_key` is `None` for a full tile."""
    if is_key is None:  # noqa: SIM108 (Triton drops the dead branch of a statement only)
        mask = in_head[None, :]
    else:
        mask = is_key[:, None] & in_head[None, :]
    keys = tl.load(key_ptrs, mask, other=0.0)
    scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
    if is_key is not None:
        scores = tl.where(is_key[None, :], scores, LOWEST)
    new_top = tl.maximum(top, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - new_top[:, None])
    decay = tl.exp2(top - new_top)
    values = tl.load(value_ptrs, mask, other=0.0)
    weighted = tl.dot(
        weights.to(values.dtype), values, weighted * decay[:, None], input_precision="ieee"
    )
    return weighted, total * decay + tl.sum(weights, 1), new_top


@jit(
    *("queries_ptr", "query_stride", "query_head_stride"),
    *("keys_ptr", "key_stride", "key_head_stride"),
    *("values_ptr", "value_stride", "value_head_stride"),
    "output_ptr",
)
def attention_kernel(
    queries_ptr: tl.tensor, query_stride: tl.tensor, query_head_stride: tl.tensor,
    keys_ptr: tl.tensor, key_stride: tl.tensor, key_head_stride: tl.tensor,
    values_ptr: tl.tensor, value_stride: tl.tensor, value_head_stride: tl.tensor,
    query_offsets_ptr: tl.tensor, key_starts_ptr: tl.tensor, key_lengths_ptr: tl.tensor,
    output_ptr: tl.tensor, log_totals_ptr: tl.tensor,
    requests: tl.tensor, rows: tl.tensor, tokens: tl.tensor, splits: tl.tensor, scale: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, DIMS: tl.constexpr,
    SPANS: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Attend from one tile of queries, in one head, to one split of their request's keys."""
    # The tile varies slowest, so the programs that have no rows are scheduled last.
    program = tl.program_id(0)
    head = program % HEADS
    split = program // HEADS % splits
    tile = program // HEADS // splits

    # 1. Find this tile's request. The rows before the first request and after the last are two
    # more spans, with no keys, so that every row of the output is written.
    request = tl.arange(0, SPANS) - 1
    is_request = (request >= 0) & (request < requests)
    begins = tl.load(query_offsets_ptr + request, (request >= 0) & (request <= requests), other=0)
    ends = tl.load(query_offsets_ptr + request + 1, request < requests, other=0)
    key_starts = tl.load(key_starts_ptr + request, is_request, other=0).to(tl.int64)
    key_lengths = tl.load(key_lengths_ptr + request, is_request, other=0).to(tl.int64)
    begins = tl.minimum(tl.maximum(begins, 0), rows).to(tl.int32)
    ends = tl.where(request == requests, rows, tl.minimum(ends, rows)).to(tl.int32)
    tile_counts = tl.cdiv(tl.maximum(ends - begins, 0), QUERIES)
    first_tiles = tl.cumsum(tile_counts, 0) - tile_counts
    is_mine = (first_tiles <= tile) & (tile < first_tiles + tile_counts)
    row_end = _pick(ends, is_mine)
    if row_end == 0:
        return
    row = _pick(begins + (tile - first_tiles) * QUERIES, is_mine) + tl.arange(0, QUERIES)
    key_start = _pick(key_starts, is_mine)
    key_length = _pick(key_lengths, is_mine)
    is_outside = (key_length < 0) | (
        (key_length > 0) & ((key_start < 0) | (key_start > tokens - key_length))
    )
    key_length = tl.where(is_outside, 0, key_length).to(tl.int32)

    # 2. Take this split's share of the keys, in whole tiles.
    share = tl.cdiv(tl.cdiv(key_length, splits), KEYS) * KEYS
    key_count = tl.maximum(tl.minimum(share, key_length - split * share), 0)
    key_start += split * share
    whole_tiles_end = key_count // KEYS * KEYS

    dim = tl.arange(0, DIMS)
    in_head = dim < HEAD_DIM
    is_row = row < row_end
    row = row.to(tl.int64)
    queries_ptr += head.to(tl.int64) * query_head_stride
    query_mask = is_row[:, None] & in_head[None, :]
    queries = tl.load(queries_ptr + row[:, None] * query_stride + dim[None, :], query_mask, 0.0)
    kv_head = (head // GROUP).to(tl.int64)
    key = tl.arange(0, KEYS)
    keys_ptr += key_start * key_stride + kv_head * key_head_stride
    values_ptr += key_start * value_stride + kv_head * value_head_stride
    key_offsets = key[:, None] * key_stride + dim[None, :]
    value_offsets = key[:, None] * value_stride + dim[None, :]

    # 3. Attend to the whole tiles, and then to what is left.
    weighted = tl.zeros((QUERIES, DIMS), tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    top = tl.full((QUERIES,), LOWEST, tl.float32)
    if LOOPS_BY_WHILE:  # only for the interpreter of a Triton before 3.8, which cannot run `for`
        done = tl.zeros((), tl.int32)
        while done < whole_tiles_end:
            weighted, total, top = _add_keys(
                weighted, total, top, queries, scale,
                keys_ptr + key_offsets, values_ptr + value_offsets, in_head, None,
            )  # fmt: skip
            keys_ptr += KEYS * key_stride
            values_ptr += KEYS * value_stride
            done += KEYS
    else:
        for _ in range(0, whole_tiles_end, KEYS):
            weighted, total, top = _add_keys(
                weighted, total, top, queries, scale,
                keys_ptr + key_offsets, values_ptr + value_offsets, in_head, None,
            )  # fmt: skip
            keys_ptr += KEYS * key_stride
            values_ptr += KEYS * value_stride
    if whole_tiles_end < key_count:
        weighted, total, top = _add_keys(
            weighted, total, top, queries, scale, keys_ptr + key_offsets,
            values_ptr + value_offsets, in_head, whole_tiles_end + key < key_count,
        )  # fmt: skip

    # 4. Store the output, or this split's part of it with its weight.
    total = tl.where(key_count > 0, total, 1.0)
    output = weighted * tl.where(is_outside, float("nan"), 1 / total)[:, None]
    place = (row * HEADS + head) * splits + split
    output_ptrs = output_ptr + place[:, None] * HEAD_DIM + dim[None, :]
    tl.store(output_ptrs, output.to(output_ptr.dtype.element_ty), query_mask)
    if log_totals_ptr is not None:
        tl.store(log_totals_ptr + place, top + tl.log2(total), is_row)


@jit("partials_ptr", "output_ptr")
def attention_merge_kernel(
    partials_ptr: tl.tensor, log_totals_ptr: tl.tensor, output_ptr: tl.tensor,
    vectors: tl.tensor, splits: tl.tensor,
    HEAD_DIM: tl.constexpr, DIMS: tl.constexpr, VECTORS: tl.constexpr,
) -> None:  # fmt: skip
    """Average the splits' outputs by their softmax totals. A vector is one head of one row."""
    vector = tl.program_id(0).to(tl.int64) * VECTORS + tl.arange(0, VECTORS)
    split = tl.arange(0, MOST_SPLITS)
    dim = tl.arange(0, DIMS)
    place = vector[:, None] * splits + split[None, :]
    exists = (vector < vectors)[:, None] & (split < splits)[None, :]
    log_totals = tl.load(log_totals_ptr + place, exists, other=LOWEST)
    partials = tl.load(
        partials_ptr + place[:, :, None] * HEAD_DIM + dim[None, None, :],
        exists[:, :, None] & (dim < HEAD_DIM)[None, None, :],
        other=0.0,
    )
    top = tl.max(log_totals, 1)
    has_keys = top > LOWEST
    weights = tl.exp2(log_totals - tl.where(has_keys, top, 0.0)[:, None])
    total = tl.where(has_keys, tl.sum(weights, 1), 1.0)
    output = tl.sum(partials * weights[:, :, None], 1) / total[:, None]
    tl.store(
        output_ptr + vector[:, None] * HEAD_DIM + dim[None, :],
        output.to(output_ptr.dtype.element_ty),
        (vector < vectors)[:, None] & (dim < HEAD_DIM)[None, :],
    )


def choose_tiles(dtype: torch.dtype, dims: int, device: torch.device) -> Tiles:
    target = architecture(device)
    # Triton uses no tensor cores for these, and any larger tile spills registers.
    if dtype == torch.float32 or (isinstance(target, int) and target < 80):
        return Tiles(queries=16, keys=2048 // dims, warps=8, stages=2, per_multiprocessor=1)
    if target == 90:
        # An H100 timed 13 tiles, with 32 to 3,097 queries a request. This one was within 10% of
        # the fastest, except on a single request of 168 tokens, where it was 28% slower.
        return Tiles(queries=64, keys=64, warps=4, stages=3, per_multiprocessor=2)
    # Untimed elsewhere. The tile above spills on sm_80, and overflows AMD's shared memory.
    return Tiles(queries=128, keys=32, warps=8, stages=3, per_multiprocessor=1)


def choose_splits(programs: int, tokens: int, tiles: Tiles, device: torch.device) -> int:
    """Return how many ways to split each request's keys, so that the programs fill the chip."""
    # On an H100, a split that overfills the chip took 48% longer.
    to_fill_the_chip = tiles.per_multiprocessor * multiprocessors(device) // programs
    return max(min(to_fill_the_chip, tokens // _FEWEST_KEYS_PER_SPLIT, MOST_SPLITS.value), 1)


def launch_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    query_offsets: Tensor,
    key_starts: Tensor,
    key_lengths: Tensor,
    max_queries: int,
) -> Tensor:
    if INTERPRETED and queries.dtype == torch.bfloat16:  # whose products the interpreter gets wrong
        widened = (queries.float(), keys.float(), values.float())
        spans = (query_offsets, key_starts, key_lengths)
        return launch_attention(*widened, *spans, max_queries).bfloat16()
    queries, keys, values = map(readable_rows, (queries, keys, values))
    rows, heads, head_dim = queries.shape
    tokens, kv_heads, _ = keys.shape
    requests = key_starts.shape[0]
    device = queries.device
    dims = max(next_power_of_2(head_dim), 16)

    tiles = choose_tiles(queries.dtype, dims, device)
    full_tiles = ceil_div(rows, tiles.queries)
    # Short requests leave their tiles partly empty, and so fill the chip with fewer rows.
    busy_tiles = max(full_tiles, rows // max(max_queries, 1))
    splits = choose_splits(busy_tiles * heads, tokens, tiles, device)
    # Each request, and the rows outside any, may end in a tile that is partly empty.
    most_tiles = min(full_tiles + requests + 1, rows)

    output = queries.new_empty((rows, heads, head_dim))
    partials, log_totals = output, None
    if splits > 1:
        partials = queries.new_empty((rows, heads, splits, head_dim), dtype=torch.float32)
        log_totals = queries.new_empty((rows, heads, splits), dtype=torch.float32)
    launch(
        attention_kernel, (most_tiles * splits * heads,), device,
        queries, *queries.stride()[:2], keys, *keys.stride()[:2], values, *values.stride()[:2],
        contiguous(query_offsets), contiguous(key_starts), contiguous(key_lengths),
        partials, log_totals, requests, rows, tokens, splits, head_dim**-0.5 * _LOG2_E,
        HEADS=heads, GROUP=heads // kv_heads, HEAD_DIM=head_dim, DIMS=dims,
        SPANS=max(next_power_of_2(requests + 2), 32), QUERIES=tiles.queries, KEYS=tiles.keys,
        num_warps=tiles.warps, num_stages=tiles.stages, maxnreg=255,
    )  # fmt: skip
    if splits > 1:
        at_once = _MERGED_AT_ONCE // dims
        launch(
            attention_merge_kernel, (ceil_div(rows * heads, at_once),), device,
            partials, log_totals, output, rows * heads, splits,
            HEAD_DIM=head_dim, DIMS=dims, VECTORS=at_once, num_warps=4,
        )  # fmt: skip
    return output
