"""The flags that say which data to read, for every command that reads some."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager

from lown.cli.arguments import request_options
from lown.cli.terminal import note
from lown.errors import collect_notices
from lown.evaluation import Sample, demo_samples, read_samples
from lown.evaluation.samples import DEMO_TASKS
from lown.files.choices import ANSWER_FORMS
from lown.files.entries import Selection

INPUT_FORMS = (
    "a folder of pictures, a glob in quotes, JSON Lines, CSV, Parquet, Arrow, a webdataset's tar, "
    "or a data set's folder or hub id"
)


def add_selection_arguments(group: argparse._ActionsContainer, usual_limit: str = "all") -> None:
    """Add the flags of a `Selection`."""
    group.add_argument("--limit", type=int, help=f"the first this many (default: {usual_limit})")
    group.add_argument("--split", help="for a data set that has several, such as test")
    group.add_argument("--subset", help="for a data set that has several configurations")
    group.add_argument(
        "--column",
        dest="columns",
        action="append",
        metavar="OURS=THEIRS",
        help="the column that holds one of our fields, as in prompt=query; repeatable",
    )


def read_selection(args: argparse.Namespace) -> Selection:
    columns = {}
    for pair in args.columns or ():
        ours, equals, theirs = (part.strip() for part in pair.partition("="))
        if not equals or ours in columns:
            raise ValueError(
                f"--column {pair}: give each field once, as OURS=THEIRS, such as prompt=query"
            )
        columns[ours] = theirs
    return Selection(args.limit, args.split, args.subset, columns)


def add_data_arguments(parser: argparse.ArgumentParser, demo_scenes: int = 100) -> None:
    """Add the flags of the commands that score samples."""
    parser.set_defaults(demo_scenes=demo_scenes)
    group = parser.add_argument_group("data")
    group.add_argument("--data", help=f"{INPUT_FORMS} (default for demo: unseen scenes)")
    group.add_argument(
        "--demo-task",
        choices=DEMO_TASKS,
        help="in place of --data, ask this about the demo's scenes",
    )
    group.add_argument(
        "--prompt",
        help='the question, for the samples that have none; or "{question} Answer briefly.", to '
        "add to their own",
    )
    group.add_argument(
        "--answer-as",
        choices=ANSWER_FORMS,
        help="how an answer names its choice, where that is not clear; an index counts from 0, "
        "and a number from 1",
    )
    add_selection_arguments(group, f"all, or {demo_scenes} scenes")
    parser.add_argument(
        "--seed",
        dest="data_seed",
        type=int,
        default=0,
        help="for the scenes, sampling and the bootstrap",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def load_samples(args: argparse.Namespace, usual_task: str = "captions") -> list[Sample]:
    """Return the samples of --data, or else the demo model's scenes."""
    options = request_options(args)
    selection = read_selection(args)
    if args.data is not None:
        if args.demo_task:
            raise ValueError("give --data or --demo-task, not both")
        if args.prompt is not None:
            options["prompt"] = args.prompt
        with printing_notices():
            return read_samples(
                args.data,
                selection.limit,
                split=selection.split,
                subset=selection.subset,
                columns=selection.columns,
                answer_as=args.answer_as,
                **options,
            )
    if args.model != "demo" and not args.demo_task:
        raise ValueError("give --data: only the demo model has scenes of its own")
    if args.prompt is not None or args.answer_as or selection.needs_rows:
        raise ValueError("--prompt, --split, --subset, --column and --answer-as need --data")
    count = selection.limit or args.demo_scenes
    return demo_samples(count, args.data_seed, task=args.demo_task or usual_task, **options)


@contextmanager
def printing_notices() -> Iterator[None]:
    """Print what the block has to say of the input, such as the files that it skipped."""
    with collect_notices() as notices:
        yield
    for notice in notices:
        note(notice)
