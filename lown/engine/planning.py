"""Checking and sizing a request, from headers alone, before any pixel is read."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from lown.decoding.policies import BASELINE
from lown.decoding.settings import Settings, check_together, make_settings, warn_of_idle_options
from lown.decoding.stops import TextStops
from lown.engine.answer_format import plan_format, under_format
from lown.engine.answer_text import shown_text
from lown.engine.media import as_list, hold_images, is_list, with_conversation
from lown.engine.picture_cache import Picture, PictureCache, picture_cache
from lown.errors import PromptTooLongError, check_ids, collect_notices, notify
from lown.formats.compiling import CompiledFormat
from lown.formats.options import format_of
from lown.models.loaded import LoadedModel
from lown.request import IMAGE_OPTIONS, OPTIONS, VIDEO_FILE_OPTIONS, Request, checked_options
from lown.text.chat import PLACEHOLDER, make_turns
from lown.text.messages import Conversation, is_messages, parse_messages
from lown.text.tokenizer import Tokenizer
from lown.vision.encoder import ImageOptions, Visual
from lown.vision.pruning import Pruning
from lown.vision.sampling import FrameSampling
from lown.vision.sources import hold_frames, hold_video_file
from lown_kernels import backend_problem

# Text this much longer than the limit in tokens is refused without being tokenised.
MAX_CHARACTERS_PER_TOKEN = 64
Tiles = list[Picture]  # by visual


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
    pictures: PictureCache  # the model's
    format: CompiledFormat | None = None  # what the answer must fit
    notices: tuple[str, ...] = ()  # what its sender should know, such as an option with no effect
    added_length: int = 0  # how far the response has grown past its first `gen_length`
    tiles: Tiles | None = None  # set by `with_tiles`

    def read_tiles(self) -> Tiles:
        """Read and resize the pictures that the model does not know. Any thread may call it."""
        return self.tiles or [self.read_visual(visual) for visual in self.visuals]

    def read_visual(self, visual: Visual) -> Picture:
        is_scored = self.pruning is not None and self.pruning.method == "zoo"
        return self.pictures.read(visual, is_scored)

    def with_tiles(self, tiles: Tiles) -> "Plan":
        """Return the plan with these in place of its sources, whose bytes can then be freed."""
        visuals = tuple(Visual(visual.layout, read_tiles=list) for visual in self.visuals)
        return replace(self, visuals=visuals, tiles=tiles)

    @property
    def visual_tokens(self) -> int:
        return sum(visual.layout.tokens for visual in self.visuals)

    @property
    def response_length(self) -> int:
        return self.settings.gen_length + self.added_length

    def grown_to(self, response_length: int) -> "Plan":
        return replace(self, added_length=response_length - self.settings.gen_length)

    @property
    def text_length(self) -> int:
        """The length of the TEXT-ONLY view: the prompt's text, the response and the suffix."""
        prompt = len(self.prompt_ids) - len(self.visuals)
        return prompt + self.response_length + len(self.settings.suffix)

    @property
    def full_length(self) -> int:
        """The length of the FULL view, which also has the visual tokens."""
        return self.text_length + self.visual_tokens

    @property
    def cache_lengths(self) -> tuple[int, int]:
        """The rows of cache that the FULL and the TEXT-ONLY view need."""
        if not (self.cache or self.prefix_lm):
            return 0, 0
        return self.full_length, 0 if self.settings.policy == BASELINE else self.text_length


def check_options(request: Request) -> dict[str, Any]:
    """Return a request's options, after the checks that need no model and so need no wait."""
    options = checked_options(request)
    check_together(options)
    format_of(options)
    min_pixels, max_pixels = options["min_pixels"], options["max_pixels"]
    if min_pixels and max_pixels and min_pixels > max_pixels:
        raise ValueError(f"min_pixels ({min_pixels}) must not exceed max_pixels ({max_pixels})")
    for name in ("fast", "cache", "prefix_lm"):
        if options[name] and (problem := backend_problem("cpp", torch.device("cpu"))):
            raise ValueError(f"{name} cannot be used: {problem}")
    return options


def make_plan(loaded: LoadedModel, request: Request) -> Plan:
    """Return a request's plan, and give each of its notices as a Python warning."""
    plan = make_quiet_plan(loaded, request)
    for notice in plan.notices:
        notify(notice)
    return plan


def make_quiet_plan(loaded: LoadedModel, request: Request) -> Plan:
    """Return a request's plan. Its notices are in it, for the caller to pass on."""
    with collect_notices() as notices:
        plan = _plan(loaded, request)
    return replace(plan, notices=tuple(notices))


def _plan(loaded: LoadedModel, request: Request) -> Plan:
    options = check_options(request)
    prompt: Any = request.prompt
    if is_messages(prompt):
        prompt = parse_messages(prompt)
        request = with_conversation(request, prompt)
    if options["refresh_interval"] != OPTIONS["refresh_interval"].default and not options["cache"]:
        notify("refresh_interval has no effect without a cache")
    image_options = ImageOptions(*(options[name] for name in IMAGE_OPTIONS))
    if request.video is None:
        _refuse_sampling_options(request)
        images, prompt = hold_images(request, prompt)
        visuals = tuple(loaded.vision.size_images(images, image_options))
    else:
        visuals = _video(loaded, request, image_options)
    settings = _settings(loaded, options, bool(visuals))
    prompt_ids = _prompt_ids(loaded, prompt, visuals, request.time_instruction)
    plan = Plan(
        settings=settings,
        prompt_ids=np.array(prompt_ids, np.int64),
        visuals=visuals,
        prefix_lm=options["prefix_lm"],
        cache=options["cache"],
        refresh_interval=options["refresh_interval"],
        pruning=options["prune"] if visuals else None,
        pictures=picture_cache(loaded),
    )
    if (length := plan.full_length - plan.settings.gen_length) > loaded.prompt_limit:
        raise PromptTooLongError(
            f"the prompt has {length} tokens ({plan.visual_tokens} visual), over this model's "
            f"limit of {loaded.prompt_limit}: shorten the text, or use fewer images or frames"
        )
    # This comes last, so that no other refusal waits for it.
    format = plan_format(loaded, options)
    if format is None:
        return plan
    return replace(plan, format=format, settings=under_format(settings, format, options))


def _video(loaded: LoadedModel, request: Request, options: ImageOptions) -> tuple[Visual, ...]:
    video = request.video
    usual = loaded.family.frame_sampling
    if usual is None:
        raise ValueError(
            f"{loaded.family.name} takes no video, since it was not trained on video or lown does "
            "not read its format: pass frames as `images`"
        )
    if as_list(request.images) or options != ImageOptions():
        raise ValueError(
            f"a request with a video takes neither images nor any of {', '.join(IMAGE_OPTIONS)}"
        )
    if is_list(video):
        _refuse_sampling_options(request)
        return (loaded.vision.size_video(hold_frames(video)),)  # type: ignore[arg-type]
    if not isinstance(video, (str, os.PathLike)):
        raise ValueError(f"video must be a path or a list of frames, not {type(video).__name__}")
    frames, fps = usual.max_frames, usual.fps
    if request.max_frames is not None:
        frames = int(request.max_frames)
    if request.fps is not None:
        fps = float(request.fps) or None
    return (loaded.vision.size_video(hold_video_file(video, FrameSampling(frames, fps))),)


def _refuse_sampling_options(request: Request) -> None:
    for name in VIDEO_FILE_OPTIONS:
        if getattr(request, name) is not OPTIONS[name].default:
            raise ValueError(f"{name} applies only to a video file")


def _tokenizer(loaded: LoadedModel, use: str) -> Tokenizer:
    if loaded.tokenizer is None:
        raise ValueError(
            "the checkpoint has no tokenizer.json: load it with tokenizer= (--tokenizer), or give "
            f"{use} as token ids"
        )
    return loaded.tokenizer


def _within_vocabulary(
    loaded: LoadedModel, name: str, ids: Any, lowest: int = 0
) -> tuple[int, ...]:
    """Return `ids` as a tuple, after checking that the model has an embedding for each."""
    ids = check_ids(name, ids, lowest)
    rows = loaded.transformer.config.embedding_rows
    for token in ids:
        if token != PLACEHOLDER and not 0 <= token < rows:
            raise ValueError(f"{name} holds the id {token}, outside the model's {rows} tokens")
    return ids


def _prompt_ids(
    loaded: LoadedModel, prompt: Any, visuals: tuple[Visual, ...], with_times: bool
) -> tuple[int, ...]:
    """Return the prompt's checked token ids, with a placeholder for each visual."""
    if isinstance(prompt, (str, Conversation)):
        preface = visuals[0].time_text if with_times else None
        turns = make_turns(prompt, len(visuals), loaded.family.chat, preface or "")
        characters = sum(len(part or "") for turn in turns for part in turn.parts)
        if characters > MAX_CHARACTERS_PER_TOKEN * loaded.prompt_limit:
            raise PromptTooLongError(
                f"the prompt has {characters} characters, far over this model's limit of "
                f"{loaded.prompt_limit} tokens"
            )
        prompt = _tokenizer(loaded, "the prompt").encode_chat(turns)
    elif with_times:
        raise ValueError("time_instruction needs a prompt in text, not token ids")
    elif not isinstance(prompt, (list, tuple, range)) and not hasattr(prompt, "tolist"):
        raise ValueError(
            f"prompt must be text, chat messages or token ids, not {type(prompt).__name__}"
        )
    ids = _within_vocabulary(loaded, "prompt", prompt, PLACEHOLDER)
    if not ids:
        raise ValueError("the prompt is empty")
    if (placeholders := ids.count(PLACEHOLDER)) != len(visuals):
        raise ValueError(
            f"the prompt has {placeholders} placeholders for {len(visuals)} images or videos"
            " (each page of a file is an image)"
        )
    if loaded.family.check_prompt:
        loaded.family.check_prompt(ids, loaded.token_ids)
    return ids


def _option_ids(loaded: LoadedModel, name: str, value: str | tuple[int, ...]) -> tuple[int, ...]:
    """Return an option's token ids. Unlike a question, its text may name control tokens."""
    if not isinstance(value, str):
        return _within_vocabulary(loaded, name, value)
    ids = _tokenizer(loaded, name).encode_with_controls(value)
    if value and not ids:
        raise ValueError(f"{name} needs a token, and this model has none for {value[:20]!r}")
    return _within_vocabulary(loaded, name, ids)


def _stops(
    loaded: LoadedModel, given: list[str | tuple[int, ...]] | None
) -> tuple[list[tuple[int, ...]], TextStops | None]:
    """Return the stops to find as token ids, and those to find in the text.

    Strings add to the family's stops. Lists of ids alone, or an empty list, replace them.
    """
    own: list[tuple[int, ...]] = [(token,) for token in loaded.ids_of(loaded.family.stops)]
    if given is None:
        return own, None
    strings = tuple(stop for stop in given if isinstance(stop, str))
    id_stops = own if strings else []
    for stop in given:
        ids = _option_ids(loaded, "each stop", stop)
        if not isinstance(stop, str):
            id_stops.append(ids)
        elif not stop or any(name in stop for name in _tokenizer(loaded, "a stop").control_ids):
            id_stops.append(ids)  # a control token leaves no text to match
    return id_stops, TextStops(strings, partial(shown_text, loaded)) if strings else None


def _settings(loaded: LoadedModel, options: Mapping[str, Any], has_image: bool) -> Settings:
    """Return the loop's settings, with the model's defaults filled in and text as token ids."""
    family = loaded.family
    filled = dict(options)
    for name, default in family.option_defaults.items():
        if filled[name] is None:
            filled[name] = OPTIONS[name].check(name, default)
    id_stops, text_stops = _stops(loaded, options["stop"])
    for name in ("draft", "suffix"):
        if options[name] is not None:
            filled[name] = _option_ids(loaded, name, options[name])
    repeatable_token = loaded.token_ids[family.repeatable] if family.repeatable else None
    settings = make_settings(
        filled,
        loaded.gen_length,
        loaded.mask_id,
        repeatable_token,
        has_image,
        id_stops,
        text_stops,
        end_tokens=loaded.ids_of(family.text_ends_at),
    )
    warn_of_idle_options(options, settings)
    return settings
