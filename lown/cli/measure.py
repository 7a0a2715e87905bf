"""Measure how often steps depend on the image, or how often certificates are wrong."""

import argparse
import json
from dataclasses import replace

import lown
from lown.cli import arguments, data
from lown.cli.terminal import print_paragraph
from lown.engine.planning import check_options
from lown.evaluation import (
    CertificateReliability,
    ImageDependence,
    certificate_reliability,
    image_dependence,
)
from lown.evaluation.samples import media_problem, report_left_out
from lown.evaluation.table import markdown_table
from lown.progress import Progress

_SHADES = ".:-=+*#%@"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("measurement", choices=["dependence", "reliability"])
    data.add_data_arguments(parser)
    arguments.add_model_arguments(parser)
    arguments.add_decoding_arguments(parser, without=("policy", "seed"))


def run(args: argparse.Namespace) -> int:
    samples = data.load_samples(args)
    seeded, problems = [], []
    for index, sample in enumerate(samples):
        if problem := media_problem(sample):
            problems.append(problem)
            continue
        request = sample.request
        check_options(request)  # a typo should not wait for the model
        seed = args.data_seed + index if request.seed is None else request.seed
        seeded.append(replace(request, seed=seed))
    report_left_out(problems, len(samples))
    model = lown.load(args.model, **arguments.load_options(args))
    measure = image_dependence if args.measurement == "dependence" else certificate_reliability
    with Progress(len(seeded), args.measurement, "sample", leave=False) as progress:
        measured = measure(model, progress.track(seeded))
    if args.json:
        print(json.dumps(measured.to_dict()))
    elif isinstance(measured, ImageDependence):
        _print_dependence(measured)
    else:
        _print_reliability(measured)
    return 0


def _print_dependence(dependence: ImageDependence) -> None:
    print_paragraph(
        f"{dependence.dependent_steps} of {dependence.steps} steps depend on the image "
        f"({dependence.share or 0:.1%})."
    )
    print_paragraph(
        f"Disagreement by step (down) and position (across), from never to always: {_SHADES}"
    )
    for row in dependence.disagreement:
        print("".join(map(_shade, row)).rstrip())


def _shade(share: float | None) -> str:
    return " " if share is None else _SHADES[round(share * (len(_SHADES) - 1))]


def _print_reliability(reliability: CertificateReliability) -> None:
    columns = (reliability.certified, reliability.overturned, reliability.overturned_in_sequence)
    counts = {str(age): [column[age] for column in columns] for age in reliability.certified}
    counts["all"] = [sum(column.values()) for column in columns]
    cells = [["anchor's age", "certified", "overturned alone", "overturned one after another"]]
    for age, (certified, alone, in_sequence) in counts.items():
        cells.append([age, str(certified), _of(alone, certified), _of(in_sequence, certified)])
    print(markdown_table(cells), end="\n\n")
    print_paragraph(
        f"Tested one after another, {_of(reliability.failed_steps, reliability.certified_steps)} "
        f"of the {reliability.certified_steps} certified steps have a token that fails."
    )


def _of(part: int, whole: int) -> str:
    return f"{part} ({part / whole:.1%})" if whole else "0"
