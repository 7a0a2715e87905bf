"""`predict_constrained`: each class's best token, then the best path, then each row's score.

A token and its noisy logit travel as one int64 key, whose maximum is the higher logit and then the
lower id. Maxima and minima do not depend on the order of the atomics, so results repeat exactly.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from lown_kernels.automaton_batch import AutomatonBatch
from lown_kernels.gpu.launching import ceil_div, jit, launch
from lown_kernels.gpu.logits import NEG_INF, load_tile
from lown_kernels.gpu.prediction import UNSCALE, _first_max, _gumbel, _log1p, _scaled_exp
from lown_kernels.sizes import next_power_of_2

_MAX_BLOCK_N = 2048
_BLOCK_E = 2048
INF = tl.constexpr(float("inf"))
LOW_WORD = tl.constexpr(2**31 - 1)
# The key of -inf and token 0. It is negative, so it also marks a cell with no row, or off the path.
EMPTY = tl.constexpr(-0x7F800001 << 32 | 2**31 - 1)
NO_PATH = tl.constexpr(-1)
# Costs are never negative, so their bits order as they do. These are infinity's.
UNREACHABLE = tl.constexpr(0x7F800000)


@triton.jit
def _flip_negatives(bits: tl.tensor) -> tl.tensor:
    """Turn a float32's bits into an int32 of the same order, or back."""
    return bits ^ ((bits >> 31) & LOW_WORD)


@triton.jit
def _key(noisy_logit: tl.tensor, token: tl.tensor) -> tl.tensor:
    bits = tl.where(noisy_logit == 0, 0, noisy_logit.to(tl.int32, bitcast=True))  # -0 is 0
    return _flip_negatives(bits).to(tl.int64) << 32 | (token ^ LOW_WORD).to(tl.int64)


@triton.jit
def _noisy_logit_of(key: tl.tensor) -> tl.tensor:
    return _flip_negatives((key >> 32).to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _token_of(key: tl.tensor) -> tl.tensor:
    return ~key & LOW_WORD


@jit("token_stride")
def class_kernel(
    logits_ptr: tl.tensor, row_stride: tl.tensor, token_stride: tl.tensor, vocab: tl.tensor,
    banned_ptr: tl.tensor, num_banned: tl.tensor,
    temperature_ptr: tl.tensor, seed_ptr: tl.tensor, offset_ptr: tl.tensor,
    cells_ptr: tl.tensor, batch: tl.tensor, length: tl.tensor,
    indices_ptr: tl.tensor, count: tl.tensor, token_classes_ptr: tl.tensor, width: tl.tensor,
    keys_ptr: tl.tensor, cell_rows_ptr: tl.tensor, sums_ptr: tl.tensor,
    BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """Reduce one tile of one row to its softmax's terms, and to a key for each class."""
    row = tl.program_id(0).to(tl.int64)
    first_token = tl.program_id(1) * BLOCK_N
    tokens = first_token + tl.arange(0, BLOCK_N)
    inside = tokens < vocab

    # 1. Load, and ban.
    row_ptr = logits_ptr + row * row_stride
    logits = load_tile(
        row_ptr, token_stride, vocab, banned_ptr, 1, num_banned, first_token, BLOCK_N
    )

    # 2. Sum the softmax's terms, less the top one, as `predict` does.
    noisy = tl.where(logits == logits, logits, NEG_INF)
    tile_max, argmax = _first_max(noisy, tokens)
    is_top = (tokens == argmax) & (logits == logits)
    terms = tl.where(is_top, 0.0, _scaled_exp(logits, tile_max, 1.0))
    sums_ptr += (row * tl.num_programs(1) + tl.program_id(1)) * 2
    tl.store(sums_ptr, tile_max)
    tl.store(sums_ptr + 1, tl.sum(terms, 0))

    # 3. Add the noise. The row's last key is the best of all its tokens.
    if temperature_ptr is not None:
        temperature = tl.load(temperature_ptr + row)
        if temperature > 0:
            seed, offset = tl.load(seed_ptr + row), tl.load(offset_ptr + row)
            noisy += temperature * _gumbel(seed, offset, first_token, BLOCK_N)
    keys = tl.where(inside, _key(noisy, tokens), EMPTY)
    keys_ptr += row * (width + 1)
    tl.atomic_max(keys_ptr + width, tl.max(keys, 0), sem="relaxed")

    # 4. Class 0 holds most tokens, and is reduced here. Each other token takes its own atomic.
    cell = tl.load(cells_ptr + row)
    if (cell >= 0) & (cell // length < batch):
        tl.store(cell_rows_ptr + cell, row)
        index = tl.load(indices_ptr + cell // length)
        if (index >= 0) & (index < count):
            classes = tl.load(token_classes_ptr + index * vocab + tokens, inside, other=0)
            classes = classes.to(tl.int32) & (width - 1)
            tl.atomic_max(keys_ptr, tl.max(tl.where(classes == 0, keys, EMPTY), 0), sem="relaxed")
            tl.atomic_max(keys_ptr + classes, keys, classes != 0, sem="relaxed")


@triton.jit
def _read_edges(
    edges_ptr: tl.tensor, num_edges: tl.tensor, edge_ids: tl.tensor, stop: tl.tensor,
    width: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Return which of the edges lie before `stop`, and their sources, classes and targets."""
    is_edge = (edge_ids >= 0) & (edge_ids < tl.minimum(stop, num_edges))
    sources = tl.load(edges_ptr + edge_ids, is_edge, other=0).to(tl.int32)
    classes = tl.load(edges_ptr + num_edges + edge_ids, is_edge, other=0).to(tl.int32)
    targets = tl.load(edges_ptr + 2 * num_edges + edge_ids, is_edge, other=0).to(tl.int32)
    return is_edge, sources & (width - 1), classes & (width - 1), targets & (width - 1)


@triton.jit
def _edge_totals(
    classes: tl.tensor, targets: tl.tensor, cost_after_ptr: tl.tensor,
    written: tl.tensor, mask_id: tl.tensor, token_classes_ptr: tl.tensor, vocab: tl.tensor,
    row: tl.tensor, keys_ptr: tl.tensor, width: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Return the bits of the least cost of finishing through each edge, and the edge's token."""
    costs = tl.zeros(classes.shape, tl.float32)
    tokens = classes.to(tl.int64)  # with no logits, any token of the class would do
    if written != mask_id:
        is_token = (written >= 0) & (written < vocab)
        written_class = tl.load(token_classes_ptr + written, is_token, other=-1)
        costs = tl.where(classes == written_class, 0.0, INF)
        tokens = tl.zeros_like(tokens) + (written & LOW_WORD)
    elif row >= 0:
        keys = tl.load(keys_ptr + row * (width + 1) + classes)
        best = _noisy_logit_of(keys)
        row_best = _noisy_logit_of(tl.load(keys_ptr + row * (width + 1) + width))
        costs = tl.where(best == NEG_INF, INF, tl.where(best == row_best, 0.0, row_best - best))
        tokens = _token_of(keys)
    # Atomics wrote these, so the first-level cache may not have them.
    cost_after = tl.load(cost_after_ptr + targets, volatile=True).to(tl.float32, bitcast=True)
    return (costs + cost_after).to(tl.int32, bitcast=True), tokens


@jit()
def path_kernel(
    response_ptr: tl.tensor, length: tl.tensor, mask_id: tl.tensor,
    max_tokens_ptr: tl.tensor, start_ptr: tl.tensor,
    indices_ptr: tl.tensor, count: tl.tensor, token_classes_ptr: tl.tensor, vocab: tl.tensor,
    distances_ptr: tl.tensor, edge_offsets_ptr: tl.tensor, width: tl.tensor,
    edges_ptr: tl.tensor, num_edges: tl.tensor,
    keys_ptr: tl.tensor, cell_rows_ptr: tl.tensor, to_go_ptr: tl.tensor, path_ptr: tl.tensor,
    BLOCK_E: tl.constexpr,
) -> None:  # fmt: skip
    """Find one response's cheapest path. Each of its cells gets `state << 32 | token`."""
    owner = tl.program_id(0).to(tl.int64)
    index = tl.load(indices_ptr + owner)
    if (index < 0) | (index >= count):
        return
    lane = tl.arange(0, BLOCK_E)
    response_ptr += owner * length
    cell_rows_ptr += owner * length
    path_ptr += owner * length
    to_go_ptr += owner * (length + 1) * width
    token_classes_ptr += index * vocab
    edge_offsets_ptr += index * (width + 1)
    max_tokens = tl.minimum(tl.maximum(tl.load(max_tokens_ptr + owner), 0), LOW_WORD).to(tl.int32)

    # 1. Leave out the last masks with no logits: a state's distance says whether they suffice.
    end = tl.zeros((), tl.int32)
    first = tl.zeros((), tl.int32)
    while first < length:
        positions = first + lane
        inside = positions < tl.minimum(length, max_tokens)
        is_written = tl.load(response_ptr + positions, inside) != mask_id
        has_logits = tl.load(cell_rows_ptr + positions, inside) >= 0
        is_needed = inside & (is_written | has_logits)
        end = tl.maximum(end, tl.max(tl.where(is_needed, positions + 1, 0), 0))
        first += BLOCK_E
    first = tl.zeros((), tl.int32)
    while first < (end + 1) * width:
        states = first + lane - end * width  # negative before the last position's
        is_last = (states >= 0) & (states < width)
        distances = tl.load(distances_ptr + index * width + states, is_last, other=0)
        can_finish = is_last & (distances <= max_tokens - end)
        tl.store(to_go_ptr + first + lane, tl.where(can_finish, 0, UNREACHABLE), states < width)
        first += BLOCK_E
    tl.debug_barrier()

    # 2. Backwards: the least cost of finishing from each state, at each position.
    first_edge = tl.load(edge_offsets_ptr).to(tl.int32)
    last_edge = tl.load(edge_offsets_ptr + width).to(tl.int32)
    position = end - 1
    while position >= 0:
        written, row = tl.load(response_ptr + position), tl.load(cell_rows_ptr + position)
        first = first_edge
        while first < last_edge:
            is_edge, sources, classes, targets = _read_edges(
                edges_ptr, num_edges, first + lane, last_edge, width
            )
            totals, _ = _edge_totals(
                classes, targets, to_go_ptr + (position + 1) * width,
                written, mask_id, token_classes_ptr, vocab, row, keys_ptr, width,
            )  # fmt: skip
            is_useful = is_edge & (totals < UNREACHABLE)
            tl.atomic_min(to_go_ptr + position * width + sources, totals, is_useful, sem="relaxed")
            first += BLOCK_E
        tl.debug_barrier()
        position -= 1

    # 3. Forwards: from the start, take the edge with that cost, and the lowest token among equals.
    start = tl.load(start_ptr + owner)
    state = (start & (width - 1)).to(tl.int32)
    has_path = (state == start) & (tl.load(to_go_ptr + state, volatile=True) < UNREACHABLE)
    position = tl.zeros((), tl.int32)
    while position < end:
        written, row = tl.load(response_ptr + position), tl.load(cell_rows_ptr + position)
        best = tl.full((), UNREACHABLE << 32, tl.int64)
        next_state = state
        first = tl.load(edge_offsets_ptr + state).to(tl.int32)
        stop = tl.load(edge_offsets_ptr + state + 1).to(tl.int32)
        while first < stop:
            is_edge, sources, classes, targets = _read_edges(
                edges_ptr, num_edges, first + lane, stop, width
            )
            totals, tokens = _edge_totals(
                classes, targets, to_go_ptr + (position + 1) * width,
                written, mask_id, token_classes_ptr, vocab, row, keys_ptr, width,
            )  # fmt: skip
            ranks = tl.where(is_edge, totals, UNREACHABLE).to(tl.int64) << 32 | tokens
            least = tl.min(ranks, 0)
            if least < best:
                best = least
                next_state = tl.max(tl.where(ranks == least, targets, 0), 0)
            first += BLOCK_E
        step = state.to(tl.int64) << 32 | (best & LOW_WORD)
        tl.store(path_ptr + position, tl.where(has_path, step, NO_PATH))
        state = next_state
        position += 1


@jit()
def score_kernel(
    logits_ptr: tl.tensor, row_stride: tl.tensor, token_stride: tl.tensor,
    response_ptr: tl.tensor, mask_id: tl.tensor, cells_ptr: tl.tensor, num_cells: tl.tensor,
    keys_ptr: tl.tensor, width: tl.tensor, sums_ptr: tl.tensor, num_tiles: tl.tensor,
    path_ptr: tl.tensor, tokens_ptr: tl.tensor, scores_ptr: tl.tensor, states_ptr: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Give one row its token, and the model's own log-probability of that."""
    row = tl.program_id(0).to(tl.int64)

    # 1. Take the path's token or, off the path, the best of all.
    cell = tl.load(cells_ptr + row)
    is_in_response = (cell >= 0) & (cell < num_cells)
    step = tl.load(path_ptr + cell, is_in_response, other=EMPTY)
    is_on_path = step >= 0
    best_token = _token_of(tl.load(keys_ptr + row * (width + 1) + width))
    token = tl.where(is_on_path, step & LOW_WORD, tl.where(step == NO_PATH, 0, best_token))
    tl.store(tokens_ptr + row, token)
    tl.store(states_ptr + row, tl.where(is_on_path, step >> 32, 0))

    # 2. Sum the row's terms relative to its max, less the max's own 1, which would swamp them.
    tile = tl.arange(0, BLOCK)
    sums_ptr += (row * num_tiles + tile) * 2
    tile_maxes = tl.load(sums_ptr, tile < num_tiles, other=NEG_INF)
    tile_sums = tl.load(sums_ptr + 1, tile < num_tiles, other=0.0)
    row_max, top_tile = _first_max(tile_maxes, tile)
    rescaled = (1 + tile_sums * UNSCALE) * _scaled_exp(tile_maxes, row_max, 1.0)
    others = tl.sum(tl.where(tile == top_tile, tile_sums, rescaled), 0) * UNSCALE

    # 3. Score.
    logit = tl.load(logits_ptr + row * row_stride + token * token_stride).to(tl.float32)
    score = logit - row_max - _log1p(others, 1 + others)
    has_score = (row_max > NEG_INF) & (row_max < INF) & (step != NO_PATH)
    score = tl.where(has_score, score, float("nan"))
    is_written = is_on_path & (tl.load(response_ptr + cell, is_on_path) != mask_id)
    tl.store(scores_ptr + row, tl.where(is_written, 0.0, score))


def launch_constrained(
    logits: Tensor,
    response: Tensor,
    automata: AutomatonBatch,
    mask_id: int,
    cells: Tensor,
    max_tokens: Tensor,
    start: Tensor,
    banned: Tensor | None,
    noise: Sequence[Tensor],
    tokens: Tensor,
    scores: Tensor,
    states: Tensor,
) -> None:
    """Take [rows, vocab] logits with any strides. Every other tensor is contiguous."""
    (rows, vocab), device = logits.shape, logits.device
    batch, length = response.shape
    count, width = automata.distances.shape
    block_n = min(_MAX_BLOCK_N, max(next_power_of_2(vocab), 128))
    tiles = ceil_div(vocab, block_n)
    sizes = [rows * (width + 1), batch * length, batch * length]
    keys, cell_rows, path = response.new_full((sum(sizes),), EMPTY.value).split(sizes)
    sums = logits.new_empty((rows, tiles, 2), dtype=torch.float32)
    to_go = logits.new_empty((batch, length + 1, width), dtype=torch.int32)
    launch(
        class_kernel, (rows, tiles), device,
        logits, *logits.stride(), vocab,
        banned, 0 if banned is None else len(banned),
        *(noise or (None, None, None)),
        cells, batch, length,
        automata.indices, count, automata.token_classes, width,
        keys, cell_rows, sums,
        BLOCK_N=block_n, num_warps=max(block_n // 256, 1),
    )  # fmt: skip
    launch(
        path_kernel, (batch,), device,
        response, length, mask_id,
        max_tokens, start,
        automata.indices, count, automata.token_classes, vocab,
        automata.distances, automata.edge_offsets, width,
        automata.edges, automata.edges.shape[1],
        keys, cell_rows, to_go, path,
        BLOCK_E=_BLOCK_E, num_warps=16,
    )  # fmt: skip
    launch(
        score_kernel, (rows,), device,
        logits, *logits.stride(),
        response, mask_id, cells, batch * length,
        keys, width, sums, tiles,
        path, tokens, scores, states,
        BLOCK=max(next_power_of_2(tiles), 32), num_warps=1,
    )  # fmt: skip
