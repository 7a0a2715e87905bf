"""A question and how to answer it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

from lown.errors import check_choice
from lown.vision.images import ImageSource

DEFAULT_REFRESH_INTERVAL = 32
Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]


@dataclass(frozen=True)
class Request:
    """The arguments of `Model.generate`. Where the default is `None`, the model chooses.

    Attributes:
        prompt: text, chat messages, or token ids with -200 for each image or video.
        images: paths, PIL images or arrays.
        video: a file, or a list of frames used as given.
        image_mode: "anyres" or "pad". By default anyres for one image and pad for several.
        gen_length: the response's length in tokens, 128 by default.
        steps: the total over all blocks; by default `gen_length`.
        block_length: must divide `gen_length`; by default equal to it.
        temperature: 0 is greedy.
        seed: for sampling and the random policy. By default drawn from torch's generator.
        stop: strings or lists of ids. `None` is the family's own; `[]` is none.
        suffix: fixed text or ids after the response.
        draft: ids that pre-fill the response, the mask id marking holes.
        schedule: `None` (uniform), "shift:S", "cosine", "logit_normal" or "linear".
        prefix_lm: the prompt attends only to itself, as LaViDa was trained to allow.
        policy: "lown", "baseline", "routing", "routing+order", "period:P" or "random:P".
        cache: Fast-dLLM's "prefix" or "dual" cache. Both are approximations.
        refresh_interval: a view's cache is rebuilt at every this many of its forwards.
        parallel: Fast-dLLM's "factor:F" or "threshold:T".
        prune: "redvtp:R" or "zoo:R", keeping that share of the visual tokens.
        max_frames: the most frames to take from a video file.
        fps: frames to take a second, while they fit `max_frames`; 0 always spreads them evenly.
        time_instruction: tell the model the frames' times, in VidLaDA's words.
    """

    prompt: Prompt
    images: Sequence[ImageSource] | ImageSource | None = None
    _: KW_ONLY
    video: str | os.PathLike | Sequence[ImageSource] | None = None
    image_mode: str | None = None
    gen_length: int | None = None
    steps: int | None = None
    block_length: int | None = None
    temperature: float = 0.0
    seed: int | None = None
    stop: Sequence[str | Sequence[int]] | str | None = None
    suffix: str | Sequence[int] | None = None
    draft: Sequence[int] | None = None
    schedule: str | None = None
    prefix_lm: bool = False
    policy: str = "lown"
    cache: str | None = None
    refresh_interval: int = DEFAULT_REFRESH_INTERVAL
    parallel: str | None = None
    prune: str | None = None
    max_frames: int | None = None
    fps: float | None = None
    time_instruction: bool = False

    def __new__(cls, /, *args: Any, **options: Any) -> "Request":
        known = [field.name for field in fields(cls)]
        for name in options:
            check_choice("option", name, known)
        return super().__new__(cls)


FIELDS = tuple(field.name for field in fields(Request))
# How to answer, as against what is asked.
OPTIONS = tuple(name for name in FIELDS if name not in ("prompt", "images", "video"))


def changed_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those that differ from their defaults, as plain values that JSON can hold."""
    defaults = {field.name: field.default for field in fields(Request)}
    plain = {
        name: value.tolist() if hasattr(value, "tolist") else value
        for name, value in options.items()
    }
    return {name: value for name, value in plain.items() if value != defaults[name]}
