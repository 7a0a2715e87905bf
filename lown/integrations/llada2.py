"""The step of diffusers' `BlockRefinementScheduler`, which decodes LLaDA2, on our kernels."""

import math
import sys
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from lown.integrations.hosts import check_methods, replace_method
from lown_kernels import MAX_LENGTH, predict, select_top

_MODULE = "diffusers.schedulers.scheduling_block_refinement"
_VERSIONS = "0.40 to 0.43"
_DIGESTS = {
    "step": "57c0618168c8",
    "_sample_from_logits": "1b6fc036d1e0",
    "_top_k_filtering": "c51d02ca4e42",
    "_top_p_filtering": "2a5f4ba36b6c",
}


def apply_to_scheduler(scheduler: Any, backend: str | None) -> None:
    check_methods(scheduler, _MODULE, _VERSIONS, _DIGESTS)
    replace_method(scheduler, "step", _step, backend)


def _step(
    scheduler: Any,
    backend: str | None,
    /,
    model_output: Tensor,
    timestep: int | Tensor,
    sample: Tensor,
    **given: Any,
) -> Any:
    own_step = type(scheduler).step
    options = SimpleNamespace(**own_step.__kwdefaults__ | given)
    knows_options = given.keys() <= own_step.__kwdefaults__.keys()
    if not knows_options or not _can_honour(scheduler, model_output, options):
        return own_step(scheduler, model_output, timestep, sample, **given)

    # 1. Predict a token at each position.
    tokens, log_probs = _predict(model_output, options, backend)
    if math.isnan(log_probs.sum()):  # the host raises or goes on, according to its options
        return own_step(scheduler, model_output, timestep, sample, **given)
    probs = log_probs.exp()

    # 2. Fill every mask that is above the threshold, and at least as many as the schedule says.
    threshold = _given_or_configured(scheduler, options, "threshold")
    schedule = scheduler._transfer_schedule
    count = schedule[min(int(timestep), len(schedule) - 1)].to(sample.device)
    is_masked = sample == options.mask_token_id
    fills = select_top(log_probs, is_masked, count, backend=backend)
    fills |= is_masked & (probs > threshold)

    # 3. Edit the written tokens, outside the prompt, that the model now surely disagrees with.
    editing_threshold = _given_or_configured(scheduler, options, "editing_threshold")
    if editing_threshold is not None and editing_threshold > 0:
        edits = (probs > editing_threshold) & (tokens != sample) & ~is_masked
        if options.prompt_mask is not None:
            edits &= ~options.prompt_mask
    else:
        edits = torch.zeros_like(fills)

    fields = (torch.where(fills | edits, tokens, sample), fills, edits, tokens, probs, model_output)
    if not options.return_dict:
        return fields
    return sys.modules[_MODULE].BlockRefinementSchedulerOutput(*fields)


def _can_honour(scheduler: Any, logits: Tensor, options: SimpleNamespace) -> bool:
    """Return false with no mask token, or for what either the host or our ops would refuse."""
    needs_gradient = logits.requires_grad and torch.is_grad_enabled()
    return (
        options.mask_token_id is not None
        and scheduler._transfer_schedule is not None
        and 0 <= options.temperature < math.inf
        and (options.top_p is None or options.top_p > 0)
        and logits.dtype != torch.float64
        and logits.shape[1] <= MAX_LENGTH
        and not needs_gradient
    )


def _predict(logits: Tensor, options: SimpleNamespace, backend: str | None) -> tuple[Any, ...]:
    """Return the tokens, and their log-probabilities in the distribution that they came from."""
    if options.temperature == 0 or options.sampling_method not in ("auto", "multinomial"):
        return predict(logits, backend=backend)
    return predict(
        logits,
        temperature=float(options.temperature),
        top_k=max(options.top_k or 0, 0),
        top_p=min(options.top_p or 1.0, 1.0),
        seed=torch.randint(2**62, (), generator=options.generator, device=logits.device),
        tempered=True,
        backend=backend,
    )


def _given_or_configured(scheduler: Any, options: SimpleNamespace, name: str) -> Any:
    given = getattr(options, name)
    return scheduler.config[name] if given is None else given
