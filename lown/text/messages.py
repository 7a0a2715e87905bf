"""The one parser of chat messages, for the server, `Model.generate` and request files.

It reads the forms of OpenAI's two APIs and of transformers. It opens no file and no address.
"""

import reprlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard
from urllib.parse import urlparse
from urllib.request import url2pathname

from lown.errors import PromptTooLongError, near_miss, suggestion

# More messages than this cannot fit in any family's prompt, even if they are all empty.
MAX_MESSAGES = 8192
MAX_IGNORED_KEYS = 64

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
TEXT_TYPES = ("text", "input_text", "output_text")
MEDIA_KINDS = {
    "image": "image",
    "image_url": "image",
    "input_image": "image",
    "video": "video",
    "video_url": "video",
    "input_video": "video",
}
_SOURCE_KEYS = ("image", "image_url", "video", "video_url", "url", "path", "base64")
_DETAILS = ("auto", "low", "high", "original")
# These keys label a message or a part for its sender. They never change an answer.
_LABELS = ("name", "id", "status", "phase", "annotations", "logprobs")
# Ignoring one of these keys would drop a part of the conversation, or show the model other pixels.
_UNSUPPORTED_KEYS = (
    *("tool_calls", "function_call", "audio", "images", "file", "file_id", "data", "source"),
    *("min_pixels", "max_pixels", "total_pixels", "resized_height", "resized_width"),
    *("fps", "max_frames", "min_frames", "nframes", "num_frames", "video_start", "video_end"),
)


class MessageError(ValueError):
    """A message cannot be used. `field` says where, as in `messages[0].content[1]`."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(field, problem)
        self.field = field

    def __str__(self) -> str:
        return ": ".join(self.args)


@dataclass(frozen=True)
class Media:
    """An image or a video, at its place in a message."""

    kind: str  # "image" or "video"
    source: Any  # None if the part only marks the place
    field: str


@dataclass(frozen=True)
class Message:
    """One message, in the same form whichever program wrote it."""

    role: str  # "system", "user" or "assistant"
    parts: tuple[str | Media, ...]
    # The message as it was given, less the sources of its media. Stored records hash this form.
    without_sources: dict[str, Any]


@dataclass(frozen=True)
class Conversation:
    """Parsed messages, with a notice for each thing in them that is ignored."""

    messages: tuple[Message, ...]
    notices: tuple[str, ...]

    @property
    def media(self) -> list[Media]:
        parts = (part for message in self.messages for part in message.parts)
        return [part for part in parts if isinstance(part, Media)]


def is_messages(prompt: object) -> TypeGuard[Sequence[Mapping[str, Any]]]:
    """Return whether a prompt is chat messages, and not text or token ids."""
    return isinstance(prompt, (list, tuple)) and bool(prompt) and isinstance(prompt[0], Mapping)


def parse_messages(messages: Sequence[Any], name: str = "messages") -> Conversation:
    """Return the conversation that `messages` spell. Errors call the list `name`."""
    if len(messages) > MAX_MESSAGES:
        raise PromptTooLongError(
            f"a request takes at most {MAX_MESSAGES:,} messages, not {len(messages):,}"
        )
    parser = _Parser()
    parsed = []
    for index, message in enumerate(messages):
        if isinstance(message, Mapping) and message.get("type") == "reasoning":
            parser.note("an earlier answer's reasoning is ignored")
        else:
            parsed.append(parser.read_message(message, f"{name}[{index}]"))
    if not parsed:
        raise MessageError(name, "there must be at least one message")
    return Conversation(tuple(parsed), tuple(parser.notices))


class _Parser:
    """Reads messages, and gathers the notices about them."""

    def __init__(self) -> None:
        self.notices: list[str] = []
        self._ignored_keys: set[str] = set()

    def note(self, notice: str) -> None:
        if notice not in self.notices:
            self.notices.append(notice)

    def read_message(self, message: object, field: str) -> Message:
        if not isinstance(message, Mapping):
            problem = f"a chat message has a role and a content, not {reprlib.repr(message)}"
            raise MessageError(field, problem)
        _check_item_type(message.get("type"), field)
        role = message.get("role")
        if not isinstance(role, str) or role not in ROLES:
            problem = f"unknown role {reprlib.repr(role)}: {suggestion(role, ROLES)}"
            raise MessageError(f"{field}.role", problem)
        self._check_other_keys(message, ("type", "role", "content"), field)

        content = message.get("content")
        field = f"{field}.content"
        if content is None and role == "assistant":
            return Message(ROLES[role], (), dict(message))
        if not isinstance(content, (list, tuple)):
            part, bare_part = self._read_part(content, field)
            return Message(ROLES[role], (part,), {**message, "content": bare_part})
        read = [self._read_part(part, f"{field}[{index}]") for index, part in enumerate(content)]
        parts = tuple(part for part, _ in read)
        return Message(ROLES[role], parts, {**message, "content": [bare for _, bare in read]})

    def _read_part(self, part: object, field: str) -> tuple[str | Media, Any]:
        """Return a part's text or media, and the part as it was given, less its source."""
        if isinstance(part, str):
            return part, part
        if not isinstance(part, Mapping) or not isinstance(part.get("type"), str):
            problem = f"message content is text, or parts with a type, not {reprlib.repr(part)}"
            raise MessageError(field, problem)
        # A data set gives every part every key, with None where the key does not apply.
        keys = {key: value for key, value in part.items() if value is not None and key != "type"}
        if part["type"] in MEDIA_KINDS:
            return self._read_media(MEDIA_KINDS[part["type"]], keys, field)
        if part["type"] not in TEXT_TYPES:
            kind = reprlib.repr(part["type"])
            raise MessageError(field, f"a part is text, an image or a video, not {kind}")
        if not isinstance(keys.get("text"), str):
            raise MessageError(
                f"{field}.text", f"expected text, not {reprlib.repr(part.get('text'))}"
            )
        self._check_other_keys(keys, ("text",), field)
        return keys["text"], {"type": "text", **keys}

    def _read_media(self, kind: str, keys: dict[str, Any], field: str) -> tuple[Media, Any]:
        source_field = next((f"{field}.{key}" for key in keys if key in _SOURCE_KEYS), field)
        for key in ("image_url", "video_url"):
            if isinstance(keys.get(key), Mapping):
                nested = {name: value for name, value in keys.pop(key).items() if value is not None}
                keys = nested | keys

        detail = keys.pop("detail", "auto")
        if not isinstance(detail, str) or detail not in _DETAILS:
            raise MessageError(field, f"detail must be one of {', '.join(_DETAILS)}")
        sources = {key: keys.pop(key) for key in _SOURCE_KEYS if key in keys}
        self._check_other_keys(keys, _SOURCE_KEYS, field)
        if len(sources) > 1:
            raise MessageError(
                field,
                f"an image or video part has one of {', '.join(_SOURCE_KEYS)}, not "
                f"{reprlib.repr(list(sources))}",
            )
        # What is ignored stays in the part, so that planning can still give its notice.
        bare_part = {"type": kind} | {key: keys[key] for key in keys if key in self._ignored_keys}
        if detail == "low":
            self.note("an image's detail 'low' is ignored: for fewer tokens, use image_mode 'pad'")
            bare_part["detail"] = detail
        source = _source(*sources.popitem()) if sources else None
        return Media(kind, source, source_field), bare_part

    def _check_other_keys(self, given: Mapping, known: Collection[str], field: str) -> None:
        """Refuse a key that matters or looks like a typo, and note that any other is ignored."""
        for key, value in given.items():
            if key in known or key in _LABELS or key in self._ignored_keys or is_empty(value):
                continue
            name = str(key)[:100]
            if key in _UNSUPPORTED_KEYS:
                raise MessageError(f"{field}.{name}", f"lown does not support {name} in a message")
            if meant := near_miss(name, known):
                raise MessageError(f"{field}.{name}", f"unknown key: did you mean {meant!r}?")
            if len(self._ignored_keys) == MAX_IGNORED_KEYS:
                raise MessageError(field, f"the messages have over {MAX_IGNORED_KEYS} unknown keys")
            self._ignored_keys.add(key)
            self.note(f"{name!r} in a message is ignored")


def is_empty(value: object) -> bool:
    """Return whether a value says nothing, as `tool_calls: null` and `annotations: []` do."""
    return value is None or (isinstance(value, (str, list, dict)) and not value)


def _check_item_type(item_type: object, field: str) -> None:
    """Refuse an item of OpenAI's Responses API that is not a message."""
    if item_type == "item_reference":
        raise MessageError(
            field,
            "lown stores no answers, so an item_reference leads nowhere: send the message itself, "
            "as clients do with `store: false`",
        )
    if item_type not in (None, "message"):
        raise MessageError(field, f"lown reads only messages, not {reprlib.repr(item_type)}")


def _source(key: str, value: Any) -> Any:
    """Return a part's image or video in a form that `Request` takes."""
    if not isinstance(value, str):
        return value
    if key == "base64" and value[:5].lower() != "data:":
        return f"data:;base64,{value}"
    if value.startswith("file:///"):
        return url2pathname(urlparse(value).path)
    return value
