"""`lown.apply`: LOWN inside LLaDA-V's own code, or our kernels inside another library's decoder."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from lown.errors import check_choice
from lown.integrations.decode import decode
from lown.integrations.diffusion_gemma import apply_to_gemma
from lown.integrations.hosts import is_a
from lown.integrations.llada2 import apply_to_scheduler
from lown.models.llada import MASK, RELEASED_IDS
from lown.models.llada_v import LLADA_V
from lown.request import Request, checked_options
from lown.text.chat import PLACEHOLDER
from lown_kernels import BACKENDS

UpstreamModel = TypeVar("UpstreamModel")
# Arguments that can be honoured only with these values, at which they change nothing.
_NEUTRAL: Mapping[str, tuple[object, ...]] = {
    "cfg_scale": (0,),
    "cfg": (0,),
    "remasking": ("low_confidence",),
    "position_ids": (None,),
    "inputs_embeds": (None,),
    "threshold": (None,),
    "num_beams": (1,),
    "top_p": (None, 1),
}
# LLaDA-V's evaluation passes these, and its decoder has no use for them either.
_UNUSED = ("pad_token_id", "use_cache", "do_sample", "max_new_tokens")


def apply(
    model: UpstreamModel,
    *,
    policy: str | None = None,
    accept: str | None = None,
    backend: str | None = None,
) -> UpstreamModel:
    """Replace one method of this one object, keeping its arguments and its return value.

    - LLaDA-V's own class: `generate` runs LOWN, and also takes `seed`. `policy` and `accept` are
      as in `Request`. Arguments that LOWN cannot honour, such as guidance, raise `ValueError`.
    - transformers' DiffusionGemma: `generate` takes its own steps on our kernels.
    - diffusers' `BlockRefinementScheduler`, or an `LLaDA2Pipeline` with one: so does the
      scheduler's `step`.

    Returns the model. `del model.generate`, or `del scheduler.step`, undoes this.
    """
    host: Any = model
    if is_a(host, "LLaDA2Pipeline"):
        host = host.scheduler
    if is_a(host, "DiffusionGemmaGenerationMixin"):
        _check_host_options(host, policy, accept, backend)
        apply_to_gemma(host, backend)
    elif is_a(host, "BlockRefinementScheduler"):
        _check_host_options(host, policy, accept, backend)
        apply_to_scheduler(host, backend)
    else:
        _apply_to_llada_v(host, "lown" if policy is None else policy, accept, backend)
    return model


def _check_host_options(
    host: object, policy: str | None, accept: str | None, backend: str | None
) -> None:
    if policy is not None or accept is not None:
        raise ValueError(
            f"policy and accept are options of LOWN, and a {type(host).__name__} keeps its own "
            "rule: leave them out"
        )
    if backend is not None:
        check_choice("backend", backend, BACKENDS)


def _apply_to_llada_v(model: Any, policy: str, accept: str | None, backend: str | None) -> None:
    for needed in (
        "prepare_inputs_labels_for_multimodal",
        "generate_with_embeds",
        "get_model",
        "lm_head",
    ):
        if not hasattr(model, needed):
            raise ValueError(
                f"lown.apply does not know {type(model).__name__}. It takes DiffusionGemma, "
                "LLaDA2Pipeline, BlockRefinementScheduler, or LLaDA-V's own class, which has "
                f"{needed}. For another model, use lown.decode"
            )
    checked_options(Request("", policy=policy, accept=accept))
    model.generate = functools.partial(_generate, model, policy, accept, backend)


@torch.no_grad()
def _generate(
    model: Any,
    policy: str,
    accept: str | None,
    backend: str | None,
    /,
    inputs: Tensor | None = None,
    images: Any = None,
    image_sizes: Any = None,
    modalities: Sequence[str] = ("image",),
    *,
    steps: int = 128,
    gen_length: int = 128,
    block_length: int = 128,
    temperature: float = 0.0,
    mask_id: int = RELEASED_IDS[MASK],
    tokenizer: Any = None,
    stopping_criteria: Sequence[str] | None = None,
    generation_suffix: str | None = None,
    attention_mask: Tensor | None = None,
    seed: int | None = None,
    **others: Any,
) -> Tensor:
    if others.pop("gen_steps", steps) != steps:  # LLaDA-V's evaluation passes both
        raise ValueError("gen_steps differs from steps: give steps alone")
    _refuse_unsupported(model, others)
    if not isinstance(inputs, Tensor) or inputs.dim() != 2 or len(inputs) != 1:
        raise ValueError(
            "inputs must be token ids of shape [1, length]; for batches, use lown.load"
        )
    if attention_mask is not None and not attention_mask.all():
        raise ValueError("attention_mask must not hide tokens: pass the prompt without padding")
    if (stopping_criteria or generation_suffix) and tokenizer is None:
        raise ValueError("stopping_criteria and generation_suffix need the tokenizer argument")
    if not all(isinstance(stop, str) for stop in stopping_criteria or ()):
        raise ValueError("stopping_criteria must be a list of strings")

    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False)

    backbone = model.get_model()
    prompt, text_positions = _embed_prompt(model, inputs, images, image_sizes, modalities)
    device = prompt.device
    suffix = torch.tensor(
        encode(generation_suffix) if generation_suffix else [], dtype=torch.long, device=device
    )
    positions = torch.arange(len(prompt) + gen_length + len(suffix), device=device)
    views = {
        True: (prompt, positions),
        False: (prompt[text_positions], torch.cat([text_positions, positions[len(prompt) :]])),
    }

    def forward(response_ids: Tensor, with_image: bool) -> Tensor:
        embeddings, position_ids = views[with_image]
        tail = backbone.embed_tokens(torch.cat([response_ids, suffix])).to(device)
        with torch.autocast("cuda", enabled=device.type == "cuda"):  # as upstream decodes
            hidden = backbone(
                inputs_embeds=torch.cat([embeddings, tail])[None],
                position_ids=position_ids[None],
                use_cache=False,
            )[0]
            return model.lm_head(hidden[0, len(embeddings) : len(embeddings) + gen_length])

    has_image = len(text_positions) < len(prompt)
    result = decode(
        forward,
        mask_id=mask_id,
        gen_length=gen_length,
        steps=steps,
        block_length=block_length,
        banned=[RELEASED_IDS[name] for name in LLADA_V.banned],
        temperature=temperature,
        seed=seed,
        stop=[encode(stop) for stop in stopping_criteria or ()],
        policy=policy if has_image else "baseline",
        accept=accept if has_image else None,
        device=device,
        backend=backend,
    )
    return torch.cat([suffix.new_tensor(result.tokens), suffix])[None]


def _refuse_unsupported(model: Any, arguments: Mapping[str, Any]) -> None:
    known = [
        *_NEUTRAL,
        *_UNUSED,
        "steps",
        "gen_length",
        "block_length",
        "temperature",
        "stopping_criteria",
    ]
    for name, value in arguments.items():
        check_choice("argument", name, known)
        if name in _NEUTRAL and (isinstance(value, Tensor) or value not in _NEUTRAL[name]):
            raise ValueError(
                f"lown.apply cannot honour {name}: leave it out, or set it to {_NEUTRAL[name][0]!r}"
            )
    # dLLM-Cache and Fast-dLLM patch the layers, and would share one cache between the two views.
    for layer in getattr(model.get_model(), "layers", ()):
        for module in layer.modules():
            if "forward" in vars(module) and not hasattr(module, "_hf_hook"):
                raise ValueError(
                    "a cache hook has patched this model's layers: remove it, or use lown.load's "
                    "`cache`"
                )


def _embed_prompt(
    model: Any, inputs: Tensor, images: Any, sizes: Any, modalities: Sequence[str]
) -> tuple[Tensor, Tensor]:
    """Return the prompt's [tokens, hidden_size] embeddings, and its text tokens' positions."""
    placeholders = int((inputs == PLACEHOLDER).sum())
    if placeholders != (given := 0 if images is None else len(images)):
        raise ValueError(f"inputs has {placeholders} placeholders for {given} images")
    # Upstream splices labels as it does embeddings, with a negative label at each visual row.
    labels = torch.zeros_like(inputs)
    if placeholders:
        *_, embeddings, labels = model.prepare_inputs_labels_for_multimodal(
            inputs, None, None, None, labels, images, modalities, image_sizes=sizes
        )
    else:
        embeddings = model.get_model().embed_tokens(inputs)
    text_positions = (labels[0] == 0).nonzero()[:, 0].to(embeddings.device)
    if len(text_positions) != inputs.shape[1] - placeholders:
        raise ValueError(
            "the prompt is over tokenizer_model_max_length, and would be cut: use fewer images or "
            "less text"
        )
    return embeddings[0], text_positions
