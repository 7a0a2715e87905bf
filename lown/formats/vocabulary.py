"""A tokenizer's vocabulary as the bytes that each token adds to an answer's text."""

import functools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tokenizers

# Byte-level BPE spells a printable byte as itself, and the others as the characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(256 + index): byte for index, byte in enumerate(_UNPRINTABLE)}
_NO_BYTE = 256
_FALLBACK_BYTE = re.compile("<0x([0-9A-Fa-f]{2})>")
# The steps of a SentencePiece decoder, such as Llama 2's.
_REPLACE = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
_FALLBACK = {"type": "ByteFallback"}
_FUSE = {"type": "Fuse"}
_STRIP = {"type": "Strip", "content": " ", "start": 1, "stop": 0}


@dataclass(frozen=True)
class ModelTokens:
    """What a compiled format depends on in a model. Tokenizers compare by identity."""

    tokenizer: tokenizers.Tokenizer  # an answer's text is what its `decode` gives
    vocab_size: int  # the width of the logits
    end_tokens: tuple[int, ...]
    banned: tuple[int, ...]  # in no answer's text, like the tokenizer's special tokens
    id_limit: int | None = None  # nor are the ids from this one up


class Spellings:
    """Some tokens' bytes, laid end to end."""

    def __init__(self, pieces: Sequence[bytes]) -> None:
        lengths = np.array([len(piece) for piece in pieces], np.int64)
        self.data = np.frombuffer(b"".join(pieces), np.uint8)
        self.stops = lengths.cumsum()
        self.starts = self.stops - lengths
        first_bytes = np.full(len(pieces), _NO_BYTE)
        first_bytes[lengths > 0] = self.data[self.starts[lengths > 0]]
        self._by_first_byte = [np.flatnonzero(first_bytes == byte) for byte in range(_NO_BYTE + 1)]

    def starting_with(self, is_allowed: np.ndarray) -> np.ndarray:
        """Return the places of the tokens that are empty, or start with an allowed byte."""
        allowed = [*np.flatnonzero(is_allowed), _NO_BYTE]
        return np.concatenate([self._by_first_byte[byte] for byte in allowed])


@dataclass(frozen=True)
class Vocabulary:
    """The tokens that an answer in a format may hold. Many decoders drop a leading space."""

    ids: np.ndarray
    as_first: Spellings
    as_later: Spellings


@functools.lru_cache(maxsize=4)
def read_vocabulary(tokens: ModelTokens) -> Vocabulary:
    tokenizer = tokens.tokenizer
    added = tokenizer.get_added_tokens_decoder()
    left_out = {*tokens.banned, *tokens.end_tokens, *(i for i in added if added[i].special)}
    unknown = getattr(tokenizer.model, "unk_token", None)
    ids, names = [], []
    for index in range(min(tokens.vocab_size, tokens.id_limit or tokens.vocab_size)):
        name = tokenizer.id_to_token(index)
        if name and name != unknown and index not in left_out:
            ids.append(index)
            names.append(name)
    first, later = _spell(tokenizer.decoder, names)
    return Vocabulary(np.array(ids, np.int32), Spellings(first), Spellings(later))


def _spell(decoder: Any, names: list[str]) -> tuple[list[bytes], list[bytes]]:
    """Return each token's bytes at the start of a text, and after another token."""
    steps = []
    if decoder is not None:
        description = json.loads(decoder.__getstate__())
        steps = description.get("decoders", [description])
    kinds = [step["type"] for step in steps]
    if kinds == ["ByteLevel"]:
        pieces = [_byte_level(name) for name in names]
        return pieces, pieces

    strips = steps[-1:] == [_STRIP]
    if (steps[:-1] if strips else steps) in ([_REPLACE, _FUSE], [_REPLACE, _FALLBACK, _FUSE]):
        pieces = [_sentencepiece(name, _FALLBACK in steps) for name in names]
        return [piece.removeprefix(b" ") for piece in pieces] if strips else pieces, pieces

    # Under these, a token's text is whole characters, and depends only on whether it is the first.
    if decoder is None or kinds in (["Metaspace"], ["WordPiece"]):
        decode = " ".join if decoder is None else decoder.decode
        first = [decode([name]).encode() for name in names]
        return first, [decode(["a", name]).encode().removeprefix(b"a") for name in names]
    raise ValueError(
        f"no format can be enforced with this tokenizer, whose decoder is [{', '.join(kinds)}]: it "
        "must be ByteLevel, Metaspace, WordPiece, or a sequence like Llama 2's"
    )


def _byte_level(name: str) -> bytes:
    try:
        return bytes(map(_BYTE_OF.__getitem__, name))
    except KeyError:  # an added token is spelled as plain text
        return name.encode()


def _sentencepiece(name: str, has_fallback: bool) -> bytes:
    if has_fallback and (byte := _FALLBACK_BYTE.fullmatch(name)):
        return bytes.fromhex(byte[1])
    return name.replace("▁", " ").encode()
