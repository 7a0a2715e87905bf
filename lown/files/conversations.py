"""A stored conversation, in LLaVA's form or as chat messages, as a prompt and its right answer."""

import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeGuard

from lown.text.messages import Media, is_messages, parse_messages

_LLAVA_ROLES = {"human": "user", "gpt": "assistant"}
_MEDIA_MARK = re.compile("<image>|<video>")


def is_stored_conversation(prompt: object) -> TypeGuard[Sequence[Any]]:
    """Return whether a prompt is in LLaVA's form, or is messages that end with the answer."""
    if not is_messages(prompt) or not isinstance(prompt[-1], Mapping):
        return False
    return "from" in prompt[-1] or prompt[-1].get("role") == "assistant"


def split_conversation(
    turns: Sequence[Any], num_images: int, has_video: bool
) -> tuple[list[dict[str, Any]], str | None]:
    """Return the messages up to the last question, and the assistant's answer to it, if any."""
    messages = [_as_message(turn) for turn in turns]
    answer = None
    if messages[-1].get("role") == "assistant":
        parts = parse_messages(messages[-1:]).messages[0].parts
        answer = "".join(part for part in parts if not isinstance(part, Media))
        messages.pop()
    if not messages:
        raise ValueError("the conversation has an answer, but no question")

    texts = [message.get("content") for message in messages]
    num_marks = sum(len(_MEDIA_MARK.findall(text)) for text in texts if isinstance(text, str))
    num_visuals = num_images + has_video
    if num_marks and num_marks != num_visuals:
        raise ValueError(
            f"the conversation has {num_marks} <image> marks for {num_visuals} images or videos"
        )
    for message, text in zip(messages, texts, strict=True):
        if isinstance(text, str) and _MEDIA_MARK.search(text):
            kind = "video" if has_video else "image"
            message["content"] = interleave_media(_MEDIA_MARK.split(text), kind)
    return messages, answer


def edit_question(prompt: Any, edit: Callable[[str], str]) -> Any:
    """Return the prompt with its question edited. In messages, that is the last one's last text."""
    if isinstance(prompt, str):
        return edit(prompt)
    last = prompt[-1] if is_messages(prompt) else None
    content = last.get("content") if isinstance(last, Mapping) else None
    if not isinstance(content, (str, list)) or prompt[-1].get("role") != "user":
        raise ValueError("the question must be text, or messages that end with the user's")
    if isinstance(content, str):
        return [*prompt[:-1], {**prompt[-1], "content": edit(content)}]

    parts = list(content)
    read_parts = parse_messages(prompt[-1:]).messages[0].parts
    texts = [(index, part) for index, part in enumerate(read_parts) if isinstance(part, str)]
    index, question = texts[-1] if texts else (len(parts), "")
    parts[index : index + 1] = [edit(question)]
    return [*prompt[:-1], {**prompt[-1], "content": parts}]


def interleave_media(texts: Sequence[str], kind: str) -> list[Any]:
    """Return a message's parts, with the place of an image or a video between each two texts."""
    parts: list[Any] = []
    for text in texts:
        # Images that open the message get their spaces and newline from the chat layout.
        if not any(isinstance(part, str) for part in parts):
            text = text.lstrip()
        if text:
            parts.append(text)
        parts.append({"type": kind})
    return parts[:-1]


def _as_message(turn: Any) -> dict[str, Any]:
    if not isinstance(turn, Mapping):
        raise ValueError(f"a conversation's turn must be an object, not {reprlib.repr(turn)}")
    if "from" in turn:
        speaker = str(turn["from"]).lower()
        return {"role": _LLAVA_ROLES.get(speaker, speaker), "content": turn.get("value")}
    content = turn.get("content")
    if not isinstance(content, list):
        return dict(turn)
    # Data sets for training number their image parts, which stand in that order anyway.
    parts = [{**part, "index": None} if isinstance(part, Mapping) else part for part in content]
    return {**turn, "content": parts}
