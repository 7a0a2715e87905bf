"""LaViDa on LLaDA (jacklishufan/lavida-llada-v1.0-instruct): OLMo's names, and pooled tiles."""

import torch

from lown.layers.names import LanguageNames
from lown.models import llada, llava
from lown.models.family import ConfigKeys, Family

_MUST_BE_OFF = (
    "alibi",
    "bias_for_layer_norm",
    "include_bias",
    "include_qkv_bias",
    "attention_layer_norm",
    "input_emb_norm",
    "scale_logits",
)

LAVIDA = Family(
    name="lavida",
    has_model_type=llada.has_model_type,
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
        num_layers="n_layers",
        hidden_size="d_model",
        num_heads="n_heads",
        num_kv_heads="n_kv_heads",
        intermediate_size="mlp_hidden_size",
    ),
    supported_config={
        "block_type": "llama",
        "activation_type": "silu",
        "layer_norm_type": "rms",
        "rope": True,
        "layer_norm_with_affine": True,
        "block_group_size": 1,
        **dict.fromkeys(_MUST_BE_OFF, False),
    },
    gpu_dtype=torch.bfloat16,
    control_tokens=llada.RELEASED_IDS,
    mask_token=llada.MASK,
    chat=llada.CHAT,
    make_vision=llava.make_vision,
    refuse_lookalikes=llada.refuse_lookalikes,
    rotate_in_float32=True,
    rotate_in_float32_key="rope_full_precision",
    tied_head_key="weight_tying",
    repeatable=llada.END_OF_TEXT,
    text_ends_at=(llada.END_OF_TURN, llada.END_OF_TEXT),
    hidden_from_text=(llada.END_OF_HOLE, llada.HOLE_PADDING),
    pool_images=True,
    unpooled_release="lowres",
)
