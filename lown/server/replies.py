"""A chat's reply in OpenAI's shape, whole or in chunks."""

import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from lown.decoding.result import Result
from lown.engine.answer_text import text_pieces
from lown.engine.engine import Event
from lown.engine.planning import Plan
from lown.engine.settled_text import SettledText
from lown.model import Model

Json = dict[str, Any]
_SUMMED_COSTS = ("full_forwards", "text_forwards", "executed_flops", "scoring_flops", "seconds")


class Tracer:
    """Describes one choice's steps, so that a client with no tokenizer can draw the response."""

    def __init__(self, model: Model) -> None:
        self._parts = model.parts
        self._pieces: dict[int, str] = {}  # as the client has them, by position

    def describe(self, event: Event) -> Json:
        assert event.step is not None and event.response is not None
        positions = event.step.positions
        pieces = dict(enumerate(text_pieces(self._parts, event.response)))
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


class Completion:
    """Gathers the events of a chat's choices, and words the reply."""

    def __init__(
        self, model: Model, plans: Sequence[Plan], warnings: Sequence[str], with_trace: bool
    ) -> None:
        self._model = model
        self._plans = plans
        self._warnings = {"warnings": list(warnings)} if warnings else {}
        self._id = f"chatcmpl-{uuid.uuid4().hex}"
        self._created = int(time.time())
        self._results: dict[int, Result] = {}
        self._tracers = [Tracer(model) for _ in plans] if with_trace else None
        self._traces: list[list[Json]] = [[] for _ in plans]
        self._texts = [SettledText(model.parts, plan.settings) for plan in plans]

    @property
    def is_done(self) -> bool:
        return len(self._results) == len(self._plans)

    def record(self, index: int, event: Event) -> None:
        if self._tracers and event.step:
            self._traces[index].append(self._tracers[index].describe(event))
        if event.result:
            self._results[index] = event.result

    def whole(self) -> Json:
        choices = []
        for index, result in sorted(self._results.items()):
            message = {"role": "assistant", "content": result.text, "refusal": None}
            choice = _choice(index, result, message=message)
            if self._tracers:
                choice["trace"] = self._traces[index]
            choices.append(choice)
        return {**self._envelope("chat.completion", choices), **self._totals(), **self._warnings}

    def first_chunks(self) -> Iterator[Json]:
        for index in range(len(self._plans)):
            choice = _choice(index, None, delta={"role": "assistant", "content": ""})
            yield self._chunk([choice]) | (self._warnings if index == 0 else {})

    def chunks(self, index: int, event: Event) -> Iterator[Json]:
        """Record an event, and give the chunks that tell of it."""
        self.record(index, event)
        text = self._texts[index].take(event)
        steps, self._traces[index] = self._traces[index], []
        if text or steps:
            choice = _choice(index, None, delta={"content": text})
            yield self._chunk([choice | ({"trace": steps} if steps else {})])
        if event.result:
            chunk = self._chunk([_choice(index, event.result, delta={})])
            yield chunk | {"lown": asdict(event.result.cost)}

    def usage_chunk(self) -> Json:
        return self._chunk([]) | self._totals()

    def _chunk(self, choices: list[Json]) -> Json:
        return self._envelope("chat.completion.chunk", choices)

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": self._id,
            "object": kind,
            "created": self._created,
            "model": self._model.name,
            "choices": choices,
        }

    def _totals(self) -> Json:
        """The usage and the cost of all the choices together."""
        plan = self._plans[0]
        results = self._results.values()
        # A suffix was given, not generated, so it counts as a part of the prompt.
        prompt_tokens = plan.full_length - plan.settings.gen_length
        completion_tokens = sum(len(each.tokens) - len(plan.settings.suffix) for each in results)
        usage = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
        }

        costs = [asdict(result.cost) for result in results]
        cost = costs[0] | {name: sum(each[name] for each in costs) for name in _SUMMED_COSTS}
        cost["relative_flops"] = sum(each["relative_flops"] for each in costs) / len(costs)
        return {"usage": usage, "lown": cost}


def _choice(index: int, result: Result | None, **content: Json) -> Json:
    choice: Json = {"index": index, **content, "logprobs": None, "finish_reason": None}
    if result:
        choice |= {"finish_reason": result.finish_reason, "seed": result.seed}
    return choice
