"""`certify_and_select`: one step of LOWN in one launch, with one program for each row.

With the keys of ranking.py, the certified prefix is every key above the largest that fails. So
only `return_order` pays for a sort.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from lown_kernels.gpu.launching import jit, launch, option_arguments, read_option
from lown_kernels.gpu.ranking import (
    KEY_BITS,
    LAST_POSITION,
    count,
    count_sure,
    first_n,
    load_grades,
    make_keys,
    read_rule,
    row_options,
    rule_arguments,
)
from lown_kernels.plans import Launched
from lown_kernels.rules import GUESS, Rules


@triton.jit
def _repeats_a_neighbour(
    tokens: tl.tensor, grades: tl.tensor, position: tl.tensor, length: tl.tensor,
    anchor_ptr: tl.tensor, anchor_stride: tl.tensor,
    confidence_ptr: tl.tensor, confidence_stride: tl.tensor,
    response_ptr: tl.tensor, response_stride: tl.tensor,
    candidates_ptr: tl.tensor, candidates_stride: tl.tensor, INFINITY: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return whether each token equals what stands beside it when its own turn comes.

    By then a neighbour that is earlier in the order holds its anchor token.
    """
    repeats = position < 0
    for is_right in tl.static_range(2):
        beside = position + (2 * is_right - 1)
        exists = (position < length) & (beside >= 0) & (beside < length)
        is_rival = tl.load(candidates_ptr + beside * candidates_stride, exists, other=0) != 0
        rival_grades = load_grades(confidence_ptr + beside * confidence_stride, is_rival, INFINITY)
        is_earlier = is_rival & (rival_grades + (1 - is_right) > grades)  # a tie goes to the left
        neighbours = tl.where(
            is_earlier,
            tl.load(anchor_ptr + beside * anchor_stride, exists, other=-1),
            tl.load(response_ptr + beside * response_stride, exists, other=-1),
        )
        repeats = repeats | (neighbours == tokens)
    return repeats


@jit()
def selection_kernel(
    # The [batch, length] inputs.
    text_ptr: tl.tensor, text_row_stride: tl.tensor, text_stride: tl.tensor,
    anchor_ptr: tl.tensor, anchor_row_stride: tl.tensor, anchor_stride: tl.tensor,
    confidence_ptr: tl.tensor, confidence_row_stride: tl.tensor, confidence_stride: tl.tensor,
    response_ptr: tl.tensor, response_row_stride: tl.tensor, response_stride: tl.tensor,
    candidates_ptr: tl.tensor, candidates_row_stride: tl.tensor, candidates_stride: tl.tensor,
    # The options. Each is a number, whose stride is None, or a pointer to one value for each row.
    k: tl.tensor, k_stride: tl.tensor,
    fresh: tl.tensor, fresh_stride: tl.tensor,
    whole_prefix: tl.tensor, whole_prefix_stride: tl.tensor,
    disagreement_first: tl.tensor, disagreement_first_stride: tl.tensor,
    also_top: tl.tensor, also_top_stride: tl.tensor,
    repeatable: tl.tensor, repeatable_stride: tl.tensor,
    take_last: tl.tensor, take_last_stride: tl.tensor,
    # The two rules, which are None where they are left out.
    accept_factor: tl.tensor, accept_threshold: tl.tensor,
    accept_row_stride: tl.tensor, accept_stride: tl.tensor,
    parallel_factor: tl.tensor, parallel_threshold: tl.tensor,
    parallel_row_stride: tl.tensor, parallel_stride: tl.tensor,
    scale: tl.tensor,
    # The contiguous outputs.
    unmask_ptr: tl.tensor, needs_full_ptr: tl.tensor, certified_ptr: tl.tensor,
    order_ptr: tl.tensor, length: tl.tensor, INFINITY: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Take one row through the four phases of the rule: compare, order, certify and select."""
    row = tl.program_id(0).to(tl.int64)
    text_ptr += row * text_row_stride
    anchor_ptr += row * anchor_row_stride
    confidence_ptr += row * confidence_row_stride
    response_ptr += row * response_row_stride
    candidates_ptr += row * candidates_row_stride
    position = tl.arange(0, BLOCK).to(tl.int64)
    inside = position < length

    # 1. Compare the TEXT-ONLY tokens with the anchor's.
    is_candidate = tl.load(candidates_ptr + position * candidates_stride, inside, other=0) != 0
    tokens = tl.load(anchor_ptr + position * anchor_stride, inside, other=-1)
    disagrees = tl.load(text_ptr + position * text_stride, inside, other=-1) != tokens

    # 2. Order the candidates by the anchor's confidence.
    confidence_ptrs = confidence_ptr + position * confidence_stride
    grades = load_grades(confidence_ptrs, is_candidate, INFINITY)
    keys = make_keys(
        grades, is_candidate, confidence_ptr, confidence_stride, candidates_ptr, candidates_stride,
        length, INFINITY, BLOCK,
    )  # fmt: skip

    # 3. Certify every candidate that comes before the first to fail.
    repeats = _repeats_a_neighbour(
        tokens, grades, position, length, anchor_ptr, anchor_stride,
        confidence_ptr, confidence_stride, response_ptr, response_stride,
        candidates_ptr, candidates_stride, INFINITY,
    )  # fmt: skip
    is_guarded = tokens != read_option(repeatable, repeatable_stride, row)
    fails = disagrees | (tokens < 0) | (repeats & is_guarded)
    is_certified = keys > tl.max(tl.where(fails, keys, -1), 0)
    num_certified = count(is_certified)

    # 4. Select. A fresh row takes what it needs untested, and any other takes from its prefix.
    num_candidates = count(is_candidate)
    need = tl.minimum(tl.maximum(read_option(k, k_stride, row), 1), num_candidates)
    is_fresh = read_option(fresh, fresh_stride, row) != 0
    has_enough = num_certified >= need
    unmask = is_certified & has_enough
    if is_fresh:
        promotes = read_option(disagreement_first, disagreement_first_stride, row) != 0
        promotion = (is_candidate & disagrees & promotes).to(tl.int64) << (KEY_BITS - 1)
        num_top = tl.maximum(read_option(also_top, also_top_stride, row), 0)
        num_top = tl.minimum(num_top, num_candidates)
        if parallel_factor is not None:
            factor, threshold = read_rule(
                parallel_factor, parallel_threshold, parallel_row_stride, parallel_stride, row
            )
            if tl.maximum(factor, threshold) > 0:
                num_sure = count_sure(
                    confidence_ptrs, is_candidate, is_candidate, factor, threshold, scale, BLOCK
                )
                num_top = tl.maximum(num_top, num_sure)
        takes_last = read_option(take_last, take_last_stride, row) != 0
        num_top = tl.where(takes_last & (num_top == num_candidates - 1), num_candidates, num_top)
        unmask = first_n(keys + promotion, need) | first_n(keys, num_top)
    elif has_enough & (read_option(whole_prefix, whole_prefix_stride, row) == 0):
        unmask = first_n(keys, need)
    elif accept_factor is not None:
        factor, threshold = read_rule(
            accept_factor, accept_threshold, accept_row_stride, accept_stride, row
        )
        if has_enough & (tl.maximum(factor, threshold) > 0):
            num_sure = count_sure(
                confidence_ptrs, is_candidate, is_certified, factor, threshold, scale, BLOCK
            )
            if num_sure < num_certified:
                unmask = first_n(keys, tl.maximum(num_sure, need))

    tl.store(unmask_ptr + row * length + position, unmask, inside)
    tl.store(needs_full_ptr + row, (is_fresh == 0) & (num_certified < need))
    tl.store(certified_ptr + row, num_certified)
    if order_ptr is not None:
        sorted_keys = tl.sort(keys, descending=True)
        order = tl.where(sorted_keys < 0, -1, LAST_POSITION - (sorted_keys & LAST_POSITION))
        tl.store(order_ptr + row * length + position, order, inside)


def launch_selection(
    tensors: Sequence[Tensor],
    options: Sequence[Tensor | int],
    outputs: Sequence[Tensor | None],
    accept: Rules | None = None,
    parallel: Rules | None = None,
    scale: int = GUESS,
) -> Launched | None:
    """Take the inputs, the options and the outputs each in the kernel's order."""
    _, _, confidence, _, _ = tensors
    batch, length = confidence.shape
    if batch == 0:
        return None
    positions_per_warp = 128 if outputs[-1] is None else 64  # the sort needs more registers
    return launch(
        selection_kernel, (batch,), confidence.device,
        *(argument for tensor in tensors for argument in (tensor, *tensor.stride())),
        *(argument for option in options for argument in option_arguments(option)),
        *rule_arguments(accept), *rule_arguments(parallel), scale,
        *outputs, length, **row_options(confidence, positions_per_warp),
    )  # fmt: skip
