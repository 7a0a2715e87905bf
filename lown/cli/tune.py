"""Find the cheapest settings that keep the baseline's score on your data."""

import argparse
import json
import math
import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import lown
from lown import demo
from lown.cli import arguments, data
from lown.cli.metric import add_metric_argument, read_metric
from lown.cli.terminal import note, print_paragraph, printable
from lown.errors import check_number
from lown.evaluation import Comparison, Row, Tuning, tune
from lown.evaluation.samples import files_of
from lown.evaluation.scoring import choose_metric
from lown.evaluation.table import LEGEND, comparison_cells, left_out_line, markdown_table
from lown.evaluation.tuning import COSTS, DEFAULT_TOLERANCE, check_sample_count, passes
from lown.evaluation.variants import Variant
from lown.files.outputs import check_outputs
from lown.files.ranks import is_first_process
from lown.request import OPTIONS

_DEMO_SCENES = 120  # enough for the default tolerance


def add_arguments(parser: argparse.ArgumentParser) -> None:
    data.add_data_arguments(parser, _DEMO_SCENES)
    parser.add_argument(
        "--tolerance",
        default=str(DEFAULT_TOLERANCE),
        help="the share of the baseline's score that you can lose, as 0.02 or 2%% "
        f"(default: {DEFAULT_TOLERANCE})",
    )
    add_metric_argument(parser)
    parser.add_argument(
        "--cheapest-by",
        choices=COSTS,
        default="flops",
        help="executed FLOPs (the default), or the time on this machine",
    )
    parser.add_argument(
        "--policy",
        dest="policies",
        action="append",
        metavar="SETTING",
        help="try these settings, written as for `lown evaluate`, in place of the usual ladder",
    )
    parser.add_argument(
        "--output", type=Path, help="append a record for each answer here; a rerun resumes it"
    )
    arguments.add_model_arguments(parser)
    arguments.add_decoding_arguments(parser, without=("policy", "seed"))
    arguments.add_budget_arguments(parser)


def run(args: argparse.Namespace) -> int:
    # Loading takes a while, so refuse first what can be told without the model.
    tolerance = _read_tolerance(args.tolerance)
    budget = arguments.budget_options(args)
    for label in args.policies or ():
        Variant.parse(label)
    samples = data.load_samples(args)
    check_outputs(args.output, [], [args.data, *files_of(samples)])
    check_sample_count(samples)
    metric = read_metric(args.metric)
    choose_metric(samples, metric)

    if args.output is None and is_first_process():
        note("There is no --output, so this run cannot be resumed if it is interrupted.")
    model = lown.load(args.model, **arguments.load_options(args))
    tuning = tune(
        model,
        samples,
        args.policies,
        tolerance=tolerance,
        metric=metric,
        cheapest_by=args.cheapest_by,
        seed=args.data_seed,
        output=args.output,
        progress=True,
        **budget,
    )
    if not is_first_process():
        return 0
    # A flag such as --max-frames reaches only some samples, so the tuning's options lack it.
    given = arguments.request_options(args)
    kept = {name: value for name, value in given.items() if not OPTIONS[name].speed_up}
    flags = as_flags({"policy": tuning.options["policy"], **kept, **tuning.options})
    if args.json:
        print(json.dumps({"flags": flags, **tuning.to_dict()}))
        return 0
    for label, reason in tuning.skipped.items():
        note(f"Left out {label}: {reason}")
    if args.model == "demo":
        note(f"{demo.NOTICE} What suits it need not suit another model.")
    _print_tables(tuning)
    if tuning.choosing.left_out:
        print_paragraph(left_out_line(tuning.choosing))
    for paragraph in _conclusion(tuning, len(samples) - len(tuning.choosing.left_out)):
        print_paragraph(paragraph)
    print(f"\n{printable(flags)}")
    return 0


def _read_tolerance(text: str) -> float:
    try:
        number = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        number = math.nan
    try:
        return check_number("--tolerance", number, 1, zero=True)
    except ValueError:
        raise ValueError(
            f"--tolerance must be a share from 0 to 1, such as 0.02 or 2%, not {text!r}"
        ) from None


def as_flags(options: Mapping[str, Any]) -> str:
    """Return decoding options as a shell would give them to `lown generate`."""
    words = []
    for name, value in options.items():
        flag = f"--{name.replace('_', '-')}"
        if value is True:
            words.append(flag)
        elif name == "stop":
            stops = [value] if isinstance(value, str) else value
            words += [_flag_with(flag, stop) for stop in stops] or ["--no-stop"]
        elif name == "one_of":
            words.append(_flag_with(flag, json.dumps(value, ensure_ascii=False)))
        elif value is not False:
            words.append(_flag_with(flag, value))
    return " ".join(words)


def _flag_with(flag: str, value: Any) -> str:
    text = ",".join(map(str, value)) if isinstance(value, (list, tuple)) else str(value)
    separator = "=" if text.startswith("-") else " "  # or the value would be read as a flag
    return f"{flag}{separator}{shlex.quote(text)}"


def _print_tables(tuning: Tuning) -> None:
    print(f"Choosing on {len(tuning.choosing.samples)} samples:\n")
    _print_table(tuning.choosing, tuning.tolerance)
    if tuning.confirming:
        print(f"Confirming on {len(tuning.confirming.samples)} other samples:\n")
        _print_table(tuning.confirming, tuning.tolerance)
    has_grammar = tuning.choosing.rows and tuning.choosing.rows[0].grammar is not None
    scores = f"{tuning.choosing.metric} score" + (" and grammar" if has_grammar else "")
    print_paragraph(
        f"{LEGEND} A setting passes if, by the whole 95% interval, it keeps "
        f"{_percent(1 - tuning.tolerance)} of the baseline's {scores}."
    )
    print()


def _print_table(comparison: Comparison, tolerance: float) -> None:
    shown = comparison.with_baseline()
    header, *rows = comparison_cells(shown)
    marks = [_mark(row, tolerance) for row in shown.rows]
    cells = [[*row, mark] for row, mark in zip(rows, marks, strict=True)]
    print(printable(markdown_table([[*header, "passes"], *cells])), end="\n\n")


def _mark(row: Row, tolerance: float) -> str:
    if passes(row, tolerance):
        return "yes"
    # The table has no column for the grammar's interval, so say when that is the reason.
    return "no (grammar)" if passes(replace(row, grammar_interval=None), tolerance) else "no"


def _conclusion(tuning: Tuning, sample_count: int) -> list[str]:
    """Return the verdict, in sentences that end by introducing the flags."""
    tolerance = _percent(tuning.tolerance)
    held_out = tuning.confirming.rows if tuning.confirming else []
    winner = next((row for row in held_out if passes(row, tuning.tolerance)), None)
    sentences = [
        f"{row.policy} passed on the first samples, but not on the others."
        for row in held_out
        if row is not winner
    ]
    if tuning.verdict == "too few samples":
        sentences.append(_too_few(tuning, sample_count))
    elif tuning.verdict == "none within tolerance":
        sentences.append(f"No setting that is cheaper than the baseline stays within {tolerance}.")
    elif tuning.verdict == "not confirmed":
        sentences.append(f"No setting was confirmed to stay within {tolerance}.")
    if tuning.undecided:
        sentences.append(f"More samples may admit: {'; '.join(tuning.undecided)}.")
    if tuning.choosing.metric == "agreement":
        sentences.append(
            "The metric agreement counts any change of a token as a wrong answer. For free text, "
            "try --metric chrf."
        )
    if winner is None:
        return [*sentences, "Keep the baseline, which does not use LOWN:"]

    cost = f"{winner.relative_flops:.3f} of the baseline's executed FLOPs"
    if winner.relative_time is not None:
        cost += f" and {winner.relative_time:.3f} of its time"
    use = "uses LOWN" if tuning.uses_lown else "does not use LOWN"
    if tuning.verdict == "confirmed":
        opening = f"The cheapest setting that is confirmed to stay within {tolerance} is"
    else:
        opening = "The best guess, which is not confirmed, is"
    return [*sentences, f"{opening} {winner.policy}. It takes {cost}, and it {use}:"]


def _too_few(tuning: Tuning, sample_count: int) -> str:
    opening = f"{sample_count} samples are too few to tell"
    needed = tuning.samples_needed
    if needed is None:
        return f"{opening}: no number of samples can confirm a tolerance of 0."
    tolerance = _percent(tuning.tolerance)
    if sample_count < needed:
        return f"{opening}: a tolerance of {tolerance} takes at least {needed}."
    return f"{opening}: the intervals are too wide for a tolerance of {tolerance}."


def _percent(share: float) -> str:
    return f"{100 * share:.6g}%"
