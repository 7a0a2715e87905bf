"""A request's images and video, wherever it gives them: in its fields or in its chat messages."""

import os
from dataclasses import replace
from typing import Any

from lown.request import Request
from lown.text.messages import Conversation, is_messages, parse_messages
from lown.vision.payloads import path_of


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
    request = lift_media(request)
    paths = map(path_of, as_list(request.images) + as_list(request.video))
    return [path for path in paths if path is not None]


def lift_media(request: Request) -> Request:
    """Return the request with the media of its messages moved into `images` and `video`."""
    if not is_messages(request.prompt):
        return request
    return with_conversation(request, parse_messages(request.prompt))


def with_conversation(request: Request, conversation: Conversation) -> Request:
    """Return what `lift_media` does, for a request whose messages have been parsed."""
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
