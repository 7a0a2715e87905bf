"""A Python regex, spelled so that outlines-core's engine reads the same meaning in it.

The two dialects differ over classes, escapes and flags. So Python parses the regex, and each
character and class is written out as code points.
"""

import functools
import re
import sys
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

_parser = import_module("re._parser" if sys.version_info >= (3, 11) else "sre_parse")

MAX_REGEX_CHARACTERS = 10_000
_MAX_WORD_CLASSES = 100
_UNSUPPORTED = {
    "ASSERT": "a lookahead or a lookbehind",
    "ASSERT_NOT": "a lookahead or a lookbehind",
    "FAILURE": "a lookahead or a lookbehind",
    "GROUPREF": "a backreference",
    "GROUPREF_EXISTS": "a conditional group",
    "ATOMIC_GROUP": "an atomic group",
    "POSSESSIVE_REPEAT": "a possessive quantifier",
}
_CATEGORIES = {"DIGIT": r"\d", "SPACE": r"\s", "WORD": r"\w"}
_STARTS = ("AT_BEGINNING", "AT_BEGINNING_STRING")
_ENDS = ("AT_END", "AT_END_STRING")
_UNESCAPED_IN_JSON = r'[^"\\\x00-\x1f]'


@dataclass(frozen=True)
class _Context:
    """Where a part of a regex stands."""

    flags: int
    is_in_json: bool
    is_first: bool = True  # nothing can match before it, so ^ is always true there
    is_last: bool = True


def translate_regex(name: str, regex: object, is_in_json: bool = False) -> str:
    """Return a regex for the texts that `re.fullmatch` accepts, or raise under this `name`.

    With `is_in_json` it is a schema's `pattern`, and leaves out the characters that JSON escapes.
    """
    if not isinstance(regex, str) or not 1 <= len(regex) <= MAX_REGEX_CHARACTERS:
        raise ValueError(f"{name} must be text of 1 to {MAX_REGEX_CHARACTERS} characters")
    # Each \w is written out as hundreds of ranges, and takes hundreds of states.
    if regex.lower().count(r"\w") > _MAX_WORD_CLASSES:
        raise ValueError(f"{name} is too large: it has \\w more than {_MAX_WORD_CLASSES} times")
    try:
        tree = _parser.parse(regex)
        # A schema's pattern is searched for. Only between anchors is that the same as a full match.
        if is_in_json and not (tree and str(tree[0][1]) in _STARTS and str(tree[-1][1]) in _ENDS):
            raise ValueError("no ^ and $ around the whole of it")
        return _sequence(tree, _Context(tree.state.flags, is_in_json))
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{name} is not a valid regex: {error}") from None
    except ValueError as error:
        raise ValueError(f"{name} cannot be enforced, since it has {error}") from None


def _sequence(items: Any, context: _Context) -> str:
    if context.flags & re.IGNORECASE:
        raise ValueError("the flag (?i): spell out the cases, as in [Yy]es")
    parts = []
    for index, (operator, argument) in enumerate(items):
        is_first = context.is_first and index == 0
        is_last = context.is_last and index == len(items) - 1
        place = replace(context, is_first=is_first, is_last=is_last)
        parts.append(_item(operator.name, argument, place))
    return f"(?:{''.join(parts)})"


def _item(operator: str, argument: Any, context: _Context) -> str:
    if operator in ("LITERAL", "NOT_LITERAL", "ANY", "IN"):
        characters = _class(operator, argument, context)
        return f"[{characters}&&{_UNESCAPED_IN_JSON}]" if context.is_in_json else characters
    if operator == "BRANCH":
        return f"(?:{'|'.join(_sequence(branch, context) for branch in argument[1])})"
    if operator == "SUBPATTERN":
        _, added_flags, removed_flags, items = argument
        if added_flags & re.UNICODE:
            removed_flags |= re.ASCII
        flags = (context.flags | added_flags) & ~removed_flags
        return _sequence(items, replace(context, flags=flags))
    if operator in ("MAX_REPEAT", "MIN_REPEAT"):  # greedy or lazy, the same texts match in full
        least, most, items = argument
        repeated = _sequence(items, replace(context, is_first=False, is_last=False))
        return f"{repeated}{{{least},{'' if most is _parser.MAXREPEAT else most}}}"
    if operator == "AT":
        if argument.name not in (*_STARTS, *_ENDS):
            raise ValueError("a word boundary")
        if not (context.is_first if argument.name in _STARTS else context.is_last):
            raise ValueError("an anchor, such as ^ or $, that is not at its start or its end")
        return ""
    raise ValueError(_UNSUPPORTED.get(operator, operator))


def _class(operator: str, argument: Any, context: _Context) -> str:
    """Return the class of the characters that one item matches."""
    if operator == "LITERAL":
        if context.is_in_json and not re.match(_UNESCAPED_IN_JSON, chr(argument)):
            raise ValueError(f"the character {chr(argument)!r}, which JSON escapes")
        return f"[{_code_point(argument)}]"
    if operator == "NOT_LITERAL":
        return f"[^{_code_point(argument)}]"
    if operator == "ANY":
        return r"[\s\S]" if context.flags & re.DOTALL else r"[^\n]"
    members = []
    for kind, value in argument:
        if kind.name == "NEGATE":
            members.append("^")
        elif kind.name == "LITERAL":
            members.append(_code_point(value))
        elif kind.name == "RANGE":
            members.append("-".join(map(_code_point, value)))
        else:
            escape = _CATEGORIES[value.name.rpartition("_")[2]]
            ranges = _ranges(escape, context.flags & re.ASCII)
            members.append(f"[^{ranges}]" if "_NOT_" in value.name else f"[{ranges}]")
    return f"[{''.join(members)}]"


@functools.cache
def _ranges(escape: str, flags: int) -> str:
    """Return the code points that this Python gives to a category, in its version of Unicode."""
    every_character = "".join(map(chr, range(sys.maxunicode + 1)))
    runs = re.finditer(f"{escape}+", every_character, flags)
    return "".join(f"{_code_point(run.start())}-{_code_point(run.end() - 1)}" for run in runs)


def _code_point(code: int) -> str:
    if 0xD800 <= code <= 0xDFFF:
        raise ValueError(f"the surrogate U+{code:X}, which is no character")
    return f"\\x{{{code:x}}}"
