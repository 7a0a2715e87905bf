"""Single forwards: cached, compiled, and each pruner's scoring. `python -m benchmarks.steps`"""

import argparse
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from statistics import median
from typing import Any
from unittest import mock

import torch

import lown
from benchmarks.measuring import interleaved, seconds
from benchmarks.random_models import SHAPES, example_request, random_model
from lown.decoding.loop import predict_candidates
from lown.decoding.policies import View
from lown.engine import prompt
from lown.engine.job import Job
from lown.engine.planning import make_plan
from lown.engine.runner import PackedRunner
from lown.engine.scheduler import Budget, make_views
from lown.evaluation.table import markdown_table
from lown.layers.attention import AttentionProbe
from lown.vision.pruning import Sensitivity

_SCORERS = (
    (AttentionProbe, "add"),
    (Job, "_prune_by_attention"),
    (Sensitivity, "__init__"),
    (Sensitivity, "__call__"),
    (prompt, "sensitive_and_diverse"),
)


def forward_of(model: lown.Model, request: lown.Request, view: View) -> Callable[[], object]:
    """Encode the request; each call of the result is one more forward, with its prediction."""
    plan, runner = make_plan(model.parts, request), PackedRunner(model.parts)
    job = Job(model.parts, plan, make_views(model.parts, {0: plan}, Budget()))
    runner.jobs[job.state], job.state.view = job, view
    return lambda: predict_candidates([job.state], runner, {})


def scoring_seconds(model: lown.Model, request: lown.Request) -> float:
    """The time inside a pruner's own functions, over a decode of two steps."""
    spent = []

    def timed(function: Callable) -> Callable:
        def wrapper(*arguments: Any) -> Any:
            results: list[Any] = []
            spent.append(seconds(lambda: results.append(function(*arguments))))
            return results[0]

        return wrapper

    with ExitStack() as patches:
        for owner, name in _SCORERS:
            patches.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        model.generate(**vars(replace(request, steps=2, policy="baseline")))
    return sum(spent)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=list(SHAPES), default="proportioned")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    model, compiled = (random_model(args.shape, args.device, compile) for compile in (False, True))
    request = example_request(args.shape)

    cached = replace(request, cache="prefix", refresh_interval=10**6)
    times = interleaved(
        {
            "FULL": forward_of(model, request, "full"),
            "FULL, compiled": forward_of(compiled, request, "full"),
            "TEXT-ONLY": forward_of(model, request, "text"),
            "TEXT-ONLY, compiled": forward_of(compiled, request, "text"),
            "cached FULL": forward_of(model, cached, "full"),
            "cached FULL, compiled": forward_of(compiled, cached, "full"),
        },
        args.rounds,
    )
    for prune in ("redvtp:0.5", "zoo:0.33"):
        rounds = [scoring_seconds(model, replace(request, prune=prune)) for _ in range(args.rounds)]
        times[f"scoring for {prune}"] = median(rounds)
    rows = [
        [name, f"{1000 * time:.1f}", f"{time / times['FULL']:.3f}"] for name, time in times.items()
    ]
    print(markdown_table([[f"{args.shape} on {args.device}", "ms", "of one FULL forward"], *rows]))


if __name__ == "__main__":
    main()
