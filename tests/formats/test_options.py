"""What is refused with no model."""

import functools
import re

import pytest

import lown
from lown.engine.planning import check_options
from lown.formats import options as format_options
from lown.formats.options import field_names

STRING = {"type": "string"}
LONG = {"const": "a" * 10_000}
NESTED = functools.reduce(lambda inner, _: {"type": "array", "items": inner}, range(40), STRING)
DOUBLING = {str(n): {"anyOf": 2 * [{"$ref": f"#/$defs/{n + 1}"}]} for n in range(12)} | {"12": {}}


def refuses(words, **options):
    with pytest.raises(ValueError, match=re.escape(words)):
        check_options(lown.Request("", **options))


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"type": "integer", "minimum": 1}, "'minimum' cannot be enforced: leave it out"),
        ({"type": "array", "uniqueItems": True}, "'uniqueItems' cannot be enforced"),
        ({"oneOf": [STRING]}, "'oneOf' cannot be enforced: use anyOf"),
        ({"$id": "x"}, "'$id' cannot be enforced"),
        ({"allOf": [STRING, STRING]}, "'allOf' cannot be enforced with more than one"),
        ({"anyOf": [STRING], "maxLength": 1}, "'maxLength' cannot be enforced beside 'anyOf'"),
        ({"anyOf": []}, "'anyOf' must be a list that is not empty"),
        ({"enum": ["ab"], "maxLength": 1}, "'maxLength' cannot be enforced beside 'enum'"),
        ({"enum": [1], "const": 2}, "'enum' cannot be enforced beside 'const'"),
        ({"enum": [[1]]}, "'enum' cannot hold an array or an object"),
        ({"const": 10**30}, "'const' takes numbers of at most 15 digits"),
        ({"enum": [1], **STRING}, "no value of 'enum' has the stated 'type'"),
        ({"$ref": "#", **STRING}, "'type' cannot be enforced beside '$ref'"),
        ({"$ref": "other.json"}, "'$ref' must point into this schema"),
        ({"$ref": "#/$defs/A"}, "'$ref' points to nothing"),
        ({"$ref": "#/properties/a"}, "it refers to itself"),
        ({"type": "text"}, "'type' must be among object, array"),
        ({"maxLength": 1}, "'maxLength' needs the type 'string'"),
        ({**STRING, "minLength": 2, "maxLength": 1}, "'maxLength' must be at least 2"),
        ({**STRING, "maxLength": 1000}, "'maxLength' must be at most 256"),
        ({**STRING, "format": "email"}, "the 'format' 'email' cannot be enforced"),
        ({**STRING, "format": "date", "pattern": "^a$"}, "'pattern' cannot be enforced beside"),
        ({**STRING, "pattern": "^a$", "minLength": 2}, "'minLength' cannot be enforced beside"),
        ({**STRING, "pattern": "^a|b$"}, "'pattern' cannot be enforced, since it has no ^ and $"),
        ({**STRING, "pattern": '^"$'}, "'pattern' cannot be enforced, since it has the character"),
        ({"type": "object", "required": ["b"]}, "'required' has 'b', which is no property"),
        ({"type": "object", "required": True}, "'required' must be a list"),
        ({"properties": []}, "'properties' must be an object"),
        ({"type": "array", "prefixItems": [STRING], "minItems": 2}, "'minItems' and 'maxItems'"),
        (False, "a schema must be an object or true, not False"),
    ],
)
def test_a_keyword_is_refused_by_name_and_place(schema, words):
    refuses(f"json_schema, at #/properties/a: {words}", json_schema={"properties": {"a": schema}})


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"json_schema": "schema.json"}, "json_schema is not valid JSON"),
        ({"json_schema": {"const": float("nan")}}, "json_schema is not valid JSON"),
        ({"json_schema": "[" * 60_000}, "json_schema is not valid JSON"),
        ({"json_schema": dict}, "must be a dict, a JSON object as text, or a pydantic class"),
        ({"json_schema": {"title": "a" * 2**16}}, "over the limit of 65536"),
        ({"json_schema": NESTED}, "nested more than 32 deep"),
        ({"json_schema": {"$ref": "#/$defs/0", "$defs": DOUBLING}}, "more than 2000 subschemas"),
        ({"json_schema": {"anyOf": 200 * [{**STRING, "pattern": r"^\w$"}]}}, "are written out"),
        ({"json_schema": {"anyOf": 200 * [{"$ref": "#/default"}], "default": LONG}}, "written out"),
        ({"regex": ""}, "regex must be text of 1 to 10000 characters"),
        ({"regex": "(a"}, "regex is not a valid regex"),
        ({"regex": "(" * 4000 + ")" * 4000}, "regex is not a valid regex"),
        ({"regex": "a(?=b)"}, "a lookahead"),
        ({"regex": r"(a)\1"}, "a backreference"),
        ({"regex": r"a\b"}, "a word boundary"),
        ({"regex": "(a$)+"}, "an anchor"),
        ({"regex": "a(?i:b)"}, "the flag (?i)"),
        ({"regex": "\ud800"}, "the surrogate U+D800"),
        ({"regex": r"\w" * 5000}, "regex is too large"),
        ({"one_of": "yes"}, "one_of must be a list of texts"),
        ({"one_of": []}, "one_of must be a list of texts"),
        ({"one_of": ["a", ""]}, "none of them empty"),
        ({"one_of": ["\ud800"]}, "one_of is not valid Unicode"),
        ({"one_of": ["a"], "regex": "a"}, "one format, but regex and one_of are given"),
        ({"one_of": ["a"], "suffix": "."}, "one_of cannot be used with a suffix"),
        ({"one_of": ["a"], "draft": [7]}, "one_of cannot be used with a draft"),
    ],
)
def test_a_bad_format_is_refused(options, words):
    refuses(words, **options)


def test_only_one_of_needs_no_extra(monkeypatch):
    monkeypatch.setattr(format_options, "find_spec", lambda name: None)
    refuses("regex needs outlines-core: install lown's `structured` extra", regex="a")
    assert check_options(lown.Request("", one_of=["a"]))["one_of"] == ("a",)


def test_the_top_level_fields_are_in_the_schemas_order():
    record = {"properties": {"z": STRING, 'a"': {"properties": {"inner": STRING}}}}
    union = {"anyOf": [{"$ref": "#/$defs/A"}, {"properties": {"z": STRING, "b": STRING}}]}
    assert field_names(union | {"$defs": {"A": record}}) == ["z", 'a"', "b"]
    assert (
        field_names({"type": "array", "items": record}) == field_names('{"type": "object"}') == []
    )
