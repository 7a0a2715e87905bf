"""`predict`: checks, registration and dispatch."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lown_kernels import extension
from lown_kernels.arguments import (
    ACTIVATIONS,
    INTEGERS,
    check_tensor,
    integer,
    is_traced,
    library,
    per_row,
)
from lown_kernels.backends import resolve_backend, triton_kernels
from lown_kernels.gradients import refusing_gradient, without_gradient
from lown_kernels.plans import Plans
from lown_kernels.reference import prediction as reference
from lown_kernels.scores import SCORES

MAX_VOCAB = 2**24
_NUMBERS: Any = (float, numbers.Real)
_LARGEST_TEMPERATURE = 1e30  # times the noise, it must stay inside float32
_WIDE_FLOATS = (torch.float32, torch.float64)
_MOST_KEPT_BANS = 256
_Outputs = tuple[Tensor, Tensor | None, Tensor | None]  # the tokens, the scores and the argmax
_plans = Plans()
_ban_tensors: dict[tuple, Tensor | None] = {}


def predict(
    logits: Tensor,
    *,
    banned: Sequence[int] | Tensor | None = None,
    temperature: float | Tensor = 0.0,
    top_k: int | Tensor | None = None,
    top_p: float | Tensor | None = None,
    seed: int | Tensor | None = None,
    offset: int | Tensor | None = None,
    confidence: bool = True,
    score: str = "probability",
    tempered: bool = False,
    return_argmax: bool = False,
    backend: str | None = None,
) -> tuple[Any, ...]:
    """Return each row's token and confidence, with no softmax and no sort.

    Args:
        logits: [..., vocab] in float32, float16 or bfloat16, with any strides.
        banned: token ids whose logit counts as -inf: a sequence, or (for graph capture) a 1-D
            int64 or int32 tensor, in which ids outside the vocabulary are padding.
        temperature: 0 takes the argmax, the lower id among equals; above 0, a Gumbel-max sample.
            This and the next four are each one value, or a tensor of shape [...], in which an axis
            of 1 is broadcast.
        top_k: keep only this many of the largest logits, and any that tie with the last of them.
            It changes the scores too, at any temperature. 0 keeps all.
        top_p: sample among the fewest top tokens whose probabilities, after `top_k` and the
            temperature, sum to this, and any that tie with the last of them. 1 keeps all.
        seed: the noise's key. By default, drawn from torch's generator for the logits' device.
        offset: the noise's stream; by default the row's index. Noise depends on the seed, the
            offset and the token id alone, and is the same on every backend.
        confidence: if false, skip the score and return `None` for it.
        score: "probability" is the token's log-probability. "margin" is the top probability
            minus the second, and "log_margin" its logarithm, which keeps apart margins that
            round to 1. "entropy" is the negative entropy, in nats. Each is higher for a surer
            row, and is of the softmax over the logits that `banned` and `top_k` leave.
        tempered: score the distribution that the token was drawn from, after the temperature
            and `top_p`. It changes nothing in a row whose temperature is 0.
        return_argmax: also return each row's top token, as a third result.
        backend: "triton", "cpp" or "reference". By default the logits' device chooses.

    Returns:
        int64 tokens and float32 scores, both of shape [...]. The scores keep their relative
        accuracy near zero. A row with NaN, +inf or no token allowed scores NaN. They have no
        gradient.

    Example:
        >>> logits = torch.tensor([[0.0, 9.0, 1.0, 0.0], [40.0, 0.0, 0.0, 0.0]])
        >>> tokens, log_confidence = predict(logits, banned=[1])
        >>> tokens.tolist(), [f"{value:.2e}" for value in log_confidence.tolist()]
        ([2, 0], ['-5.51e-01', '-8.50e-18'])
        >>> predict(logits, banned=[1], score="margin")[1]
        tensor([0.3642, 1.0000])
        >>> predict(logits, temperature=2.0, top_p=0.9, tempered=True, seed=0)[1].exp()
        tensor([1., 1.])
    """
    run = _run_as_one_op if is_traced(logits) else _run
    tokens, scores, argmax = run(
        logits, banned, temperature, seed, offset, top_k, top_p,
        confidence, backend, score, tempered, return_argmax,
    )  # fmt: skip
    scores = without_gradient("predict", scores, logits)
    return (tokens, scores, argmax) if return_argmax else (tokens, scores)


def _check_score(score: object, confidence: bool, tempered: bool) -> None:
    if not isinstance(score, str) or score not in SCORES:
        raise ValueError(f"score must be one of {', '.join(SCORES)}, not {score!r}")
    if not confidence and score != "probability":
        raise ValueError("score must be left out when confidence is false")
    if not confidence and tempered:
        raise ValueError("tempered must be left out when confidence is false")


def _checked(
    logits: Tensor, banned: Any, temperature: Any, seed: Any, offset: Any
) -> tuple[Any, Any, Any, Any]:
    """Refuse what a kernel could misread; return the options as numbers and 1-D tensors."""
    check_tensor("logits", logits, ACTIVATIONS)
    if logits.dim() == 0 or not 1 <= logits.shape[-1] <= MAX_VOCAB:
        raise ValueError(
            f"logits must be [..., vocab] with vocab from 1 to {MAX_VOCAB}, not "
            f"{list(logits.shape)}"
        )
    shape, vocab, device = logits.shape[:-1], logits.shape[-1], logits.device

    if isinstance(banned, Tensor):
        check_tensor("banned", banned, INTEGERS, device)
        if banned.dim() != 1:
            raise ValueError(f"banned must have one dimension, not shape {list(banned.shape)}")
        banned = banned.resolve_neg()
    elif banned is not None:
        if not hasattr(banned, "__iter__"):
            raise ValueError(f"banned must be a sequence or a tensor of token ids, not {banned!r}")
        ids = [integer("each id in banned", token, 0, vocab - 1) for token in banned]
        banned = torch.tensor(ids, device="cpu").to(device, non_blocking=True) if ids else None

    if isinstance(temperature, Tensor):
        temperature = per_row("temperature", temperature, _WIDE_FLOATS, shape, device)
    elif isinstance(temperature, _NUMBERS) and 0 <= temperature <= _LARGEST_TEMPERATURE:
        temperature = float(temperature)
    else:
        raise ValueError(f"temperature must be a finite number, at least 0, not {temperature!r}")

    def int64_option(name: str, option: Any) -> Any:
        if isinstance(option, Tensor):
            return per_row(name, option, INTEGERS, shape, device)
        return None if option is None else integer(name, option, -(2**63))

    if seed is None and (isinstance(temperature, Tensor) or temperature > 0):
        seed = torch.randint(2**62, (), device=device)
    return (
        banned,
        temperature,
        int64_option("seed", 0 if seed is None else seed),
        int64_option("offset", offset),
    )


def _checked_filters(logits: Tensor, top_k: Any, top_p: Any) -> tuple[Any, Any]:
    """Return each filter as a number or a 1-D tensor, or as `None` if it keeps every token."""
    shape, vocab, device = logits.shape[:-1], logits.shape[-1], logits.device
    if isinstance(top_k, Tensor):
        top_k = per_row("top_k", top_k, INTEGERS, shape, device)
    elif top_k is not None:
        top_k = integer("top_k", top_k, 0)
        top_k = top_k if 0 < top_k < vocab else None

    if isinstance(top_p, Tensor):
        top_p = per_row("top_p", top_p, _WIDE_FLOATS, shape, device)
    elif isinstance(top_p, _NUMBERS) and 0 <= top_p <= 1:
        top_p = float(top_p) if top_p < 1 else None
    elif top_p is not None:
        raise ValueError(f"top_p must be a number from 0 to 1, not {top_p!r}")
    return top_k, top_p


def _kept_bans(banned: Sequence[int], logits: Tensor, backend: str | None) -> Any:
    """Return a list of ids as a tensor on the logits' GPU, which is uploaded only once."""
    if logits.dim() == 0 or not all(type(token) is int for token in banned):
        return banned  # for `_checked` to convert or refuse
    if resolve_backend(backend, logits.device) != "triton":
        return banned
    # Another stream could read the tensor before its upload has ended.
    device = logits.device
    stream = triton_kernels().stream_reader()(device.index)
    key = (stream, device, logits.shape[-1], *banned)
    if key in _ban_tensors:
        return _ban_tensors[key]
    tensor = _checked(logits, banned, 0.0, None, None)[0]
    if len(_ban_tensors) < _MOST_KEPT_BANS:  # none is ever dropped, since a graph may point to it
        _ban_tensors[key] = tensor
    return tensor


def _empty_outputs(logits: Tensor, confidence: bool, return_argmax: bool) -> _Outputs:
    shape = logits.shape[:-1]
    tokens = logits.new_empty(shape, dtype=torch.int64)
    scores = logits.new_empty(shape, dtype=torch.float32) if confidence else None
    return tokens, scores, torch.empty_like(tokens) if return_argmax else None


def _run(
    logits: Tensor, banned: Any, temperature: Any, seed: Any, offset: Any, top_k: Any, top_p: Any,
    confidence: bool, backend: str | None, score: str, tempered: bool, return_argmax: bool,
) -> _Outputs:  # fmt: skip
    if type(banned) in (list, tuple) and isinstance(logits, Tensor) and logits.is_cuda:
        banned = _kept_bans(banned, logits, backend)
    call = (
        logits, banned, temperature, seed, offset, top_k, top_p,
        confidence, backend, score, tempered, return_argmax,
    )  # fmt: skip
    if plan := _plans.find(call):
        tokens, scores, argmax, *_ = plan.run(call)
        return tokens, scores, argmax

    banned, temperature, seed, offset = _checked(logits, banned, temperature, seed, offset)
    top_k, top_p = _checked_filters(logits, top_k, top_p)
    _check_score(score, confidence, tempered)
    backend = resolve_backend(backend, logits.device)
    shape, vocab = logits.shape[:-1], logits.shape[-1]
    if backend == "reference":
        rows = logits.detach().reshape(-1, vocab)
        wanted = score if confidence else None
        tokens, scores, argmax = reference.predict(
            rows, banned, temperature, seed, offset, wanted, top_k, top_p, tempered
        )
        return (
            tokens.view(shape),
            None if scores is None else scores.view(shape),
            argmax.view(shape).clone() if return_argmax else None,  # it may be `tokens` itself
        )

    outputs = tokens, scores, argmax = _empty_outputs(logits, confidence, return_argmax)
    if tokens.numel() == 0:
        return outputs
    logits = logits.resolve_neg()
    # Two leading strides let a block slice, logits[:, a:b], be read where it lies. A lone row
    # keeps its stride too, which `view` would change, and so shares the build of many rows.
    cube = logits.flatten(0, -3) if logits.dim() >= 3 else logits[(None,) * (3 - logits.dim())]
    arguments = (
        cube, banned, temperature, seed, offset, tokens, scores, SCORES.index(score),
        top_k, top_p, tempered, argmax,
    )  # fmt: skip
    if backend == "triton":
        kernels = triton_kernels()
        scratch, launches = kernels.launch_prediction(*arguments)
        if all(launches):
            _plans.keep(call, (*outputs, *scratch), launches, kernels.stream_reader())
    else:
        extension.native.predict(*arguments, extension.instruction_set)
    return outputs


def _run_as_one_op(
    logits: Tensor, banned: Any, temperature: Any, seed: Any, offset: Any, top_k: Any, top_p: Any,
    confidence: bool, backend: str | None, score: str, tempered: bool, return_argmax: bool,
) -> _Outputs:  # fmt: skip
    banned, temperature, seed, offset = _checked(logits, banned, temperature, seed, offset)
    top_k, top_p = _checked_filters(logits, top_k, top_p)
    _check_score(score, confidence, tempered)

    def as_tensor(option: Any, dtype: torch.dtype) -> Tensor:
        # As a number it would be built into the graph, which each new value would compile again.
        if isinstance(option, Tensor):
            return option.detach()
        return logits.new_ones(logits.shape[:-1], dtype=dtype).flatten() * option

    if isinstance(temperature, Tensor) or temperature > 0:
        temperature = as_tensor(temperature, torch.float32)
    options = (temperature, seed, offset)
    tokens, scores = torch.ops.lown.predict(
        logits.detach(),
        banned,
        [option if isinstance(option, Tensor) else None for option in options],
        *(None if isinstance(option, Tensor) else option for option in options),
        confidence,
        backend,
        score,
        None if top_k is None else as_tensor(top_k, torch.int64),
        None if top_p is None else as_tensor(top_p, torch.float32),
        tempered,
        return_argmax,
    )
    tokens, argmax = tokens.unbind() if return_argmax else (tokens, None)
    return tokens, scores if confidence else None, argmax


def _as_outputs(
    tokens: Tensor, scores: Tensor | None, argmax: Tensor | None
) -> tuple[Tensor, Tensor]:
    # A registered op always returns the same number of tensors.
    return (
        tokens if argmax is None else torch.stack([tokens, argmax]),
        tokens.new_empty(0, dtype=torch.float32) if scores is None else scores,
    )


def _registered(
    logits: Tensor, banned: Tensor | None, per_row_options: list,
    temperature: Any, seed: Any, offset: Any, confidence: bool, backend: str | None, score: str,
    top_k: Tensor | None = None, top_p: Tensor | None = None,
    tempered: bool = False, return_argmax: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    pairs = zip(per_row_options, (temperature, seed, offset), strict=True)
    temperature, seed, offset = (scalar if tensor is None else tensor for tensor, scalar in pairs)
    outputs = _run(
        logits, banned, temperature, seed, offset, top_k, top_p,
        confidence, backend, score, tempered, return_argmax,
    )  # fmt: skip
    return _as_outputs(*outputs)


def _fake(logits: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    return_argmax = len(args) == 12 and args[11]  # torch drops the last arguments at their defaults
    return _as_outputs(*_empty_outputs(logits, args[5], return_argmax))


library.define(
    "predict(Tensor logits, Tensor? banned, Tensor?[] per_row_options, float? temperature, "
    "SymInt? seed, SymInt? offset, bool confidence, str? backend, str score, Tensor? top_k=None, "
    "Tensor? top_p=None, bool tempered=False, bool return_argmax=False) -> (Tensor, Tensor)"
)
library.impl("predict", refusing_gradient("predict", _registered), "CompositeExplicitAutograd")
torch.library.register_fake("lown::predict", _fake, lib=library)
