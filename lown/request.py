"""A question and how to answer it.

Each option is declared once, as a field of `Request`. The command line's flags, the fields of a
request file, the early checks and the reference baseline all follow from that declaration.
"""

import os
import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from functools import partial
from typing import Any

from lown.decoding.lengths import DEFAULT_GROWTH, MAX_GEN_LENGTH, Lengths, response_lengths
from lown.decoding.policies import Policy
from lown.decoding.schedules import Schedule
from lown.decoding.settings import ACCEPT_ALL, CONFIDENCES, DEFAULT_ACCEPT
from lown.errors import check_choice, check_flag, check_ids, check_integer, check_number
from lown.formats.options import check_json_schema, check_one_of, check_regex, schema_text
from lown.text import readers
from lown.vision.images import ImageSource
from lown.vision.pruning import Pruning
from lown.vision.sampling import MAX_FRAMES
from lown_kernels import MAX_VOCAB, ConfidenceRule, parse_rule

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]
Check = Callable[[str, Any], Any]

# What other libraries call our options.
OTHER_NAMES = {
    "max_new_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "max_length": "max_tokens",
    "stop_sequences": "stop",
    "stop_strings": "stop",
    "until": "stop",
}
# What `fast` stands for. LLaDA-V's own demo turns both on.
FAST_OPTIONS = {"cache": "prefix", "parallel": "factor:1"}


@dataclass(frozen=True)
class Option:
    """What is declared about one option."""

    default: Any
    help: str
    reader: readers.Reader  # from text, as a flag or a CSV cell gives it
    check: Check  # given the name and a value, raises or returns the value as it is used
    speed_up: bool  # it trades exactness for speed, so the reference baseline runs without it


def option(default: Any, help: str, reader: readers.Reader, check: Check, *, speed_up: bool) -> Any:
    """Return the dataclass field that declares one option of `Request`."""
    declared = Option(default, help, reader, check, speed_up)
    return field(default=default, metadata={"option": declared})


def _parsed_by(parse: Callable[[Any], Any]) -> Check:
    return lambda _, spec: parse(spec)


def _check_text_or_ids(name: str, value: Any) -> str | tuple[int, ...]:
    return value if isinstance(value, str) else check_ids(name, value)


def _check_accept(name: str, spec: Any) -> ConfidenceRule | str:
    if isinstance(spec, str) and spec == ACCEPT_ALL:
        return spec
    try:
        return parse_rule(spec, name)
    except ValueError as error:
        raise ValueError(f"{error}. For the paper's rule, give {ACCEPT_ALL!r}") from None


def _name_or_counts(text: str) -> Any:
    is_counts = re.fullmatch(r"\[.*|[\d,\s]+", text)
    return readers.TOKEN_IDS.read(text) if is_counts else text


SCHEDULE_READER = readers.Reader(_name_or_counts, "a schedule's name, or a list of counts")


def _check_stops(name: str, value: Any) -> list[str | tuple[int, ...]]:
    if isinstance(value, str):
        return [value]
    if not isinstance(value, (list, tuple)):
        raise ValueError(f"{name} must be a list of stop sequences")
    return [_check_text_or_ids(f"each {name}", stop) for stop in value]


@dataclass(frozen=True)
class Request:
    """The arguments of `Model.generate`. Where the default is `None`, the model chooses.

    Attributes:
        prompt: text, chat messages, or token ids with -200 for each image or video.
        images: paths, bytes, open files, data URIs, cells of `datasets`, PIL images or arrays.
            Chat messages may hold them instead.
        video: a file, or a list of frames used as given.
    """

    prompt: Prompt
    images: Sequence[ImageSource] | ImageSource | None = None
    _: KW_ONLY
    video: str | os.PathLike | Sequence[ImageSource] | None = None
    image_mode: str | None = option(
        None,
        "anyres or pad (default: anyres for one image, pad for several); for MMaDA, crop (default) "
        "or squash",
        readers.TEXT,
        partial(check_choice, known=("anyres", "pad", "crop", "squash")),
        speed_up=False,
    )
    min_pixels: int | None = option(
        None,
        "Dream-VL enlarges an image to at least this many pixels (default: the checkpoint's)",
        readers.WHOLE_NUMBER,
        partial(check_integer, lowest=1),
        speed_up=False,
    )
    max_pixels: int | None = option(
        None,
        "Dream-VL shrinks an image to at most this many pixels (default: the checkpoint's)",
        readers.WHOLE_NUMBER,
        partial(check_integer, lowest=1),
        speed_up=False,
    )
    max_tokens: int | None = option(
        None,
        "the most tokens in the answer; they cost nothing until they are needed "
        f"(default: {DEFAULT_GROWTH} times the model's own length)",
        readers.WHOLE_NUMBER,
        partial(check_integer, lowest=1, highest=MAX_GEN_LENGTH),
        speed_up=False,
    )
    gen_length: int | None = option(
        None,
        "the tokens that are decoded first, and added when those fill; given without max_tokens, "
        "a fixed length (default: 128, or the model's own)",
        readers.WHOLE_NUMBER,
        partial(check_integer, lowest=1, highest=MAX_GEN_LENGTH),
        speed_up=False,
    )
    steps: int | None = option(
        None,
        "steps for each gen_length tokens, over all their blocks (default: gen_length)",
        readers.WHOLE_NUMBER,
        partial(check_integer, lowest=1),
        speed_up=False,
    )
    block_length: int | None = option(
        None,
        "decode in blocks of this length, left to right (default: one block)",
        readers.WHOLE_NUMBER,
        partial(check_integer, lowest=1),
        speed_up=False,
    )
    temperature: float = option(
        0.0,
        "0, the default, is greedy",
        readers.NUMBER,
        partial(check_number, highest=1e6, zero=True),
        speed_up=False,
    )
    top_k: int | None = option(
        None,
        "the softmax spans only this many largest logits; 0 is off (default: the family's own)",
        readers.WHOLE_NUMBER,
        partial(check_integer, lowest=0, highest=MAX_VOCAB),
        speed_up=False,
    )
    top_p: float | None = option(
        None,
        "sample among the likeliest tokens whose probabilities sum to this (default: all)",
        readers.NUMBER,
        partial(check_number, highest=1),
        speed_up=False,
    )
    confidence: str | None = option(
        None,
        "what ranks the positions: probability, margin or entropy (default: the family's own)",
        readers.TEXT,
        partial(check_choice, known=tuple(CONFIDENCES)),
        speed_up=False,
    )
    seed: int | None = option(
        None,
        "for sampling and the random policy (default: drawn from torch's generator)",
        readers.WHOLE_NUMBER,
        partial(check_integer, lowest=0),
        speed_up=False,
    )
    stop: Sequence[str | Sequence[int]] | str | None = option(
        None,
        "strings that end the answer, as well as the family's own stops; lists of ids, given "
        "alone, replace those",
        readers.TEXT_OR_LIST,
        _check_stops,
        speed_up=False,
    )
    suffix: str | Sequence[int] | None = option(
        None,
        "fixed text after the response",
        readers.TEXT,
        _check_text_or_ids,
        speed_up=False,
    )
    draft: Sequence[int] | None = option(
        None,
        "token ids that pre-fill the response; the mask id marks holes",
        readers.TOKEN_IDS,
        _check_text_or_ids,
        speed_up=False,
    )
    json_schema: Mapping[str, Any] | str | type | None = option(  # noqa: RUF009 (it is a field)
        None,
        "the answer is JSON that fits this schema",
        readers.TEXT,
        check_json_schema,
        speed_up=False,
    )
    regex: str | None = option(
        None,
        "the whole answer matches this Python regex",
        readers.TEXT,
        check_regex,
        speed_up=False,
    )
    one_of: Sequence[str] | None = option(
        None,
        "the answer is exactly one of these texts",
        readers.LIST,
        check_one_of,
        speed_up=False,
    )
    schedule: str | Sequence[int] | None = option(
        None,
        "how many tokens each step unmasks: uniform, shift:S, cosine, logit_normal, linear, dream, "
        "or a list of counts (default: the family's own)",
        SCHEDULE_READER,
        _parsed_by(Schedule.parse),
        speed_up=False,
    )
    prefix_lm: bool = option(
        False,
        "the prompt attends only to itself, as LaViDa was trained to allow",
        readers.FLAG,
        check_flag,
        speed_up=False,
    )
    policy: str = option(
        "lown",
        "lown (default), baseline, routing, routing+order, period:P or random:P",
        readers.TEXT,
        _parsed_by(Policy.parse),
        speed_up=False,  # each row of a comparison names its own
    )
    accept: str | None = option(
        None,
        "factor:F or threshold:T: a step that skips the image writes only the tokens that are "
        "this sure, which keeps sentences whole; all is the paper's rule "
        f"(default: {DEFAULT_ACCEPT})",
        readers.TEXT,
        _check_accept,
        speed_up=True,  # it belongs to LOWN
    )
    fast: bool = option(
        False,
        "add the prefix cache and parallel decoding, which can change long answers",
        readers.FLAG,
        check_flag,
        speed_up=True,
    )
    cache: str | None = option(
        None,
        "Fast-dLLM's prefix or dual cache, both approximations",
        readers.TEXT,
        partial(check_choice, known=("prefix", "dual")),
        speed_up=True,
    )
    refresh_interval: int = option(
        32,
        "rebuild a view's cache at every this many of its forwards (default: 32)",
        readers.WHOLE_NUMBER,
        partial(check_integer, lowest=1),
        speed_up=True,
    )
    parallel: str | None = option(
        None,
        "Fast-dLLM's factor:F or threshold:T",
        readers.TEXT,
        lambda name, spec: parse_rule(spec, name),
        speed_up=True,
    )
    prune: str | None = option(
        None,
        "redvtp:R or zoo:R, keeping that share of the visual tokens",
        readers.TEXT,
        _parsed_by(Pruning.parse),
        speed_up=True,
    )
    max_frames: int | None = option(
        None,
        "the most frames to take from a video file",
        readers.WHOLE_NUMBER,
        partial(check_integer, lowest=1, highest=MAX_FRAMES),
        speed_up=False,
    )
    fps: float | None = option(
        None,
        "frames to take a second, while they fit max_frames; 0 spreads them evenly",
        readers.NUMBER,
        partial(check_number, highest=1000, zero=True),
        speed_up=False,
    )
    time_instruction: bool = option(
        False,
        "tell the model the frames' times, in VidLaDA's words",
        readers.FLAG,
        check_flag,
        speed_up=False,
    )

    def __new__(cls, /, *args: Any, **options: Any) -> "Request":
        for name in options:
            if name not in cls.__dataclass_fields__:
                check_option_name(name, list(cls.__dataclass_fields__))
        return super().__new__(cls)


FIELDS = tuple(declared.name for declared in fields(Request))
# The decoding options: every field except the prompt, its images and its video.
OPTIONS: dict[str, Option] = {
    declared.name: declared.metadata["option"] for declared in fields(Request) if declared.metadata
}
# The subsets of the options. Each is declared here alone.
IMAGE_OPTIONS = ("image_mode", "min_pixels", "max_pixels")  # a request with a video refuses them
VIDEO_FILE_OPTIONS = ("max_frames", "fps", "time_instruction")  # any other request refuses them
INPUT_OPTIONS = (*IMAGE_OPTIONS, *VIDEO_FILE_OPTIONS, "suffix", "prefix_lm")  # no loop reads them

Request.__doc__ = (Request.__doc__ or "").rstrip() + "".join(
    f"\n        {name}: {declared.help}." for name, declared in OPTIONS.items()
)


def check_option_name(name: str, known: Sequence[str] = FIELDS) -> str:
    """Return `name` if it is known. Otherwise raise, naming the option that was probably meant."""
    if name in OTHER_NAMES and name not in known:
        raise ValueError(f"unknown option {name!r}: here it is called {OTHER_NAMES[name]!r}")
    return check_choice("option", name, known)


def checked_options(request: Request) -> dict[str, Any]:
    """Return each option as it is used, such as a `Policy` for its name. Unset ones stay `None`."""
    if not isinstance(request, Request):
        raise ValueError(f"each request must be a lown.Request, not {type(request).__name__}")
    options = {}
    for name, declared in OPTIONS.items():
        value = getattr(request, name)
        is_unset = value is None and declared.default is None
        options[name] = None if is_unset else declared.check(name, value)
    if options["fast"]:
        for name, value in FAST_OPTIONS.items():
            options[name] = options[name] or OPTIONS[name].check(name, value)
    return options


def lengths_of(request: Request, model_length: int) -> Lengths:
    """Return a request's lengths on a model whose own `gen_length` is `model_length`."""
    return response_lengths(checked_options(request), model_length)


def applicable_defaults(defaults: Mapping[str, Any], video: object) -> dict[str, Any]:
    """Return those of a run's default options that suit a request with this `video`, or none."""
    unsuited: tuple[str, ...] = () if video is None else IMAGE_OPTIONS
    if not isinstance(video, (str, os.PathLike)):
        unsuited += VIDEO_FILE_OPTIONS
    return {name: value for name, value in defaults.items() if name not in unsuited}


def reader_of(name: str) -> readers.Reader:
    """Return the reader that turns text into this field's value."""
    if check_option_name(name) in OPTIONS:
        return OPTIONS[name].reader
    return readers.TEXT if name == "prompt" else readers.TEXT_OR_LIST


def read_option(name: str, text: str) -> Any:
    """Return a field's value, read from text."""
    reader = reader_of(name)
    try:
        return reader.read(text)
    except (ValueError, KeyError):
        raise ValueError(f"{name} must be {reader.expected}, not {reprlib.repr(text)}") from None


def without_speed_ups(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that the reference baseline runs with too."""
    return {name: value for name, value in options.items() if not OPTIONS[name].speed_up}


def changed_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that differ from their defaults, as values that JSON can hold."""
    changed = {}
    for name, value in options.items():
        plain = value.tolist() if hasattr(value, "tolist") else value
        if name == "json_schema" and value is not None:
            plain = schema_text(value)  # the order of its keys is that of the answer's
        if plain != OPTIONS[name].default:
            changed[name] = plain
    return changed
