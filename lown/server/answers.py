"""The engine's events as a client may see them, whichever API words the reply."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Protocol

from lown.decoding.result import Result
from lown.engine.engine import Event
from lown.engine.planning import Plan
from lown.engine.settled_text import SettledText
from lown.model import Model
from lown.server.errors import ApiError
from lown.server.logprobs import SettledLogprobs
from lown.server.question import Question

Json = dict[str, Any]
_SUMMED_COSTS = ("full_forwards", "text_forwards", "executed_flops", "scoring_flops", "seconds")


@dataclass(frozen=True)
class Update:
    """What one event adds to one choice."""

    choice: int
    event: Event
    text: str  # which no later step can change
    logprobs: list[Json]  # of the tokens that this text completes, if the client wants them


class Answers:
    """Gathers the events of a request's choices, and counts their usage."""

    def __init__(
        self, model: Model, question: Question, plans: Sequence[Plan], notices: Sequence[str]
    ) -> None:
        self.model = model
        self.plans = plans
        self.texts = [""] * len(plans)  # so far
        self.logprobs: list[list[Json]] = [[] for _ in plans]
        self.results: dict[int, Result] = {}  # by choice
        self.warnings: Json = {"warnings": list(notices)} if notices else {}
        self._question = question
        self._settled = [SettledText(model.parts, plan.settings) for plan in plans]
        self._settled_logprobs = [SettledLogprobs(model.parts) for _ in plans]
        self._with_prefill = [""] * len(plans)

    @property
    def is_done(self) -> bool:
        return len(self.results) == len(self.plans)

    def record(self, choice: int, event: Event) -> Update:
        """Take a choice's next event, and return what it adds."""
        if event.result:
            self.results[choice] = event.result
        self._with_prefill[choice] += self._settled[choice].take(event)
        with_prefill = self._with_prefill[choice]
        text = self._question.prefill.continuation(with_prefill)
        new_text = text[len(self.texts[choice]) :]
        self.texts[choice] = text
        logprobs = []
        if self._question.body.wants_logprobs:
            reply_start = len(with_prefill) - len(text)
            logprobs = self._settled_logprobs[choice].take(event, with_prefill, reply_start)
            self.logprobs[choice] += logprobs
        return Update(choice, event, new_text, logprobs)

    def usage(self) -> tuple[int, int]:
        """Return the number of tokens in the prompt, and in all the choices' answers."""
        plan = self.plans[0]
        # A suffix and a prefill were given, not generated, so they count as parts of the prompt.
        num_prefilled = len(self._question.prefill.tokens)
        num_given = num_prefilled + len(plan.settings.suffix)
        prompt_tokens = plan.full_length - plan.settings.gen_length + num_prefilled
        generated = (max(len(each.tokens) - num_given, 0) for each in self.results.values())
        return prompt_tokens, sum(generated)

    def cost(self) -> Json:
        """Return the cost of all the choices together."""
        costs = [asdict(result.cost) for result in self.results.values()]
        total = costs[0] | {name: sum(cost[name] for cost in costs) for name in _SUMMED_COSTS}
        total["relative_flops"] = sum(cost["relative_flops"] for cost in costs) / len(costs)
        return total


class Reply(Protocol):
    """Words the answers in one API's shape. The stream's methods yield server-sent events."""

    wants_steps: bool  # or else only each choice's last event

    def note(self, update: Update) -> None:
        """Take an update, for a reply that is sent whole."""

    def whole(self) -> Json: ...

    def stream_update(self, update: Update) -> Iterator[str]: ...

    def stream_end(self) -> Iterator[str]: ...

    def stream_error(self, error: ApiError) -> Iterator[str]: ...
