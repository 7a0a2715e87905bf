"""A request's images and video, wherever it gives them: in its fields or in its chat messages."""

import os
import reprlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any
from urllib.parse import urlparse
from urllib.request import url2pathname

from lown.paths import is_data_uri
from lown.request import Request
from lown.vision.payloads import path_of

# The types of OpenAI's and transformers' message parts.
_KINDS = {
    "image": "image",
    "image_url": "image",
    "input_image": "image",
    "video": "video",
    "video_url": "video",
}
_TEXT_TYPES = ("text", "input_text", "output_text")
_SOURCE_KEYS = ("image", "image_url", "video", "video_url", "url", "path", "base64")


def is_list(media: Any) -> bool:
    """Whether these are several images or frames. An array of four dimensions is a list too."""
    return isinstance(media, (list, tuple)) or getattr(media, "ndim", 0) == 4


def as_list(media: Any) -> list[Any]:
    if is_list(media):
        return list(media)
    return [] if media is None else [media]


def media_paths(request: Request) -> list[str | os.PathLike]:
    """The files that a request reads."""
    request = lift_media(request)
    paths = map(path_of, as_list(request.images) + as_list(request.video))
    return [path for path in paths if path is not None]


def lift_media(request: Request) -> Request:
    """Move what the message parts hold into `images` and `video`, and leave the parts bare."""
    prompt = request.prompt
    if not isinstance(prompt, (list, tuple)) or not all(isinstance(m, Mapping) for m in prompt):
        return request
    found: dict[str, list[Any]] = {"image": [], "video": []}  # None for a part that was bare
    messages = [_lift_message(message, found) for message in prompt]
    images, videos = found["image"], found["video"]
    is_held = [source is not None for source in images + videos]
    if not any(is_held):
        return replace(request, prompt=messages)
    if not all(is_held) or as_list(request.images) or request.video is not None:
        raise ValueError(
            "give every image and video in its message part, or all of them in `images` and "
            "`video`, but not some in each"
        )
    if len(videos) > 1:
        raise ValueError(f"a request takes one video, not {len(videos)}")
    video = videos[0] if videos else None
    return replace(request, prompt=messages, images=images or None, video=video)


def _lift_message(message: Mapping, found: dict[str, list[Any]]) -> Mapping:
    content = message.get("content")
    if isinstance(content, Mapping):
        return {**message, "content": _lift_part(content, found)}
    if not isinstance(content, (list, tuple)):
        return message
    return {**message, "content": [_lift_part(part, found) for part in content]}


def _lift_part(part: Any, found: dict[str, list[Any]]) -> Any:
    if not isinstance(part, Mapping) or not isinstance(part.get("type"), str):
        return part
    # A dataset gives every part every key, with None where the key does not apply.
    given = {key: value for key, value in part.items() if value is not None and key != "type"}
    if part["type"] in _TEXT_TYPES:
        return {"type": "text", **given}
    if part["type"] not in _KINDS:
        return part
    kind = _KINDS[part["type"]]
    found[kind].append(_source(given))
    return {"type": kind}


def _source(given: dict[str, Any]) -> Any:
    """The image or video among a part's keys, or None if it has none."""
    for key in ("image_url", "video_url"):
        if isinstance(given.get(key), Mapping):
            given = {**given.pop(key), **given}
    if given.pop("detail", "auto") not in ("auto", "high", None):
        raise ValueError("an image's `detail` must be auto or high; for less, use image_mode 'pad'")
    if not given:
        return None
    key = next(iter(given))
    if len(given) > 1 or key not in _SOURCE_KEYS:
        raise ValueError(
            f"an image or video part has one of {', '.join(_SOURCE_KEYS)}, and nothing else, not "
            f"{reprlib.repr(list(given))}"
        )
    source = given[key]
    if isinstance(source, str) and key == "base64" and not is_data_uri(source):
        return f"data:;base64,{source}"
    if isinstance(source, str) and source.startswith("file:///"):
        return url2pathname(urlparse(source).path)
    return source
