"""Checking a JSON schema, and reducing it to the few forms that outlines-core gets right.

outlines-core reads one keyword of a schema and silently drops the others. It also joins the parts
of an `allOf` end to end, lets a `oneOf` match twice, writes keys unescaped, rounds long numbers,
allows February 31, and gives an empty schema a regex that spills over its neighbours. So it never
sees a user's schema. Each keyword here is either carried into the reduced schema or refused.
"""

import json
import reprlib
from typing import Any
from urllib.parse import unquote

from lown.errors import check_integer
from lown.formats.regexes import translate_regex

Schema = dict[str, Any]

FREE_DEPTH = 2  # how deep objects and arrays nest in a value that no schema describes
MAX_DEPTH = 32
MAX_SUBSCHEMAS = 2000  # with each reference written out
MAX_EXPANDED_CHARACTERS = 2**20  # with each reference and each pattern written out
MAX_COUNT = 256  # for a length, or a number of items. Each one counted takes states of its own
_MAX_DIGITS = 15  # outlines-core copies a number of this many exactly
_ANNOTATIONS = {
    *("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"),
    *("$comment", "$schema", "$defs", "definitions"),
}
_KEYWORDS_OF_TYPE = {
    "object": ("properties", "required", "additionalProperties"),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": (),
    "integer": (),
    "boolean": (),
    "null": (),
}
_TYPE_OF_KEYWORD = {word: name for name, words in _KEYWORDS_OF_TYPE.items() for word in words}
_KEYWORDS = {"$ref", "allOf", "anyOf", "enum", "const", "type", *_TYPE_OF_KEYWORD}
_TYPES_OF_VALUE = {
    str: {"string"},
    int: {"integer", "number"},
    float: {"number"},
    bool: {"boolean"},
    type(None): {"null"},
}
_BOUNDS_ADVICE = ": leave it out and check the answer yourself, or list the values in an enum"
_ADVICE = {
    "oneOf": ": use anyOf",
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), _BOUNDS_ADVICE),
}

_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_LEAP_YEAR = "[1-9][0-9](0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00"
_DATE = f"([1-9][0-9]{{3}}-({_DAY})|({_LEAP_YEAR})-02-29)"
_HOUR_AND_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR_AND_MINUTE}:[0-5][0-9](\.[0-9]{{1,6}})?(Z|[+-]{_HOUR_AND_MINUTE})"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
}


def reduce_schema(schema: Schema) -> Schema:
    """Return a schema for outlines-core, all of whose values are valid under this one."""
    return _Reducer(schema).reduce({k: v for k, v in schema.items() if k != "$id"}, "#")


def top_level_fields(reduced: Schema) -> list[str]:
    """Return the names of the properties that a reduced schema's value may have, in order."""
    names = [json.loads(f'"{name}"') for name in reduced.get("properties", {})]
    for alternative in reduced.get("anyOf", ()):
        names += top_level_fields(alternative)
    return list(dict.fromkeys(names))


class _Reducer:
    """Walks one schema. A `place` is a JSON pointer, for messages."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._open_places: list[str] = []
        self._num_subschemas = 0
        self._num_characters = 0

    def reduce(self, schema: object, place: str) -> Schema:
        if place in self._open_places:
            raise _refusal(place, "it refers to itself, and a recursive schema has no automaton")
        if len(self._open_places) == MAX_DEPTH:
            raise _refusal(place, f"it is nested more than {MAX_DEPTH} deep")
        self._num_subschemas += 1
        if self._num_subschemas > MAX_SUBSCHEMAS:
            raise ValueError(f"json_schema has more than {MAX_SUBSCHEMAS} subschemas")
        self._open_places.append(place)
        reduced = self._reduce_keywords(_keywords(schema, place), place)
        self._open_places.pop()
        return reduced

    def _reduce_keywords(self, schema: Schema, place: str) -> Schema:
        if not schema:
            return _any_value(FREE_DEPTH)
        if "$ref" in schema:
            _refuse_beside(schema, "$ref", place)
            return self.reduce(*self._resolve(schema["$ref"], place))
        for keyword in ("anyOf", "allOf"):
            if keyword in schema:
                _refuse_beside(schema, keyword, place)
                parts = self._reduce_each(schema, keyword, place)
                if keyword == "allOf" and len(parts) > 1:
                    raise _refusal(place, "'allOf' cannot be enforced with more than one schema")
                return {"anyOf": parts}
        if "enum" in schema or "const" in schema:
            return _enum(schema, place)

        types = _types(schema, place)
        for keyword in schema:
            if keyword != "type" and _TYPE_OF_KEYWORD[keyword] not in types:
                raise _refusal(place, f"{keyword!r} needs the type {_TYPE_OF_KEYWORD[keyword]!r}")
        reducers = {"object": self._object, "array": self._array, "string": self._string}
        alternatives = [
            reducers[name](schema, place) if name in reducers else {"type": name} for name in types
        ]
        return {"anyOf": alternatives}

    def _reduce_each(self, schema: Schema, keyword: str, place: str) -> list[Schema]:
        parts = enumerate(_filled_list(schema, keyword, place))
        return [self.reduce(part, f"{place}/{keyword}/{index}") for index, part in parts]

    def _resolve(self, reference: object, place: str) -> tuple[object, str]:
        """Return the schema that a `$ref` names, and its place."""
        if not isinstance(reference, str) or reference.partition("/")[0] != "#":
            raise _refusal(place, "'$ref' must point into this schema, as in '#/$defs/Name'")
        target: Any = self._root
        for step in unquote(reference).split("/")[1:]:
            name = step.replace("~1", "/").replace("~0", "~")
            if isinstance(target, list):
                target = {str(index): item for index, item in enumerate(target)}
            if not isinstance(target, dict) or name not in target:
                raise _refusal(place, f"'$ref' points to nothing: {reprlib.repr(reference)}")
            target = target[name]
        self._count_characters(json.dumps(target))
        return target, reference

    def _count_characters(self, expansion: str) -> None:
        self._num_characters += len(expansion)
        if self._num_characters > MAX_EXPANDED_CHARACTERS:
            raise ValueError(
                f"json_schema has more than {MAX_EXPANDED_CHARACTERS} characters, once its "
                "references and patterns are written out"
            )

    def _object(self, schema: Schema, place: str) -> Schema:
        properties = schema.get("properties", {})
        required = schema.get("required", [])
        if not isinstance(properties, dict):
            raise _refusal(place, "'properties' must be an object")
        if not isinstance(required, list):
            raise _refusal(place, "'required' must be a list of names")
        for name in required:
            if not isinstance(name, str) or name not in properties:
                raise _refusal(place, f"'required' has {reprlib.repr(name)}, which is no property")

        others = schema.get("additionalProperties", True)
        if others is not False and not properties:
            values = self.reduce(others, f"{place}/additionalProperties")
            return {"type": "object", "additionalProperties": values}
        # Only the listed properties are written, which fits whatever is said of the others.
        reduced = {}
        for name, value in properties.items():
            step = name.replace("~", "~0").replace("/", "~1")
            reduced[_escaped(name)] = self.reduce(value, f"{place}/properties/{step}")
        return {"properties": reduced, "required": [_escaped(name) for name in required]}

    def _array(self, schema: Schema, place: str) -> Schema:
        bounds = _bounds(schema, "minItems", "maxItems", place)
        if "prefixItems" not in schema:
            items = self.reduce(schema.get("items", True), f"{place}/items")
            return {"type": "array", "items": items, **bounds}
        # Exactly these items are written, so `items`, which is about later ones, always holds.
        listed = self._reduce_each(schema, "prefixItems", place)
        if not bounds.get("minItems", 0) <= len(listed) <= bounds.get("maxItems", len(listed)):
            raise _refusal(place, "'minItems' and 'maxItems' must allow exactly the 'prefixItems'")
        return {"prefixItems": listed}

    def _string(self, schema: Schema, place: str) -> Schema:
        own = {name: schema[name] for name in _KEYWORDS_OF_TYPE["string"] if name in schema}
        if "format" in own:
            _refuse_beside(own, "format", place)
            if not isinstance(own["format"], str) or own["format"] not in _FORMATS:
                problem = f"the 'format' {reprlib.repr(own['format'])} cannot be enforced"
                raise _refusal(place, f"{problem}: use {', '.join(_FORMATS)}, or a 'pattern'")
            own = {"pattern": f"^{_FORMATS[own['format']]}$"}
        if "pattern" in own:
            _refuse_beside(own, "pattern", place)
            name = f"json_schema, at {place}: 'pattern'"
            pattern = translate_regex(name, own["pattern"], is_in_json=True)
            self._count_characters(pattern)
            return {"type": "string", "pattern": pattern}
        return {"type": "string", **_bounds(own, "minLength", "maxLength", place)}


def _keywords(schema: object, place: str) -> Schema:
    """Return a schema less its annotations."""
    if schema is True:
        return {}
    if not isinstance(schema, dict):
        raise _refusal(place, f"a schema must be an object or true, not {reprlib.repr(schema)}")
    keywords = {name: value for name, value in schema.items() if name not in _ANNOTATIONS}
    for name in keywords:
        if name not in _KEYWORDS:
            raise _refusal(place, f"{name[:50]!r} cannot be enforced{_ADVICE.get(name, '')}")
    return keywords


def _any_value(depth: int) -> Schema:
    alternatives: list[Schema] = [
        {"type": name} for name in ("string", "number", "boolean", "null")
    ]
    if depth:
        inner = _any_value(depth - 1)
        alternatives.append({"type": "array", "items": inner})
        alternatives.append({"type": "object", "additionalProperties": inner})
    return {"anyOf": alternatives}


def _types(schema: Schema, place: str) -> list[str]:
    stated = schema.get("type", "object" if "properties" in schema else [])
    types = stated if isinstance(stated, list) else [stated]
    is_known = all(isinstance(name, str) and name in _KEYWORDS_OF_TYPE for name in types)
    if not is_known or ("type" in schema and not types):
        known = ", ".join(_KEYWORDS_OF_TYPE)
        raise _refusal(place, f"'type' must be among {known}, not {reprlib.repr(stated)}")
    return list(dict.fromkeys(types))


def _enum(schema: Schema, place: str) -> Schema:
    keyword = "const" if "const" in schema else "enum"
    values = [schema["const"]] if keyword == "const" else _filled_list(schema, "enum", place)
    others = {name: value for name, value in schema.items() if name != "type"}
    if keyword == "const" and others.get("enum") == values:  # older versions of pydantic give both
        del others["enum"]
    _refuse_beside(others, keyword, place)

    for value in values:
        if isinstance(value, (list, dict)):
            raise _refusal(place, f"{keyword!r} cannot hold an array or an object")
        digits = repr(value).lstrip("-").replace(".", "")
        if type(value) in (int, float) and not (digits.isdigit() and len(digits) <= _MAX_DIGITS):
            problem = f"{keyword!r} takes numbers of at most {_MAX_DIGITS} digits and no exponent"
            raise _refusal(place, f"{problem}, not {reprlib.repr(value)}")
    types = set(_types(schema, place) or _KEYWORDS_OF_TYPE)
    allowed = [value for value in values if types & _TYPES_OF_VALUE[type(value)]]
    if not allowed:
        raise _refusal(place, f"no value of {keyword!r} has the stated 'type'")
    return {"enum": allowed}


def _bounds(schema: Schema, lower: str, upper: str, place: str) -> dict[str, int]:
    bounds: dict[str, int] = {}
    for keyword in (lower, upper):
        if keyword in schema:
            name = f"json_schema, at {place}: {keyword!r}"
            bounds[keyword] = check_integer(name, schema[keyword], bounds.get(lower, 0), MAX_COUNT)
    return bounds


def _filled_list(schema: Schema, keyword: str, place: str) -> list[Any]:
    if not isinstance(schema[keyword], list) or not schema[keyword]:
        raise _refusal(place, f"{keyword!r} must be a list that is not empty")
    return schema[keyword]


def _escaped(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)[1:-1]


def _refuse_beside(schema: Schema, keyword: str, place: str) -> None:
    for other in schema:
        if other != keyword:
            raise _refusal(place, f"{other!r} cannot be enforced beside {keyword!r}")


def _refusal(place: str, problem: str) -> ValueError:
    return ValueError(f"json_schema, at {place}: {problem}")
