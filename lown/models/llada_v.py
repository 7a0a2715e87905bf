"""LLaDA-V (GSAI-ML/LLaDA-V): a SigLIP tower and a Llama with no causal mask."""

import torch

from lown.models.family import ConfigKeys, Family
from lown.models.tensor_names import LanguageNames
from lown.text import special_tokens as token
from lown.vision.sampling import FrameSampling

LLADA_V = Family(
    name="llada-v",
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
        layers="num_hidden_layers",
        width="hidden_size",
        heads="num_attention_heads",
        kv_heads="num_key_value_heads",
        ffn_width="intermediate_size",
    ),
    supported_config={
        "hidden_act": "silu",
        "rope_scaling": None,
        "attention_bias": False,
        "tie_word_embeddings": False,
    },
    gpu_dtype=torch.float16,
    cut_head_to_tokenizer=True,
    banned=(token.START_OF_TEXT, token.END_OF_TEXT, token.START_HEADER, token.END_HEADER),
    stops=(token.END_OF_TURN,),
    think_switch=" /{}",
    frame_sampling=FrameSampling(max_frames=32),
)
