"""`select_top` and `select_confident`, and the order of candidates that all selections share.

One program takes one row, and nothing is sorted. Each candidate gets an int64 key that holds its
whole place in the order, so the first n candidates are those from the n-th largest key up.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lown_kernels import rules
from lown_kernels.gpu.launching import jit, launch, option_arguments, read_option
from lown_kernels.rules import Bounds, Rules
from lown_kernels.sizes import next_power_of_2

# From its top bit, a key is: a spare bit, a grade (32 bits), and the inverted position (13 bits).
POSITION_BITS = tl.constexpr(13)
LAST_POSITION = tl.constexpr(2**13 - 1)
KEY_BITS = tl.constexpr(46)
NO_RULE = tl.constexpr(2**13 + 1)  # above any count of candidates
INF = tl.constexpr(float("inf"))
LOGARITHMS = tl.constexpr(rules.LOGARITHMS)
GUESS = tl.constexpr(rules.GUESS)
# For each float dtype: the bits of +inf. A larger magnitude is NaN.
_INFINITY_BITS = {
    torch.float16: 0x7C00,
    torch.bfloat16: 0x7F80,
    torch.float32: 0x7F800000,
    torch.float64: 0x7FF0000000000000,
}


@triton.jit
def load_grades(
    confidence_ptrs: tl.tensor, is_candidate: tl.tensor, INFINITY: tl.constexpr
) -> tl.tensor:
    """Return integers that compare as the confidences do, with -0 equal to +0.

    NaN grades below every number, and a position that is no candidate below that.
    """
    confidence = tl.load(confidence_ptrs, is_candidate)
    if INFINITY < 2**15:
        bits = confidence.to(tl.int16, bitcast=True).to(tl.int32)
        magnitude = bits & 0x7FFF
    elif INFINITY < 2**31:
        bits = confidence.to(tl.int32, bitcast=True)
        magnitude = bits & 0x7FFFFFFF
    else:
        bits = confidence.to(tl.int64, bitcast=True)
        magnitude = bits & 0x7FFFFFFFFFFFFFFF
    grades = tl.where(bits < 0, -magnitude, magnitude)
    grades = tl.where(magnitude > INFINITY, -INFINITY - 1, grades)
    return tl.where(is_candidate, grades, -INFINITY - 2)


@triton.jit
def make_keys(
    grades: tl.tensor, is_candidate: tl.tensor,
    confidence_ptr: tl.tensor, confidence_stride: tl.tensor,
    candidates_ptr: tl.tensor, candidates_stride: tl.tensor,
    length: tl.tensor, INFINITY: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return a distinct key for each candidate, and -1 for the other positions."""
    if INFINITY >= 2**31:
        # A float64 grade does not fit in a key, so the number of lower grades stands in for it.
        num_lower = tl.zeros((BLOCK,), tl.int32)
        other = tl.zeros((), tl.int64)
        while other < length:
            other_counts = tl.load(candidates_ptr + other * candidates_stride) != 0
            other_ptr = confidence_ptr + other * confidence_stride
            num_lower += (load_grades(other_ptr, other_counts, INFINITY) < grades).to(tl.int32)
            other += 1
        unsigned_grades = num_lower.to(tl.int64)
    else:
        unsigned_grades = grades.to(tl.int64) + (INFINITY + 2)
    inverted_position = LAST_POSITION - tl.arange(0, BLOCK).to(tl.int64)
    return tl.where(is_candidate, (unsigned_grades << POSITION_BITS) + inverted_position, -1)


@triton.jit
def first_n(keys: tl.tensor, n: tl.tensor) -> tl.tensor:
    """Return where the n largest keys are. There must be at least n that are not -1."""
    above_all = tl.full((), 1, tl.int64) << KEY_BITS
    cutoff = above_all
    if n <= KEY_BITS:
        # For few, step down one key at a time.
        remaining = n
        while remaining > 0:
            cutoff = tl.max(tl.where(keys < cutoff, keys, -1), 0)
            remaining -= 1
    else:
        # For many, find the n-th largest key one bit at a time.
        cutoff = tl.zeros((), tl.int64)
        bit = above_all >> 1
        while bit > 0:
            leaves_enough = count(keys >= cutoff + bit) >= n
            cutoff = tl.where(leaves_enough, cutoff + bit, cutoff)
            bit = bit >> 1
    return keys >= cutoff


@triton.jit
def count(flags: tl.tensor) -> tl.tensor:
    return tl.sum(flags.to(tl.int32), 0)


@triton.jit
def read_rule(
    factor: tl.tensor,
    threshold: tl.tensor,
    row_stride: tl.tensor,
    stride: tl.tensor,
    row: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the row's factor and threshold, in float32 whether they were numbers or a tensor."""
    if stride is not None:
        threshold += stride
    zero = tl.zeros((), tl.float32)
    row_factor = zero + read_option(factor, row_stride, row)
    row_threshold = zero + read_option(threshold, row_stride, row)
    return row_factor, row_threshold


@triton.jit
def count_sure(
    confidence_ptrs: tl.tensor, is_candidate: tl.tensor, is_offered: tl.tensor,
    factor: tl.tensor, threshold: tl.tensor, scale: tl.tensor, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return how many of the offered candidates, which must lead the order, meet the rule."""
    confidence = tl.where(is_candidate, tl.load(confidence_ptrs, is_candidate).to(tl.float32), 0.0)
    are_logarithms = (scale == LOGARITHMS) | ((scale == GUESS) & (count(confidence > 0) == 0))
    probability = confidence.to(tl.float64)
    probability = tl.where(are_logarithms, tl.exp(probability), probability)
    doubt = (1 - probability).to(tl.float32)
    meets_threshold = is_offered & (probability >= tl.where(threshold > 0, threshold, -INF))
    factor = tl.where(factor > 0, factor, INF)

    # The n-th surest is within the factor exactly when n positions are, so bisect on n.
    num_sure = tl.zeros((), tl.int32)
    bit = tl.full((), BLOCK, tl.int32)
    while bit > 0:
        n = num_sure + bit
        meets_factor = (n + 1).to(tl.float32) * doubt <= factor
        num_sure = tl.where(count(meets_threshold & meets_factor) >= n, n, num_sure)
        bit = bit >> 1
    return num_sure


@triton.jit
def count_within_bound(
    confidence_ptrs: tl.tensor, is_candidate: tl.tensor, keys: tl.tensor, bound: tl.tensor
) -> tl.tensor:
    """Return how many candidates come after entropies that sum to at most the bound."""
    confidence = tl.load(confidence_ptrs, is_candidate).to(tl.float32)
    entropy = tl.where(is_candidate & (confidence < 0), -confidence, 0.0).to(tl.float64)

    # The last one taken is the first whose own entropy passes the bound. Find its key bit by bit.
    last_key = tl.zeros((), tl.int64)
    bit = tl.full((), 1, tl.int64) << (KEY_BITS - 1)
    while bit > 0:
        passes_bound = tl.sum(tl.where(keys >= last_key + bit, entropy, 0.0), 0) > bound
        last_key = tl.where(passes_bound, last_key + bit, last_key)
        bit = bit >> 1
    is_number = confidence == confidence
    return count((keys >= last_key) & is_number)


@jit()
def top_kernel(
    confidence_ptr: tl.tensor, confidence_row_stride: tl.tensor, confidence_stride: tl.tensor,
    candidates_ptr: tl.tensor, candidates_row_stride: tl.tensor, candidates_stride: tl.tensor,
    k: tl.tensor, k_stride: tl.tensor,
    factor: tl.tensor, threshold: tl.tensor, rule_row_stride: tl.tensor, rule_stride: tl.tensor,
    scale: tl.tensor, bound: tl.tensor, bound_stride: tl.tensor,
    unmask_ptr: tl.tensor, length: tl.tensor,
    INFINITY: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Choose a row's first `k` candidates, or those that meet its rules if they are more."""
    row = tl.program_id(0).to(tl.int64)
    confidence_ptr += row * confidence_row_stride
    candidates_ptr += row * candidates_row_stride
    position = tl.arange(0, BLOCK).to(tl.int64)
    inside = position < length

    # 1. Order.
    is_candidate = tl.load(candidates_ptr + position * candidates_stride, inside, other=0) != 0
    confidence_ptrs = confidence_ptr + position * confidence_stride
    keys = make_keys(
        load_grades(confidence_ptrs, is_candidate, INFINITY), is_candidate,
        confidence_ptr, confidence_stride, candidates_ptr, candidates_stride,
        length, INFINITY, BLOCK,
    )  # fmt: skip

    # 2. Count the candidates that meet every rule that is on.
    num_sure = tl.full((), NO_RULE, tl.int32)
    if factor is not None:
        row_factor, row_threshold = read_rule(factor, threshold, rule_row_stride, rule_stride, row)
        if tl.maximum(row_factor, row_threshold) > 0:
            num_sure = count_sure(
                confidence_ptrs, is_candidate, is_candidate, row_factor, row_threshold, scale, BLOCK
            )
    if bound is not None:
        row_bound = tl.zeros((), tl.float32) + read_option(bound, bound_stride, row)
        if row_bound > 0:
            num_within = count_within_bound(confidence_ptrs, is_candidate, keys, row_bound)
            num_sure = tl.minimum(num_sure, num_within)

    # 3. Select.
    wanted = tl.minimum(tl.maximum(read_option(k, k_stride, row), 0), count(is_candidate))
    wanted = tl.where(num_sure == NO_RULE, wanted, tl.maximum(wanted, num_sure))
    tl.store(unmask_ptr + row * length + position, first_n(keys, wanted), inside)


def row_options(confidence: Tensor, positions_per_warp: int = 128) -> dict[str, int]:
    """Return the compile-time arguments of a kernel whose programs each take one row."""
    block = max(next_power_of_2(confidence.shape[1]), 32)
    return {
        "INFINITY": _INFINITY_BITS[confidence.dtype],
        "BLOCK": block,
        "num_warps": min(max(block // positions_per_warp, 1), 16),
    }


def rule_arguments(rule: Rules | None) -> tuple[Any, ...]:
    """Return a rule as the four arguments that `read_rule` takes."""
    if rule is None:
        return None, None, None, None
    if isinstance(rule, Tensor):
        # Whole, and not as two columns: a plan can repeat a launch only on its call's own tensors.
        return rule, rule, *rule.stride()
    return *rule, None, None


def launch_top(
    confidence: Tensor,
    candidates: Tensor,
    k: Tensor | int,
    unmask: Tensor,
    rule: Rules | None = None,
    scale: int = rules.GUESS,
    bound: Bounds | None = None,
) -> None:
    batch, length = confidence.shape
    launch(
        top_kernel, (batch,), confidence.device,
        confidence, *confidence.stride(), candidates, *candidates.stride(), *option_arguments(k),
        *rule_arguments(rule), scale, *option_arguments(bound), unmask, length,
        **row_options(confidence),
    )  # fmt: skip
