"""Whether answers fit their formats, and what a schema costs the demo model.

`python -m benchmarks.formats [--mixes 1000] [--scenes 60]` decodes seeded mixes of formats and
options on each family's random weights. It then has the demo list its shapes as JSON, with the
schema and without it.
"""

import argparse
import json
import tempfile
from collections import Counter
from pathlib import Path

import lown
from benchmarks.measuring import report_figure
from lown.demo import LIST_PROMPT, LIST_SCHEMA
from lown.demo.scenes import Scene, make_scene
from support import checkpoints
from support.format_mixes import FAMILIES, answers, fits, mixed_request, with_tokenizer


def count_fitting(num_mixes: int) -> int:
    count = 0
    for index, family in enumerate(FAMILIES):
        with tempfile.TemporaryDirectory() as name:
            folder = checkpoints.write_tiny(family, Path(name))
            model = with_tokenizer(checkpoints.load_tiny(folder), folder)
            requests = [mixed_request(seed) for seed in range(index, num_mixes, len(FAMILIES))]
            count += sum(map(fits, requests, answers(model, requests)))
    return count


def is_wholly_right(scene: Scene, text: str) -> bool:
    try:
        listed = Counter((each["colour"], each["shape"]) for each in json.loads(text)["shapes"])
    except (ValueError, KeyError, TypeError):
        return False
    return listed == Counter((figure.colour, figure.shape) for figure in scene.figures)


def compare_on_the_demo(model: lown.Model, num_scenes: int, label: str, **options: object) -> None:
    scenes = [make_scene("test", 123, index) for index in range(num_scenes)]
    with_schema = lown.Request(LIST_PROMPT, json_schema=LIST_SCHEMA)
    for name, schema in (("no schema", None), ("the schema", LIST_SCHEMA)):
        requests = [
            lown.Request(LIST_PROMPT, [scene.draw()], json_schema=schema, **options)
            for scene in scenes
        ]
        results = model.generate_batch(requests)
        right = sum(map(is_wholly_right, scenes, (result.text for result in results)))
        flops = sum(result.cost.executed_flops for result in results) / num_scenes
        valid = sum(fits(with_schema, result) for result in results)
        report_figure(f"{label}, {name}, fit", valid, f"of {num_scenes}")
        report_figure(f"{label}, {name}, wholly right", right, f"of {num_scenes}")
        report_figure(f"{label}, {name}, an answer", flops / 1e9, "GFLOPs")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mixes", type=int, default=1000)
    parser.add_argument("--scenes", type=int, default=60)
    parser.add_argument("--model", default="demo")
    args = parser.parse_args()
    if args.mixes:
        report_figure("answers that fit", count_fitting(args.mixes), f"of {args.mixes}")
    if args.scenes:
        model = lown.load(args.model, "cpu")
        compare_on_the_demo(model, args.scenes, "the defaults")
        compare_on_the_demo(model, args.scenes, "one step", steps=1)


if __name__ == "__main__":
    main()
