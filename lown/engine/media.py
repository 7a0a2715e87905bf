"""A request's images and video, wherever it gives them: in its fields or in its chat messages."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lown.request import Request
from lown.text.messages import Conversation, Media, MessageError, is_messages, parse_messages
from lown.vision.payloads import path_of
from lown.vision.sampling import MAX_FRAMES
from lown.vision.sources import TOO_MANY_IMAGES, HeldImage, HeldPages, hold_pages


def is_list(media: Any) -> bool:
    """Return whether these are several images or frames, as an array of four dimensions is too."""
    return isinstance(media, (list, tuple)) or getattr(media, "ndim", 0) == 4


def as_list(media: Any) -> list[Any]:
    """Return none, one or several images as a list."""
    if is_list(media):
        return list(media)
    return [] if media is None else [media]


def media_paths(request: Request) -> list[str | os.PathLike]:
    """Return the files that a request reads."""
    request = lift_untrusted_media(request)
    paths = map(path_of, as_list(request.images) + as_list(request.video))
    return [path for path in paths if path is not None]


def lift_media(request: Request) -> Request:
    """Return the request with the media of its messages moved into `images` and `video`.

    A string in a part is taken for a path, which is right only for the user's own request file.
    """
    if not is_messages(request.prompt):
        return request
    return _lifted(request, parse_messages(request.prompt))


def lift_untrusted_media(request: Request) -> Request:
    """Return what `lift_media` does, but refuse a part that names a file in a string."""
    if not is_messages(request.prompt):
        return request
    return with_conversation(request, parse_messages(request.prompt))


def with_conversation(request: Request, conversation: Conversation) -> Request:
    """Return what `lift_untrusted_media` does, for a request whose messages have been parsed."""
    for part in conversation.media:
        if any(map(_is_path_in_a_string, as_list(part.source))):
            field = "images" if part.kind == "image" else "video"
            raise MessageError(
                part.field,
                "a string in a chat message cannot name a file, since messages may come from "
                f"anyone: give a pathlib.Path, or pass the file in `{field}=`",
            )
    return _lifted(request, conversation)


def _is_path_in_a_string(source: Any) -> bool:
    path = path_of(source)
    return isinstance(path, str) and "://" not in path  # an address has its own refusal


def _lifted(request: Request, conversation: Conversation) -> Request:
    messages = [message.without_sources for message in conversation.messages]
    media = conversation.media
    has_source = [part.source is not None for part in media]
    if not any(has_source):
        return replace(request, prompt=messages)
    if not all(has_source) or as_list(request.images) or request.video is not None:
        raise ValueError(
            "give every image and video in its message part, or all of them in `images` and "
            "`video`, but not some in each"
        )
    images = [part.source for part in media if part.kind == "image"]
    videos = [part.source for part in media if part.kind == "video"]
    if len(videos) > 1:
        raise ValueError(f"a request takes one video, not {len(videos)}")
    video = videos[0] if videos else None
    return replace(request, prompt=messages, images=images or None, video=video)


def hold_images(request: Request, prompt: Any) -> tuple[list[HeldImage], Any]:
    """Return a request's images page by page, and its prompt with a place for each page.

    Token ids are an exact layout, so they must already have a placeholder for each page.
    """
    sources = as_list(request.images)
    if len(sources) > MAX_FRAMES:
        raise ValueError(f"a request takes at most {MAX_FRAMES} images, not {len(sources)}")
    images: list[HeldImage] = []
    page_counts = []
    for source in sources:
        held = source if isinstance(source, HeldPages) else hold_pages(source)
        images += held.pages
        page_counts.append(len(held.pages))
        if len(images) > MAX_FRAMES:
            raise ValueError(TOO_MANY_IMAGES)
    if isinstance(prompt, Conversation) and len(prompt.media) == len(sources):
        prompt = _with_media_repeated(prompt, page_counts)
    return images, prompt


def _with_media_repeated(conversation: Conversation, counts: Sequence[int]) -> Conversation:
    remaining = iter(counts)
    messages = []
    for message in conversation.messages:
        parts: list[str | Media] = []
        for part in message.parts:
            parts += [part] * (next(remaining) if isinstance(part, Media) else 1)
        messages.append(replace(message, parts=tuple(parts)))
    return replace(conversation, messages=tuple(messages))
