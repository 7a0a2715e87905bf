"""The demo model's tokenizer and sizes, and its files in LLaDA-V's format."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from lown.demo import questions
from lown.layers.transformer import Transformer
from lown.models import llada
from lown.models.llada_v import LLADA_V
from lown.vision.siglip import TOWER, SiglipEncoder

GEN_LENGTH = 48
MAX_PROMPT_TOKENS = 16384
# The model never writes these unless a schema other than its own asks for them.
_OTHER_JSON_MARKS = '{}[]":,'
SPECIAL_TOKENS = llada.CHAT_TOKENS
# LLaDA-V's template, less the system message, which would be most of this model's text.
DEMO_TEMPLATE = llada.CHAT.template.replace(
    "in messages", "in messages if turn['role'] != 'system'"
)


def make_tokenizer() -> Tokenizer:
    """Return a tokenizer with one token for each word of the demo. Others become `<unk>`.

    A token holds the space before it, so that JSON comes back as it was written.
    """
    # Case is ignored, except in the letter of a choice.
    capitals = [
        normalizers.Replace(Regex(rf"\b{letter.lower()}(?=\.|$)"), letter) for letter in "ABCD"
    ]
    spaces = [normalizers.Replace(Regex(r"\s+"), "▁"), normalizers.Prepend("▁")]
    normalizer = normalizers.Sequence(
        [normalizers.Strip(), normalizers.Lowercase(), *capitals, *spaces]
    )
    splitter = pre_tokenizers.Split(Regex(r"▁?\w+|▁?[^\w▁]+"), "isolated")

    words = set(_OTHER_JSON_MARKS)
    for text in [*questions.sample_texts(), "user assistant"]:
        words.update(word for word, _ in splitter.pre_tokenize_str(normalizer.normalize_str(text)))
    vocabulary = {token: i for i, token in enumerate([*SPECIAL_TOKENS, "<unk>", *sorted(words)])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = splitter
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
    return tokenizer


def save(
    folder: Path, transformer: Transformer, vision: SiglipEncoder, tokenizer: Tokenizer
) -> None:
    """Write the model as a checkpoint in LLaDA-V's format."""
    language = transformer.config
    tower = vision.config
    tensors = dict([*transformer.stored_tensors(LLADA_V.tensors), *vision.stored_tensors()])
    tensors[TOWER + "post_layernorm.weight"] = torch.ones(tower.hidden_size)
    tensors[TOWER + "post_layernorm.bias"] = torch.zeros(tower.hidden_size)
    config = {
        "architectures": ["LlavaLLaDAModelLM"],
        "model_type": "llada",
        "vocab_size": language.vocab_size,
        "hidden_size": language.hidden_size,
        "intermediate_size": language.intermediate_size,
        "num_hidden_layers": language.num_layers,
        "num_attention_heads": language.num_heads,
        "num_key_value_heads": language.num_kv_heads,
        "rope_theta": language.rope_theta,
        "rms_norm_eps": language.norm_eps,
        "tokenizer_model_max_length": MAX_PROMPT_TOKENS,
        "image_aspect_ratio": "pad",
        "image_grid_pinpoints": [
            [tower.tile_size * w, tower.tile_size * h] for w in (1, 2) for h in (1, 2)
        ],
        "mm_hidden_size": tower.hidden_size,
        "mm_projector_type": "mlp2x_gelu",
        "vision_config": {
            "hidden_size": tower.hidden_size,
            "intermediate_size": tower.intermediate_size,
            "num_hidden_layers": tower.num_layers + 1,  # the format counts a layer that it drops
            "num_attention_heads": tower.num_heads,
            "image_size": tower.tile_size,
            "patch_size": tower.patch_size,
        },
        "default_gen_length": GEN_LENGTH,
    }
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": llada.START_OF_TEXT,
        "eos_token": llada.END_OF_TEXT,
        "chat_template": DEMO_TEMPLATE,
    }
    folder.mkdir(parents=True, exist_ok=True)
    stored = {name: tensor.to(torch.bfloat16) for name, tensor in tensors.items()}
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    tokenizer.save(str(folder / "tokenizer.json"))
    for name, content in (("config.json", config), ("tokenizer_config.json", tokenizer_config)):
        (folder / name).write_text(json.dumps(content, indent=1) + "\n")
