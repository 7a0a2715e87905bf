"""A row's multiple choices: laid out in its question, and its answer as a letter."""

import re
import reprlib
import string
from collections.abc import Mapping, Sequence
from typing import Any

LETTERS = string.ascii_uppercase
# The families were tuned on LLaVA's data, which ends its multiple-choice questions with this.
_INSTRUCTION = "Answer with the option's letter from the given choices directly."


def read_choices(given: Any) -> tuple[str, ...] | None:
    """Return the choices in a list, or in a mapping by letter. Any other value gives None.

    A letter that has no choice keeps its place, with empty text.
    """
    if isinstance(given, Mapping):
        by_letter = {str(letter).upper(): choice for letter, choice in given.items()}
        if not by_letter.keys() <= set(LETTERS):
            return None
        given = [by_letter.get(letter) for letter in LETTERS]
    if not isinstance(given, list) or any(isinstance(each, (list, Mapping)) for each in given):
        return None
    texts = [cell_text(choice) for choice in given]
    while texts and not texts[-1]:
        texts.pop()
    if len(texts) > len(LETTERS):
        raise ValueError(f"a question has at most {len(LETTERS)} choices, not {len(texts)}")
    labels = [
        re.match(rf"\(?{letter}[.):]\s+", text)
        for letter, text in zip(LETTERS, texts, strict=False)
    ]
    if all(labels):
        texts = [label.string[label.end() :] for label in labels if label]
    return tuple(texts)


def cell_text(value: object) -> str:
    """Return a choice or a hint as text. Data that passed through pandas has "nan" for none."""
    text = "" if value is None else str(value).strip()
    return "" if text == "nan" else text


def with_choices(question: str, choices: Sequence[str], hint: str) -> str:
    """Return the question between its hint and its choices, unless it already lists them."""
    lettered = [pair for pair in zip(LETTERS, choices, strict=False) if pair[1]]
    if all(_lists(question, letter, choice) for letter, choice in lettered):
        return question
    lines = [hint, question, *(f"{letter}. {choice}" for letter, choice in lettered), _INSTRUCTION]
    return "\n".join(filter(None, lines))


def _lists(question: str, letter: str, choice: str) -> bool:
    return any(f"{letter}{mark}{choice}" in question for mark in (". ", ") ", ": ", ".", ")", ":"))


class AnswerLetters:
    """Turns one file's answers into letters. An answer may also be a choice's text or index."""

    def __init__(self) -> None:
        # Whether the file's answers in digits are indices. It is None until a row has shown it.
        self._are_indices: bool | None = None

    def letter(self, answer: Any, choices: Sequence[str]) -> str:
        text = str(answer).strip()
        letters = LETTERS[: len(choices)]
        bare = text.strip("().")
        if len(bare) == 1 and bare in letters:
            return bare
        by_text = letters[choices.index(text)] if text and text in choices else None
        digits = text.removesuffix(".0")  # spreadsheets write 2 as 2.0
        is_index = digits.isdecimal() and len(digits) < 3 and int(digits) < len(choices)
        by_index = letters[int(digits)] if is_index else None

        if by_text and by_index and by_text != by_index:
            are_indices = self._are_indices
            if are_indices is None and isinstance(answer, str):
                raise ValueError(
                    f"the answer {text} may be the text of choice {by_text}, or the index of "
                    f"choice {by_index}: give the answers as letters"
                )
            return by_text if are_indices is False else by_index
        if by_text != by_index:
            self._are_indices = by_index is not None
        if found := by_text or by_index:
            return found
        if len(bare) == 1 and bare.upper() in letters:
            return bare.upper()
        raise ValueError(
            f"the answer {reprlib.repr(answer)} is not the letter, the text or the index from 0 of "
            f"one of the {len(choices)} choices; to leave the choices out, give --column choices="
        )
