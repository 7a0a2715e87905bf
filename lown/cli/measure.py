"""Measure how often steps depend on the image, or how often certificates are wrong."""

import argparse
import json
from dataclasses import replace

from tqdm import tqdm

import lown
from lown.cli import arguments
from lown.evaluation import certificate_reliability, image_dependence
from lown.evaluation.table import markdown_table

_SHADES = ".:-=+*#%@"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("measurement", choices=["dependence", "reliability"])
    arguments.add_data_arguments(parser)
    arguments.add_model_arguments(parser)
    arguments.add_decoding_arguments(parser, without=("policy", "seed"))


def run(args: argparse.Namespace) -> int:
    given = [sample.request for sample in arguments.load_samples(args)]
    seeded = [
        replace(r, seed=args.data_seed + i) if r.seed is None else r for i, r in enumerate(given)
    ]
    model = lown.load(args.model, **arguments.load_options(args))
    requests = tqdm(seeded, unit="sample", leave=False, disable=None)
    if args.measurement == "dependence":
        dependence = image_dependence(model, requests)
        fields = dependence.to_dict()
        lines = [
            f"{dependence.dependent_steps} of {dependence.steps} steps depend on the image "
            f"({dependence.share or 0:.1%}).",
            f"Disagreement by step (down) and position (across), from never to always: {_SHADES}",
            *("".join(map(_shade, row)).rstrip() for row in dependence.disagreement),
        ]
    else:
        reliability = certificate_reliability(model, requests)
        fields = reliability.to_dict()
        counts = [
            (str(age), n, reliability.overturned[age]) for age, n in reliability.certified.items()
        ]
        counts.append(
            ("all", sum(reliability.certified.values()), sum(reliability.overturned.values()))
        )
        rows = [
            [age, str(n), str(wrong), f"{wrong / n:.1%}" if n else "-"] for age, n, wrong in counts
        ]
        lines = [markdown_table([["anchor's age", "certified", "overturned", "share"], *rows])]
    print(json.dumps(fields) if args.json else "\n".join(lines))
    return 0


def _shade(share: float | None) -> str:
    return " " if share is None else _SHADES[round(share * (len(_SHADES) - 1))]
