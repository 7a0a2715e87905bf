"""Checking and sizing a request, from headers alone, before any pixel is read."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image

from lown.decoding.policies import BASELINE
from lown.decoding.settings import Settings, check_together, make_settings, warn_of_idle_options
from lown.decoding.stops import TextStops
from lown.engine.answer_text import shown_text
from lown.engine.media import as_list, is_list, with_conversation
from lown.errors import PromptTooLongError, check_ids, collect_notices, notify
from lown.models.loaded import LoadedModel
from lown.request import IMAGE_OPTIONS, OPTIONS, VIDEO_FILE_OPTIONS, Request, checked_options
from lown.text.chat import PLACEHOLDER, make_turns
from lown.text.messages import Conversation, is_messages, parse_messages
from lown.text.tokenizer import Tokenizer
from lown.vision.encoder import ImageOptions, Visual
from lown.vision.pruning import Pruning
from lown.vision.sampling import MAX_FRAMES, FrameSampling
from lown.vision.sources import HeldImage, hold_frames, hold_image, hold_video_file
from lown_kernels import backend_problem

# Text this much longer than the limit in tokens is refused without being tokenised.
MAX_CHARACTERS_PER_TOKEN = 64
Tiles = list[list[Image.Image]]  # by visual


@dataclass(frozen=True)
class Plan:
    """A request that has been checked, tokenised and sized. Its pixels are still unread."""

    settings: Settings
    prompt_ids: np.ndarray  # with a placeholder for each visual
    visuals: tuple[Visual, ...]
    prefix_lm: bool
    cache: str | None
    refresh_interval: int
    pruning: Pruning | None
    notices: tuple[str, ...] = ()  # what its sender should know, such as an option with no effect

    def read_tiles(self) -> Tiles:
        return [visual.read_tiles() for visual in self.visuals]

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


def check_options(request: Request) -> dict[str, Any]:
    """The checks that need no model, so that a typo does not wait for one to load."""
    options = checked_options(request)
    check_together(options)
    least, most = options["min_pixels"], options["max_pixels"]
    if least and most and least > most:
        raise ValueError(f"min_pixels ({least}) must not exceed max_pixels ({most})")
    for name in ("cache", "prefix_lm"):
        if options[name] and (problem := backend_problem("cpp", torch.device("cpu"))):
            raise ValueError(f"{name} cannot be used: {problem}")
    return options


def make_plan(parts: LoadedModel, request: Request) -> Plan:
    """Return a request's plan, and give each of its notices as a Python warning."""
    plan = make_quiet_plan(parts, request)
    for notice in plan.notices:
        notify(notice)
    return plan


def make_quiet_plan(parts: LoadedModel, request: Request) -> Plan:
    """Return a request's plan. Its notices are in it, for the caller to pass on."""
    with collect_notices() as notices:
        plan = _plan(parts, request)
    return replace(plan, notices=tuple(notices))


def _plan(parts: LoadedModel, request: Request) -> Plan:
    options = check_options(request)
    prompt: Any = request.prompt
    if is_messages(prompt):
        prompt = parse_messages(prompt)
        request = with_conversation(request, prompt)
    if options["refresh_interval"] != OPTIONS["refresh_interval"].default and not options["cache"]:
        notify("refresh_interval has no effect without a cache")
    image_options = ImageOptions(*(options[name] for name in IMAGE_OPTIONS))
    make_visuals = _images if request.video is None else _video
    visuals = make_visuals(parts, request, image_options)
    plan = Plan(
        settings=_settings(parts, options, bool(visuals)),
        prompt_ids=np.array(
            _prompt_ids(parts, prompt, visuals, request.time_instruction), np.int64
        ),
        visuals=visuals,
        prefix_lm=options["prefix_lm"],
        cache=options["cache"],
        refresh_interval=options["refresh_interval"],
        pruning=options["prune"] if visuals else None,
    )
    if (length := plan.full_length - plan.settings.gen_length) > parts.prompt_limit:
        raise PromptTooLongError(
            f"the prompt has {length} tokens ({plan.visual_tokens} visual), over this model's "
            f"limit of {parts.prompt_limit}: shorten the text, or use fewer images or frames"
        )
    return plan


def _images(parts: LoadedModel, request: Request, options: ImageOptions) -> tuple[Visual, ...]:
    images = as_list(request.images)
    _refuse_sampling_options(request)
    if len(images) > MAX_FRAMES:
        raise ValueError(f"a request takes at most {MAX_FRAMES} images, not {len(images)}")
    held = [image if isinstance(image, HeldImage) else hold_image(image) for image in images]
    return tuple(parts.vision.size_images(held, options))


def _video(parts: LoadedModel, request: Request, options: ImageOptions) -> tuple[Visual, ...]:
    video, usual = request.video, parts.family.frame_sampling
    if usual is None:
        raise ValueError(
            f"{parts.family.name} takes no video, since it was not trained on video or lown does "
            "not read its format: pass frames as `images`"
        )
    if as_list(request.images) or options != ImageOptions():
        raise ValueError(
            f"a request with a video takes neither images nor any of {', '.join(IMAGE_OPTIONS)}"
        )
    if is_list(video):
        _refuse_sampling_options(request)
        return (parts.vision.size_video(hold_frames(video)),)  # type: ignore[arg-type]
    if not isinstance(video, (str, os.PathLike)):
        raise ValueError(f"video must be a path or a list of frames, not {type(video).__name__}")
    frames, fps = usual.max_frames, usual.fps
    if request.max_frames is not None:
        frames = int(request.max_frames)
    if request.fps is not None:
        fps = float(request.fps) or None
    return (parts.vision.size_video(hold_video_file(video, FrameSampling(frames, fps))),)


def _refuse_sampling_options(request: Request) -> None:
    for name in VIDEO_FILE_OPTIONS:
        if getattr(request, name) is not OPTIONS[name].default:
            raise ValueError(f"{name} applies only to a video file")


def _tokenizer(parts: LoadedModel, use: str) -> Tokenizer:
    if parts.tokenizer is None:
        raise ValueError(
            "the checkpoint has no tokenizer.json: load it with tokenizer= (--tokenizer), or give "
            f"{use} as token ids"
        )
    return parts.tokenizer


def _within_vocabulary(parts: LoadedModel, name: str, ids: Any, lowest: int = 0) -> tuple[int, ...]:
    ids, rows = check_ids(name, ids, lowest), parts.transformer.config.embedding_rows
    for token in ids:
        if token != PLACEHOLDER and not 0 <= token < rows:
            raise ValueError(f"{name} holds the id {token}, outside the model's {rows} tokens")
    return ids


def _prompt_ids(
    parts: LoadedModel, prompt: Any, visuals: tuple[Visual, ...], with_times: bool
) -> tuple[int, ...]:
    if isinstance(prompt, (str, Conversation)):
        preface = visuals[0].time_text if with_times else None
        turns = make_turns(prompt, len(visuals), parts.family.chat, preface or "")
        characters = sum(len(part or "") for turn in turns for part in turn.parts)
        if characters > MAX_CHARACTERS_PER_TOKEN * parts.prompt_limit:
            raise PromptTooLongError(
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
    if parts.family.check_prompt:
        parts.family.check_prompt(ids, parts.token_ids)
    return ids


def _option_ids(parts: LoadedModel, name: str, value: str | tuple[int, ...]) -> tuple[int, ...]:
    """An option is a setting, not the user's question, so its text may name control tokens."""
    if not isinstance(value, str):
        return _within_vocabulary(parts, name, value)
    ids = _tokenizer(parts, name).encode_with_controls(value)
    if value and not ids:
        raise ValueError(f"{name} needs a token, and this model has none for {value[:20]!r}")
    return _within_vocabulary(parts, name, ids)


def _stops(
    parts: LoadedModel, given: list[str | tuple[int, ...]] | None
) -> tuple[list[tuple[int, ...]], TextStops | None]:
    """Strings add to the family's stops. A list of ids alone, or an empty one, replaces them."""
    own: list[tuple[int, ...]] = [(token,) for token in parts.ids_of(parts.family.stops)]
    if given is None:
        return own, None
    strings = tuple(stop for stop in given if isinstance(stop, str))
    id_stops = own if strings else []
    for stop in given:
        ids = _option_ids(parts, "each stop", stop)
        if not isinstance(stop, str):
            id_stops.append(ids)
        elif not stop or any(name in stop for name in _tokenizer(parts, "a stop").control_ids):
            id_stops.append(ids)  # a control token leaves no text to match
    return id_stops, TextStops(strings, partial(shown_text, parts)) if strings else None


def _settings(parts: LoadedModel, options: Mapping[str, Any], has_image: bool) -> Settings:
    """Fill in the model's own defaults, and turn text into token ids."""
    family = parts.family
    filled = dict(options)
    for name, default in family.option_defaults.items():
        if filled[name] is None:
            filled[name] = OPTIONS[name].check(name, default)
    filled["gen_length"] = filled["gen_length"] or parts.gen_length
    filled["stop"], text_stops = _stops(parts, options["stop"])
    for name in ("draft", "suffix"):
        if options[name] is not None:
            filled[name] = _option_ids(parts, name, options[name])
    repeatable_token = parts.token_ids[family.repeatable] if family.repeatable else None
    settings = make_settings(filled, parts.mask_id, repeatable_token, has_image, text_stops)
    warn_of_idle_options(options, settings)
    return settings
