"""The metric `choice`: which of a question's lettered choices a text picks."""

import re
from collections.abc import Sequence

from lown.evaluation.metrics import METRICS, normalised
from lown.files.choices import LETTERS

# A capital that stands alone. "A" and "I" before an ordinary word are words themselves.
_LETTER = r"(?<![\w'’-])(?![AI] (?!(?:is|or|and|because)\b)[a-z])([A-Z])(?![\w'’-])"  # noqa: RUF001
_BARE_LETTER = re.compile(r"\W*([A-Za-z])\W*")
_STATED_ANSWER = re.compile(rf"(?i:answer(?: is)?)\W+(?i:option |choice )?\W*{_LETTER}(?!\W* or )")
_LABEL = re.compile(r"(?:^|\s)\W{0,3}([A-Z])[.):]\**\s+(?=\S)")


def choice_score(text: str, reference: str, choices: Sequence[str]) -> float:
    """Return 1 if both pick the same choice. A reference that picks none is matched exactly."""
    if not choices and not (_BARE_LETTER.fullmatch(reference) or _LABEL.match(reference)):
        return METRICS["exact"](text, reference)  # an open question among the others
    wanted = picked_letter(reference, choices)
    if wanted is None:
        return METRICS["exact"](text, reference)
    return float(picked_letter(text, choices) == wanted)


def picked_letter(text: str, choices: Sequence[str]) -> str | None:
    """Return the letter that a text picks, or None if it picks none or several.

    If the choices are not known, any letter may be picked.
    """
    text = text.rpartition("</think>")[2].strip()
    valid = set(LETTERS[: len(choices)] or LETTERS)
    texts = {letter: normalised(str(text)) for letter, text in zip(LETTERS, choices, strict=False)}
    plain = normalised(text)
    bare = _BARE_LETTER.fullmatch(text)

    # The readings of the text, the surest first. The first that finds any letter decides.
    readings = [
        [bare[1].upper()] if bare else [],
        [letter for letter, choice in texts.items() if choice and choice == plain][:1],
        _STATED_ANSWER.findall(text)[-1:],
        _LABEL.findall(text) if _LABEL.match(text) else [],
        re.findall(_LETTER, text),
        [letter for letter, choice in texts.items() if choice and _has_words(plain, choice)],
    ]
    for letters in readings:
        if picked := valid.intersection(letters):
            return picked.pop() if len(picked) == 1 else None
    return None


def _has_words(text: str, words: str) -> bool:
    return re.search(rf"(?<![\w.]){re.escape(words)}(?!\w|\.\d)", text) is not None
