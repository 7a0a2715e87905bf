"""The metric `choice`: which of a question's lettered choices a text picks.

Every letter is read by the same rules, though "A" and "I" are also English words.
"""

import re
import unicodedata
from collections.abc import Sequence

from lown.evaluation.metrics import METRICS, normalised
from lown.evaluation.samples import Sample
from lown.files.choices import LETTERS
from lown.text.messages import is_messages, parse_messages

# Chinese, Japanese and Korean put no space around a word, so their characters do not extend one.
_WORD = r"[^\W\u2e80-\U0003ffff]"
_LETTER = rf"(?<!{_WORD})(?<!['\u2019°-])[A-Z](?!{_WORD}|['\u2019-]{_WORD})"
_LETTERS = rf"{_LETTER}(?:\W*(?:and|or|[,/&、和或与とか])\W*{_LETTER}(?! is\b))*"
_BARE_LETTER = re.compile(r"[\W_]*([A-Za-z])[\W_]*")
_LABEL = re.compile(r"(?:^|\s)\W{0,3}([A-Z])[.):]\**\s+(?=\S)")
_OPENING = re.compile(rf"\W*({_LETTERS})(?! is\b)")
_OPTION = "option|choice|选项|選項|選択肢"
_STATED = re.compile(
    rf"(?i:answer|答案|正解|答え|回答|정답)(?: is|[应應]?[该該]?[是为為选選はが은])?"
    rf"\W*(?i:{_OPTION})?\W*({_LETTERS})"
    rf"|({_LETTERS})\W*(?:is (?:right|correct|the (?:right |correct )?answer)|是?正[确確]|が正)"
)
_CHOSEN = re.compile(rf"(?i:{_OPTION}|choose|select|pick|[选選][择擇]?)\W*({_LETTERS})")
_QUOTED = "\ua66e"  # a letter that no text has, to stand for the words of a choice
# A capital is no pick if it is denied, or if it opens a sentence as an article does: "A dog."
_LINKS = (
    "is|was|and|or|because|since|as|for|given|based|seems|appears|looks|matches|fits|shows|"
    "describes|has|would|should|must|best"
)
_NO_PICK = re.compile(
    rf"(?:\bnot|不是)\W*(?:{_OPTION})?\W*{_LETTER}"
    rf"|(?:(?:^|(?<=[.!?:\n]))\W*{_LETTER}|\bI) (?!(?:{_LINKS})\b)(?=[a-z{_QUOTED}])"
)


def choices_of(sample: Sample) -> Sequence[str]:
    """Return a sample's choices. If its answers are letters, its question may list them."""
    if sample.choices or not all(map(_BARE_LETTER.fullmatch, sample.answers)):
        return sample.choices
    prompt = getattr(sample.request, "prompt", None)
    parts = parse_messages(prompt).messages[-1].parts if is_messages(prompt) else [prompt]
    rest = _plain("\n".join(part for part in parts if isinstance(part, str)))
    pieces = []  # what comes before each label
    for letter in LETTERS:
        label = re.search(rf"\(?(?<!{_WORD}){letter}[.):、]", rest)
        if label is None:
            break
        pieces.append(rest[: label.start()])
        rest = rest[label.end() :]
    choices = [piece.strip().partition("\n")[0].strip(" ,;") for piece in [*pieces, rest][1:]]
    return choices if len(choices) > 1 else ()


def choice_score(text: str, reference: str, choices: Sequence[str]) -> float:
    """Return 1 if both pick the same choice. A reference that picks none is matched exactly."""
    wanted = picked_letter(reference, choices) if has_choices(reference, choices) else None
    if wanted is None:
        return METRICS["exact"](text, reference)
    return float(picked_letter(text, choices) == wanted)


def has_choices(reference: str, choices: Sequence[str]) -> bool:
    """Return whether this is the reference of a multiple-choice question, and not an open one."""
    return bool(choices or _BARE_LETTER.fullmatch(reference) or _LABEL.match(reference))


def picked_letter(text: str, choices: Sequence[str]) -> str | None:
    """Return the letter that a text picks, or None if it picks none or several.

    If the choices are not known, any letter may be picked.
    """
    text = _plain(text.rpartition("</think>")[2]).strip()
    texts = {letter: _plain(str(each)) for letter, each in zip(LETTERS, choices, strict=False)}
    first_line = _BARE_LETTER.fullmatch(text.partition("\n")[0])
    equal = [letter for letter in texts if text and normalised(texts[letter]) == normalised(text)]
    quoted, rest = _take_choices(text, texts)
    rest = _NO_PICK.sub(" ", rest)
    opening = _OPENING.match(rest)

    # The readings of the text, the surest first. The first that finds any letter decides.
    readings = [
        [first_line[1].upper()] if first_line else [],
        equal[:1],
        _letters_in(["".join(groups) for groups in _STATED.findall(rest)[-1:]]),
        _LABEL.findall(rest) if _LABEL.match(rest) else [],
        _letters_in([opening[1]] if opening else []),
        _letters_in(_CHOSEN.findall(rest)),
        quoted,
        _letters_in([rest]),
    ]
    valid = set(texts or LETTERS)
    for letters in readings:
        if picked := valid.intersection(letters):
            return picked.pop() if len(picked) == 1 else None
    return None


def _plain(text: str) -> str:
    """Return the text with ASCII in place of the full-width letters and marks of East Asia."""
    return unicodedata.normalize("NFKC", text)


def _letters_in(texts: Sequence[str]) -> list[str]:
    return re.findall(_LETTER, " ".join(texts))


def _take_choices(text: str, choices: dict[str, str]) -> tuple[list[str], str]:
    """Return the letters of the choices that a text quotes, and the text without their words.

    So the capital in "vitamin A" is no letter, and "a black cat" does not quote "cat" as well.
    """
    quoted = []
    for letter in sorted(choices, key=lambda letter: -len(choices[letter])):
        choice = choices[letter].removesuffix(".")
        if choice.strip() and not _BARE_LETTER.fullmatch(choice):
            words = r"\s*".join(map(re.escape, choice.split()))
            start = rf"(?<!{_WORD})(?<!\d\.)" if re.match(_WORD, choice[0]) else ""
            end = rf"(?!{_WORD}|\.\d)" if re.match(_WORD, choice[-1]) else ""
            text, count = re.subn(start + words + end, _QUOTED, text, flags=re.IGNORECASE)
            if count:
                quoted.append(letter)
    return quoted, text
