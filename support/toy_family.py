"""A family that is no clone of LLaDA: q/k/v biases, shifted logits, and its own tokens and tower.

Nothing outside this file knows of it.
"""

import json
from dataclasses import dataclass

import numpy as np
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from lown.layers.names import LanguageNames
from lown.models.family import ConfigKeys, Family
from lown.text.chat import ChatFormat
from lown.vision.encoder import EncodedVisual, VisionEncoder, Visual

CONTROLS = {"[hole]": 0, "[me]": 1, "[you]": 2, "[over]": 3}
WIDTH, HEADS, KV_HEADS, FFN_WIDTH, LAYERS, VOCAB = 64, 4, 2, 48, 2, 60
SIDE = 3


@dataclass(frozen=True)
class PixelLayout:
    tokens: int = SIDE**2

    def is_patch(self):
        return np.ones(self.tokens, bool)


class PixelEncoder(VisionEncoder):
    """A token for each pixel of a thumbnail."""

    def __init__(self, hidden_size):
        super().__init__()
        self.colours = torch.nn.Parameter(torch.empty(3, hidden_size, device="meta"))

    def stored_tensors(self):
        yield "eye", self.colours.data

    def size_images(self, images, options):
        return [Visual(PixelLayout(), lambda i=i: [i.read().resize((SIDE, SIDE))]) for i in images]

    def encode(self, visual, tiles, sensitivity=None):
        pixels = torch.from_numpy(np.array(tiles[0])).flatten(0, 1).to(self.colours) / 64 - 2
        return EncodedVisual(pixels @ self.colours, None, 0)


TOY = Family(
    name="toy",
    has_model_type=lambda model_type: model_type == "toy",
    recognises=lambda checkpoint, _: "eye" in checkpoint.shapes,
    tensors=LanguageNames(
        embedding="words",
        norm="last_norm",
        head="guess",
        layer="floor{}",
        block={
            "attention_norm": ("norm1",),
            "qkv": ("q", "k", "v"),
            "output": ("o",),
            "ffn_norm": ("norm2",),
            "gate_up": ("gate", "up"),
            "down": ("down",),
        },
    ),
    config_keys=ConfigKeys("floors", "width", "heads", "kv_heads", "ffn_width"),
    supported_config={},
    gpu_dtype=torch.bfloat16,
    control_tokens=CONTROLS,
    mask_token="[hole]",
    chat=ChatFormat(
        template="{% for turn in messages %}[me]{{ turn['content'] }}[over]{% endfor %}[you]",
        system_message=None,
        between_visuals="",
        after_visuals="",
    ),
    make_vision=lambda checkpoint, hidden_size, pool_images: PixelEncoder(hidden_size),
    qkv_bias=True,
    logit_shift=1,
    banned=("[me]", "[you]"),
    stops=("[over]",),
)


def write_checkpoint(folder):
    """Random weights. Returns them too."""
    kv_size = WIDTH // HEADS * KV_HEADS
    shapes = {
        "eye": (3, WIDTH),
        "words.weight": (VOCAB, WIDTH),
        "last_norm.weight": (WIDTH,),
        "guess.weight": (VOCAB, WIDTH),
    }
    outputs = {"q": WIDTH, "k": kv_size, "v": kv_size, "o": WIDTH}
    for floor in (f"floor{index}" for index in range(LAYERS)):
        shapes |= {f"{floor}.{name}.weight": (rows, WIDTH) for name, rows in outputs.items()}
        shapes |= {f"{floor}.{name}.bias": (outputs[name],) for name in "qkv"}
        shapes |= {f"{floor}.{name}.weight": (WIDTH,) for name in ("norm1", "norm2")}
        shapes |= {f"{floor}.{name}.weight": (FFN_WIDTH, WIDTH) for name in ("gate", "up")}
        shapes[f"{floor}.down.weight"] = (WIDTH, FFN_WIDTH)
    generator = torch.Generator().manual_seed(0)
    tensors = {
        name: ("norm" in name) + 0.25 * torch.randn(shape, generator=generator)
        for name, shape in shapes.items()
    }
    save_file(tensors, folder / "model.safetensors")

    sizes = {"floors": LAYERS, "width": WIDTH, "heads": HEADS, "kv_heads": KV_HEADS}
    config = {"model_type": "toy", **sizes, "ffn_width": FFN_WIDTH, "default_gen_length": 12}
    config |= {"rope_theta": 100.0, "rms_norm_eps": 1e-5}
    (folder / "config.json").write_text(json.dumps(config))
    words = {f"w{index}": index for index in range(len(CONTROLS), VOCAB)}
    tokenizer = Tokenizer(models.WordLevel(CONTROLS | words, unk_token="w4"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(list(CONTROLS))
    tokenizer.save(str(folder / "tokenizer.json"))
    return tensors
