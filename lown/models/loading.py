"""From a checkpoint's name to its family and its weights, with no remote code."""

import os
from dataclasses import replace
from pathlib import Path

import torch

from lown.checkpoints.checkpoint import Checkpoint, read_json_object
from lown.checkpoints.hub import find_folder
from lown.decoding.settings import MAX_GEN_LENGTH
from lown.errors import check_choice
from lown.layers.fused import checked_kernels
from lown.layers.transformer import Transformer, TransformerConfig
from lown.models.family import Family
from lown.models.lavida import LAVIDA
from lown.models.llada_v import LLADA_V
from lown.models.loaded import LoadedModel
from lown.models.vidlada import VIDLADA
from lown.text.tokenizer import Tokenizer

# The first that recognises a checkpoint takes it.
FAMILIES = {family.name: family for family in (LAVIDA, VIDLADA, LLADA_V)}
MAX_PROMPT_TOKENS = 2**17


def open_checkpoint(
    model: str | os.PathLike, revision: str | None, family_name: str | None
) -> tuple[Checkpoint, Family]:
    """Find or download a checkpoint, and tell its family unless that is given."""
    if family_name is None:  # the config alone can spare a download of gigabytes
        candidates = _families_by_model_type(find_folder(model, revision, config_only=True))
    else:
        candidates = [FAMILIES[check_choice("family", family_name, FAMILIES)]]
    checkpoint = Checkpoint(find_folder(model, revision))
    for family in candidates:
        if family_name is not None or family.recognises(checkpoint, checkpoint.name):
            if family.refuse_lookalikes:
                family.refuse_lookalikes(checkpoint)
            return checkpoint, family
    raise _unknown_family(checkpoint.folder, "its tensors have other names")


def _families_by_model_type(folder: Path) -> list[Family]:
    """Tensor names are not enough: causal models store the same tensors under the same names."""
    model_type = str(read_json_object(folder / "config.json").get("model_type") or "").lower()
    candidates = [family for family in FAMILIES.values() if family.has_model_type(model_type)]
    if candidates:
        return candidates
    for family in FAMILIES.values():
        for word, reason in family.unsupported_model_types.items():
            if word in model_type:
                raise ValueError(f"{folder}: {reason}")
    raise _unknown_family(folder, f"its model_type is {model_type!r}")


def _unknown_family(folder: Path, cause: str) -> ValueError:
    return ValueError(
        f"{folder}: unknown model family ({cause}); if it is one of {', '.join(FAMILIES)}, "
        "say which with the `family` option"
    )


def load_weights(
    checkpoint: Checkpoint,
    family: Family,
    device: torch.device,
    dtype: torch.dtype,
    backend: str,
    pool_images: bool | None,
    image_tokenizer: str | os.PathLike | None = None,
) -> LoadedModel:
    """Check every tensor's name and shape, and only then read them, a layer at a time."""
    if image_tokenizer is not None:
        raise ValueError(
            f"image_tokenizer does not apply to {family.name}, which has a vision tower"
        )
    if pool_images is None:
        is_unpooled = bool(family.unpooled_release and family.unpooled_release in checkpoint.name)
        pool_images = family.pool_images and not is_unpooled
    prompt_limit = min(checkpoint.integer("tokenizer_model_max_length", 16384), MAX_PROMPT_TOKENS)
    gen_length = checkpoint.integer("default_gen_length", 128)
    config = _transformer_config(checkpoint, family, prompt_limit)
    vision = family.make_vision(checkpoint, config.width, pool_images)
    tokenizer = None
    if (checkpoint.folder / "tokenizer.json").exists():
        tokenizer = Tokenizer(checkpoint.folder, family.control_tokens, family.chat)
    token_ids = _token_ids(checkpoint, family, tokenizer, config.embedding_rows)
    transformer = Transformer.blank(config)
    wanted = dict([*transformer.stored_tensors(family.tensors), *vision.stored_tensors()])
    checkpoint.check_tensors(wanted, vision.unused_prefixes)

    # Rows of padding past the tokenizer's end must take no part in the softmax.
    mask_id = token_ids[family.mask_token]
    if family.cut_head_to_tokenizer and tokenizer and mask_id < tokenizer.size < config.vocab:
        transformer = Transformer.blank(replace(config, vocab=tokenizer.size))
    transformer.kernels = checked_kernels(backend, device, dtype, config.layer_sizes)
    transformer.load(checkpoint, family.tensors, device, dtype)
    vision.load(checkpoint, device, dtype)
    return LoadedModel(
        family=family,
        transformer=transformer,
        vision=vision,
        tokenizer=tokenizer,
        token_ids=token_ids,
        backend=backend,
        prompt_limit=prompt_limit,
        gen_length=gen_length,
    )


def _transformer_config(
    checkpoint: Checkpoint, family: Family, prompt_limit: int
) -> TransformerConfig:
    """The sizes come from the tensors where those tell, and else from config.json."""
    checkpoint.require(family.supported_config)
    keys = family.config_keys
    names = family.tensors
    layers = checkpoint.integer(keys.layers)
    width = checkpoint.integer(keys.width)
    heads = checkpoint.integer(keys.heads)
    kv_heads = checkpoint.integer(keys.kv_heads, heads)
    if width % (2 * heads) or heads % kv_heads:
        raise ValueError(
            f"{checkpoint.config_path}: {heads} heads and {kv_heads} key-value heads do not fit a "
            f"width of {width}"
        )
    # The last layer must be stored, so that a wild count is refused before any layer is built.
    checkpoint.shape(f"{names.in_block(layers - 1, 'ffn_norm')[0]}.weight", 1)
    rope = checkpoint.config.get("rope_parameters") or {}  # where transformers 5 saves it
    if not isinstance(rope, dict) or rope.get("rope_type", "default") != "default":
        raise ValueError(
            f"{checkpoint.config_path}: rope_parameters asks for scaled positions, which are not "
            "supported"
        )
    return TransformerConfig(
        layers=layers,
        width=width,
        heads=heads,
        kv_heads=kv_heads,
        ffn_width=checkpoint.integer(keys.ffn_width),
        vocab=checkpoint.shape(f"{names.head}.weight", 2)[0],
        embedding_rows=checkpoint.shape(f"{names.embedding}.weight", 2)[0],
        rope_theta=checkpoint.number("rope_theta", rope.get("rope_theta")),
        norm_eps=checkpoint.number("rms_norm_eps"),
        max_positions=prompt_limit + MAX_GEN_LENGTH,
        rotate_in_float32=family.rotate_in_float32,
        qkv_bias=family.qkv_bias,
    )


def _token_ids(
    checkpoint: Checkpoint, family: Family, tokenizer: Tokenizer | None, embedding_rows: int
) -> dict[str, int]:
    """The tokenizer's ids; else, for the mask, the config's; else the released models'."""
    ids = dict(family.control_tokens)
    mask = family.mask_token
    if checkpoint.config.get("mask_token_id") is not None:
        ids[mask] = checkpoint.integer("mask_token_id")
    for name in ids:
        if tokenizer and (found := tokenizer.token_id(name)) is not None:
            ids[name] = found
    if ids[mask] >= embedding_rows:
        raise ValueError(
            f"{checkpoint.folder}: the mask id {ids[mask]} is outside the {embedding_rows} "
            "embeddings; add the model's tokenizer.json, or mask_token_id to config.json"
        )
    return ids
