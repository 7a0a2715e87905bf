"""Set policies side by side on the same requests: score, executed FLOPs, time and memory."""

import argparse
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import lown
from lown import demo
from lown.cli import arguments, data
from lown.cli.metric import add_metric_argument, read_metric
from lown.cli.terminal import note, print_paragraph, printable
from lown.evaluation import Comparison, Sample, compare
from lown.evaluation.figures import SCORE_TITLE, score_against_flops
from lown.evaluation.report import render_report
from lown.evaluation.samples import DEMO_TASKS, files_of
from lown.evaluation.scoring import choose_metric
from lown.evaluation.table import (
    LEGEND,
    comparison_cells,
    is_comparison_header,
    left_out_line,
    markdown_table,
    peak_memory_line,
)
from lown.evaluation.variants import Variant
from lown.files.outputs import check_outputs, csv_header, write_csv, write_text
from lown.files.ranks import is_first_process


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--policy",
        dest="policies",
        action="append",
        metavar="SETTING",
        help="a policy and its options, as in lown,cache=prefix or baseline,steps=T/2; repeatable "
        "(default: baseline, lown)",
    )
    data.add_data_arguments(parser)
    add_metric_argument(parser)
    parser.add_argument(
        "--output", type=Path, help="append a record for each sample here; a rerun resumes it"
    )
    parser.add_argument("--report", type=Path, help="write a self-contained HTML page")
    parser.add_argument("--figure", type=Path, help="write the chart of cost and score as SVG")
    parser.add_argument("--csv", type=Path, help="write the table as CSV")
    arguments.add_model_arguments(parser)
    arguments.add_decoding_arguments(parser, without=("policy", "seed"))
    arguments.add_budget_arguments(parser)


def run(args: argparse.Namespace) -> int:
    policies = args.policies or ["baseline", "lown"]
    budget = arguments.budget_options(args)
    # Loading takes a while, so refuse first what can be told without the model.
    for label in policies:
        Variant.parse(label)
    samples = data.load_samples(args)
    other_tasks = _other_demo_tasks(args)
    outputs = [(args.report, _is_report), (args.figure, _is_figure), (args.csv, _is_table)]
    check_outputs(args.output, outputs, [args.data, *files_of(samples)])
    metric = read_metric(args.metric)
    choose_metric(samples, metric)

    model = lown.load(args.model, **arguments.load_options(args))

    def compare_on(samples: Sequence[Sample]) -> Comparison:
        return compare(
            model,
            samples,
            policies,
            metric=metric,
            seed=args.data_seed,
            output=args.output,
            progress=True,
            **budget,
        )

    comparison = compare_on(samples)
    others = {DEMO_TASKS[task]: compare_on(data.load_samples(args, task)) for task in other_tasks}
    if not is_first_process():
        return 0
    if args.json:
        other_figures = {title: other.to_dict() for title, other in others.items()}
        print(json.dumps(comparison.to_dict() | {"other_tasks": other_figures}), flush=True)
    else:
        _print_tables(comparison, others)
    for each in (comparison, *others.values()):
        _note_cut_answers(each)
    if args.model == "demo":
        note(f"{demo.NOTICE} It shows the mechanism, not the paper's accuracy.")
    if args.csv:
        header, *rows = comparison_cells(comparison, others)
        write_csv(args.csv, header, rows)
    if args.figure:
        write_text(args.figure, score_against_flops(comparison, others))
    if args.report:
        write_text(args.report, render_report(model, comparison, others))
    return 0


def _other_demo_tasks(args: argparse.Namespace) -> list[str]:
    """Return the tasks to report beside the demo's captions. No one metric suits them all."""
    if args.data is not None or args.demo_task or args.metric:
        return []
    return [task for task in DEMO_TASKS if task != "captions"]


def _print_tables(comparison: Comparison, others: Mapping[str, Comparison]) -> None:
    for title, each in {DEMO_TASKS["captions"]: comparison, **others}.items():
        if others:
            print(f"On {title}:", end="\n\n")
        print(printable(markdown_table(comparison_cells(each))), end="\n\n")
    print_paragraph(LEGEND)
    print_paragraph(f"{peak_memory_line(comparison)} {left_out_line(comparison)}".strip())


def _note_cut_answers(comparison: Comparison) -> None:
    for row, answers in zip(comparison.rows, comparison.answers, strict=True):
        if num_cut := sum(answer.finish_reason == "length" for answer in answers):
            note(f"Under {row.policy}, {num_cut} of {len(answers)} answers are cut at their limit.")


def _is_report(opening: str) -> bool:
    return opening.startswith("<!doctype html>") and "\n<title>lown: " in opening


def _is_figure(opening: str) -> bool:
    return opening.startswith("<svg ") and f"><title>{SCORE_TITLE}</title>" in opening


def _is_table(opening: str) -> bool:
    return is_comparison_header(csv_header(opening))
