"""Reading an option's value from text: a CSV cell, a flag, a model argument."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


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
    """Return the JSON list that the text spells, or else the text itself."""
    try:
        return json.loads(text) if text.startswith("[") else text
    except (ValueError, RecursionError):
        return text


TEXT = Reader(str, "text")
TEXT_OR_LIST = Reader(text_or_list, "text or a JSON list")
WHOLE_NUMBER = Reader(_whole_number, "a whole number")
NUMBER = Reader(float, "a number, with a point for decimals")
FLAG = Reader(read_flag, "true or false")
TOKEN_IDS = Reader(_token_ids, "token ids")
