"""From the body of either API to a `lown.Request`, and to a plan for each of its choices."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lown.engine.answer_format import plan_format
from lown.engine.planning import MAX_CHARACTERS_PER_TOKEN, Plan, check_options, make_quiet_plan
from lown.errors import notify
from lown.formats.options import FORMAT_OPTIONS
from lown.formats.stopping import stopped_by
from lown.models.loaded import LoadedModel
from lown.request import Request, applicable_defaults, without_speed_ups
from lown.server.config import MAX_STOPS, ServerConfig
from lown.server.errors import CONTEXT_TOO_LONG, ApiError
from lown.server.formats import AskedFormat, read_format
from lown.server.lengths import ServedLengths, fit_lengths
from lown.server.schema import SEEDS, Body
from lown.text.messages import Media, Message
from lown.text.tokenizer import Tokenizer
from lown.vision.sampling import MAX_FRAMES
from lown.vision.sources import HeldPages


@dataclass(frozen=True)
class Prefill:
    """The start of the answer, which a last message of the assistant's gives."""

    tokens: tuple[int, ...] = ()
    text: str = ""  # as the tokens decode
    ends_in_space: bool = False  # which is not in the tokens, since a word's token begins with it

    def continuation(self, answer: str) -> str:
        """Return the part of an answer's text that the client does not have yet."""
        rest = answer[len(self.text) :]
        return rest.removeprefix(" ") if self.ends_in_space else rest


@dataclass(frozen=True)
class Question:
    """What a client asks, in the same form for both APIs."""

    body: Body
    messages: list[dict[str, Any]]  # their parts only mark where the media go
    prefill: Prefill
    lengths: ServedLengths
    format: AskedFormat | None  # the client's own, or else the server's


def read_question(
    body: Body, loaded: LoadedModel, config: ServerConfig
) -> tuple[Question, list[Media]]:
    """Return a body's question, and its images or video, which are still unread."""
    conversation = body.take_conversation()
    for notice in conversation.notices:
        notify(notice)
    _check_media(conversation.media)

    messages = list(conversation.messages)
    prefill = Prefill()
    if messages[-1].role == "assistant":
        prefill = _read_prefill(messages.pop(), _tokenizer(loaded), config.max_gen_length)
    messages = _with_last_instructions_as_users(messages)
    if not messages or messages[-1].role != "user":
        problem = "the messages must end with the user's, or with the user's and the assistant's"
        raise ApiError(400, problem)
    if prefill.tokens and "draft" in body.options():
        raise ApiError(400, "the assistant's last message is the draft: give only one", "draft")

    asked_format = read_format(body) or _servers_format(config)
    if asked_format and prefill.tokens:
        raise asked_format.refusal("a format cannot be used with an answer that is started")
    if asked_format and body.ignore_eos:
        raise asked_format.refusal("a format cannot be used with ignore_eos")

    lengths = fit_lengths(body, config, loaded.gen_length, len(prefill.tokens))
    plain = [{"role": message.role, "content": _plain_parts(message)} for message in messages]
    return Question(body, plain, prefill, lengths, asked_format), conversation.media


def compile_question_format(
    question: Question, loaded: LoadedModel, config: ServerConfig, stop: threading.Event
) -> None:
    """Compile a question's format, so that planning finds it ready. It may take seconds."""
    assert question.format is not None
    options = check_options(Request("", **_options(question, None, loaded, config)))
    try:
        with stopped_by(stop):
            plan_format(loaded, options)
    except ValueError as error:
        raise question.format.refusal(error) from None


def plan_question(
    question: Question,
    images: Sequence[HeldPages],
    video: Path | None,
    loaded: LoadedModel,
    config: ServerConfig,
) -> Plan:
    """Return the plan of a question's first choice."""
    options = _options(question, video, loaded, config)
    held_images: Any = images  # planning takes them, though no user's request holds one
    plan = make_quiet_plan(loaded, Request(question.messages, held_images, video=video, **options))
    try:
        config.budget.refuse_if_too_large(loaded, plan)
    except ValueError as error:
        raise ApiError(400, str(error), code=CONTEXT_TOO_LONG) from None

    if plan.format:  # the engine would refuse it only after a stream had begun
        room = config.budget.with_growth_limited(loaded, plan).settings.max_tokens
        plan.format.check_room(room, "the server's --max-batch-tokens or --max-cache-bytes")

    # The ceiling is set here, since a started answer may grow, unlike any other draft.
    settings = replace(plan.settings, max_tokens=question.lengths.max_tokens)
    if question.body.ignore_eos:
        ends_of_turn = [(token,) for token in loaded.ids_of(loaded.family.stops)]
        other_stops = tuple(stop for stop in settings.stop if stop not in ends_of_turn)
        settings = replace(settings, stop=other_stops)
    if settings.text_stops:
        text_stops = replace(settings.text_stops, after=question.prefill.text)
        settings = replace(settings, text_stops=text_stops)
    return replace(plan, settings=settings)


def plans_of_choices(plan: Plan, num_choices: int) -> list[Plan]:
    """Return a plan for each choice. Each has the next seed, or all would be alike."""
    first_seed = plan.settings.seed
    if first_seed is None:  # nothing is random
        return [plan] * num_choices
    seeds = [(first_seed + choice) % SEEDS for choice in range(num_choices)]
    return [replace(plan, settings=replace(plan.settings, seed=seed)) for seed in seeds]


def _servers_format(config: ServerConfig) -> AskedFormat | None:
    for name in FORMAT_OPTIONS:
        if (value := config.defaults.get(name)) is not None:
            return AskedFormat(name, name, value)
    return None


def _options(
    question: Question, video: Path | None, loaded: LoadedModel, config: ServerConfig
) -> dict[str, Any]:
    """Return the options of a question's `Request`: the client's, and else the server's."""
    given = question.body.options()
    if stops := _stops_that_can_fire(given.pop("stop", []), loaded):
        given["stop"] = stops
    defaults = applicable_defaults(config.defaults, video)
    if question.body.speed_ups is False:
        defaults = without_speed_ups(defaults)
    options = defaults | given
    lengths = question.lengths
    options |= {"gen_length": lengths.gen_length, "steps": lengths.steps, "max_tokens": None}
    if question.prefill.tokens:
        options["draft"] = question.prefill.tokens
    if question.format:
        options |= dict.fromkeys(FORMAT_OPTIONS)
        options[question.format.option] = question.format.value
        options["max_tokens"] = lengths.max_tokens  # its shortest answer must fit there
    return options


def _tokenizer(loaded: LoadedModel) -> Tokenizer:
    assert loaded.tokenizer is not None  # a server does not start without one
    return loaded.tokenizer


def _check_media(media: Sequence[Media]) -> None:
    if len(media) > MAX_FRAMES:
        problem = f"a request takes at most {MAX_FRAMES} images, not {len(media)}"
        raise ApiError(400, problem, media[MAX_FRAMES].field)
    if len(media) > 1 and any(part.kind == "video" for part in media):
        raise ApiError(400, "a request with a video takes no other video or image", media[1].field)


def _with_last_instructions_as_users(messages: list[Message]) -> list[Message]:
    """Return the messages with any system messages at their end as the end of the user's turn.

    These models were trained to answer only the user.
    """
    earlier = list(messages)
    parts: tuple[str | Media, ...] = ()
    while earlier and earlier[-1].role == "system":
        parts = earlier.pop().parts + parts
    if not parts:
        return earlier
    if earlier and earlier[-1].role == "user":
        parts = earlier.pop().parts + parts
    return [*earlier, replace(messages[-1], role="user", parts=parts)]


def _plain_parts(message: Message) -> list[str | dict[str, str]]:
    """Return a message's parts, with a line break between two texts in a row."""
    parts: list[str | dict[str, str]] = []
    for part in message.parts:
        if isinstance(part, Media):
            parts.append({"type": part.kind})
        elif part:
            previous = parts[-1] if parts else None
            if isinstance(previous, str) and "\n" not in (previous[-1], part[0]):
                parts.append("\n")
            parts.append(part)
    return parts


def _read_prefill(message: Message, tokenizer: Tokenizer, max_gen_length: int) -> Prefill:
    for part in message.parts:
        if isinstance(part, Media):
            problem = "the assistant's last message starts the answer, so it can hold only text"
            raise ApiError(400, problem, part.field)
    text = "".join(map(str, _plain_parts(message)))
    if len(text) > MAX_CHARACTERS_PER_TOKEN * max_gen_length:
        problem = f"the assistant's last message is far over {max_gen_length} tokens"
        raise ApiError(400, problem, code=CONTEXT_TOO_LONG)
    tokens = tokenizer.encode(text.rstrip(" "))
    return Prefill(tuple(tokens), tokenizer.decode(tokens), text.endswith(" "))


def _stops_that_can_fire(given: Any, loaded: LoadedModel) -> list[Any]:
    """Return a client's stops, less the strings that the model can never write."""
    stops = [given] if isinstance(given, str) else given
    if len(stops) > MAX_STOPS:
        raise ApiError(400, f"stop takes at most {MAX_STOPS} sequences, not {len(stops)}", "stop")

    def can_fire(stop: Any) -> bool:
        if not isinstance(stop, str):
            return True
        tokens = _tokenizer(loaded).encode_with_controls(stop)
        return bool(tokens) and loaded.mask_id not in tokens

    return list(filter(can_fire, stops))
