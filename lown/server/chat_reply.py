"""A reply of the Chat Completions API, whole or in chunks."""

import json
import time
import uuid
from collections.abc import Iterator
from dataclasses import asdict

from lown.decoding.result import Result
from lown.engine.answer_text import text_pieces
from lown.engine.engine import Event
from lown.model import Model
from lown.server.answers import Answers, Json, Update
from lown.server.errors import ApiError
from lown.server.schema import ChatRequest

_DONE = "data: [DONE]\n\n"


class Tracer:
    """Describes one choice's steps, so that a client with no tokenizer can draw the response."""

    def __init__(self, model: Model) -> None:
        self._loaded = model.parts
        self._pieces: dict[int, str] = {}  # as the client has them, by position

    def describe(self, event: Event) -> Json:
        """Return the step of an event, as an entry of the reply's `trace`."""
        assert event.step is not None and event.response is not None
        positions = event.step.positions
        pieces = dict(enumerate(text_pieces(self._loaded, event.response)))
        new = {position: pieces.get(position, "") for position in positions}
        self._pieces |= new
        # A token's text can depend on its neighbours, as when two tokens make one character.
        revised = {
            position: pieces[position]
            for position, piece in self._pieces.items()
            if pieces.get(position, piece) != piece
        }
        self._pieces |= revised
        return {
            "route": event.step.route,
            "positions": positions,
            "tokens": event.step.tokens,
            "pieces": list(new.values()),
            "revised": revised,
            "length": len(event.response),
        }


class ChatReply:
    """The `Reply` of the Chat Completions API."""

    def __init__(self, answers: Answers, body: ChatRequest) -> None:
        self.wants_steps = bool(body.trace or body.stream)
        self._answers = answers
        self._sends_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._sends_logprobs = body.wants_logprobs
        self._id = f"chatcmpl-{uuid.uuid4().hex}"
        self._created = int(time.time())
        self._tracers = [Tracer(answers.model) for _ in answers.plans] if body.trace else None
        self._traces: list[list[Json]] = [[] for _ in answers.plans]
        self._num_started = 0  # how many choices have had their first chunk

    def note(self, update: Update) -> None:
        self._traces[update.choice] += self._steps(update)

    def whole(self) -> Json:
        answers = self._answers
        choices = []
        for index, result in sorted(answers.results.items()):
            message = {"role": "assistant", "content": answers.texts[index], "refusal": None}
            choice = _choice(index, result, message=message)
            choice["logprobs"] = self._logprobs(answers.logprobs[index])
            if self._tracers:
                choice["trace"] = self._traces[index]
            choices.append(choice)
        return self._envelope("chat.completion", choices) | self._totals() | answers.warnings

    def stream_update(self, update: Update) -> Iterator[str]:
        steps = self._steps(update)
        result = update.event.result
        is_first = update.choice >= self._num_started
        # No chunk comes before there is something to say, since load testers time the first.
        if update.text or update.logprobs or steps or (result and is_first):
            # OpenAI's client lists the choices as they first appear, so they start in order.
            for earlier in range(self._num_started, update.choice):
                yield self._text_chunk(earlier, "", [], [])
            if is_first and update.logprobs:  # that client may count a first chunk's twice
                yield self._text_chunk(update.choice, "", [], [])
            yield self._text_chunk(update.choice, update.text, update.logprobs, steps)
        if result:
            last = _choice(update.choice, result, delta={})
            yield self._chunk([last], {"lown": asdict(result.cost)})

    def stream_end(self) -> Iterator[str]:
        if self._sends_usage:
            yield self._chunk([], self._totals())
        yield _DONE

    def stream_error(self, error: ApiError) -> Iterator[str]:
        yield _event(error.body())
        yield _DONE

    def _steps(self, update: Update) -> list[Json]:
        if self._tracers and update.event.step:
            return [self._tracers[update.choice].describe(update.event)]
        return []

    def _logprobs(self, entries: list[Json]) -> Json | None:
        return {"content": entries, "refusal": None} if self._sends_logprobs else None

    def _text_chunk(self, index: int, text: str, logprobs: list[Json], steps: list[Json]) -> str:
        role = {"role": "assistant"} if index >= self._num_started else {}
        choice = _choice(index, None, delta=role | {"content": text})
        choice["logprobs"] = self._logprobs(logprobs)
        if steps:
            choice["trace"] = steps
        warnings = {} if self._num_started else self._answers.warnings
        self._num_started = max(self._num_started, index + 1)
        return self._chunk([choice], warnings)

    def _chunk(self, choices: list[Json], other_fields: Json) -> str:
        chunk = self._envelope("chat.completion.chunk", choices)
        if self._sends_usage:
            chunk["usage"] = None  # in all but the last chunk
        return _event(chunk | other_fields)

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": self._id,
            "object": kind,
            "created": self._created,
            "model": self._answers.model.name,
            "choices": choices,
        }

    def _totals(self) -> Json:
        prompt_tokens, completion_tokens = self._answers.usage()
        usage = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
        }
        return {"usage": usage, "lown": self._answers.cost()}


def _choice(index: int, result: Result | None, **content: Json) -> Json:
    choice: Json = {"index": index, **content, "logprobs": None, "finish_reason": None}
    if result:
        choice |= {"finish_reason": result.finish_reason, "seed": result.seed}
    return choice


def _event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"
