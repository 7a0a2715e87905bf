"""LLaDA-V (GSAI-ML/LLaDA-V): a SigLIP tower and a Llama with no causal mask."""

import torch

from lown.layers.names import LanguageNames
from lown.models import llada, llava
from lown.models.family import ConfigKeys, Family
from lown.vision.sampling import FrameSampling
from lown.vision.siglip import TowerConfig

# For what must be sized with no checkpoint at hand.
RELEASED_TOWER = TowerConfig(
    num_layers=26,
    hidden_size=1152,
    num_heads=16,
    intermediate_size=4304,
    tile_size=384,
    patch_size=14,
)
LLADA_V = Family(
    name="llada-v",
    has_model_type=llada.has_model_type,
    recognises=lambda checkpoint, _: "model.embed_tokens.weight" in checkpoint.shapes,
    tensors=LanguageNames(
        embedding="model.embed_tokens",
        norm="model.norm",
        head="lm_head",
        layer="model.layers.{}",
        block={
            "attention_norm": ("input_layernorm",),
            "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            "output": ("self_attn.o_proj",),
            "ffn_norm": ("post_attention_layernorm",),
            "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
            "down": ("mlp.down_proj",),
        },
    ),
    config_keys=ConfigKeys(
        num_layers="num_hidden_layers",
        hidden_size="hidden_size",
        num_heads="num_attention_heads",
        num_kv_heads="num_key_value_heads",
        intermediate_size="intermediate_size",
    ),
    supported_config={
        "hidden_act": "silu",
        "attention_bias": False,
        "mlp_bias": False,
    },
    gpu_dtype=torch.float16,
    control_tokens=llada.RELEASED_IDS,
    mask_token=llada.MASK,
    chat=llada.CHAT,
    make_vision=llava.make_vision,
    unsupported_model_types=llada.UNSUPPORTED_MODEL_TYPES,
    refuse_lookalikes=llada.refuse_lookalikes,
    cut_head_to_tokenizer=True,
    banned=(llada.START_OF_TEXT, llada.END_OF_TEXT, llada.START_HEADER, llada.END_HEADER),
    stops=(llada.END_OF_TURN,),
    think_switch=" /{}",
    frame_sampling=FrameSampling(max_frames=32),
)
