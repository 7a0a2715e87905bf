"""A byte-level tokenizer with LLaDA's control tokens, configured as the released one is."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from lown.models import dream_vl
from lown.models.llada import CHAT, RELEASED_IDS
from lown.text.tokenizer import Tokenizer as LoadedTokenizer


def write_byte_tokenizer(folder, size=None, words=None, pieces=()):
    """With `size`, the control tokens have their released ids. It has no chat template.

    Every other id below `size` is a word. Given `words`, only those ids are, which is far quicker.
    `pieces` are further tokens, which typed text never becomes.
    """
    names = dict(enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ", *pieces]))
    if size:
        word_ids = range(len(names), size) if words is None else [*words, size - 1]
        names |= {index: f"Ġw{index}" for index in word_ids}
        names |= {index: name for name, index in RELEASED_IDS.items()}
    tokenizer = Tokenizer(models.BPE({name: i for i, name in names.items()}, [("Ċ", "Ċ")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(RELEASED_IDS))
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "trust_remote_code": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def load_byte_tokenizer(folder, pieces=()):
    return LoadedTokenizer(write_byte_tokenizer(folder, pieces=pieces), RELEASED_IDS, CHAT)


def write_bare_vocabulary(folder, added=None, size=0):
    """vocab.json and merges.txt, padded to `size` tokens, and Dream-VL's control tokens.

    As in the release, the end of a turn is not flagged as special.
    """
    merges = ("Ġ a", "1 2", "Ċ Ċ", "s e")
    names = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(m.replace(" ", "") for m in merges)]
    names += [f"Ġw{index}" for index in range(len(names), size)]
    added = dream_vl.RELEASED_IDS | (added or {})
    listed = {
        index: {"content": name, "special": name != dream_vl.END_OF_TURN}
        for name, index in added.items()
    }
    files = {
        "vocab.json": json.dumps({name: index for index, name in enumerate(names)}),
        "merges.txt": "\n".join(["#version: 0.2", *merges, ""]),
        "added_tokens.json": json.dumps(added),
        "tokenizer_config.json": json.dumps(
            {"tokenizer_class": "DreamTokenizer", "added_tokens_decoder": listed}
        ),
    }
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")
    return folder
