"""`certify_and_select`: checks, registration and dispatch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lown_kernels import extension
from lown_kernels.arguments import (
    FLAGS,
    FLOATS,
    INTEGERS,
    integer,
    is_traced,
    library,
    per_row,
)
from lown_kernels.backends import resolve_backend, triton_kernels
from lown_kernels.ops.ranking import MAX_LENGTH, check_batch_of_responses
from lown_kernels.plans import Plans
from lown_kernels.reference import selection as reference
from lown_kernels.rules import Rules, parse_if_text, read_rule, read_scale, split_rule

_TENSORS = (
    ("text_tokens", INTEGERS),
    ("anchor_tokens", INTEGERS),
    ("anchor_confidence", FLOATS),
    ("response", INTEGERS),
    ("candidates", FLAGS),
)
# Name, dtypes as a tensor, and range as a number.
_OPTIONS = (
    ("k", INTEGERS, 1, 2**63 - 1),
    ("fresh", FLAGS, 0, 1),
    ("whole_prefix", FLAGS, 0, 1),
    ("disagreement_first", FLAGS, 0, 1),
    ("also_top", INTEGERS, 0, 2**63 - 1),
    ("repeatable_token", INTEGERS, -1, 2**63 - 1),
    ("take_last", FLAGS, 0, 1),
)
_plans = Plans()


@dataclass(slots=True)
class Decision:
    """What one step does for each row."""

    unmask: Tensor  # bool [batch, length]: write the anchor's token here
    needs_full: Tensor  # bool [batch]: not fresh, and too few candidates were certified
    certified: Tensor  # int32 [batch]: the certified prefix's length
    order: Tensor | None = None  # int64 [batch, length]: candidates by confidence, then -1


def certify_and_select(
    text_tokens: Tensor,
    anchor_tokens: Tensor,
    anchor_confidence: Tensor,
    response: Tensor,
    candidates: Tensor,
    k: int | Tensor,
    *,
    fresh: bool | Tensor = False,
    whole_prefix: bool | Tensor = True,
    disagreement_first: bool | Tensor = True,
    also_top: int | Tensor = 0,
    repeatable_token: int | Tensor | None = None,
    accept: str | Tensor | None = None,
    parallel: str | Tensor | None = None,
    take_last: bool | Tensor = False,
    log: bool | None = None,
    return_order: bool = False,
    backend: str | None = None,
) -> Decision:
    """Take one step of LOWN (arXiv:2610.36671) for a batch, in one launch and with no host read.

    Candidates are walked by falling confidence, the lower position first among equals. The walk
    stops before one whose text-only token differs from the anchor's, or whose token would repeat
    a neighbour's. With `need = min(k, candidates)`, a row unmasks the walked prefix if that holds
    `need` positions, and otherwise asks for a FULL forward. A fresh row unmasks `need` positions,
    disagreements first.

    Args:
        text_tokens: int64 or int32 [batch, length], the TEXT-ONLY predictions. Any strides;
            length up to 8192.
        anchor_tokens: the same, from the last FULL forward; -1 where there is no anchor.
        anchor_confidence: [batch, length] of any float dtype; higher first, NaN last.
        response: int64 or int32 [batch, length], holding the mask id where masked.
        candidates: bool [batch, length], the positions that may be unmasked.
        k: at least 1. This and the next five are each one value or a [batch] tensor. A tensor's
            values are not read on the host, so a `k` below 1 in one counts as 1.
        fresh: the anchor was computed on this very state.
        whole_prefix: if false, a certified row unmasks only the prefix's first `need`.
        disagreement_first: if false, a fresh row unmasks its `need` most confident.
        also_top: a fresh row also unmasks this many most confident.
        repeatable_token: a token that may repeat its neighbour; -1 in a tensor names none.
        accept: write less of an unsure prefix. With its probabilities c1 >= c2 >= ...,
            "threshold:T" counts those of at least T, and "factor:F" takes the largest n with
            (n + 1) * (1 - cn) <= F. A certified row then unmasks the first `max(need, n)`. A
            float32 [batch, 2] tensor gives each row its F and its T, where 0 is off. "all", like
            `None`, is the paper's rule, which writes the whole prefix.
        parallel: a rule of the same form. A fresh row also unmasks the candidates that meet it,
            as Fast-dLLM does. They may be none, since the row unmasks `need` anyway.
        take_last: if `also_top` and `parallel` would leave a fresh row just one candidate, unmask
            that too, as LLaDA-V's own code does at the end of a response. One value, or [batch].
        log: whether the two rules read the confidences as log-probabilities, as `predict` gives
            them. With `None` they do, unless one of a row's candidates has a confidence above 0.
        return_order: also sort the candidates.
        backend: "triton", "cpp" or "reference". By default the tensors' device chooses.

    Example:
        >>> response = torch.tensor([[7, 0, 0, 0, 0, 0]])  # 0 is the mask
        >>> anchor = torch.tensor([[7, 4, 9, 9, 5, 3]])
        >>> confidence = torch.tensor([[0.0, 0.9, 0.8, 0.7, 0.6, 0.95]])
        >>> text = torch.tensor([[7, 4, 9, 9, 8, 3]])
        >>> step = certify_and_select(text, anchor, confidence, response, response == 0, k=2)
        >>> torch.where(step.unmask, anchor, response).tolist(), step.needs_full.tolist()
        ([[7, 4, 9, 0, 0, 3]], [False])
    """
    if isinstance(accept, str) and accept == "all":
        accept = None
    tensors = (text_tokens, anchor_tokens, anchor_confidence, response, candidates)
    repeatable = -1 if repeatable_token is None else repeatable_token
    options: tuple = (k, fresh, whole_prefix, disagreement_first, also_top, repeatable, take_last)
    if not is_traced(text_tokens):
        return _run(tensors, options, accept, parallel, log, return_order, backend)
    options = _checked(tensors, options)
    _checked_rules(text_tokens, accept, parallel, log)
    unmask, needs_full, certified, order = torch.ops.lown.certify_and_select(
        *(tensor.detach() for tensor in tensors),
        [option if isinstance(option, Tensor) else None for option in options],
        [0 if isinstance(option, Tensor) else option for option in options],
        return_order,
        backend,
        *split_rule(accept),
        *split_rule(parallel),
        log,
    )
    return Decision(unmask, needs_full, certified, order if return_order else None)


def _checked(tensors: Sequence[Tensor], options: Sequence[Any]) -> tuple:
    """Refuse what a kernel could misread; return the options as ints and [batch] tensors."""
    check_batch_of_responses(_TENSORS, tensors)
    shape, device = tensors[0].shape, tensors[0].device
    return tuple(
        per_row(name, option, dtypes, shape[:1], device)
        if isinstance(option, Tensor)
        else integer(name, option, lowest, highest)
        for (name, dtypes, lowest, highest), option in zip(_OPTIONS, options, strict=True)
    )


def _checked_rules(
    like: Tensor, accept: object, parallel: object, log: object
) -> tuple[Rules | None, Rules | None, int]:
    batch, device = like.shape[0], like.device
    return (
        None if accept is None else read_rule("accept", accept, batch, device),
        None if parallel is None else read_rule("parallel", parallel, batch, device),
        read_scale(log),
    )


def _empty_decision(like: Tensor, return_order: bool) -> Decision:
    batch, length = like.shape
    device = like.device
    return Decision(
        torch.empty(batch, length, dtype=torch.bool, device=device),
        torch.empty(batch, dtype=torch.bool, device=device),
        torch.empty(batch, dtype=torch.int32, device=device),
        torch.empty(batch, length, dtype=torch.int64, device=device) if return_order else None,
    )


def _run(
    tensors: tuple,
    options: tuple,
    accept: object,
    parallel: object,
    log: object,
    return_order: bool,
    backend: str | None,
) -> Decision:
    # The extension recognises valid CPU arguments itself, far faster than `_checked` can.
    native = extension.native if backend is None or backend == "cpp" else None
    if native and not getattr(tensors[0], "is_cuda", False):
        rules = (
            parse_if_text("accept", accept),
            parse_if_text("parallel", parallel),
            read_scale(log),
        )
        outputs = native.try_certify_and_select(tensors, options, *rules, return_order, MAX_LENGTH)
        if outputs:
            return Decision(*outputs)
    arguments = (*tensors, *options, accept, parallel, log, return_order, backend)
    if plan := _plans.find(arguments):
        return Decision(*plan.run(arguments))

    options = _checked(tensors, options)
    tensors = tuple(tensor.resolve_neg() for tensor in tensors)
    rules = _checked_rules(tensors[0], accept, parallel, log)
    backend = resolve_backend(backend, tensors[0].device)
    if backend == "reference":
        return Decision(*reference.certify_and_select(tensors, options, *rules, return_order))
    if backend == "cpp":
        if outputs := extension.native.try_certify_and_select(
            tensors, options, *rules, return_order, MAX_LENGTH
        ):
            return Decision(*outputs)
        raise ValueError("the C++ backend takes only tensors that have memory on the CPU")
    out = _empty_decision(tensors[0], return_order)
    outputs = (out.unmask, out.needs_full, out.certified, out.order)
    kernels = triton_kernels()
    if launched := kernels.launch_selection(tensors, options, outputs, *rules):
        _plans.keep(arguments, outputs, [launched], kernels.stream_reader())
    return out


def _as_outputs(decision: Decision) -> tuple[Tensor, ...]:
    order = decision.order
    if order is None:  # a registered op always returns tensors
        order = decision.certified.new_empty(0, dtype=torch.int64)
    return decision.unmask, decision.needs_full, decision.certified, order


def _registered(
    text_tokens: Tensor,
    anchor_tokens: Tensor,
    anchor_confidence: Tensor,
    response: Tensor,
    candidates: Tensor,
    per_row_options: list,
    scalar_options: list,
    return_order: bool,
    backend: str | None,
    accept_by_row: Tensor | None,
    accept: str | None,
    parallel_by_row: Tensor | None,
    parallel: str | None,
    log: bool | None,
) -> tuple[Tensor, ...]:
    tensors = (text_tokens, anchor_tokens, anchor_confidence, response, candidates)
    pairs = zip(per_row_options, scalar_options, strict=True)
    options = tuple(scalar if tensor is None else tensor for tensor, scalar in pairs)
    rules = (
        accept if accept_by_row is None else accept_by_row,
        parallel if parallel_by_row is None else parallel_by_row,
    )
    return _as_outputs(_run(tensors, options, *rules, log, return_order, backend))


def _fake(text_tokens: Tensor, *args: Any) -> tuple[Tensor, ...]:
    return_order = args[6]
    return _as_outputs(_empty_decision(text_tokens, return_order))


library.define(
    "certify_and_select(Tensor text_tokens, Tensor anchor_tokens, Tensor anchor_confidence, "
    "Tensor response, Tensor candidates, Tensor?[] per_row_options, SymInt[] scalar_options, "
    "bool return_order, str? backend, Tensor? accept_by_row, str? accept, "
    "Tensor? parallel_by_row, str? parallel, bool? log) -> (Tensor, Tensor, Tensor, Tensor)"
)
library.impl("certify_and_select", _registered, "CompositeExplicitAutograd")
torch.library.register_fake("lown::certify_and_select", _fake, lib=library)
