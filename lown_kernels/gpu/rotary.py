"""`rotate_and_store`: rotate the queries and keys, and copy to the cache in passing."""

import triton.language as tl
from torch import Tensor

from lown_kernels.gpu.launching import ceil_div, contiguous, jit, launch
from lown_kernels.sizes import next_power_of_2

# A pair is the two values that one angle turns. On an H100, 512 to 2,048 are equally fast.
_PAIRS_PER_PROGRAM = 1024


@jit("heads_ptr", "rotary_ptr", "rotated_ptr", "cache_ptr", "cache_values_stride")
def rotary_kernel(
    heads_ptr: tl.tensor, rotary_ptr: tl.tensor, rotated_ptr: tl.tensor,
    cache_ptr: tl.tensor, cache_values_stride: tl.tensor, cache_tokens: tl.tensor,
    slots_ptr: tl.tensor, rows: tl.tensor,
    NUM_Q_HEADS: tl.constexpr, NUM_KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """Rotate a few vectors, each one head of one row. Values are read only if there is a cache."""
    HALF: tl.constexpr = HEAD_DIM // 2
    ROTATED_HEADS: tl.constexpr = NUM_Q_HEADS + NUM_KV_HEADS
    ALL_HEADS: tl.constexpr = ROTATED_HEADS + NUM_KV_HEADS
    READ_HEADS: tl.constexpr = ROTATED_HEADS if cache_ptr is None else ALL_HEADS
    vector = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    row = (vector // READ_HEADS).to(tl.int64)
    head = vector % READ_HEADS
    pair = tl.arange(0, BLOCK_N)[None, :]
    inside = (row < rows) & (pair < HALF)
    is_rotated = head < ROTATED_HEADS

    # 1. Rotate each head's first half with its second.
    first_ptrs = heads_ptr + (row * ALL_HEADS + head) * HEAD_DIM + pair
    first = tl.load(first_ptrs, inside).to(tl.float32)
    second = tl.load(first_ptrs + HALF, inside).to(tl.float32)
    cos_ptrs = rotary_ptr + row * (2 * HEAD_DIM) + pair
    cos = tl.load(cos_ptrs, inside & is_rotated).to(tl.float32)
    sin = tl.load(cos_ptrs + HEAD_DIM + HALF, inside & is_rotated).to(tl.float32)
    dtype = heads_ptr.dtype.element_ty
    new_first = tl.where(is_rotated, first * cos - second * sin, first).to(dtype)
    new_second = tl.where(is_rotated, second * cos + first * sin, second).to(dtype)
    rotated_ptrs = rotated_ptr + (row * ROTATED_HEADS + head) * HEAD_DIM + pair
    tl.store(rotated_ptrs, new_first, inside & is_rotated)
    tl.store(rotated_ptrs + HALF, new_second, inside & is_rotated)

    # 2. Copy the keys and the values to their slots.
    if cache_ptr is not None:
        slot = tl.load(slots_ptr + row, row < rows, other=-1).to(tl.int64)
        is_stored = inside & (head >= NUM_Q_HEADS) & (slot >= 0) & (slot < cache_tokens)
        kv_head = tl.where(is_rotated, head - NUM_Q_HEADS, head - ROTATED_HEADS)
        cache_ptrs = cache_ptr + (slot * NUM_KV_HEADS + kv_head) * HEAD_DIM + pair
        cache_ptrs += tl.where(is_rotated, 0, cache_values_stride)
        tl.store(cache_ptrs, new_first, is_stored)
        tl.store(cache_ptrs + HALF, new_second, is_stored)


def rotate_and_store(
    heads: Tensor, rotary: Tensor, num_kv_heads: int, cache: Tensor | None, slots: Tensor | None
) -> Tensor:
    *leading, all_heads, head_dim = heads.shape
    rows = heads.numel() // (all_heads * head_dim)
    rotated = heads.new_empty((*leading, all_heads - num_kv_heads, head_dim))
    num_q_heads = all_heads - 2 * num_kv_heads
    block_n = next_power_of_2(head_dim // 2)
    block_m = max(_PAIRS_PER_PROGRAM // block_n, 1)
    if cache is None or slots is None:
        vectors = rows * (num_q_heads + num_kv_heads)
        destination: tuple = (None, None, None, None)
    elif cache.is_neg():
        raise ValueError("cache must not be a lazily negated view, which Triton cannot write to")
    else:
        vectors = rows * all_heads
        destination = (cache, cache.stride(0), cache.shape[1], contiguous(slots))
    launch(
        rotary_kernel, (ceil_div(vectors, block_m),), heads.device,
        contiguous(heads), contiguous(rotary), rotated, *destination, rows,
        NUM_Q_HEADS=num_q_heads, NUM_KV_HEADS=num_kv_heads, HEAD_DIM=head_dim,
        BLOCK_M=block_m, BLOCK_N=block_n, num_warps=4,
    )  # fmt: skip
    return rotated
