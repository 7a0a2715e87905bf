"""`lown.load`: from a name to a model, with no remote code."""

import os
from dataclasses import replace
from pathlib import Path

import torch

from lown.checkpoints.checkpoint import Checkpoint, read_json_object
from lown.checkpoints.hub import find_folder
from lown.devices import choose_device, choose_dtype
from lown.errors import check_choice, check_flag, explain_out_of_memory
from lown.models import configs
from lown.models.family import Family
from lown.models.lavida import LAVIDA, dream_refusal, has_dream_tensors
from lown.models.llada_v import LLADA_V
from lown.models.parts import Parts, allocate, blank_modules
from lown.models.tensor_names import TOWER, UNUSED_PREFIXES, named_weights
from lown.models.vidlada import VIDLADA
from lown.text import special_tokens
from lown.text.tokenizer import Tokenizer
from lown_kernels.backends import resolve_backend

# The first that recognises a checkpoint takes it.
FAMILIES = {family.name: family for family in (LAVIDA, VIDLADA, LLADA_V)}


def load_parts(
    model: str | os.PathLike,
    device: torch.device | str | None,
    dtype: torch.dtype | str | None,
    backend: str | None,
    family: str | None,
    compile: bool,
    pool_images: bool | None,
    revision: str | None,
) -> Parts:
    device = choose_device(device)
    backend = resolve_backend(backend, device)
    choose_dtype(dtype, device, torch.float32)  # a typo should not wait for the download
    chosen = None if family is None else FAMILIES[check_choice("family", family, FAMILIES)]
    with explain_out_of_memory(
        f"{model} does not fit on {device}; use a 16-bit dtype or a larger device"
    ):
        if chosen is None:  # the config alone can spare a download of gigabytes
            _refuse_other_model_types(find_folder(model, revision, config_only=True))
        checkpoint = Checkpoint(find_folder(model, revision))
        name = _short_name(checkpoint)
        if has_dream_tensors(checkpoint):
            raise dream_refusal(checkpoint.folder)
        chosen = chosen or _recognise(checkpoint, name)
        if pool_images is None:
            pool_images = chosen.pool_images and "lowres" not in name
        dtype = choose_dtype(dtype, device, chosen.gpu_dtype)
        parts = _load_parts(
            checkpoint, chosen, device, dtype, backend, check_flag("pool_images", pool_images)
        )
    if check_flag("compile", compile):
        parts.transformer.compile_block()
    return parts


def _short_name(checkpoint: Checkpoint) -> str:
    """The folder's name, or in the hub's cache the repository's."""
    folder = checkpoint.folder.absolute()
    return (folder.parent.parent if folder.parent.name == "snapshots" else folder).name.lower()


def _refuse_other_model_types(folder: Path) -> None:
    """Causal LLaVA models store the same tensors under the same names."""
    kind = str(read_json_object(folder / "config.json").get("model_type") or "llada").lower()
    if "dream" in kind:
        raise dream_refusal(folder)
    if "llada" not in kind:
        raise _unknown_family(folder, f"its model_type is {kind!r}")


def _recognise(checkpoint: Checkpoint, name: str) -> Family:
    if not any(tensor.startswith(TOWER) for tensor in checkpoint.shapes):
        raise _unknown_family(checkpoint.folder, "it has no vision tower")
    for family in FAMILIES.values():
        if family.recognises(checkpoint, name):
            return family
    raise _unknown_family(checkpoint.folder, "its tensors have other names")


def _unknown_family(folder: Path, cause: str) -> ValueError:
    return ValueError(
        f"{folder}: unknown model family ({cause}); if it is one of {', '.join(FAMILIES)}, "
        "say which with the `family` option"
    )


def _load_parts(
    checkpoint: Checkpoint,
    family: Family,
    device: torch.device,
    dtype: torch.dtype,
    backend: str,
    pool_images: bool,
) -> Parts:
    language, tower = (
        configs.transformer_config(checkpoint, family),
        configs.tower_config(checkpoint),
    )
    tiling, image_mode = (
        configs.tiling(checkpoint, tower, pool_images),
        configs.single_image_mode(checkpoint),
    )
    tokenizer = (
        Tokenizer(checkpoint.folder) if (checkpoint.folder / "tokenizer.json").exists() else None
    )
    token_ids = _token_ids(checkpoint, tokenizer, language.embedding_rows)
    transformer, vision = blank_modules(language, tower)
    checkpoint.check_tensors(
        dict(named_weights(transformer, vision, family.tensors)), UNUSED_PREFIXES
    )

    # Rows of padding past the tokenizer's end must take no part in the softmax.
    if (
        family.cut_head_to_tokenizer
        and tokenizer
        and token_ids[special_tokens.MASK] < tokenizer.size < language.vocab
    ):
        transformer, vision = blank_modules(replace(language, vocab=tokenizer.size), tower)
    allocate(transformer, vision, device, dtype)
    for name, weight in named_weights(transformer, vision, family.tensors):
        checkpoint.copy_into(name, weight)
    return Parts(
        family=family,
        transformer=transformer,
        vision=vision,
        tiling=tiling,
        tokenizer=tokenizer,
        token_ids=token_ids,
        backend=backend,
        prompt_limit=configs.prompt_limit(checkpoint),
        gen_length=checkpoint.integer("default_gen_length", 128),
        single_image_mode=image_mode,
    )


def _token_ids(
    checkpoint: Checkpoint, tokenizer: Tokenizer | None, embedding_rows: int
) -> dict[str, int]:
    """The tokenizer's ids; else, for the mask, the config's; else the released models'."""
    ids = dict(special_tokens.RELEASED_IDS)
    ids[special_tokens.MASK] = checkpoint.integer("mask_token_id", ids[special_tokens.MASK])
    for name in ids:
        if tokenizer and (found := tokenizer.token_id(name)) is not None:
            ids[name] = found
    if ids[special_tokens.MASK] >= embedding_rows:
        raise ValueError(
            f"{checkpoint.folder}: the mask id {ids[special_tokens.MASK]} is outside the "
            f"{embedding_rows} embeddings; add the model's tokenizer.json, or mask_token_id to "
            "config.json"
        )
    return ids
