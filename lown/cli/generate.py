"""Answer a question about an image or a video, or about a whole file or folder of them."""

import argparse
import json
import os
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import lown
from lown import demo
from lown.cli import arguments, data
from lown.cli.terminal import cost_line, live_answer, note, print_answer, printable, spans
from lown.decoding.lengths import fixed_length_cause
from lown.decoding.result import Result
from lown.engine.planning import check_options
from lown.errors import check_number
from lown.files.answering import FileRun
from lown.files.entries import Selection
from lown.files.folders import is_media
from lown.files.ranks import Ranks
from lown.model import Model
from lown.paths import existing_file, expanded
from lown.progress import is_terminal
from lown.vision.images import image_size

_ERRORS_SHOWN = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "prompt", nargs="?", help="the question; with --input, for the rows without one"
    )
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
    files.add_argument("--input", type=Path, help=data.INPUT_FORMS)
    files.add_argument("--prompt", dest="prompt_flag", metavar="TEXT", help="the same as PROMPT")
    data.add_selection_arguments(files)
    files.add_argument("--output", type=Path, help="JSON Lines of answers; a rerun resumes it")
    files.add_argument("--csv", type=Path, help="also write the answers here, for a spreadsheet")
    files.add_argument(
        "--sidecar",
        action="store_true",
        help="also write name.txt beside each picture, unless that file exists",
    )
    arguments.add_model_arguments(parser)
    arguments.add_decoding_arguments(parser)
    arguments.add_budget_arguments(parser)


def run(args: argparse.Namespace) -> int:
    options = arguments.request_options(args)
    budget = arguments.budget_options(args)
    selection = data.read_selection(args)
    if args.prompt is not None:
        _refuse_file_as_prompt(args.prompt)
        if args.prompt_flag is not None:
            raise ValueError("the prompt is given twice, with --prompt and without")
    else:
        args.prompt = args.prompt_flag
    if args.input is None:
        if args.output or args.csv or args.sidecar or budget or selection != Selection():
            raise ValueError(
                "--output, --csv, --sidecar, the flags that choose rows and the batching flags "
                "need --input"
            )
        return _answer_one(args, options)
    if args.images or args.video or args.json or args.pause:
        raise ValueError("with --input, leave out --image, --video, --json and --pause")
    is_sidecars_alone = args.sidecar and not args.output and not args.csv
    if not is_sidecars_alone and (args.output is None or args.output.suffix.lower() == ".csv"):
        raise ValueError("--input needs --output, which is JSON Lines; for a spreadsheet add --csv")
    return _answer_many(args, options, budget, selection)


def _refuse_file_as_prompt(prompt: str) -> None:
    """Refuse a file as the prompt, where `--images a.png b.png` or a bare glob puts one."""
    path = expanded(prompt)
    is_one_word = len(prompt.split()) == 1
    if (is_one_word or os.path.lexists(path)) and is_media(path):
        raise ValueError(
            f"{prompt} is a file's name, and not a prompt: put --image before each image, and a "
            "glob in quotes"
        )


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
    is_watched = is_terminal(sys.stderr) and not args.json
    with live_answer(model, pause) if is_watched else nullcontext() as show:
        result = model.generate(prompt, images, video=args.video, on_step=show, **options)
    if args.model == "demo":
        note(demo.NOTICE + (f" The picture is {demo.PICTURE}" if images == [demo.PICTURE] else ""))
    if args.json:
        print(json.dumps(result.to_dict()))
    else:
        _print_result(model, result)
    if result.finish_reason == "length" and options.get("stop") != []:
        note(f"The answer is cut at its limit of tokens: {_how_to_lengthen(options)}.")
    return 0


def _how_to_lengthen(options: dict[str, Any]) -> str:
    is_fixed = fixed_length_cause(check_options(lown.Request("", **options)))
    return "raise --gen-length" if is_fixed else "raise --max-tokens"


def _print_result(model: Model, result: Result) -> None:
    marked = spans(model, result.tokens, result.trace)
    text = printable(result.text or "")
    # LaViDa's text leaves out its end padding, so its pieces cannot place a suffix.
    if is_terminal(sys.stdout) and "".join(piece for piece, _ in marked) == text:
        print_answer(marked)
    else:
        print(text, flush=True)
    if result.cost.visual_tokens and result.cost.text_forwards:
        looked = [piece.strip() for piece, style in marked if style == "full" and piece.strip()]
        note("Written at the steps that read the image: " + (", ".join(looked) or "no word"))
    note(cost_line(model, result))


def _answer_many(
    args: argparse.Namespace, options: dict[str, Any], budget: dict[str, Any], selection: Selection
) -> int:
    # Loading takes a while, so refuse first what can be told without the model.
    check_options(lown.Request("", **options))
    defaults = options if args.prompt is None else {"prompt": args.prompt, **options}
    with data.printing_notices():
        file_run = FileRun(args.input, args.output, defaults, args.csv, args.sidecar, selection)

    ranks = Ranks()
    model = lown.load(args.model, **arguments.load_options(args))
    errors = file_run.answer(model, budget, ranks)
    if not ranks.is_first:
        return 0
    total = len(file_run.entries)
    note(f"{total - len(errors)} of {total} requests are answered in {args.output or 'sidecars'}")
    if file_run.num_cut and options.get("stop") != []:
        note(
            f"{file_run.num_cut} of the answers are cut at their limit of tokens, and have the "
            f"finish_reason 'length': {_how_to_lengthen(options)}"
        )
    if errors:
        note(f"lown: error: {len(errors)} failed:")
        for error in errors[:_ERRORS_SHOWN]:
            note(f"  {error}")
        if len(errors) > _ERRORS_SHOWN:
            note(f"  and {len(errors) - _ERRORS_SHOWN} more; --csv lists every error")
    return 1 if errors else 0
