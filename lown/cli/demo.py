"""Caption one scene with the bundled toy model in three ways, and ask questions about it."""

import argparse
import random
import sys
from typing import Any

import torch
from PIL import Image

import lown
from lown import demo
from lown.cli import drawing, terminal
from lown.cli.terminal import has_colour, is_terminal, note, print_paragraph, printable
from lown.decoding.result import Result, Step
from lown.demo import questions
from lown.demo.scenes import Scene, grammar_score, make_scene
from lown.errors import check_integer, check_number
from lown.model import Model
from lown_kernels import backend_problem

_PICTURE_COLUMNS = 36
_DECODERS: dict[str, dict[str, Any]] = {
    "With no flags, lown looks at the image only when the two forwards disagree.": {},
    "--fast adds a cache, and writes several sure words at each look.": {"fast": True},
    "The baseline looks at the image at every step (--policy baseline).": {"policy": "baseline"},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--scene",
        type=int,
        default=0,
        help="which of the unseen scenes that `lown evaluate` scores (default: 0, the first)",
    )
    parser.add_argument(
        "--pause",
        type=float,
        default=0.1,
        metavar="SECONDS",
        help="on a terminal, hold each step this long (default: 0.1)",
    )
    parser.add_argument("--device", help="default: a GPU if there is one")


def run(args: argparse.Namespace) -> int:
    scene = make_scene("test", 0, check_integer("--scene", args.scene, 0))
    pause = check_number("--pause", args.pause, 60, zero=True)
    note("Loading the demo model...")
    model = lown.load("demo", args.device)
    picture = scene.draw()
    decoders = dict(_DECODERS)
    if backend_problem("cpp", torch.device("cpu")):  # the cache needs the C++ extension
        decoders = {heading: each for heading, each in decoders.items() if "fast" not in each}
    # A first decode pays for warming up, so only the second is timed.
    *_, baseline = [model.generate(demo.PROMPT, [picture], **each) for each in decoders.values()]

    _print_scene(scene, args.scene, picture)
    _print_legend()
    for heading, options in decoders.items():
        print()
        print_paragraph(heading)
        result = _decode_and_show(model, picture, options, pause)
        _print_cost(result, None if "policy" in options else baseline)
        print_paragraph(
            f"  {scene.fact_score(result.text or ''):.0%} of the facts are right, and "
            f"{grammar_score(result.text or ''):.0%} of the sentences keep to one wording."
        )
    _ask_questions(model, scene, picture, args.scene)
    print()
    print_paragraph(
        f"That was one scene, on {model.device} with the {model.backend} backend. "
        f"`lown demo --scene {args.scene + 1}` shows the next, and `lown tune --model demo` "
        "compares settings on many."
    )
    return 0


def _print_scene(scene: Scene, number: int, picture: Image.Image) -> None:
    print_paragraph(demo.NOTICE)
    columns = max(min(_PICTURE_COLUMNS, terminal.columns_of(sys.stdout)), 4)
    has_blocks = printable(drawing.UPPER_HALF) == drawing.UPPER_HALF
    draw = drawing.in_colour if has_colour(sys.stdout) and has_blocks else drawing.in_outline
    print("", *draw(picture, columns), "", sep="\n")
    shapes = ", ".join(
        f"a {figure.colour} {figure.shape} at the {figure.corner}" for figure in scene.figures
    )
    print_paragraph(f'Unseen scene {number} has {shapes}. The prompt is "{demo.PROMPT}"')


def _print_legend() -> None:
    print("\nLegend")
    print_paragraph("  FULL: a forward that reads the image and the text.")
    print_paragraph("  TEXT-ONLY: a much cheaper forward that leaves the image out.")
    print_paragraph("  GFLOPs: the language model's executed FLOPs, in billions.")
    if has_colour(sys.stdout):
        meaning = " was written by a FULL step, and a plain one by a step that skipped the image."
        terminal.print_answer([("A word in this colour", "full"), (meaning, "plain")], "  ")


def _decode_and_show(
    model: Model, picture: Image.Image, options: dict[str, Any], pause: float
) -> Result:
    """Decode, and then replay the steps, so that drawing them does not slow the timed decode."""
    frames: list[tuple[list[int], list[Step]]] = []
    result = model.generate(
        demo.PROMPT,
        [picture],
        on_step=lambda response, trace: frames.append((response, trace)),
        **options,
    )
    if not is_terminal(sys.stdout):
        print_paragraph(f"  {result.text}")
        return result
    if is_terminal(sys.stderr):
        with terminal.live_answer(model, pause) as show:
            for response, trace in frames:
                show(response, trace)
    terminal.print_answer(terminal.spans(model, result.tokens, result.trace), "  ")
    return result


def _ask_questions(model: Model, scene: Scene, picture: Image.Image, number: int) -> None:
    print()
    print_paragraph("It also answers questions, here with no flags.")
    rng = random.Random(number)
    for ask in (questions.short_answer, questions.json_list):
        question = ask(scene, rng)
        answer = model.generate(question.prompt, [picture]).text
        verdict = "right" if answer in question.answers else "wrong"
        print_paragraph(f"  {question.prompt}")
        print_paragraph(f"  {answer} ({verdict})")


def _print_cost(result: Result, baseline: Result | None) -> None:
    cost = result.cost
    assert cost.executed_flops
    flops = terminal.flops_text(cost.executed_flops)
    if baseline and baseline.cost.executed_flops:
        flops += f" ({cost.executed_flops / baseline.cost.executed_flops:.2f} of the baseline's)"
    print_paragraph(
        f"  {cost.full_forwards} FULL + {cost.text_forwards} TEXT-ONLY forwards, "
        f"{cost.seconds:.2f} s, {flops}."
    )
