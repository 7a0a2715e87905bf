"""Answer a question about an image or a video, or a whole file of them."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import lown
from lown import demo
from lown.cli import arguments
from lown.cli.terminal import LiveAnswer, cost_line, is_terminal, note, printable, spans, styled
from lown.engine.planning import check_options
from lown.errors import check_number
from lown.files.answering import answer_file
from lown.files.entries import read_entries
from lown.files.ranks import Ranks
from lown.files.records import read_records
from lown.files.tables import write_csv
from lown.paths import check_outputs, existing_file
from lown.vision.images import image_size

_CSV_COSTS = ("full_forwards", "text_forwards", "relative_flops", "seconds")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="?", help="the question")
    parser.add_argument(
        "--image",
        "--images",
        dest="images",
        action="append",
        metavar="FILE",
        help="repeat it for several",
    )
    parser.add_argument("--video", metavar="FILE")
    parser.add_argument("--json", action="store_true", help="print the whole result as JSON")
    parser.add_argument(
        "--pause",
        type=float,
        default=0.0,
        metavar="SECONDS",
        help="on a terminal, hold each step this long",
    )
    files = parser.add_argument_group("many requests")
    files.add_argument(
        "--input", type=Path, help="JSON Lines or CSV; the decoding flags are its defaults"
    )
    files.add_argument("--output", type=Path, help="JSON Lines of answers; a rerun resumes it")
    files.add_argument("--csv", type=Path, help="also write the answers here, for a spreadsheet")
    arguments.add_model_arguments(parser)
    arguments.add_decoding_arguments(parser)
    arguments.add_budget_arguments(parser)


def run(args: argparse.Namespace) -> int:
    options, budget = arguments.request_options(args), arguments.budget_options(args)
    if args.input is None:
        if args.output or args.csv or budget:
            raise ValueError("--output, --csv and the batching flags need --input")
        return _answer_one(args, options)
    if args.prompt is not None or args.images or args.video or args.json or args.pause:
        raise ValueError("with --input, leave out the prompt, --image, --video, --json and --pause")
    if args.output is None or args.output.suffix.lower() == ".csv":
        raise ValueError("--input needs --output, which is JSON Lines; for a spreadsheet add --csv")
    return _answer_many(args, options, budget)


def _answer_one(args: argparse.Namespace, options: dict[str, Any]) -> int:
    prompt, images = args.prompt, args.images
    if args.model == "demo":
        if prompt is None and not images and not args.video:
            images = [demo.PICTURE]
        prompt = demo.PROMPT if prompt is None else prompt
    if prompt is None:
        raise ValueError(
            'give a prompt, as in: lown generate "Describe the image." --model M --image cat.jpg'
        )
    pause = check_number("--pause", args.pause, 60, zero=True)
    # Loading takes a while, so refuse first what can be told without the model.
    check_options(lown.Request(prompt, **options))
    for image in images or ():
        image_size(image)
    if args.video:
        existing_file(args.video)

    model = lown.load(args.model, **arguments.load_options(args))
    live = LiveAnswer(model, pause) if is_terminal(sys.stderr) and not args.json else None
    try:
        result = model.generate(
            prompt, images, video=args.video, on_step=live.show if live else None, **options
        )
    finally:
        if live:
            live.erase()
    if args.model == "demo":
        note(demo.NOTICE + (f" The picture is {demo.PICTURE}" if images == [demo.PICTURE] else ""))
    if args.json:
        print(json.dumps(result.to_dict()))
        return 0

    marked, cost = spans(model, result.tokens, result.trace), result.cost
    # LaViDa's text leaves out its end padding, so its pieces cannot place a suffix.
    in_colour = is_terminal(sys.stdout) and "".join(piece for piece, _ in marked) == printable(
        result.text or ""
    )
    print(styled(marked) if in_colour else printable(result.text or ""), flush=True)
    if cost.visual_tokens and cost.text_forwards:
        looked = [piece.strip() for piece, style in marked if style == "full" and piece.strip()]
        note("Needed the image: " + (", ".join(looked) or "no word"))
    note(cost_line(model, result))
    return 0


def _answer_many(args: argparse.Namespace, options: dict[str, Any], budget: dict[str, Any]) -> int:
    check_outputs([args.output, args.csv], [args.input])
    check_options(lown.Request("", **options))
    next(read_entries(args.input, options))
    ranks, model = Ranks(), lown.load(args.model, **arguments.load_options(args))
    total, errors = answer_file(model, args.input, args.output, options, budget, ranks)
    if not ranks.is_first:
        return 0
    if args.csv:
        rows = (
            (
                r["id"],
                r.get("text"),
                r.get("error"),
                *(r.get("cost", {}).get(name) for name in _CSV_COSTS),
            )
            for r in sorted(read_records(args.output), key=lambda record: record["line"])
        )
        write_csv(args.csv, ["id", "text", "error", *_CSV_COSTS], rows)
    note(f"{total - len(errors)} of {total} requests are answered in {args.output}")
    if errors:
        note(f"lown: error: {len(errors)} failed, and have error records. The first: {errors[0]}")
    return 1 if errors else 0
