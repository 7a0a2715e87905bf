"""Run the paper's benchmarks under the baseline and LOWN, and print its Table 1 beside ours."""

import argparse
import json
import os
from dataclasses import asdict
from pathlib import Path

from lown.cli import arguments
from lown.cli.terminal import note, printable
from lown.errors import check_integer
from lown.evaluation.harness import paper
from lown.evaluation.harness.paper_table import table_cells
from lown.evaluation.harness.presets import PRESETS
from lown.evaluation.harness.reproduction import Reproduction
from lown.evaluation.table import markdown_table
from lown.files import records
from lown.files.outputs import check_outputs, write_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output",
        type=Path,
        required=True,
        help="a folder for records and logs; a rerun resumes it",
    )
    parser.add_argument(
        "--tasks", help="lmms-eval's names, with commas between (default: the paper's)"
    )
    parser.add_argument(
        "--stage", choices=["all", "decode", "score"], default="all", help="scoring needs no GPU"
    )
    parser.add_argument("--preset", choices=list(PRESETS), default="paper")
    parser.add_argument("--limit", type=int, help="the first this many samples of each")
    parser.add_argument(
        "--processes", type=int, default=1, help="decode through torchrun, one process a GPU"
    )
    parser.add_argument(
        "--allow-errors", action="store_true", help="score a sample that fails as an empty answer"
    )
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--include-path", type=Path, help="a folder of your own lmms-eval tasks")
    for task in paper.CAPTION_TASKS:
        parser.add_argument(
            f"--{task}-images", type=Path, metavar="FOLDER", help="export captions of these"
        )
    arguments.add_model_arguments(parser, default="GSAI-ML/LLaDA-V")


def run(args: argparse.Namespace) -> int:
    known = {benchmark.task: benchmark for benchmark in paper.TABLE_1}
    folders = {
        task: folder for task in paper.CAPTION_TASKS if (folder := getattr(args, f"{task}_images"))
    }
    tasks = [*(args.tasks.split(",") if args.tasks else known), *folders]
    benchmarks = [known.get(task) or paper.Benchmark(task, task) for task in dict.fromkeys(tasks)]
    for task in paper.CAPTION_TASKS:
        if task in tasks and task not in folders and args.stage != "score":
            note(
                f"lown: warning: {known[task].name} is skipped: give --{task}-images to export its "
                "captions"
            )
    reproduction = Reproduction(
        model=args.model,
        folder=args.output,
        load_options=arguments.load_options(args),
        batch_size=check_integer("--batch-size", args.batch_size, 1),
        processes=check_integer("--processes", args.processes, 1),
        limit=None if args.limit is None else check_integer("--limit", args.limit, 1),
        include_path=args.include_path,
        preset=args.preset,
        allow_errors=args.allow_errors,
    )
    summary_path = args.output / "summary.json"
    if args.output.is_dir():
        check_outputs(None, [(summary_path, _is_summary)], [])
    outcomes = reproduction.run(benchmarks, args.stage, folders)
    print(printable(markdown_table(table_cells(outcomes))))
    note("The published figures are the paper's, for LLaDA-V on whole benchmarks.")
    summary = {
        "format_version": records.FORMAT_VERSION,
        "settings": asdict(reproduction),
        "judge": os.environ.get("MODEL_VERSION", "each task's default"),
        "versions": records.versions(),
        "rows": [asdict(outcome) for outcome in outcomes],
    }
    write_text(summary_path, json.dumps(summary, indent=1, default=str))
    return 0


def _is_summary(opening: str) -> bool:
    return opening.startswith('{\n "format_version": ') and '"load_options": ' in opening
