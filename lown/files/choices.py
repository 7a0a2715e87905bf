"""A row's multiple choices: laid out in its question, and its answer as a letter."""

import re
import reprlib
import string
from collections.abc import Mapping, Sequence
from typing import Any

LETTERS = string.ascii_uppercase
# How an answer may name a choice. An index counts from 0, and a number from 1.
ANSWER_FORMS = ("letter", "text", "index", "number")
# The families were tuned on LLaVA's data, which ends its multiple-choice questions with this.
_INSTRUCTION = "Answer with the option's letter from the given choices directly."


class ClassName(str):
    """The name of a data set's class. The second class may be named "2", so it is no index."""


def read_choices(given: Any) -> tuple[str, ...]:
    """Return the choices in a list, or in a mapping by letter.

    A letter that has no choice keeps its place, with empty text.
    """
    if isinstance(given, Mapping) and {letter.upper() for letter in given} <= set(LETTERS):
        given = [given.get(letter, given.get(letter.lower())) for letter in LETTERS]
    if not isinstance(given, list) or any(isinstance(each, (list, Mapping)) for each in given):
        raise ValueError(
            f"the choices must be a list of texts, not {reprlib.repr(given)}; to leave them out, "
            "give --column choices="
        )
    texts = ["" if is_missing(choice) else str(choice).strip() for choice in given]
    while texts and not texts[-1]:
        texts.pop()
    if len(texts) > len(LETTERS):
        raise ValueError(f"a question has at most {len(LETTERS)} choices, not {len(texts)}")
    bare = [_without_label(text, letter) for text, letter in zip(texts, LETTERS, strict=False)]
    are_labelled = all(short != text for short, text in zip(bare, texts, strict=True) if text)
    return tuple(bare if are_labelled else texts)


def is_missing(value: object) -> bool:
    """Return whether a cell is null, or is the NaN that a data frame has in its place."""
    return value is None or value != value


def _without_label(text: str, label: str) -> str:
    """Return "cat" for "A. cat" or "(A) cat", if the label is A."""
    return re.sub(rf"^\(?{label}[.):]\s+", "", text)


def with_choices(question: str, choices: Sequence[str], hint: str) -> str:
    """Return the question between its hint and its choices, unless it already has them."""
    lettered = [pair for pair in zip(LETTERS, choices, strict=False) if pair[1]]
    if all(_lists(question, letter, choice) for letter, choice in lettered):
        return question if hint in question else f"{hint}\n{question}"
    lines = [hint, question, *(f"{letter}. {choice}" for letter, choice in lettered), _INSTRUCTION]
    return "\n".join(filter(None, lines))


def _lists(question: str, letter: str, choice: str) -> bool:
    return any(f"{letter}{mark}{choice}" in question for mark in (". ", ") ", ": ", ".", ")", ":"))


def answer_letters(answer: Any, choices: Sequence[str], answer_as: str | None) -> str:
    """Return the letter of the choice that an answer names, or those of several equal choices.

    Without `answer_as`, every form that fits must lead to the same choice.
    """
    text = str(answer).strip()
    digits = text.removesuffix(".0")  # spreadsheets write 2 as 2.0
    found = dict.fromkeys(ANSWER_FORMS, "")
    for index, (letter, choice) in enumerate(zip(LETTERS, choices, strict=False)):
        number = str(index + 1)
        is_numbered = isinstance(answer, ClassName) or _without_label(choice, number) != choice
        fits = {
            "letter": text.strip("().").upper() == letter,
            "text": choice.removesuffix(".0") in (digits, _without_label(digits, letter)),
            "index": digits == str(index),
            "number": digits == number and (is_numbered or answer_as == "number"),
        }
        for form in ANSWER_FORMS:
            if choice and fits[form] and answer_as in (None, form):
                found[form] += letter

    readings = {form: letters for form, letters in found.items() if letters}
    if len(set(readings.values())) > 1:
        meanings = [f"the {form} of choice {letters}" for form, letters in readings.items()]
        raise ValueError(
            f"the answer {reprlib.repr(text)} may be {' or '.join(meanings)}: give --answer-as "
            f"{' or '.join(readings)}"
        )
    if not readings:
        raise ValueError(
            f"the answer {reprlib.repr(text)} is not the {answer_as or 'letter, text or index'} of "
            f"any of the choices {reprlib.repr(list(choices))}. If the answers are withheld, give "
            "--column answer=. If they count from 1, give --answer-as number"
        )
    return next(iter(readings.values()))
