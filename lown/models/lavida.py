"""LaViDa on LLaDA (jacklishufan/lavida-llada-v1.0-instruct): OLMo's names, and pooled tiles."""

from pathlib import Path

import torch

from lown.checkpoints.checkpoint import Checkpoint
from lown.models.family import ConfigKeys, Family
from lown.models.tensor_names import LanguageNames
from lown.text import special_tokens as token

_MUST_BE_OFF = (
    "alibi",
    "weight_tying",
    "include_bias",
    "include_qkv_bias",
    "attention_layer_norm",
    "input_emb_norm",
    "scale_logits",
)

LAVIDA = Family(
    name="lavida",
    recognises=lambda checkpoint, _: "model.transformer.wte.weight" in checkpoint.shapes,
    tensors=LanguageNames(
        embedding="model.transformer.wte",
        norm="model.transformer.ln_f",
        head="model.transformer.ff_out",
        layer="model.transformer.blocks.{}",
        block={
            "attention_norm": ("attn_norm",),
            "qkv": ("q_proj", "k_proj", "v_proj"),
            "output": ("attn_out",),
            "ffn_norm": ("ff_norm",),
            "gate_up": ("ff_proj", "up_proj"),
            "down": ("ff_out",),
        },
    ),
    config_keys=ConfigKeys(
        layers="n_layers",
        width="d_model",
        heads="n_heads",
        kv_heads="n_kv_heads",
        ffn_width="mlp_hidden_size",
    ),
    supported_config={
        "block_type": "llama",
        "activation_type": "silu",
        "layer_norm_type": "rms",
        "rope": True,
        **dict.fromkeys(_MUST_BE_OFF, False),
    },
    gpu_dtype=torch.bfloat16,
    rotate_in_float32=True,
    repeatable=token.END_OF_TEXT,
    text_ends_at=(token.END_OF_TURN, token.END_OF_TEXT),
    hidden_from_text=(token.END_OF_HOLE, token.HOLE_PADDING),
    pool_images=True,
)


def has_dream_tensors(checkpoint: Checkpoint) -> bool:
    """LaViDa-Dream shares LLaDA-V's tensor names, but has Qwen's biases and vocabulary."""
    vocab = checkpoint.shapes.get("model.embed_tokens.weight", ())[:1]
    return vocab > (150_000,) and "model.layers.0.self_attn.q_proj.bias" in checkpoint.shapes


def dream_refusal(folder: Path) -> ValueError:
    return ValueError(
        f"{folder}: LaViDa-Dream is not supported, since it shifts its logits and decodes by "
        "other rules; use the LLaDA-based jacklishufan/lavida-llada-v1.0-instruct"
    )
