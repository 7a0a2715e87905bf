"""The paper's two measurements. They watch a decode: no token changes and no cost is charged."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from lown.decoding.loop import predict_candidates
from lown.decoding.policies import View
from lown.decoding.result import Result
from lown.decoding.state import State
from lown.engine.answer_text import result_with_text
from lown.engine.job import Job
from lown.engine.planning import make_plan
from lown.engine.runner import PackedRunner
from lown.engine.scheduler import Budget, make_views, run_alone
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
        step, differs = (
            len(state.trace) - 1,
            candidates[tokens_in("text") != state.anchor[candidates]].tolist(),
        )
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


def _watched(model: Model, request: Request, watch: Watcher) -> Result:
    """Decode as usual, while a second job, one step behind, runs the extra forwards."""
    parts, plan = model.parts, make_plan(model.parts, request)
    if plan.cache or (plan.pruning and plan.pruning.method == "redvtp"):
        raise ValueError(
            "the measurements compare exact forwards: leave out cache and redvtp pruning"
        )
    # Planned as a certifying request, so that prefix_lm reserves a cache for both views.
    both_views = replace(plan, settings=make_plan(parts, replace(request, policy="lown")).settings)
    runner = PackedRunner(parts)
    with torch.inference_mode():
        job = Job(parts, both_views, make_views(parts, {0: both_views}, Budget()))
    shadow = job.state
    shadow.settings, runner.jobs[shadow] = plan.settings, job

    @torch.inference_mode()
    def tokens_in(view: View) -> np.ndarray:
        shadow.view = view if plan.visuals else "full"
        return predict_candidates([shadow], runner, {})[0].cpu().numpy()

    def on_step(state: State) -> None:
        watch(state, shadow.candidates, tokens_in)
        shadow.response[:], shadow.candidates, shadow.trace = (
            state.response,
            state.candidates,
            [*state.trace],
        )

    return result_with_text(parts, run_alone(parts, plan, on_step))
