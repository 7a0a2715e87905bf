"""`lown.decode`: the loop around someone else's model."""

import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lown.decoding import transfer
from lown.decoding.paths import path_batch, predict_candidates
from lown.decoding.result import Result, Step
from lown.decoding.sampling import sampler_batch
from lown.decoding.selection import TableSizes, select, state_tables, unpack
from lown.decoding.settings import make_settings, warn_of_idle_options
from lown.decoding.state import State
from lown.devices import choose_device
from lown.errors import check_ids, check_integer, explain_out_of_memory
from lown.formats.options import format_of
from lown.integrations.own_format import OwnFormat
from lown.request import Request, checked_options

_REPEATS_BEFORE_WARNING = 16


class _FirstLogits:
    """Notices a forward that ignores `with_image`, under which every test of LOWN's would pass."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._text_only: Tensor | None = None

    def compare(self, logits: Tensor, with_image: bool) -> None:
        """Warn if the two views of the first step, which see one state, give the same logits."""
        if self._state.trace or not self._state.settings.policy.certifies:
            return
        if not with_image:
            self._text_only = logits.clone()
        elif self._text_only is not None:
            if torch.equal(self._text_only, logits):
                warnings.warn(
                    "forward gave identical logits with and without the image, so LOWN tests "
                    "nothing: it must leave the visual tokens out when with_image is false. With "
                    "no image, use the policy 'baseline'",
                    stacklevel=2,
                )
            self._text_only = None


def _warn_of_padding(state: State) -> bool:
    """Warn, and return true, if the last steps all wrote one token at FULL forwards.

    The repetition guard never certifies a run of one token, so each costs a FULL forward.
    """
    settings, recent = state.settings, state.trace[-_REPEATS_BEFORE_WARNING:]
    if settings.repeatable_token is not None or not settings.policy.certifies:
        return False
    tokens = {token for step in recent for token in step.tokens}
    are_all_full = sum(step.route == "full" for step in recent) == _REPEATS_BEFORE_WARNING
    is_padding = are_all_full and len(tokens) == 1
    if is_padding:
        (token,) = tokens
        warnings.warn(
            f"each repeat of token {token} takes a FULL forward: if it pads the answer, give it as "
            f"repeatable_token={token}, or as stop=[[{token}]]",
            stacklevel=3,
        )
    return is_padding


def _checked_logits(logits: object, length: int, banned: Sequence[int]) -> Tensor:
    """Return what the caller's forward gave, as [length, vocab] in a dtype that the ops take."""
    if not isinstance(logits, Tensor) or logits.shape[:-1] not in ((length,), (1, length)):
        got = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise ValueError(
            f"forward must return logits of shape [{length}, vocab] or [1, {length}, vocab], "
            f"not {got}"
        )
    vocab = logits.shape[-1]
    if banned and max(banned) >= vocab:
        raise ValueError(f"banned id {max(banned)} is outside the {vocab} logits")
    rows = logits[0] if logits.dim() == 3 else logits
    return rows.float() if rows.dtype == torch.float64 else rows


def _upload(state: State, banned: Sequence[int], device: torch.device) -> dict[str, Any]:
    sizes = TableSizes.fitting([state])
    on_host = {
        "response": state.response,
        "candidates": state.candidates,
        "sampler": sampler_batch([state], sizes.candidates, banned),
        "paths": path_batch([state], sizes.states, sizes.length, sizes.candidates),
        "tables": state_tables([state], sizes),
    }
    return transfer.upload(on_host, device)


def decode(
    forward: Callable[[Tensor, bool], Tensor],
    *,
    mask_id: int,
    gen_length: int = 128,
    max_tokens: int | None = None,
    steps: int | None = None,
    block_length: int | None = None,
    banned: Sequence[int] | Tensor | None = None,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    confidence: str | None = None,
    seed: int | None = None,
    stop: Sequence[Sequence[int]] | None = None,
    draft: Sequence[int] | None = None,
    json_schema: Mapping[str, Any] | str | type | None = None,
    regex: str | None = None,
    one_of: Sequence[str] | None = None,
    tokenizer: Any = None,
    schedule: str | Sequence[int] | None = None,
    policy: str = "lown",
    accept: str | None = None,
    parallel: str | None = None,
    repeatable_token: int | None = None,
    device: torch.device | str | None = None,
    backend: str | None = None,
    on_step: Callable[[list[int], list[Step]], None] | None = None,
) -> Result:
    """Decode with any masked-diffusion model.

    `forward(response_ids, with_image)` takes int64 [gen_length] ids on `device` and returns
    logits [gen_length, vocab], with or without a leading axis of 1. When `with_image` is false it
    must leave the visual tokens out and keep every other token's position id. The mask token is
    always banned. `on_step` is as in `Model.generate`. The other options are those of `Request`,
    in token ids. With `max_tokens` and a `stop` the response may grow, and `forward` then gets
    more ids. A format needs a `tokenizer`, of transformers, of tokenizers or of lown, and the
    model's end tokens as `stop`. The result then has its `text`.

    Example:
        >>> answer = torch.tensor([3, 1, 2])
        >>> def forward(response_ids, with_image):
        ...     return torch.nn.functional.one_hot(answer, 5) * (2.0 if with_image else 1.0)
        >>> result = decode(forward, mask_id=4, gen_length=3, device="cpu")
        >>> result.tokens, result.cost.full_forwards
        ([3, 1, 2], 1)
    """
    if repeatable_token is not None:
        repeatable_token = check_integer("repeatable_token", repeatable_token, 0)
    request = Request(
        prompt=(),  # the caller's forward holds the prompt
        gen_length=check_integer("gen_length", gen_length, 1),
        max_tokens=max_tokens,
        steps=steps,
        block_length=block_length,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        confidence=confidence,
        seed=seed,
        stop=[] if stop is None else stop,
        draft=draft,
        json_schema=json_schema,
        regex=regex,
        one_of=one_of,
        schedule=schedule,
        policy=policy,
        accept=accept,
        parallel=parallel,
    )
    mask_id = check_integer("mask_id", mask_id, 0)
    options = checked_options(request)
    settings = make_settings(
        options, gen_length, mask_id, repeatable_token, has_image=True, id_stops=options["stop"]
    )
    warn_of_idle_options(options, settings)
    bans = () if banned is None else check_ids("banned", banned)
    device = choose_device(device)
    own_format = None
    if format := format_of(options):
        own_format = OwnFormat(format, tokenizer, settings, options, banned=(mask_id, *bans))
        settings = own_format.settings_for(own_format.vocab_size)
    elif tokenizer is not None:
        raise ValueError("tokenizer is only for json_schema, regex or one_of: leave it out")
    state = State(settings)
    first_logits = _FirstLogits(state)
    has_warned = False
    with torch.no_grad(), explain_out_of_memory("lower gen_length or the image's size"):
        while not state.done:
            steps_before = len(state.trace)
            started = time.perf_counter()
            inputs = _upload(state, [mask_id, *bans], device)
            with_image = state.view == "full"
            logits = forward(inputs["response"], with_image)
            logits = _checked_logits(logits, len(state.response), bans)
            if own_format and logits.shape[1] != own_format.vocab_size and not state.trace:
                # Many heads are padded past the tokenizer's size, which only a forward shows.
                state.settings = own_format.settings_for(logits.shape[1])
                inputs = _upload(state, [mask_id, *bans], device)
            logits = logits.to(device).index_select(0, inputs["candidates"])
            first_logits.compare(logits, with_image)
            predicted = predict_candidates(
                logits, inputs["sampler"], inputs["paths"], lambda _: backend
            )
            selected = transfer.download(select(inputs["tables"], predicted, backend))
            state.advance(unpack(selected, [state])[0])
            state.cost.seconds += time.perf_counter() - started

            has_warned = has_warned or _warn_of_padding(state)
            if on_step and len(state.trace) > steps_before:
                so_far = state.response[: state.answer_end].tolist()
                on_step(so_far, [step.copy() for step in state.trace])
    if state.error:
        raise state.error
    result = state.result()
    if own_format:
        result.text = own_format.checked_text(result.tokens)
    return result
