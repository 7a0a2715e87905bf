"""Each pruner's scoring, beside one FULL forward. `python -m benchmarks.pruning`"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from statistics import median
from typing import Any
from unittest import mock

import lown
from benchmarks.measuring import median_seconds, model_parser, seconds
from benchmarks.random_models import example_request
from benchmarks.results import store
from benchmarks.scripted import model_to_time, repeated_iteration, the_authors_routes
from lown.engine import prompt
from lown.engine.sequence import Sequence
from lown.evaluation.table import markdown_table
from lown.layers.attention import AttentionProbe
from lown.vision.pruning import Sensitivity

_SCORERS = (
    (AttentionProbe, "add"),
    (Sequence, "_prune_if_due"),
    (Sensitivity, "__init__"),
    (Sensitivity, "__call__"),
    (prompt, "sensitive_and_diverse"),
)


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


def main() -> None:
    args = model_parser(__doc__, rounds=5).parse_args()
    request = example_request(args.shape)
    with model_to_time(args.shape, args.device) as model, the_authors_routes():
        with repeated_iteration(model, request, "FULL") as step:
            times = {"FULL": median_seconds(step, args.rounds)}
        for prune in ("redvtp:0.5", "zoo:0.33"):
            pruned = replace(request, prune=prune)
            rounds = [scoring_seconds(model, pruned) for _ in range(args.rounds)]
            times[f"scoring for {prune}"] = median(rounds)
    store(args.json, "pruning_seconds", times)
    rows = [
        [name, f"{1000 * time:.1f}", f"{time / times['FULL']:.3f}"] for name, time in times.items()
    ]
    print(markdown_table([[f"{args.shape} on {args.device}", "ms", "of one FULL forward"], *rows]))


if __name__ == "__main__":
    main()
