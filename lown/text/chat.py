"""A prompt as turns of text and placeholders. Typed text never becomes a placeholder."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lown.errors import check_choice

SYSTEM_MESSAGE = (
    "You are a helpful language and vision assistant. You are able to understand the visual "
    "content that the user provides, and assist the user with a variety of tasks using natural "
    "language."
)


@dataclass
class Turn:
    role: str
    parts: list[str | None]  # None is a placeholder


def make_turns(prompt: str | Sequence[Mapping], visuals: int, preface: str = "") -> list[Turn]:
    """Visuals go where the messages place them, or else open the first user turn.

    `preface` is text that follows the placeholders that open a turn.
    """
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    turns = [_read_message(message) for message in messages]
    if turns[-1].role != "user":
        raise ValueError(
            "the last chat message must be the user's; use `draft` to start the answer"
        )
    if not any(None in turn.parts for turn in turns):
        next(turn for turn in turns if turn.role == "user").parts[:0] = [None] * visuals
    if preface and not any(turn.parts[:1] == [None] for turn in turns):
        raise ValueError("time_instruction needs the video to open its message")
    if turns[0].role != "system":
        turns.insert(0, Turn("system", [SYSTEM_MESSAGE]))
    return [Turn(turn.role, _lay_out(turn.parts, preface)) for turn in turns]


def _read_message(message: object) -> Turn:
    if not isinstance(message, Mapping) or set(message) != {"role", "content"}:
        raise ValueError(
            f"a chat message has a role and a content and no more, not {reprlib.repr(message)}"
        )
    role = check_choice("role", message["role"], ("system", "user", "assistant"))
    content = message["content"]
    return Turn(
        role, [*map(_read_part, content if isinstance(content, (list, tuple)) else [content])]
    )


def _read_part(part: object) -> str | None:
    if isinstance(part, Mapping):
        if part in ({"type": "image"}, {"type": "video"}):
            return None
        if set(part) == {"type", "text"} and part["type"] == "text":
            part = part["text"]
    if not isinstance(part, str):
        raise ValueError(
            'message content is text, {"type": "text", "text": ...}, {"type": "image"} or '
            '{"type": "video"} '
            f"(the files go in `images` and `video`), not {reprlib.repr(part)}"
        )
    return part


def _lay_out(parts: list[str | None], preface: str) -> list[str | None]:
    """Opening placeholders are joined by spaces and end a line; outer whitespace is dropped."""
    opening = next((i for i, part in enumerate(parts) if part is not None), len(parts))
    if opening:
        parts = [*([None, " "] * opening)[:-1], "\n" + preface, *parts[opening:]]
    texts = [""]  # the text before, between and after the placeholders
    for part in parts:
        if part is None:
            texts.append("")
        else:
            texts[-1] += part
    texts[0] = texts[0].lstrip()
    texts[-1] = texts[-1].rstrip()
    return [part for text in texts for part in (text, None)][:-1]
