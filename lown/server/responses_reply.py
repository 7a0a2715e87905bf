"""A reply of the Responses API, whole or as events. It has one message, with one text part."""

import itertools
import json
import time
import uuid
from collections.abc import Iterator
from typing import Any

from lown.server.answers import Answers, Json, Update
from lown.server.errors import ApiError
from lown.server.schema import ResponsesRequest


class ResponsesReply:
    """The `Reply` of the Responses API."""

    def __init__(self, answers: Answers, body: ResponsesRequest) -> None:
        self.wants_steps = bool(body.stream)
        self._answers = answers
        self._body = body
        self._id = f"resp_{uuid.uuid4().hex}"
        self._message_id = f"msg_{uuid.uuid4().hex}"
        self._text_place = {"item_id": self._message_id, "output_index": 0, "content_index": 0}
        self._created = int(time.time())
        self._sequence_numbers = itertools.count()
        self._has_started = False

    def note(self, update: Update) -> None:
        pass  # `Answers` keeps all that the whole reply needs

    def whole(self) -> Json:
        answers = self._answers
        result = answers.results[0]
        is_cut = result.finish_reason == "length"
        status = "incomplete" if is_cut else "completed"
        input_tokens, output_tokens = answers.usage()
        part = _text_part(answers.texts[0], answers.logprobs[0])
        return self._response(status) | {
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._message(status, [part])],
            "usage": {
                "input_tokens": input_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": output_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": input_tokens + output_tokens,
            },
            "seed": result.seed,
            "lown": answers.cost(),
        }

    def stream_update(self, update: Update) -> Iterator[str]:
        # No event comes before there is something to say, since load testers time the first.
        has_delta = bool(update.text or update.logprobs)
        if has_delta or update.event.result:
            yield from self._stream_start()
        if has_delta:
            delta = {"delta": update.text, "logprobs": update.logprobs}
            yield self._event("response.output_text.delta", **self._text_place, **delta)

    def stream_end(self) -> Iterator[str]:
        response = self.whole()
        (message,) = response["output"]
        (part,) = message["content"]
        place = self._text_place
        done = {"text": part["text"], "logprobs": part["logprobs"]}
        yield self._event("response.output_text.done", **place, **done)
        yield self._event("response.content_part.done", **place, part=part)
        yield self._event("response.output_item.done", output_index=0, item=message)
        yield self._event(f"response.{response['status']}", response=response)

    def stream_error(self, error: ApiError) -> Iterator[str]:
        yield from self._stream_start()
        details = error.body()["error"]
        # The API's reference has these three in the event itself. Its clients look under `error`.
        flat = {name: details[name] for name in ("code", "message", "param")}
        yield self._event("error", **flat, error=details)
        failure = {"error": {"code": "server_error", "message": error.detail}}
        yield self._event("response.failed", response=self._response("failed") | failure)

    def _stream_start(self) -> Iterator[str]:
        """Yield the events that open the response, its message and its text, if they are due."""
        if self._has_started:
            return
        self._has_started = True
        response = self._response("in_progress")
        message = self._message("in_progress", [])
        yield self._event("response.created", response=response)
        yield self._event("response.in_progress", response=response)
        yield self._event("response.output_item.added", output_index=0, item=message)
        part = _text_part("", [])
        yield self._event("response.content_part.added", **self._text_place, part=part)

    def _response(self, status: str) -> Json:
        settings = self._answers.plans[0].settings
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "model": self._answers.model.name,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "instructions": self._body.instructions,
            "metadata": self._body.metadata or {},
            "max_output_tokens": self._body.max_output_tokens,
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "text": {"format": self._body.text_format or {"type": "text"}},
            "tools": [],
            "tool_choice": "none",
            "parallel_tool_calls": False,
            "store": False,
            **self._answers.warnings,
        }

    def _message(self, status: str, content: list[Json]) -> Json:
        return {
            "id": self._message_id,
            "type": "message",
            "role": "assistant",
            "status": status,
            "content": content,
        }

    def _event(self, kind: str, **fields: Any) -> str:
        data = {"type": kind, "sequence_number": next(self._sequence_numbers), **fields}
        return f"event: {kind}\ndata: {json.dumps(data)}\n\n"


def _text_part(text: str, logprobs: list[Json]) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}
