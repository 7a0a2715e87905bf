"""The `lown` command. Answers go to standard output, and progress to standard error."""

import os
import sys
import warnings
from collections.abc import Sequence

from PIL import Image

from lown import __version__
from lown.cli import demo, evaluate, generate, info, measure, reproduce, serve, tune
from lown.cli.arguments import Parser
from lown.cli.terminal import note
from lown.errors import INPUT_ERRORS, explain_out_of_memory

# In the order in which a new user needs them. Each is named as its module is.
_COMMANDS = (demo, generate, serve, tune, evaluate, measure, reproduce, info)


def make_parser() -> Parser:
    parser = Parser(prog="lown", description="Fast decoding for diffusion vision-language models.")
    parser.add_argument("--version", action="version", version=f"lown {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for module in _COMMANDS:
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run, parser=command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Return the exit status: 0, or 1 if part of the work failed, 2 for bad input, 130 for ^C."""
    Image.MAX_IMAGE_PIXELS = None  # Pillow's limit is below some cameras; ours still applies
    try:
        with (
            warnings.catch_warnings(),
            explain_out_of_memory("use a smaller image, file or batch_size"),
        ):
            warnings.showwarning = lambda message, *_, **__: note(f"lown: warning: {message}")
            args, unknown = make_parser().parse_known_args(argv)
            args.parser.refuse(unknown)
            status = args.run(args)
            sys.stdout.flush()
            return status
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except INPUT_ERRORS as error:
        note(f"lown: error: {error}")
        return 2
    except KeyboardInterrupt:
        note(
            "lown: interrupted; any records already written are kept, and the same command resumes"
        )
        return 130
