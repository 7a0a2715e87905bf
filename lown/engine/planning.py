"""Checking and sizing a request, from headers alone, before any pixel is read."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from lown.decoding.parallel import Parallel
from lown.decoding.policies import BASELINE, Policy
from lown.decoding.schedules import Schedule
from lown.decoding.settings import Settings, check_lengths, make_settings
from lown.errors import check_choice, check_flag, check_ids, check_integer, check_number
from lown.models.parts import Parts
from lown.request import DEFAULT_REFRESH_INTERVAL, Request
from lown.text.chat import make_turns
from lown.text.special_tokens import PLACEHOLDER
from lown.text.tokenizer import Tokenizer
from lown.vision.pruning import Pruning
from lown.vision.sampling import MAX_FRAMES, FrameSampling
from lown.vision.visuals import Visual, plan_frames, plan_image, plan_video
from lown_kernels import extension

# Text this much longer than the limit in tokens is refused without being tokenised.
_MOST_CHARACTERS_A_TOKEN = 64


@dataclass(frozen=True)
class Plan:
    settings: Settings
    prompt_ids: np.ndarray  # with a placeholder for each visual
    visuals: tuple[Visual, ...]
    prefix_lm: bool
    cache: str | None
    refresh_interval: int
    pruning: Pruning | None

    @property
    def visual_tokens(self) -> int:
        return sum(visual.layout.tokens for visual in self.visuals)

    @property
    def text_length(self) -> int:
        """Of the TEXT-ONLY view: the prompt's text, the response and the suffix."""
        prompt = len(self.prompt_ids) - len(self.visuals)
        return prompt + self.settings.gen_length + len(self.settings.suffix)

    @property
    def full_length(self) -> int:
        return self.text_length + self.visual_tokens

    @property
    def cache_lengths(self) -> tuple[int, int]:
        """The rows of cache that the FULL and the TEXT-ONLY view need."""
        if not (self.cache or self.prefix_lm):
            return 0, 0
        return self.full_length, 0 if self.settings.policy == BASELINE else self.text_length


def check_options(request: Request) -> None:
    """The checks that need no model, so that a typo does not wait for one to load."""
    if not isinstance(request, Request):
        raise ValueError(f"each request must be a lown.Request, not {type(request).__name__}")
    Policy.parse(request.policy)
    Schedule.parse(request.schedule)
    Parallel.parse(request.parallel)
    Pruning.parse(request.prune)
    check_flag("prefix_lm", request.prefix_lm)
    check_flag("time_instruction", request.time_instruction)
    check_integer("refresh_interval", request.refresh_interval, 1)
    if request.gen_length is not None:
        check_lengths(request.gen_length, request.steps, request.block_length)
    if request.image_mode is not None:
        check_choice("image_mode", request.image_mode, ("anyres", "pad"))
    if request.cache is not None:
        check_choice("cache", request.cache, ("prefix", "dual"))
    if (request.cache or request.prefix_lm) and extension.native is None:
        raise ValueError(
            f"{'cache' if request.cache else 'prefix_lm'} cannot be used: {extension.problem}"
        )


def make_plan(parts: Parts, request: Request) -> Plan:
    check_options(request)
    if request.refresh_interval != DEFAULT_REFRESH_INTERVAL and not request.cache:
        warnings.warn("refresh_interval has no effect without a cache", stacklevel=2)
    visuals = _video(parts, request) if request.video is not None else _images(parts, request)
    plan = Plan(
        settings=_settings(parts, request, bool(visuals)),
        prompt_ids=np.array(_prompt_ids(parts, request, visuals), np.int64),
        visuals=visuals,
        prefix_lm=request.prefix_lm,
        cache=request.cache,
        refresh_interval=request.refresh_interval,
        pruning=Pruning.parse(request.prune) if visuals else None,
    )
    if (length := plan.full_length - plan.settings.gen_length) > parts.prompt_limit:
        raise ValueError(
            f"the prompt has {length} tokens ({plan.visual_tokens} visual), over this model's "
            f"limit of {parts.prompt_limit}: shorten the text, or use fewer images or frames"
        )
    return plan


def _image_list(request: Request) -> list[Any]:
    images = request.images
    if isinstance(images, (list, tuple)) or getattr(images, "ndim", 0) == 4:
        return list(images)  # type: ignore[arg-type]
    return [] if images is None else [images]


def _images(parts: Parts, request: Request) -> tuple[Visual, ...]:
    images = _image_list(request)
    mode = request.image_mode or ("pad" if len(images) > 1 else parts.single_image_mode)
    _refuse_sampling_options(request)
    if len(images) > MAX_FRAMES:
        raise ValueError(f"a request takes at most {MAX_FRAMES} images, not {len(images)}")
    return tuple(plan_image(image, mode, parts.tiling) for image in images)


def _video(parts: Parts, request: Request) -> tuple[Visual, ...]:
    video, usual = request.video, parts.family.frame_sampling
    if usual is None:
        raise ValueError(f"{parts.family.name} was not trained on video: pass frames as `images`")
    if _image_list(request) or request.image_mode is not None:
        raise ValueError("a request with a video takes neither images nor image_mode")
    if isinstance(video, (list, tuple)) or getattr(video, "ndim", 0) == 4:
        _refuse_sampling_options(request)
        return (plan_frames(video, parts.tiling),)  # type: ignore[arg-type]
    if not isinstance(video, (str, os.PathLike)):
        raise ValueError(f"video must be a path or a list of frames, not {type(video).__name__}")
    frames, fps = usual.max_frames, usual.fps
    if request.max_frames is not None:
        frames = check_integer("max_frames", request.max_frames, 1, MAX_FRAMES)
    if request.fps is not None:
        fps = check_number("fps", request.fps, 1000, zero=True) or None
    return (plan_video(video, FrameSampling(frames, fps), parts.tiling),)


def _refuse_sampling_options(request: Request) -> None:
    if request.max_frames is not None or request.fps is not None or request.time_instruction:
        raise ValueError("max_frames, fps and time_instruction apply only to a video file")


def _tokenizer(parts: Parts, use: str) -> Tokenizer:
    if parts.tokenizer is None:
        raise ValueError(
            f"the checkpoint has no tokenizer.json: add it, or give {use} as token ids"
        )
    return parts.tokenizer


def _within_vocabulary(parts: Parts, name: str, ids: Any, lowest: int = 0) -> tuple[int, ...]:
    ids, rows = check_ids(name, ids, lowest), parts.transformer.config.embedding_rows
    for token in ids:
        if token != PLACEHOLDER and not 0 <= token < rows:
            raise ValueError(f"{name} holds the id {token}, outside the model's {rows} tokens")
    return ids


def _prompt_ids(parts: Parts, request: Request, visuals: tuple[Visual, ...]) -> tuple[int, ...]:
    prompt: Any = request.prompt
    with_times = request.time_instruction
    if isinstance(prompt, str) or (
        isinstance(prompt, (list, tuple)) and prompt and isinstance(prompt[0], Mapping)
    ):
        turns = make_turns(prompt, len(visuals), (visuals[0].time_text or "") if with_times else "")
        characters = sum(len(part or "") for turn in turns for part in turn.parts)
        if characters > _MOST_CHARACTERS_A_TOKEN * parts.prompt_limit:
            raise ValueError(
                f"the prompt has {characters} characters, far over this model's limit of "
                f"{parts.prompt_limit} tokens"
            )
        prompt = _tokenizer(parts, "the prompt").encode_chat(turns)
    elif with_times:
        raise ValueError("time_instruction needs a prompt in text, not token ids")
    elif not isinstance(prompt, (list, tuple, range)) and not hasattr(prompt, "tolist"):
        raise ValueError(
            f"prompt must be text, chat messages or token ids, not {type(prompt).__name__}"
        )
    ids = _within_vocabulary(parts, "prompt", prompt, PLACEHOLDER)
    if not ids:
        raise ValueError("the prompt is empty")
    if (placeholders := ids.count(PLACEHOLDER)) != len(visuals):
        raise ValueError(
            f"the prompt has {placeholders} placeholders for {len(visuals)} images or videos"
        )
    return ids


def _settings(parts: Parts, request: Request, has_image: bool) -> Settings:
    def ids(name: str, value: Any) -> tuple[int, ...]:
        # These are settings, not the user's question, so they may name control tokens.
        if isinstance(value, str):
            text, value = value, _tokenizer(parts, name).encode_with_controls(value)
            if text and not value:
                raise ValueError(f"{name} needs a token, and this model has none for {text[:20]!r}")
        return _within_vocabulary(parts, name, value)

    family = parts.family
    stop: Any = [request.stop] if isinstance(request.stop, str) else request.stop
    if stop is None:
        stop = [[token] for token in parts.ids_of(family.stops)]
    elif isinstance(stop, (list, tuple)):
        stop = [ids("each stop", each) for each in stop]
    return make_settings(
        mask_id=parts.mask_id,
        has_image=has_image,
        gen_length=parts.gen_length if request.gen_length is None else request.gen_length,
        steps=request.steps,
        block_length=request.block_length,
        temperature=request.temperature,
        seed=request.seed,
        stop=stop,
        draft=None if request.draft is None else ids("draft", request.draft),
        suffix=() if request.suffix is None else ids("suffix", request.suffix),
        schedule=request.schedule,
        policy=request.policy,
        parallel=request.parallel,
        repeatable_token=parts.token_ids[family.repeatable] if family.repeatable else None,
    )
