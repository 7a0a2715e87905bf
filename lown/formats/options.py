"""The options `json_schema`, `regex` and `one_of`, as far as they can be checked with no model."""

import functools
import json
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from lown.errors import install_advice, one_line
from lown.formats.regexes import translate_regex
from lown.formats.schemas import Schema, reduce_schema, top_level_fields

FORMAT_OPTIONS = ("json_schema", "regex", "one_of")
MAX_CHARACTERS = 2**16  # in a schema, or in all the texts of `one_of`


@dataclass(frozen=True)
class Format:
    """What an answer's text must be."""

    option: str  # one of `FORMAT_OPTIONS`
    value: Any  # as that option's check returns it


def format_of(options: Mapping[str, Any]) -> Format | None:
    """Return the format among a request's checked options, unless another may contradict it."""
    given = [name for name in FORMAT_OPTIONS if options[name] is not None]
    if not given:
        return None
    if len(given) > 1:
        raise ValueError(f"an answer has one format, but {' and '.join(given)} are given")
    (option,) = given
    for name in ("suffix", "draft"):
        if options[name]:
            raise ValueError(f"{option} cannot be used with a {name}, which may contradict it")
    if option != "one_of" and find_spec("outlines_core") is None:
        raise ValueError(f"{option} needs outlines-core: {install_advice('structured')}")
    return Format(option, options[option])


def check_json_schema(name: str, schema: object) -> str:
    """Return a schema that can be enforced, as `schema_text` spells it."""
    text = schema_text(schema)
    reduced_schema(text)
    return text


def check_regex(name: str, regex: Any) -> str:
    translate_regex(name, regex)
    return regex


def check_one_of(name: str, texts: Any) -> tuple[str, ...]:
    is_list = isinstance(texts, (list, tuple)) and len(texts) > 0
    if not is_list or not all(isinstance(text, str) and text for text in texts):
        raise ValueError(
            f"{name} must be a list of texts, none of them empty, not {reprlib.repr(texts)}"
        )
    _check_text(name, "".join(texts))
    return tuple(texts)


def schema_text(schema: Any) -> str:
    """Return a dict, JSON text or a pydantic class as JSON text, with its keys in their order."""
    try:
        if isinstance(schema, str):
            schema = json.loads(schema)
        elif isinstance(schema, type) and hasattr(schema, "model_json_schema"):
            schema = schema.model_json_schema()
        if isinstance(schema, Mapping):
            text = json.dumps(dict(schema), ensure_ascii=False, allow_nan=False)
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"json_schema is not valid JSON: {one_line(error)}") from None
    if not isinstance(schema, Mapping):
        raise ValueError(
            "json_schema must be a dict, a JSON object as text, or a pydantic class, not "
            f"{reprlib.repr(schema)}"
        )
    _check_text("json_schema", text)
    return text


def field_names(schema: object) -> list[str]:
    """Return the names of the top-level properties of a `json_schema`, in the schema's order."""
    return top_level_fields(reduced_schema(schema_text(schema)))


@functools.lru_cache(maxsize=16)  # every request of a folder brings the same schema
def reduced_schema(text: str) -> Schema:
    return reduce_schema(json.loads(text))


def _check_text(name: str, text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"{name} has {len(text)} characters, over the limit of {MAX_CHARACTERS}")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{name} is not valid Unicode: use UTF-8") from None
