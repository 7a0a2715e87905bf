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

NEG_INF = tl.constexpr(float("-inf"))
LOOPS_BY_WHILE = tl.constexpr(NEEDS_CONSTANT_BOUNDS)
MAX_SPLITS = tl.constexpr(8)
_LOG2_E = 1.4426950408889634
_MIN_KEYS_PER_SPLIT = 256
_MERGED_AT_ONCE = 512  # output elements for one program of the merge


@dataclass(frozen=True)
class Tiles:
    """How one program is shaped."""

    block_m: int  # queries
    block_n: int  # keys
    num_warps: int
    num_stages: int
    per_multiprocessor: int  # programs that fit at once, by their registers and shared memory


@triton.jit
def _pick(values: tl.tensor, is_wanted: tl.tensor) -> tl.tensor:
    """Return the one wanted value, or 0 if none is wanted."""
    return tl.sum(tl.where(is_wanted, values, 0), 0)


@triton.jit
def _add_keys(
    acc: tl.tensor, row_sum: tl.tensor, row_max: tl.tensor, queries: tl.tensor, scale: tl.tensor,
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
        scores = tl.where(is_key[None, :], scores, NEG_INF)
    new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - new_max[:, None])
    decay = tl.exp2(row_max - new_max)
    values = tl.load(value_ptrs, mask, other=0.0)
    acc = tl.dot(weights.to(values.dtype), values, acc * decay[:, None], input_precision="ieee")
    return acc, row_sum * decay + tl.sum(weights, 1), new_max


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
    output_ptr: tl.tensor, lse_ptr: tl.tensor,
    requests: tl.tensor, rows: tl.tensor, tokens: tl.tensor, splits: tl.tensor, scale: tl.tensor,
    NUM_HEADS: tl.constexpr, GROUP_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr, SPANS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """Attend from one tile of queries, in one head, to one split of their request's keys."""
    # The tile varies slowest, so the programs that have no rows are scheduled last.
    program = tl.program_id(0)
    head = program % NUM_HEADS
    split = program // NUM_HEADS % splits
    tile = program // NUM_HEADS // splits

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
    tile_counts = tl.cdiv(tl.maximum(ends - begins, 0), BLOCK_M)
    first_tiles = tl.cumsum(tile_counts, 0) - tile_counts
    is_mine = (first_tiles <= tile) & (tile < first_tiles + tile_counts)
    row_end = _pick(ends, is_mine)
    if row_end == 0:
        return
    row = _pick(begins + (tile - first_tiles) * BLOCK_M, is_mine) + tl.arange(0, BLOCK_M)
    key_start = _pick(key_starts, is_mine)
    key_length = _pick(key_lengths, is_mine)
    is_outside = (key_length < 0) | (
        (key_length > 0) & ((key_start < 0) | (key_start > tokens - key_length))
    )
    key_length = tl.where(is_outside, 0, key_length).to(tl.int32)

    # 2. Take this split's share of the keys, in whole tiles.
    share = tl.cdiv(tl.cdiv(key_length, splits), BLOCK_N) * BLOCK_N
    key_count = tl.maximum(tl.minimum(share, key_length - split * share), 0)
    key_start += split * share
    whole_tiles_end = key_count // BLOCK_N * BLOCK_N

    dim = tl.arange(0, BLOCK_D)
    in_head = dim < HEAD_DIM
    is_row = row < row_end
    row = row.to(tl.int64)
    queries_ptr += head.to(tl.int64) * query_head_stride
    query_mask = is_row[:, None] & in_head[None, :]
    queries = tl.load(queries_ptr + row[:, None] * query_stride + dim[None, :], query_mask, 0.0)
    kv_head = (head // GROUP_SIZE).to(tl.int64)
    key = tl.arange(0, BLOCK_N)
    keys_ptr += key_start * key_stride + kv_head * key_head_stride
    values_ptr += key_start * value_stride + kv_head * value_head_stride
    key_offsets = key[:, None] * key_stride + dim[None, :]
    value_offsets = key[:, None] * value_stride + dim[None, :]

    # 3. Attend to the whole tiles, and then to what is left.
    acc = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    row_sum = tl.zeros((BLOCK_M,), tl.float32)
    row_max = tl.full((BLOCK_M,), NEG_INF, tl.float32)
    if LOOPS_BY_WHILE:  # only for the interpreter of a Triton before 3.8, which cannot run `for`
        done = tl.zeros((), tl.int32)
        while done < whole_tiles_end:
            acc, row_sum, row_max = _add_keys(
                acc, row_sum, row_max, queries, scale,
                keys_ptr + key_offsets, values_ptr + value_offsets, in_head, None,
            )  # fmt: skip
            keys_ptr += BLOCK_N * key_stride
            values_ptr += BLOCK_N * value_stride
            done += BLOCK_N
    else:
        for _ in range(0, whole_tiles_end, BLOCK_N):
            acc, row_sum, row_max = _add_keys(
                acc, row_sum, row_max, queries, scale,
                keys_ptr + key_offsets, values_ptr + value_offsets, in_head, None,
            )  # fmt: skip
            keys_ptr += BLOCK_N * key_stride
            values_ptr += BLOCK_N * value_stride
    if whole_tiles_end < key_count:
        acc, row_sum, row_max = _add_keys(
            acc, row_sum, row_max, queries, scale, keys_ptr + key_offsets,
            values_ptr + value_offsets, in_head, whole_tiles_end + key < key_count,
        )  # fmt: skip

    # 4. Store the output, or this split's part of it with its log-sum-exp, in base 2.
    row_sum = tl.where(key_count > 0, row_sum, 1.0)
    output = acc * tl.where(is_outside, float("nan"), 1 / row_sum)[:, None]
    place = (row * NUM_HEADS + head) * splits + split
    output_ptrs = output_ptr + place[:, None] * HEAD_DIM + dim[None, :]
    tl.store(output_ptrs, output.to(output_ptr.dtype.element_ty), query_mask)
    if lse_ptr is not None:
        tl.store(lse_ptr + place, row_max + tl.log2(row_sum), is_row)


@jit("partials_ptr", "output_ptr")
def attention_merge_kernel(
    partials_ptr: tl.tensor, lse_ptr: tl.tensor, output_ptr: tl.tensor,
    vectors: tl.tensor, splits: tl.tensor,
    HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr,
) -> None:  # fmt: skip
    """Average the splits' outputs by their log-sum-exps. A vector is one head of one row."""
    vector = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    split = tl.arange(0, MAX_SPLITS)
    dim = tl.arange(0, BLOCK_D)
    place = vector[:, None] * splits + split[None, :]
    exists = (vector < vectors)[:, None] & (split < splits)[None, :]
    lse = tl.load(lse_ptr + place, exists, other=NEG_INF)
    partials = tl.load(
        partials_ptr + place[:, :, None] * HEAD_DIM + dim[None, None, :],
        exists[:, :, None] & (dim < HEAD_DIM)[None, None, :],
        other=0.0,
    )
    max_lse = tl.max(lse, 1)
    has_keys = max_lse > NEG_INF
    weights = tl.exp2(lse - tl.where(has_keys, max_lse, 0.0)[:, None])
    row_sum = tl.where(has_keys, tl.sum(weights, 1), 1.0)
    output = tl.sum(partials * weights[:, :, None], 1) / row_sum[:, None]
    tl.store(
        output_ptr + vector[:, None] * HEAD_DIM + dim[None, :],
        output.to(output_ptr.dtype.element_ty),
        (vector < vectors)[:, None] & (dim < HEAD_DIM)[None, :],
    )


def choose_tiles(dtype: torch.dtype, block_d: int, device: torch.device) -> Tiles:
    target = architecture(device)
    # Triton uses no tensor cores for these, and any larger tile spills registers.
    if dtype == torch.float32 or (isinstance(target, int) and target < 80):
        return Tiles(
            block_m=16, block_n=2048 // block_d, num_warps=8, num_stages=2, per_multiprocessor=1
        )
    if target == 90:
        # An H100 timed 13 tiles, with 32 to 3,097 queries a request. This one was within 10% of
        # the fastest, except on a single request of 168 tokens, where it was 28% slower.
        return Tiles(block_m=64, block_n=64, num_warps=4, num_stages=3, per_multiprocessor=2)
    # Untimed elsewhere. The tile above spills on sm_80, and overflows AMD's shared memory.
    return Tiles(block_m=128, block_n=32, num_warps=8, num_stages=3, per_multiprocessor=1)


def choose_splits(programs: int, tokens: int, tiles: Tiles, device: torch.device) -> int:
    """Return how many ways to split each request's keys, so that the programs fill the chip."""
    # On an H100, a split that overfills the chip took 48% longer.
    to_fill_the_chip = tiles.per_multiprocessor * multiprocessors(device) // programs
    return max(min(to_fill_the_chip, tokens // _MIN_KEYS_PER_SPLIT, MAX_SPLITS.value), 1)


def launch_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    query_offsets: Tensor,
    key_starts: Tensor,
    key_lengths: Tensor,
    max_queries: int,
) -> Tensor:
    if INTERPRETED and queries.dtype == torch.bfloat16:  # whose matmuls the interpreter gets wrong
        widened = (queries.float(), keys.float(), values.float())
        spans = (query_offsets, key_starts, key_lengths)
        return launch_attention(*widened, *spans, max_queries).bfloat16()
    queries, keys, values = map(readable_rows, (queries, keys, values))
    rows, num_heads, head_dim = queries.shape
    tokens, num_kv_heads, _ = keys.shape
    requests = key_starts.shape[0]
    device = queries.device
    block_d = max(next_power_of_2(head_dim), 16)

    tiles = choose_tiles(queries.dtype, block_d, device)
    full_tiles = ceil_div(rows, tiles.block_m)
    # Short requests leave their tiles partly empty, and so fill the chip with fewer rows.
    busy_tiles = max(full_tiles, rows // max(max_queries, 1))
    splits = choose_splits(busy_tiles * num_heads, tokens, tiles, device)
    # Each request, and the rows outside any, may end in a tile that is partly empty.
    most_tiles = min(full_tiles + requests + 1, rows)

    output = queries.new_empty((rows, num_heads, head_dim))
    partials, lse = output, None
    if splits > 1:
        partials = queries.new_empty((rows, num_heads, splits, head_dim), dtype=torch.float32)
        lse = queries.new_empty((rows, num_heads, splits), dtype=torch.float32)
    launch(
        attention_kernel, (most_tiles * splits * num_heads,), device,
        queries, *queries.stride()[:2], keys, *keys.stride()[:2], values, *values.stride()[:2],
        contiguous(query_offsets), contiguous(key_starts), contiguous(key_lengths),
        partials, lse, requests, rows, tokens, splits, head_dim**-0.5 * _LOG2_E,
        NUM_HEADS=num_heads, GROUP_SIZE=num_heads // num_kv_heads, HEAD_DIM=head_dim,
        BLOCK_D=block_d, SPANS=max(next_power_of_2(requests + 2), 32),
        BLOCK_M=tiles.block_m, BLOCK_N=tiles.block_n,
        num_warps=tiles.num_warps, num_stages=tiles.num_stages, maxnreg=255,
    )  # fmt: skip
    if splits > 1:
        at_once = _MERGED_AT_ONCE // block_d
        launch(
            attention_merge_kernel, (ceil_div(rows * num_heads, at_once),), device,
            partials, lse, output, rows * num_heads, splits,
            HEAD_DIM=head_dim, BLOCK_D=block_d, BLOCK_M=at_once, num_warps=4,
        )  # fmt: skip
    return output


def launch_batch_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Attend within each sequence of [batch, tokens, heads, head_dim]. Nothing is uploaded."""
    batch, tokens = queries.shape[:2]
    offsets = torch.arange(0, (batch + 1) * tokens, tokens, device=queries.device)
    lengths = offsets.new_full((batch,), tokens)
    packed = (queries.flatten(0, 1), keys.flatten(0, 1), values.flatten(0, 1))
    return launch_attention(*packed, offsets, offsets[:-1], lengths, tokens).view(queries.shape)
