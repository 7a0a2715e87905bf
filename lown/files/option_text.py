"""Reading a request's options from text: a CSV cell, a flag, a model argument."""

import json
import reprlib
from collections.abc import Callable
from typing import Any

from lown.errors import check_choice
from lown.request import FIELDS


def _integer(text: str) -> int:
    whole, _, fraction = text.partition(".")  # spreadsheets write 16 as 16.0
    if fraction.strip("0"):
        raise ValueError(text)
    return int(whole)


def read_flag(text: str) -> bool:
    return {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}[
        text.lower()
    ]


def _ids(text: str) -> list[int]:
    return [int(token) for token in text.strip("[]").replace(",", " ").split()]


def text_or_list(text: str) -> Any:
    """A JSON list if that is what the text spells, else the text."""
    try:
        return json.loads(text) if text.startswith("[") else text
    except (ValueError, RecursionError):
        return text


_WHOLE, _NUMBER, _FLAG = (
    (_integer, "a whole number"),
    (float, "a number, with a point for decimals"),
    (read_flag, "true or false"),
)
_READERS: dict[str, tuple[Callable[[str], Any], str]] = {
    **dict.fromkeys(
        ("gen_length", "steps", "block_length", "seed", "refresh_interval", "max_frames"), _WHOLE
    ),
    **dict.fromkeys(("temperature", "fps"), _NUMBER),
    **dict.fromkeys(("prefix_lm", "time_instruction"), _FLAG),
    **dict.fromkeys(("images", "video", "stop"), (text_or_list, "")),
    "draft": (_ids, "token ids"),
}

NUMERIC_OPTIONS = tuple(name for name, reader in _READERS.items() if reader in (_WHOLE, _NUMBER))


def read_option(name: str, text: str) -> Any:
    reader, expected = _READERS.get(check_choice("option", name, FIELDS), (str, ""))
    try:
        return reader(text)
    except (ValueError, KeyError):
        raise ValueError(f"{name} must be {expected}, not {reprlib.repr(text)}") from None
