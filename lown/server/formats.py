"""An answer's format, from OpenAI's and vLLM's words for it to an option of `lown.Request`."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lown.errors import notify
from lown.formats.options import FORMAT_OPTIONS
from lown.request import OPTIONS
from lown.server.errors import ApiError
from lown.server.schema import Body
from lown.text.messages import is_empty

_ANY_OBJECT = {"type": "object"}
_OPTION_OF_VLLM_KEY = {"json": "json_schema", "regex": "regex", "choice": "one_of"}


@dataclass(frozen=True)
class AskedFormat:
    """A client's format, with the field of the body that gave it."""

    field: str
    option: str  # one of `FORMAT_OPTIONS`
    value: Any

    def refusal(self, problem: object) -> ApiError:
        subject = "" if self.field == self.option else f"{self.field}: "
        return ApiError(400, f"{subject}{problem}", self.field)


def read_format(body: Body) -> AskedFormat | None:
    """Return the one format that a body asks for, if it passes the checks that need no model."""
    options = body.options()
    asked = [AskedFormat(name, name, options[name]) for name in FORMAT_OPTIONS if name in options]
    asked += _openai_format("response_format", body.response_format)
    asked += _openai_format("text.format", body.text_format)
    asked += _vllm_formats(body.structured_outputs or {})
    if not asked:
        return None
    first, *others = asked
    if others:
        problem = f"an answer has one format, but {first.field} and {others[0].field} are given"
        raise ApiError(400, problem, others[0].field)
    try:
        OPTIONS[first.option].check(first.option, first.value)
    except ValueError as error:
        raise first.refusal(error) from None
    return first


def _openai_format(field: str, given: Any) -> list[AskedFormat]:
    if is_empty(given) or given == {"type": "text"}:
        return []
    if not isinstance(given, dict):
        raise ApiError(400, f"{field} must be an object", field)
    kind = given.get("type")
    if given == {"type": "json_object"}:
        return [AskedFormat(field, "json_schema", _ANY_OBJECT)]
    if kind in ("text", "json_object"):
        raise ApiError(400, f"{field} of the type {kind!r} takes no other key", field)
    if kind != "json_schema":
        kinds = "'json_schema', 'json_object' or 'text'"
        raise ApiError(400, f"{field}.type must be {kinds}, not {reprlib.repr(kind)}", field)

    # The Chat Completions API nests what the Responses API has beside the type.
    is_nested = field == "response_format"
    named = given.get("json_schema") if is_nested else given
    place = f"{field}.json_schema" if is_nested else field
    if not isinstance(named, dict) or not isinstance(named.get("schema"), dict):
        raise ApiError(400, f"{place} must have a JSON schema under the key 'schema'", field)
    if named.get("description"):
        notify(f"{place}.description is ignored: the model reads only the prompt")
    return [AskedFormat(field, "json_schema", named["schema"])]


def _vllm_formats(given: Mapping[str, Any]) -> list[AskedFormat]:
    asked = []
    for key, value in given.items():
        field = f"structured_outputs.{key[:100]}"
        if value is None:
            continue
        if key in _OPTION_OF_VLLM_KEY:
            asked.append(AskedFormat(field, _OPTION_OF_VLLM_KEY[key], value))
        elif key == "json_object" and value is True:
            asked.append(AskedFormat(field, "json_schema", _ANY_OBJECT))
        elif value is not False and not is_empty(value):
            problem = f"lown does not support {field}: give json, json_object, regex or choice"
            raise ApiError(400, problem, field, "unsupported_parameter")
    return asked
