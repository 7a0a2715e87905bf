"""A small model that can spell any text: the demo's layers, with random rows for each byte."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from support.byte_tokenizer import write_byte_tokenizer
from support.first_demo import FIRST_DEMO


def write_byte_model(folder):
    write_byte_tokenizer(folder)
    shutil.copy(FIRST_DEMO / "tokenizer_config.json", folder)  # for its short chat template
    vocab_size = Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab_size()
    config = json.loads((FIRST_DEMO / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": vocab_size}))

    tensors = load_file(FIRST_DEMO / "model.safetensors")
    generator = torch.Generator().manual_seed(0)
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        rows = torch.randn(vocab_size, config["hidden_size"], generator=generator) / 4
        tensors[name] = rows.to(tensors[name].dtype)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
