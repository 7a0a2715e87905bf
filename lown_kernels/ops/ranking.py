"""`select_top` and `select_confident`: checks, registration and dispatch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lown_kernels import extension
from lown_kernels.arguments import (
    FLAGS,
    FLOATS,
    INTEGERS,
    check_shape,
    check_tensor,
    integer,
    is_traced,
    library,
    per_row,
)
from lown_kernels.backends import resolve_backend, triton_kernels
from lown_kernels.reference import ranking as reference
from lown_kernels.rules import GUESS, Bounds, Rules, read_rule_and_bound, read_scale, split_rule

MAX_LENGTH = 8192
_TENSORS = (("confidence", FLOATS), ("candidates", FLAGS))


def select_top(
    confidence: Tensor, candidates: Tensor, k: int | Tensor, *, backend: str | None = None
) -> Tensor:
    """Choose each row's `k` most confident candidates, in one launch with no sort or host read.

    This is the step of a plain masked-diffusion decoder, with or without an image.

    Args:
        confidence: [batch, length] of any float dtype and any strides, with length up to 8192.
            Higher comes first, then the lower position; NaN comes last.
        candidates: bool [batch, length], the positions that may be unmasked.
        k: one number, or an int64 or int32 [batch] tensor. A row with fewer candidates takes
            them all. 0 takes nothing, and so does a negative entry of a tensor.
        backend: "triton", "cpp" or "reference". By default the tensors' device chooses.

    Returns:
        bool [batch, length], true where a position is chosen.

    Example:
        >>> confidence = torch.tensor([[0.9, 0.2, 0.7, 0.7]])
        >>> select_top(confidence, torch.tensor([[False, True, True, True]]), k=1).tolist()
        [[False, False, True, False]]
    """
    k = _checked(confidence, candidates, k)
    if not is_traced(confidence):
        return _run(confidence, candidates, k, backend)
    k_by_row, scalar_k = (k, 0) if isinstance(k, Tensor) else (None, k)
    return torch.ops.lown.select_top(confidence.detach(), candidates, k_by_row, scalar_k, backend)


def select_confident(
    confidence: Tensor,
    candidates: Tensor,
    rule: str | Tensor,
    *,
    log: bool | None = None,
    backend: str | None = None,
) -> Tensor:
    """Choose each row's sure candidates, and at least one, in one launch with no sort or host read.

    This is the step of Fast-dLLM's parallel decoding (arXiv:2505.22618), or of the entropy-bounded
    sampler (arXiv:2505.24857).

    Args:
        confidence, candidates: as for `select_top`.
        rule: with the candidates' probabilities c1 >= c2 >= ..., "threshold:T" takes those of at
            least T, and "factor:F" the first n for the largest n with (n + 1) * (1 - cn) <= F.
            "entropy:B" reads negative entropies, as `predict(score="entropy")` gives them. It takes
            candidates in rising entropy while the entropies of those before sum to at most B.
            A float32 [batch, 2] tensor gives each row its F and its T, and a third column its B.
            There 0 is off, and a candidate must meet each rule that is on. NaN meets none.
        log: whether the confidences are log-probabilities, as `predict` gives them. With `None`
            they are, unless one of a row's candidates has a confidence above 0. It is for F
            and T alone.
        backend: "triton", "cpp" or "reference". By default the tensors' device chooses.

    Returns:
        bool [batch, length], true where a position is chosen.

    Example:
        >>> confidence = torch.tensor([[0.95, 0.2, 0.99, 0.7], [0.1, 0.3, 0.2, 0.1]])
        >>> select_confident(confidence, confidence > 0, "threshold:0.9").tolist()
        [[True, False, True, False], [False, True, False, False]]
        >>> entropy = torch.tensor([[0.08, 2.0, 0.01, 0.5]])
        >>> select_confident(-entropy, entropy > 0, "entropy:0.1").tolist()
        [[True, False, True, True]]
    """
    checked_rule = _checked_rule(confidence, candidates, rule, log)
    if not is_traced(confidence):
        return _run(confidence, candidates, 1, backend, *checked_rule)
    rule_arguments = (*split_rule(rule), log)
    return torch.ops.lown.select_confident(
        confidence.detach(), candidates, *rule_arguments, backend
    )


def check_batch_of_responses(
    declared: Sequence[tuple[str, Sequence[torch.dtype]]], tensors: Sequence[Tensor]
) -> None:
    """Check each tensor's dtype, and that it has the first one's device and shape."""
    first_name, first_dtypes = declared[0]
    check_tensor(first_name, tensors[0], first_dtypes)
    shape, device = tensors[0].shape, tensors[0].device
    if len(shape) != 2 or shape[1] > MAX_LENGTH:
        raise ValueError(
            f"{first_name} must be [batch, length] with length at most {MAX_LENGTH}, not "
            f"{list(shape)}"
        )
    for (name, dtypes), tensor in zip(declared[1:], tensors[1:], strict=True):
        check_tensor(name, tensor, dtypes, device)
        check_shape(name, tensor, shape)


def _checked_rule(
    confidence: Tensor, candidates: Tensor, rule: object, log: object
) -> tuple[Rules | None, int, Bounds | None]:
    check_batch_of_responses(_TENSORS, (confidence, candidates))
    confidence_rule, bound = read_rule_and_bound(rule, confidence.shape[0], confidence.device)
    if confidence_rule is None and log is not None:
        raise ValueError("log must be left out with an entropy bound, which reads no probabilities")
    return confidence_rule, read_scale(log), bound


def _checked(confidence: Tensor, candidates: Tensor, k: Any) -> Tensor | int:
    """Refuse what a kernel could misread; return `k` as an int or a [batch] tensor."""
    check_batch_of_responses(_TENSORS, (confidence, candidates))
    if isinstance(k, Tensor):
        return per_row("k", k, INTEGERS, confidence.shape[:1], confidence.device)
    return integer("k", k, 0)


def _run(
    confidence: Tensor,
    candidates: Tensor,
    k: Tensor | int,
    backend: str | None,
    rule: Rules | None = None,
    scale: int = GUESS,
    bound: Bounds | None = None,
) -> Tensor:
    backend = resolve_backend(backend, confidence.device)
    if backend == "reference":
        return reference.select_top(confidence, candidates, k, rule, scale, bound).contiguous()
    unmask = _empty_output(confidence, candidates)
    if unmask.numel() == 0:
        return unmask
    confidence = confidence.resolve_neg()
    if backend == "triton":
        triton_kernels().launch_top(confidence, candidates, k, unmask, rule, scale, bound)
    else:
        extension.native.select_top(confidence, candidates, k, unmask, rule, scale, bound)
    return unmask


def _empty_output(confidence: Tensor, candidates: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(candidates, memory_format=torch.contiguous_format)


def _registered(
    confidence: Tensor, candidates: Tensor, k_by_row: Tensor | None, k: int, backend: str | None
) -> Tensor:
    checked_k = _checked(confidence, candidates, k if k_by_row is None else k_by_row)
    return _run(confidence, candidates, checked_k, backend)


def _registered_confident(
    confidence: Tensor,
    candidates: Tensor,
    rule_by_row: Tensor | None,
    rule: str | None,
    log: bool | None,
    backend: str | None,
) -> Tensor:
    given_rule = rule if rule_by_row is None else rule_by_row
    checked_rule = _checked_rule(confidence, candidates, given_rule, log)
    return _run(confidence, candidates, 1, backend, *checked_rule)


library.define(
    "select_confident(Tensor confidence, Tensor candidates, Tensor? rule_by_row, str? rule, "
    "bool? log, str? backend) -> Tensor"
)
library.impl("select_confident", _registered_confident, "CompositeExplicitAutograd")
torch.library.register_fake("lown::select_confident", _empty_output, lib=library)
library.define(
    "select_top(Tensor confidence, Tensor candidates, Tensor? k_by_row, SymInt k, str? backend) "
    "-> Tensor"
)
library.impl("select_top", _registered, "CompositeExplicitAutograd")
torch.library.register_fake("lown::select_top", _empty_output, lib=library)
