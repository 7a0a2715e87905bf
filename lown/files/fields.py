"""The values of one row's fields, in the forms that a request takes."""

import re
import reprlib
from collections.abc import Mapping
from functools import partial
from typing import Any

from lown.engine.media import as_list
from lown.files.choices import answer_letters, is_missing, read_choices, with_choices
from lown.files.conversations import edit_question, is_stored_conversation, split_conversation
from lown.files.folders import has_video_suffix
from lown.request import OPTIONS, read_option, reader_of
from lown.text import readers

QUESTION_MARK = "{question}"  # in the prompt for all rows, it stands for each row's own
_SPACES_COUNT = ("stop", "suffix")  # a space or a newline alone is a value
_FREE_TEXT = ("prompt", "answer", "answers", "metadata", "regex")
_NUMERIC = (readers.WHOLE_NUMBER, readers.NUMBER)
_SPELLED_MESSAGES = re.compile(r"""\[\s*\{\s*['"](role|content|from|value)['"]""")
_SPELLED_TEXTS = re.compile(r"""\[\s*['"]""")
# How JPEG, PNG, GIF, WebP, BMP and TIFF files start in base64. A file's name would have a dot.
_BASE64_PICTURE = re.compile(r"(/9j/|iVBORw0K|R0lGOD|UklGR|Qk|SUkq|TU0A)[A-Za-z0-9+/=\s]{60}")


def without_padding(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return a CSV row's fields less the blank ones, and with no spaces around a name."""
    kept = {}
    for name, value in fields.items():
        if name in _SPACES_COUNT or not isinstance(value, str):
            kept[name] = value
        elif value.strip():
            kept[name] = value if name in _FREE_TEXT else value.strip()
    return kept


def read_options(fields: Mapping[str, Any], is_text: bool) -> dict[str, Any]:
    """Return the decoding options that a row sets."""
    options = {}
    for name, value in fields.items():
        if name not in OPTIONS:
            continue
        try:
            # Data frames write 16 as 16.0, in JSON too.
            if is_text or (reader_of(name) in _NUMERIC and isinstance(value, (str, float))):
                value = read_option(name, str(value))
            checked = OPTIONS[name].check(name, value)
        except ValueError as error:
            raise ValueError(f"{error}. If it is no option, give --column {name}=") from None
        # A fingerprint sorts a dict's keys, whose order matters in a schema. Its text keeps that.
        options[name] = checked if name == "json_schema" else value
    return options


def read_media(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return a row's `images` and `video`, with paths as the row spells them."""
    media = {}
    for field in ("images", "file", "video"):
        if field not in fields:
            continue
        value = _listed(fields[field])
        name = value.get("path") if isinstance(value, dict) else value
        names_video = "video" not in fields and isinstance(name, str) and has_video_suffix(name)
        if field != "video" and not names_video:
            is_list = isinstance(value, list)
            media["images"] = list(map(_as_data_uri, value)) if is_list else _as_data_uri(value)
        elif isinstance(value, dict) and value.get("bytes") is not None:
            raise ValueError("a video inside a data set is not read: save it, and name that file")
        else:
            media["video"] = value
    return media


def read_question(
    fields: Mapping[str, Any], media: Mapping[str, Any], shared_prompt: Any
) -> tuple[Any, tuple[str, ...], str | None]:
    """Return a row's prompt, its choices, and the answer that its conversation ends with.

    The prompt is None if the row adds nothing to `shared_prompt`.
    """
    prompt, last_turn = fields.get("prompt"), None
    if isinstance(prompt, str) and _SPELLED_MESSAGES.match(prompt):
        prompt = _listed(prompt)
    if is_stored_conversation(prompt):
        num_images = len(as_list(media.get("images")))
        prompt, last_turn = split_conversation(prompt, num_images, "video" in media)
    if is_template(shared_prompt):
        prompt = edit_question(prompt, partial(shared_prompt.replace, QUESTION_MARK))

    choices = read_choices(_listed(fields["choices"])) if fields.get("choices") else ()
    if choices:
        hint = str(fields.get("hint", "")).strip()
        question = shared_prompt if prompt is None else prompt
        prompt = edit_question(question, partial(with_choices, choices=choices, hint=hint))
    return prompt, choices, last_turn


def is_template(prompt: object) -> bool:
    return isinstance(prompt, str) and QUESTION_MARK in prompt


def read_answers(
    fields: Mapping[str, Any],
    last_turn: str | None,
    choices: tuple[str, ...],
    answer_as: str | None,
) -> tuple[str, ...]:
    """Return a row's right answers, which are letters if it has choices."""
    given = fields.get("answers", fields.get("answer"))
    if isinstance(given, dict):
        given = given.get("answer", given)
    # Under the singular name, a text such as [2014, 2016] is one answer.
    if isinstance(given, str) and ("answers" in fields or _SPELLED_TEXTS.match(given)):
        given = _listed(given)
    if given is None:
        given = last_turn
    # VQAv2 has an object for each answer.
    answers = [each.get("answer") if isinstance(each, dict) else each for each in as_list(given)]
    if any(is_missing(each) or isinstance(each, (list, dict, bytes)) for each in answers):
        raise ValueError("answer must be text, a number, or a list of them")
    answers = [each for each in answers if each != ""]
    if choices:
        return tuple("".join(answer_letters(each, choices, answer_as) for each in answers))
    return tuple(map(str, answers))


def _listed(value: Any) -> Any:
    """Return the list that a text in square brackets spells, and any other value as it is."""
    if not isinstance(value, str) or not (value.startswith("[") and value.rstrip().endswith("]")):
        return value
    listed = readers.text_or_list(value.rstrip())
    if isinstance(listed, str):
        raise ValueError(f"{reprlib.repr(value)} cannot be read as a list: write it in JSON")
    return listed


def _as_data_uri(image: Any) -> Any:
    """Return a data URI for the bare base64 of VLMEvalKit's tables."""
    is_base64 = isinstance(image, str) and "." not in image and _BASE64_PICTURE.match(image)
    return f"data:;base64,{image}" if is_base64 else image
