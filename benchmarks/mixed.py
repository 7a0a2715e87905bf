"""The tower, and a batch of mixed lengths beside its requests alone. `python -m benchmarks.mixed`

The routes are scripted, as in `benchmarks.decode`.
"""

from dataclasses import replace
from functools import partial

import torch

from benchmarks.measuring import median_seconds, model_parser, report_figure, seconds
from benchmarks.random_models import mixed_requests, typical_request
from benchmarks.results import store
from benchmarks.scripted import model_to_time, the_authors_routes
from lown.engine.planning import make_plan
from lown.vision.pixels import stack_tiles


@torch.inference_mode()
def main() -> None:
    args = model_parser(__doc__, rounds=3).parse_args()
    results = {}

    def record(name: str, value: float) -> None:
        results[name] = value
        report_figure(name, value, "s")
        store(args.json, "mixed_seconds", results)

    with model_to_time(args.shape, args.device) as model, the_authors_routes():
        (visual,) = make_plan(model.parts, typical_request(args.shape)).visuals
        encode = partial(model.parts.vision.encode, visual, stack_tiles(visual.read_tiles()))
        record("resizing a picture", median_seconds(visual.read_tiles, args.rounds))
        record("the tower, first call", seconds(encode))
        record("the tower", median_seconds(encode, args.rounds))

        for cache in (None, "prefix"):
            requests = [replace(request, steps=8, cache=cache) for request in mixed_requests(8)]
            for batch_size in (8, 1):
                decode = partial(model.generate_batch, requests, batch_size)
                record(f"8 requests at batch {batch_size}, cache={cache}", seconds(decode))


if __name__ == "__main__":
    main()
