"""`predict_constrained`: checks, registration and dispatch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lown_kernels import extension
from lown_kernels.arguments import (
    INTEGERS,
    check_shape,
    check_tensor,
    integer,
    is_traced,
    library,
    per_row,
)
from lown_kernels.automaton import START_STATE
from lown_kernels.automaton_batch import AutomatonBatch
from lown_kernels.backends import resolve_backend, triton_kernels
from lown_kernels.gradients import refusing_gradient, without_gradient
from lown_kernels.ops.prediction import _checked
from lown_kernels.ops.ranking import MAX_LENGTH
from lown_kernels.reference import constrained as reference
from lown_kernels.sizes import next_power_of_2


def predict_constrained(
    logits: Tensor,
    response: Tensor,
    automata: AutomatonBatch,
    *,
    mask_id: int,
    cells: Tensor | None = None,
    max_tokens: int | Tensor | None = None,
    start: int | Tensor = START_STATE,
    banned: Sequence[int] | Tensor | None = None,
    temperature: float | Tensor = 0.0,
    seed: int | Tensor | None = None,
    offset: int | Tensor | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the likeliest responses that their automata accept, with no host read.

    This is the method of DINGO (arXiv:2505.23061). One read of the logits finds each position's
    best token in each class, and the Viterbi algorithm finds the best path through those. A written
    position allows only its own token, and a mask with no logits allows any token at no cost. So
    whichever of the path's tokens a decoder writes, the response can still be completed. Between
    equal paths, the first position at which they differ takes the lower token id.

    Args:
        logits: [batch, length, vocab] or, with `cells`, [..., vocab]. Dtypes are as in `predict`.
        response: int64 or int32 [batch, length], holding `mask_id` where nothing is written.
        automata: from `AutomatonBatch.stack`, on the logits' device.
        mask_id: the mask token.
        cells: for logits at only some positions, each row's `index * length + position` in
            `response`. No two may be the same, and a value outside `response` is padding.
        max_tokens: each answer must be whole within this many positions, by default `length`.
            More leaves room for the response to grow. One value, or [batch].
        start: the state before the first position, from `Automaton.walk`, so that a written
            prefix can be left out of `response`. One value, or [batch].
        banned, temperature, seed, offset: as in `predict`. A ban holds only where there are
            logits, so give the same ids to `Automaton`. The noise is added before the search,
            which is not an exact sample of the model under the constraint.
        backend: "triton", "cpp" or "reference". By default the logits' device chooses.

    Returns:
        For each row of logits: the int64 token, its float32 log-probability among all tokens that
        are not banned, and the int64 state before it, which is 0 after the path's end token. A
        written position scores 0. Where a response has no path, all its tokens and states are 0
        and its scores NaN. A row that is padding, has no automaton or lies past `max_tokens` gets
        what `predict` gives it, and the state 0.

    Example:
        >>> from lown_kernels import Automaton
        >>> edges = torch.tensor([[0, 0, 1, 2], [1, 2, 2, 1], [1, 2, 3, 3]])  # 1, 2 or else 2, 1
        >>> automaton = Automaton(*edges, start=0, accepting=[3], end_tokens=[0], vocab_size=3)
        >>> logits = torch.tensor([[[0.0, 2.0, 1.0], [0.0, 5.0, 1.0], [1.0, 2.0, 0.0]]])
        >>> response, automata = torch.full((1, 3), 9), AutomatonBatch.stack([automaton])
        >>> tokens, scores, states = predict_constrained(logits, response, automata, mask_id=9)
        >>> tokens.tolist(), scores.exp().round(decimals=2)
        ([[2, 1, 0]], tensor([[0.2400, 0.9800, 0.2400]]))
    """
    banned, temperature, seed, offset = _checked(logits, banned, temperature, seed, offset)
    _check_response(response, logits.device)
    _check_automata(automata, len(response), logits)
    shape, device = logits.shape[:-1], logits.device
    rows = logits.detach().reshape(-1, logits.shape[-1])
    if cells is None:
        check_shape("logits, with no cells,", logits, (*response.shape, logits.shape[-1]))
        cells = torch.arange(len(rows), device=device)
    else:
        check_tensor("cells", cells, INTEGERS, device)
        check_shape("cells", cells, shape)

    def by_response(name: str, option: Any) -> Tensor:
        if isinstance(option, Tensor):
            return per_row(name, option, INTEGERS, response.shape[:1], device)
        return _column(integer(name, option, 0), len(response), torch.int64, device)

    noise = []
    if isinstance(temperature, Tensor) or temperature > 0:
        offset = torch.arange(len(rows), device=device) if offset is None else offset
        noise = [
            _column(temperature, len(rows), torch.float32, device),
            _column(seed, len(rows), torch.int64, device),
            _column(offset, len(rows), torch.int64, device),
        ]
    run = torch.ops.lown.predict_constrained if is_traced(logits) else _run
    tokens, scores, states = run(
        rows,
        response,
        list(automata),
        integer("mask_id", mask_id, 0),
        cells.flatten(),
        by_response("max_tokens", response.shape[1] if max_tokens is None else max_tokens),
        by_response("start", start),
        banned,
        noise,
        backend,
    )
    scores = without_gradient("predict_constrained", scores.view(shape), logits)
    return tokens.view(shape), scores, states.view(shape)


def _column(option: Any, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    if isinstance(option, Tensor):
        return option.detach()
    # With `torch.full`, each new number would be compiled again.
    return torch.ones(size, dtype=dtype, device=device) * option


def _check_response(response: Tensor, device: torch.device) -> None:
    check_tensor("response", response, INTEGERS, device)
    if response.dim() != 2 or not 1 <= response.shape[1] <= MAX_LENGTH:
        raise ValueError(
            f"response must be [batch, length] with length from 1 to {MAX_LENGTH}, not "
            f"{list(response.shape)}"
        )


def _check_automata(automata: AutomatonBatch, batch: int, logits: Tensor) -> None:
    if not isinstance(automata, AutomatonBatch):
        raise ValueError(f"automata must be an AutomatonBatch, not {type(automata).__name__}")
    for name, tensor in zip(AutomatonBatch._fields, automata, strict=True):
        dtype = torch.int64 if name in ("indices", "edge_offsets") else torch.int16
        check_tensor(f"automata.{name}", tensor, (dtype,), logits.device)
    count, width = automata.distances.shape
    if automata.token_classes.shape[-1] != logits.shape[-1]:
        raise ValueError(
            f"the automata's vocab_size is {automata.token_classes.shape[-1]}, but each row has "
            f"{logits.shape[-1]} logits"
        )
    check_shape("automata.indices, one for each response,", automata.indices, [batch])
    check_shape("automata.token_classes", automata.token_classes, [count, logits.shape[-1]])
    check_shape("automata.edge_offsets", automata.edge_offsets, [count, width + 1])
    check_shape("automata.edges", automata.edges, [3, automata.edges.shape[-1]])


def _empty_outputs(logits: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    tokens = logits.new_empty(logits.shape[0], dtype=torch.int64)
    return tokens, torch.empty_like(tokens, dtype=torch.float32), torch.empty_like(tokens)


def _plain(tensor: Tensor, dtype: torch.dtype = torch.int64) -> Tensor:
    """Return the tensor as the kernels read it: of one dtype, and in order in memory."""
    return tensor.to(dtype).contiguous().resolve_neg()


def _run(
    logits: Tensor,
    response: Tensor,
    tables: list[Tensor],
    mask_id: int,
    cells: Tensor,
    max_tokens: Tensor,
    start: Tensor,
    banned: Tensor | None,
    noise: list[Tensor],
    backend: str | None,
) -> tuple[Tensor, Tensor, Tensor]:
    backend = resolve_backend(backend, logits.device)
    if len(logits) == 0:
        return _empty_outputs(logits)
    automata = AutomatonBatch(*(_plain(table, table.dtype) for table in tables))
    # The kernels keep each state and class inside the tables by masking its bits.
    width = automata.distances.shape[1]
    if width != next_power_of_2(width) or 0 in (len(response), len(automata.distances)):
        raise ValueError("automata must come from AutomatonBatch.stack")
    if noise:
        temperature, seed, offset = noise
        noise = [_plain(temperature, torch.float32), _plain(seed), _plain(offset)]
    arguments = (
        logits.resolve_neg(),
        _plain(response),
        automata,
        mask_id,
        _plain(cells),
        _plain(max_tokens),
        _plain(start),
        None if banned is None else _plain(banned),
        noise,
    )
    if backend == "reference":
        return reference.predict_constrained(*arguments)
    outputs = _empty_outputs(logits)
    if backend == "triton":
        triton_kernels().launch_constrained(*arguments, *outputs)
    else:
        extension.native.predict_constrained(*arguments, *outputs, extension.instruction_set)
    return outputs


library.define(
    "predict_constrained(Tensor logits, Tensor response, Tensor[] automata, SymInt mask_id, "
    "Tensor cells, Tensor max_tokens, Tensor start, Tensor? banned, Tensor[] noise, str? backend) "
    "-> (Tensor, Tensor, Tensor)"
)
library.impl(
    "predict_constrained",
    refusing_gradient("predict_constrained", _run),
    "CompositeExplicitAutograd",
)
torch.library.register_fake("lown::predict_constrained", _empty_outputs, lib=library)
