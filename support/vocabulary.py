"""The demo model with other spellings for its words, so that it writes awkward text."""

import json

import lown

BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}


def respelled(folder, spellings, decoder=None):
    path = folder / "tokenizer.json"
    description = json.loads(path.read_text())
    vocabulary = description["model"]["vocab"]
    for word, spelling in spellings.items():
        vocabulary[spelling] = vocabulary.pop(word)
    description["decoder"] = decoder or description["decoder"]
    path.write_text(json.dumps(description))
    return lown.load(folder, "cpu")
