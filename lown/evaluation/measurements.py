"""The paper's two measurements. They watch a decode: no token changes and no cost is charged."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lown.decoding.policies import Policy, View
from lown.decoding.result import Result
from lown.decoding.state import State
from lown.engine.engine import Engine
from lown.engine.job import Job, standalone_job
from lown.engine.loops import run_alone
from lown.engine.planning import check_options
from lown.engine.runner import predict_view
from lown.model import Model
from lown.request import Request

# The candidates before the last step, and a function giving a view's tokens for them then.
Watcher = Callable[[State, np.ndarray, Callable[[View], np.ndarray]], None]


@dataclass(frozen=True)
class ImageDependence:
    steps: int
    dependent_steps: int  # TEXT-ONLY differs at a position that the step unmasks
    # [step][position]: the share of requests in which the views disagree there, or None where
    # it is a candidate in none.
    disagreement: list[list[float | None]]
    results: list[Result]

    @property
    def share(self) -> float | None:
        return self.dependent_steps / self.steps if self.steps else None

    def to_dict(self) -> dict[str, Any]:
        return {
            name: getattr(self, name)
            for name in ("share", "steps", "dependent_steps", "disagreement")
        }


@dataclass(frozen=True)
class CertificateReliability:
    # Tokens by the anchor's age in steps.
    certified: dict[int, int]
    overturned: dict[int, int]  # a FULL forward on the same state predicts another
    results: list[Result]

    @property
    def share(self) -> float | None:
        return (
            sum(self.overturned.values()) / sum(self.certified.values()) if self.certified else None
        )

    def to_dict(self) -> dict[str, Any]:
        ages = [
            {"age": age, "certified": n, "overturned": self.overturned[age]}
            for age, n in self.certified.items()
        ]
        return {"share": self.share, "by_age": ages}


def image_dependence(model: Model, requests: Iterable[Request]) -> ImageDependence:
    """Follow the baseline's path, and ask TEXT-ONLY too at every step."""
    seen: Counter[tuple[int, int]] = Counter()
    differing: Counter[tuple[int, int]] = Counter()
    dependent = []

    def watch(
        state: State, candidates: np.ndarray, tokens_in: Callable[[View], np.ndarray]
    ) -> None:
        step = len(state.trace) - 1
        differs = candidates[tokens_in("text") != state.anchor[candidates]].tolist()
        seen.update((step, position) for position in candidates.tolist())
        differing.update((step, position) for position in differs)
        dependent.append(not set(differs).isdisjoint(state.trace[-1].positions))

    results = [_watched(model, replace(request, policy="baseline"), watch) for request in requests]
    steps, length = (1 + max((cell[axis] for cell in seen), default=-1) for axis in (0, 1))
    shares = [
        [differing[s, p] / seen[s, p] if seen[s, p] else None for p in range(length)]
        for s in range(steps)
    ]
    return ImageDependence(len(dependent), sum(dependent), shares, results)


def certificate_reliability(model: Model, requests: Iterable[Request]) -> CertificateReliability:
    """Follow each request's policy, and run FULL too wherever a certificate spared it."""
    certified: Counter[int] = Counter()
    overturned: Counter[int] = Counter()

    def watch(
        state: State, candidates: np.ndarray, tokens_in: Callable[[View], np.ndarray]
    ) -> None:
        step = state.trace[-1]
        if step.route == "text":
            if not state.settings.policy.certifies:
                raise ValueError(
                    "certificate reliability needs a policy that certifies: lown, routing or "
                    "routing+order"
                )
            fresh = tokens_in("full")[np.isin(candidates, step.positions)]
            certified[step.anchor_age] += len(step.tokens)
            overturned[step.anchor_age] += int((fresh != step.tokens).sum())

    results = [_watched(model, request, watch) for request in requests]
    ages = sorted(certified)
    return CertificateReliability(
        {a: certified[a] for a in ages}, {a: overturned[a] for a in ages}, results
    )


class _WatchedEngine(Engine):
    """Decodes one request as usual, while a second job, a step behind, runs the extra forwards."""

    def __init__(self, model: Model, watch: Watcher) -> None:
        super().__init__(model, batch_size=1)
        self._watch = watch
        self._shadow: Job | None = None

    def _report(self, job: Job) -> None:
        state = job.state
        if self._shadow is None:
            # Planned as a certifying request, so that prefix_lm reserves a cache for both views.
            certifying = replace(state.settings, policy=Policy.parse("lown"))
            self._shadow = standalone_job(self._parts, replace(job.plan, settings=certifying))
            self._shadow.state.settings = state.settings
        shadow = self._shadow.state
        if len(state.trace) > len(shadow.trace):
            self._watch(state, shadow.candidates, self._tokens_in)
            shadow.response[:] = state.response
            shadow.candidates = state.candidates
            shadow.trace = list(state.trace)
        super()._report(job)

    def _tokens_in(self, view: View) -> np.ndarray:
        assert self._shadow is not None
        return predict_view(self._parts, self._shadow, view)[0]


def _watched(model: Model, request: Request, watch: Watcher) -> Result:
    options = check_options(request)
    if options["cache"] or (options["prune"] and options["prune"].method == "redvtp"):
        raise ValueError(
            "the measurements compare exact forwards: leave out cache and redvtp pruning"
        )
    return run_alone(_WatchedEngine(model, watch), request)
