"""Single forwards: cached, compiled, and each pruner's scoring. `python -m benchmarks.steps`"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

import lown
from benchmarks.measuring import interleaved
from benchmarks.random_models import SHAPES, example_request, random_model
from lown.decoding.loop import predict_candidates
from lown.decoding.policies import View
from lown.evaluation.table import markdown_table
from lown.models.batching import Budget, make_views
from lown.models.job import Job
from lown.models.planning import make_plan
from lown.models.runner import PackedRunner


def forward_of(model: lown.Model, request: lown.Request, view: View) -> Callable[[], object]:
    """Encode the request; each call of the result is one more forward, with its prediction."""
    plan, runner = make_plan(model.parts, request), PackedRunner(model.parts)
    job = Job(model.parts, plan, make_views(model.parts, {0: plan}, Budget()))
    runner.jobs[job.state], job.state.view = job, view
    return lambda: predict_candidates([job.state], runner, {})


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=list(SHAPES), default="proportioned")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    model, compiled = (random_model(args.shape, args.device, compile) for compile in (False, True))
    request = example_request(args.shape)

    def first_step(**options: Any) -> None:
        """Encoding, the first FULL forward, and (as the second is laid out) RedVTP's choice."""
        plan, runner = (
            make_plan(model.parts, replace(request, **options)),
            PackedRunner(model.parts),
        )
        job = Job(model.parts, plan, None)
        runner.jobs[job.state], job.state.view = job, "full"
        predict_candidates([job.state], runner, {})
        job.next_rows()

    cached = replace(request, cache="prefix", refresh_interval=10**6)
    times = interleaved(
        {
            "FULL": forward_of(model, request, "full"),
            "FULL, compiled": forward_of(compiled, request, "full"),
            "TEXT-ONLY": forward_of(model, request, "text"),
            "TEXT-ONLY, compiled": forward_of(compiled, request, "text"),
            "cached FULL": forward_of(model, cached, "full"),
            "cached FULL, compiled": forward_of(compiled, cached, "full"),
            "unpruned": first_step,
            "scoring for redvtp:0.5": lambda: first_step(prune="redvtp:0.5"),
            "scoring for zoo:0.33": lambda: first_step(prune="zoo:0.33"),
        },
        args.rounds,
    )
    unpruned = times.pop("unpruned")
    times = {name: time - unpruned * name.startswith("scoring") for name, time in times.items()}
    rows = [
        [name, f"{1000 * time:.1f}", f"{time / times['FULL']:.3f}"] for name, time in times.items()
    ]
    print(markdown_table([[f"{args.shape} on {args.device}", "ms", "of one FULL forward"], *rows]))


if __name__ == "__main__":
    main()
