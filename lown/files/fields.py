"""The values of one row of a request or data file, in the forms that a request takes."""

import ast
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lown.engine.media import as_list
from lown.files.choices import AnswerLetters, cell_text, read_choices, with_choices
from lown.files.columns import Columns
from lown.files.conversations import is_stored_conversation, split_conversation
from lown.files.folders import has_video_suffix
from lown.request import NEWER_OPTIONS, OPTIONS, read_option, reader_of
from lown.text import readers

_NUMERIC = (readers.WHOLE_NUMBER, readers.NUMBER)
# How JPEG, PNG, GIF, WebP, BMP and TIFF files start in base64. A file's name would have a dot.
_BASE64_PICTURE = re.compile(r"(/9j/|iVBORw0K|R0lGOD|UklGR|Qk|SUkq|TU0A)[A-Za-z0-9+/=\s]{60}")


@dataclass
class RowContent:
    """What a row asks, and what counts as right."""

    options: dict[str, Any]  # fields of `Request`, with paths as the row spells them
    answers: tuple[str, ...]
    choices: tuple[str, ...]


class FieldReader:
    """Reads the fields of one file's rows.

    Args:
        columns: where a column that turns out not to be ours is reported.
        default_prompt: the question for a row that has choices, but no question of its own.
        needs_answers: the rows will be scored, so each answer must name one of the choices.
        has_own_columns: any column may have an option's name by chance.
    """

    def __init__(
        self, columns: Columns, default_prompt: Any, needs_answers: bool, has_own_columns: bool
    ) -> None:
        self._columns = columns
        self._default_prompt = default_prompt
        self._needs_answers = needs_answers
        self._reads_answers = needs_answers or not has_own_columns
        self._doubtful_options = OPTIONS if has_own_columns else NEWER_OPTIONS * needs_answers
        self._letters = AnswerLetters()
        self._pictures_by_index: dict[str, Any] = {}

    def read(self, fields: dict[str, Any], is_text: bool, index: object) -> RowContent:
        """Return a row's content. `index` is the value of its column of that name, if any."""
        options: dict[str, Any] = {}
        for name, value in fields.items():
            if name in OPTIONS:
                self._add_option(options, name, value, is_text)
            elif name == "images":
                options[name] = self._pictures(_listed(value) if is_text else value, index)
            elif name in ("video", "file") or name.startswith("stored "):
                _add_media(options, name, _listed(value) if is_text else value)

        answer = fields.get("answer")
        if is_text and answer is not None:
            answer = _listed(answer)
        if (prompt := fields.get("prompt")) is not None:
            turns = readers.text_or_list(prompt) if is_text else prompt
            if is_stored_conversation(turns):
                num_images = len(as_list(options.get("images")))
                prompt, last_turn = split_conversation(turns, num_images, "video" in options)
                answer = last_turn if answer is None else answer
            options["prompt"] = prompt

        choices = self._add_choices(options, fields, is_text)
        answers = _answers_in(answer) if self._reads_answers else []
        if choices and self._needs_answers:
            answers = [self._letters.letter(each, choices) for each in answers]
        return RowContent(options, tuple(map(str, answers)), choices)

    def _add_option(self, options: dict[str, Any], name: str, value: Any, is_text: bool) -> None:
        try:
            # Data frames write 16 as 16.0, in JSON too.
            if is_text or (reader_of(name) in _NUMERIC and isinstance(value, (str, float))):
                value = read_option(name, str(value))
            if name in self._doubtful_options:
                OPTIONS[name].check(name, value)
        except ValueError as error:
            if name not in self._doubtful_options:
                raise
            self._columns.report_unused(name, f", since it is not lown's option: {error}")
        else:
            options[name] = value

    def _pictures(self, given: Any, index: object) -> Any:
        """Return a row's images, with data URIs for the bare base64 of VLMEvalKit's tables."""
        if isinstance(given, list):
            pictures: Any = [_as_data_uri(each) for each in given]
        elif self._pictures_by_index and (earlier := _index_text(given)).isdecimal():
            # To save room, those tables give a picture once, and then the index of its row.
            if earlier not in self._pictures_by_index:
                raise ValueError(f"the image is that of index {earlier}, which no earlier row has")
            return self._pictures_by_index[earlier]
        else:
            pictures = _as_data_uri(given)
        if index is not None and pictures != given:
            self._pictures_by_index[_index_text(index)] = pictures
        return pictures

    def _add_choices(
        self, options: dict[str, Any], fields: Mapping[str, Any], is_text: bool
    ) -> tuple[str, ...]:
        """Lay a row's choices out in its question, and return them."""
        choices: tuple[str, ...] | None = ()
        if (given := fields.get("choices")) is not None:
            choices = read_choices(_listed(given) if isinstance(given, str) else given)
            if choices is None:
                self._columns.report_unused("choices", ", since it is not a list of texts")
        question = options.get("prompt", self._default_prompt)
        if choices and isinstance(question, str):
            options["prompt"] = with_choices(question, choices, cell_text(fields.get("hint")))
        elif "hint" in fields and cell_text(fields["hint"]):
            self._columns.report_unused("hint", " in a row that has no choices")
        return choices or ()


def _listed(text: str) -> Any:
    """Return the list that a cell spells in JSON, or as pandas writes one, or else its text."""
    if not text.startswith("["):
        return text
    value = readers.text_or_list(text)
    if not isinstance(value, str) or not text.startswith(("['", '["')):
        return value
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text


def _index_text(value: object) -> str:
    """Return a row's index as text. Spreadsheets write 4 as 4.0."""
    return str(value).removesuffix(".0") if isinstance(value, (str, int, float)) else ""


def _as_data_uri(image: Any) -> Any:
    is_base64 = isinstance(image, str) and "." not in image and _BASE64_PICTURE.match(image)
    return f"data:;base64,{image}" if is_base64 else image


def _add_media(options: dict[str, Any], field: str, value: Any) -> None:
    """Add a value that may be an image or a video."""
    name = value.get("path") if isinstance(value, dict) else value
    if field != "video" and not (isinstance(name, str) and has_video_suffix(name)):
        earlier = options.get("images")
        options["images"] = value if earlier is None else [*as_list(earlier), *as_list(value)]
    elif isinstance(value, dict) and value.get("bytes") is not None:
        raise ValueError("a video inside a data set is not read: save it as a file, and name that")
    else:
        options["video"] = value


def _answers_in(given: Any) -> list[Any]:
    """Return a row's right answers. VQAv2 has an object for each, with the text in `answer`."""
    if isinstance(given, str):
        return [given] if given else []
    if isinstance(given, dict):
        given = given.get("answer", given)
    answers = []
    for answer in as_list(given):
        if isinstance(answer, dict):
            answer = answer.get("answer")
        is_nan = answer != answer
        if is_nan or not isinstance(answer, (str, int, float)):
            raise ValueError("answer must be text, a number, or a list of them")
        if answer != "":
            answers.append(answer)
    return answers
