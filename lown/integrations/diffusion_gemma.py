"""The denoising step of transformers' DiffusionGemma, on our kernels."""

import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lown.integrations.hosts import check_methods, replace_method
from lown_kernels import MAX_LENGTH, predict, select_confident

_MODULE = "transformers.models.diffusion_gemma.generation_diffusion_gemma"
_VERSIONS = "5.24 to 5.27"
_DIGESTS = {
    "generate": "f6fb22bb3a9e",
    "_denoising_step": "95f596ada429",
    "EntropyBoundSampler.accept_canvas": "aed41627948f",
    "EntropyBoundSampler.renoise_canvas": "947edf013174",
    "LinearTemperatureScheduleLogitsProcessor.__call__": "06446cdbbb53",
    "StableAndConfidentStoppingCriteria.__call__": "6571f0144869",
}
_LARGEST_BOUND = 1e6  # which `select_confident` takes. No canvas has that much entropy.


def apply_to_gemma(model: Any, backend: str | None) -> None:
    check_methods(model, _MODULE, _VERSIONS, _DIGESTS)
    replace_method(model, "generate", _generate, backend)


def _generate(model: Any, backend: str | None, /, *args: Any, **kwargs: Any) -> Any:
    return type(model).generate(_WithOurStep(model, backend), *args, **kwargs)


class _WithOurStep:
    """The model as its own `generate` sees it: all is the model's, but for one method."""

    def __init__(self, model: Any, backend: str | None) -> None:
        self._model = model
        self._backend = backend

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def _denoising_step(self, **arguments: Any) -> tuple[Tensor, ...]:
        if not _can_honour(arguments["sampler"], arguments["diffusion_stopping_criteria"]):
            return self._model._denoising_step(**arguments)
        return denoising_step(self._model, self._backend, **arguments)


def _can_honour(sampler: Any, stopping: Any) -> bool:
    """Return false for a sampler or a stopping rule that a subclass has brought."""
    host = sys.modules[_MODULE]
    return (
        type(sampler) is host.EntropyBoundSampler
        and sampler.canvas_length <= MAX_LENGTH
        and (stopping is None or type(stopping) is host.StableAndConfidentStoppingCriteria)
    )


def denoising_step(
    model: Any,
    backend: str | None,
    /,
    *,
    decoder_forward: Callable,
    current_canvas: Tensor,
    argmax_canvas: Tensor,
    input_ids: Tensor,
    self_conditioning_logits: Tensor,
    mask_mapping: Any,
    finished_denoising: Tensor,
    cur_step: int,
    sampler: Any,
    logits_processor: Any,
    diffusion_stopping_criteria: Any,
    **forward_arguments: Any,
) -> tuple[Tensor, ...]:
    """Return the next canvas, the argmax, the next step's self-conditioning, and who has ended."""
    # 1. Run the model. A compiled one replays CUDA graphs, which must know where a step begins.
    torch.compiler.cudagraph_mark_step_begin()
    logits = decoder_forward(
        decoder_input_ids=current_canvas,
        decoder_attention_mask=mask_mapping,
        self_conditioning_logits=self_conditioning_logits,
        **forward_arguments,
    ).logits
    logits, temperature = _process(logits_processor, input_ids, logits, cur_step)

    # 2. Read the logits once, for the sample, the entropy and the argmax.
    tokens, negative_entropy, argmax = predict(
        logits,
        temperature=temperature,
        score="entropy",
        tempered=True,
        return_argmax=True,
        backend=backend,
    )

    # 3. Keep the tokens that are within the entropy bound, and put noise at the other positions.
    rule = f"entropy:{min(sampler.entropy_bound, _LARGEST_BOUND)}"
    everywhere = torch.ones_like(tokens, dtype=torch.bool)
    is_kept = select_confident(negative_entropy, everywhere, rule, backend=backend)
    canvas = torch.where(is_kept, tokens, sampler.initialize_canvas(len(tokens), tokens.device))
    conditioning = _divided(logits, temperature, model.model.decoder.embed_tokens.weight.dtype)

    # 4. A sequence that has ended stays as it was, and another ends once it is stable and sure.
    mean_entropy = -negative_entropy.mean(1)
    if math.isnan(mean_entropy.sum()):
        raise RuntimeError("a position's logits hold NaN or +inf, or allow no token")
    for row, has_ended in enumerate(finished_denoising.tolist()):
        if has_ended:
            canvas[row] = current_canvas[row]
            argmax[row] = argmax_canvas[row]
            conditioning[row] = self_conditioning_logits[row]
    if diffusion_stopping_criteria is not None:
        is_sure = mean_entropy < diffusion_stopping_criteria.confidence_threshold
        # Logits over one token have no entropy, so the host's rule tests only the stability.
        is_stable = diffusion_stopping_criteria(argmax, logits.new_zeros(len(logits), 1, 1))
        finished_denoising = finished_denoising | (is_stable & is_sure)
    return canvas, argmax, conditioning, finished_denoising


def _process(processors: Any, input_ids: Tensor, logits: Tensor, step: int) -> tuple[Tensor, float]:
    """Run the logits processors. The last is usually a temperature, which is left to `predict`."""
    temperature = 1.0
    schedule: Any = processors[-1] if processors else None
    if type(schedule) is sys.modules[_MODULE].LinearTemperatureScheduleLogitsProcessor:
        share_left = step / schedule.max_denoising_steps  # the host counts its steps down
        temperature = schedule.t_min + share_left * (schedule.t_max - schedule.t_min)
        processors = type(processors)(processors[:-1])
    if processors:
        step_tensor = torch.tensor(step, dtype=torch.int32, device=input_ids.device)
        logits = processors(input_ids, logits, cur_step=step_tensor)
    return logits.float(), temperature


def _divided(logits: Tensor, temperature: float, dtype: torch.dtype) -> Tensor:
    """Return the logits over the temperature in `dtype`, with no whole copy in float32."""
    result = torch.empty(logits.shape, dtype=dtype, device=logits.device)
    if not logits.is_cpu or dtype == logits.dtype:
        return torch.div(logits, temperature, out=result)
    # A CPU divides into a float32 temporary. A few rows of it stay in the cache.
    for rows, result_rows in zip(logits.split(4, 1), result.split(4, 1), strict=True):
        torch.div(rows, temperature, out=result_rows)
    return result
