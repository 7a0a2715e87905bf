"""Reading an option's value from text: a CSV cell, a flag, a model argument."""

import ast
import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

_QUOTED = "|".join(rf"{quote}[^{quote}\\]*(?:\\.[^{quote}\\]*)*{quote}" for quote in "'\"")
# pandas writes a list as ['a', 'b'], and an array as ['a' 'b'].
_QUOTED_LIST = re.compile(rf"\[\s*(?:{_QUOTED})(?:[,\s]+(?:{_QUOTED}))*\s*\]")


@dataclass(frozen=True)
class Reader:
    """Reads one kind of value. `read` raises ValueError or KeyError for any other text."""

    read: Callable[[str], Any]
    expected: str  # that kind, in words, for an error


def _whole_number(text: str) -> int:
    whole, _, fraction = text.partition(".")  # spreadsheets write 16 as 16.0
    if fraction.strip("0"):
        raise ValueError(text)
    return int(whole)


def read_flag(text: str) -> bool:
    spellings = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
    return spellings[text.lower()]


def _token_ids(text: str) -> list[int]:
    return [int(token) for token in text.strip("[]").replace(",", " ").split()]


def text_or_list(text: str) -> Any:
    """Return the list that the text spells, in JSON or as pandas does, or else the text itself."""
    if not text.startswith("["):
        return text
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    if _QUOTED_LIST.fullmatch(text):
        with suppress(ValueError, SyntaxError):
            # Item by item, since Python would join two that have no comma between them.
            return [ast.literal_eval(item) for item in re.findall(_QUOTED, text)]
    return text


def _list(text: str) -> list[Any]:
    listed = text_or_list(text)
    if not isinstance(listed, list):
        raise ValueError(text)
    return listed


TEXT = Reader(str, "text")
TEXT_OR_LIST = Reader(text_or_list, "text or a JSON list")
LIST = Reader(_list, 'a JSON list, such as ["yes", "no"]')
WHOLE_NUMBER = Reader(_whole_number, "a whole number")
NUMBER = Reader(float, "a number, with a point for decimals")
FLAG = Reader(read_flag, "true or false")
TOKEN_IDS = Reader(_token_ids, "token ids")
