"""What to doubt in an answer: the lowest probability among its tokens, and in each JSON field."""

import json
import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate

from lown.decoding.result import Result
from lown.engine.answer_text import shown_positions, text_pieces
from lown.models.loaded import LoadedModel

_DECODER = json.JSONDecoder()
_BEFORE_FIRST_NAME = re.compile(r'\s*\{\s*(?=")')
_BEFORE_NEXT_NAME = re.compile(r"\s*,\s*")
_BEFORE_VALUE = re.compile(r"\s*:\s*")


def lowest_probability(loaded: LoadedModel, result: Result) -> float | None:
    """Return the lowest among the tokens of the text, which leaves out any padding after it."""
    return _lowest(result.logprobs[position] for position in shown_positions(loaded, result.tokens))


def field_probabilities(loaded: LoadedModel, result: Result) -> dict[str, float | None]:
    """Return the lowest among the tokens of each top-level value, for an answer that is JSON."""
    pieces = text_pieces(loaded, result.tokens)
    ends = list(accumulate(map(len, pieces)))
    probabilities = {}
    for name, start, stop in _value_spans("".join(pieces)):
        first = bisect_right(ends, start)
        while first and not pieces[first - 1]:  # such a token ends inside a character
            first -= 1
        last = bisect_left(ends, stop)
        probabilities[name] = _lowest(result.logprobs[first : last + 1])
    return probabilities


def _lowest(logprobs: Iterable[float | None]) -> float | None:
    return min((math.exp(logprob) for logprob in logprobs if logprob is not None), default=None)


def _value_spans(text: str) -> Iterator[tuple[str, int, int]]:
    """Yield each top-level field's name, with the characters that decide its value."""
    before_name = _BEFORE_FIRST_NAME.match(text)
    while before_name:
        name, name_stop = _DECODER.raw_decode(text, before_name.end())
        before_value = _BEFORE_VALUE.match(text, name_stop)
        assert before_value is not None
        start = before_value.end()
        _, stop = _DECODER.raw_decode(text, start)
        # A number has no closing mark. It is the next character that chooses 4 over 41.
        is_number = text[stop - 1].isdigit()
        yield name, start, stop + 1 if is_number else stop
        before_name = _BEFORE_NEXT_NAME.match(text, stop)
