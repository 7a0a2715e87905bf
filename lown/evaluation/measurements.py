"""The paper's two measurements. They watch a decode: no token changes and no cost is charged."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from lown.decoding.lengths import round_up
from lown.decoding.policies import Policy, View
from lown.decoding.result import Result
from lown.decoding.state import State
from lown.engine.engine import Engine
from lown.engine.loops import run_alone
from lown.engine.planning import Plan, check_options
from lown.engine.sequence import Sequence
from lown.engine.single_forward import SingleForwards, Snapshot
from lown.evaluation.run import NO_IMAGES
from lown.model import Model
from lown.models.loaded import LoadedModel
from lown.request import Request


class _Shadow:
    """A copy of a request, which stays one step behind it and runs extra forwards."""

    _snapshot: Snapshot

    def __init__(self, loaded: LoadedModel, plan: Plan) -> None:
        # Planned as a certifying request, so that prefix_lm reserves a cache for both views.
        certifying = replace(plan.settings, policy=Policy.parse("lown"))
        # It is laid out for the longest that the response can grow.
        longest = round_up(certifying.max_tokens, certifying.gen_length)
        self._forwards = SingleForwards(
            loaded, replace(plan, settings=certifying).grown_to(longest)
        )
        self.catch_up(self._forwards.sequence.state)

    def predictions(self, view: View) -> dict[int, int]:
        """Return the view's token for each candidate."""
        tokens, _ = self._forwards.predict(view, self._snapshot)
        return dict(zip(self._snapshot.candidates.tolist(), tokens.tolist(), strict=True))

    def write(self, position: int, token: int) -> None:
        self._snapshot = self._snapshot.with_token(position, token)

    def catch_up(self, state: State) -> None:
        self._snapshot = Snapshot.of(state)


# Called after each step, with the state after it and the shadow from before it.
Watcher = Callable[[State, _Shadow], None]


@dataclass(frozen=True)
class ImageDependence:
    """How often the baseline's steps would write another token without the image."""

    steps: int
    dependent_steps: int  # TEXT-ONLY differs at a position that the step unmasks
    # [step][position]: the share of requests in which the views disagree there, or None where
    # it is a candidate in none.
    disagreement: list[list[float | None]]
    results: list[Result]

    @property
    def share(self) -> float | None:
        return _share(self.dependent_steps, self.steps)

    def to_dict(self) -> dict[str, Any]:
        return {
            name: getattr(self, name)
            for name in ("share", "steps", "dependent_steps", "disagreement")
        }


@dataclass(frozen=True)
class CertificateReliability:
    """How often a FULL forward would have written another token than a certified step did."""

    # Tokens, by the anchor's age in steps.
    certified: dict[int, int]
    overturned: dict[int, int]  # tested alone: FULL runs on the state before the step
    results: list[Result]
    # Tested one after another: FULL runs with the step's surer tokens already written.
    overturned_in_sequence: dict[int, int] = field(default_factory=dict)
    certified_steps: int = 0
    failed_steps: int = 0  # with a token that is overturned in sequence

    @property
    def share(self) -> float | None:
        return _share(sum(self.overturned.values()), sum(self.certified.values()))

    @property
    def share_in_sequence(self) -> float | None:
        return _share(sum(self.overturned_in_sequence.values()), sum(self.certified.values()))

    @property
    def share_of_steps(self) -> float | None:
        return _share(self.failed_steps, self.certified_steps)

    def to_dict(self) -> dict[str, Any]:
        ages = [
            {
                "age": age,
                "certified": count,
                "overturned": self.overturned[age],
                "overturned_in_sequence": self.overturned_in_sequence.get(age, 0),
            }
            for age, count in self.certified.items()
        ]
        names = ("share", "share_in_sequence", "share_of_steps", "certified_steps", "failed_steps")
        return {**{name: getattr(self, name) for name in names}, "by_age": ages}


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None


def image_dependence(model: Model, requests: Iterable[Request]) -> ImageDependence:
    """Follow the baseline's path, and ask TEXT-ONLY too at every step."""
    seen: Counter[tuple[int, int]] = Counter()
    differing: Counter[tuple[int, int]] = Counter()
    dependent = []

    def watch(state: State, shadow: _Shadow) -> None:
        step = len(state.trace) - 1
        text = shadow.predictions("text")
        differs = {position for position in text if text[position] != state.anchor[position]}
        seen.update((step, position) for position in text)
        differing.update((step, position) for position in differs)
        dependent.append(not differs.isdisjoint(state.trace[-1].positions))

    results = _watch_all(model, (replace(each, policy="baseline") for each in requests), watch)
    steps = 1 + max((step for step, _ in seen), default=-1)
    length = 1 + max((position for _, position in seen), default=-1)
    shares = [
        [_share(differing[step, position], seen[step, position]) for position in range(length)]
        for step in range(steps)
    ]
    return ImageDependence(len(dependent), sum(dependent), shares, results)


def certificate_reliability(model: Model, requests: Iterable[Request]) -> CertificateReliability:
    """Follow each request's policy, and run FULL too wherever a certificate spared it.

    Tokens that each pass alone may still not fit together. So they are also written one after
    another, the surest first, with a FULL forward before each.
    """
    certified: Counter[int] = Counter()
    alone: Counter[int] = Counter()
    in_sequence: Counter[int] = Counter()
    has_failed = []  # for each certified step

    def watch(state: State, shadow: _Shadow) -> None:
        step = state.trace[-1]
        if step.route != "text":
            return
        if not state.settings.policy.certifies:
            raise ValueError(
                "certificate reliability needs a policy that certifies: lown, routing or "
                "routing+order"
            )
        written = dict(zip(step.positions, step.tokens, strict=True))
        full = shadow.predictions("full")
        certified[step.anchor_age] += len(written)
        alone[step.anchor_age] += sum(full[position] != written[position] for position in written)

        failures = 0
        surest_first = sorted(written, key=lambda position: -state.log_confidence[position])
        for position in surest_first:
            if position != surest_first[0]:
                full = shadow.predictions("full")
            failures += full[position] != written[position]
            shadow.write(position, written[position])
        in_sequence[step.anchor_age] += failures
        has_failed.append(failures > 0)

    results = _watch_all(model, requests, watch)
    ages = sorted(certified)
    return CertificateReliability(
        certified={age: certified[age] for age in ages},
        overturned={age: alone[age] for age in ages},
        results=results,
        overturned_in_sequence={age: in_sequence[age] for age in ages},
        certified_steps=len(has_failed),
        failed_steps=sum(has_failed),
    )


class _WatchedEngine(Engine):
    """Decodes one request as usual, and shows each step to a watcher."""

    def __init__(self, model: Model, watch: Watcher) -> None:
        super().__init__(model, batch_size=1)
        self._watch = watch
        self._shadow: _Shadow | None = None

    def _report(self, sequence: Sequence) -> None:
        state = sequence.state
        if len(state.trace) > sequence.steps_reported:
            self._shadow = self._shadow or _Shadow(self._loaded, sequence.plan)
            self._watch(state, self._shadow)
            self._shadow.catch_up(state)
        super()._report(sequence)


def _watch_all(model: Model, requests: Iterable[Request], watch: Watcher) -> list[Result]:
    results = [_watched(model, request, watch) for request in requests]
    if results and not any(result.cost.visual_tokens for result in results):
        warnings.warn(NO_IMAGES, stacklevel=3)
    return results


def _watched(model: Model, request: Request, watch: Watcher) -> Result:
    options = check_options(request)
    if options["cache"] or (options["prune"] and options["prune"].method == "redvtp"):
        raise ValueError(
            "the measurements compare exact forwards: leave out fast, cache and redvtp pruning"
        )
    return run_alone(_WatchedEngine(model, watch), request)
