"""The flags that several commands share: the Python names, with dashes."""

import argparse
import json
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from lown.engine.budget import DEFAULT_BATCH_SIZE, Budget
from lown.errors import one_line, suggestion
from lown.models.options import LOAD_OPTIONS, read_load_option
from lown.paths import existing_file
from lown.request import OPTIONS, OTHER_NAMES, read_option
from lown.text import readers


class Parser(argparse.ArgumentParser):
    """Reports a mistake as a ValueError, and names the flag nearest to an unknown one."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message} (see `{self.prog} --help`)")

    def refuse(self, unknown: Sequence[str]) -> None:
        for word in unknown:
            if word.startswith("-"):
                flag = word.partition("=")[0]
                raise ValueError(f"unknown option {flag}: {self._advice(flag)}")
        if unknown:
            raise ValueError(
                f"unexpected argument {unknown[0]!r}: put a prompt or a glob in quotes, and "
                "--image before each image"
            )

    def _advice(self, flag: str) -> str:
        our_name = OTHER_NAMES.get(flag.lstrip("-").replace("-", "_"))
        if our_name and _flag(our_name) in self._option_string_actions:
            return f"here it is called {_flag(our_name)}"
        return suggestion(flag, self._option_string_actions)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def add_model_arguments(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    group = parser.add_argument_group("model")
    group.add_argument(
        "--model", required=default is None, default=default, help="a hub id, a folder, or demo"
    )
    add_load_arguments(group, LOAD_OPTIONS)


def add_load_arguments(group: argparse._ArgumentGroup, names: Iterable[str]) -> None:
    """Add a flag for each of these options of `lown.load`."""
    for name in names:
        option = LOAD_OPTIONS[name]
        if name == "compile":  # it is off by default, so it needs no --no-compile
            group.add_argument(_flag(name), action="store_true", default=None, help=option.help)
        elif option.reader is readers.FLAG:
            group.add_argument(_flag(name), action=argparse.BooleanOptionalAction, help=option.help)
        elif option.reader is readers.TEXT:
            group.add_argument(_flag(name), help=option.help)
        else:
            group.add_argument(_flag(name), action="append", help=f"{option.help}; may be repeated")


def load_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return the options of `lown.load` that were given."""
    given = {}
    for name in LOAD_OPTIONS:
        value = getattr(args, name, None)
        if isinstance(value, list):  # a repeated flag, whose values are dicts or lists
            value, *others = [read_load_option(name, text) for text in value]
            for other in others:
                value = value | other if isinstance(value, dict) else value + other
        if value is not None:
            given[name] = value
    return given


def add_decoding_arguments(parser: argparse.ArgumentParser, without: Sequence[str] = ()) -> None:
    """Add a flag for each option of `Request`, except those named in `without`."""
    group = parser.add_argument_group("decoding")
    for name, option in OPTIONS.items():
        flag = _flag(name)
        if name in without:
            continue
        if name == "stop":
            stops = group.add_mutually_exclusive_group()
            stops.add_argument(flag, action="append", help=f"{option.help}; repeat it for several")
            stops.add_argument(
                "--no-stop",
                dest=name,
                action="store_const",
                const=[],
                help="decode the whole length",
            )
        elif name == "json_schema":
            group.add_argument(flag, metavar="FILE_OR_JSON", help=option.help)
        elif name == "one_of":
            group.add_argument(
                flag, action="append", help=f"{option.help}; repeat it, or give one JSON list"
            )
        elif option.reader is readers.FLAG:
            group.add_argument(flag, action="store_true", default=None, help=option.help)
        else:
            group.add_argument(flag, help=option.help)


def request_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return the options that were given, less the prompt, the images and the video."""
    given = {name: value for name in OPTIONS if (value := getattr(args, name, None)) is not None}
    if len(given.get("one_of", ())) == 1:  # it must be a list, or "yes,no" would be the one answer
        (given["one_of"],) = given["one_of"]
    if "json_schema" in given and not given["json_schema"].lstrip().startswith("{"):
        given["json_schema"] = _read_schema_file(given["json_schema"])
    return {
        name: read_option(name, value) if isinstance(value, str) else value
        for name, value in given.items()
    }


def _read_schema_file(name: str) -> str:
    """Return the schema in a file. Only a flag can name one, and no client or row of data."""
    data = existing_file(name).read_bytes()
    try:
        return json.dumps(json.loads(data), ensure_ascii=False)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name}: the schema is not valid JSON: {one_line(error)}") from None


def add_budget_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("batching")
    group.add_argument(
        "--batch-size", type=int, help=f"the most live requests (default: {DEFAULT_BATCH_SIZE})"
    )
    group.add_argument(
        "--max-batch-tokens", type=int, help="the most tokens in them together (default: 32768)"
    )
    group.add_argument("--max-cache-bytes", type=int, help="the most memory for their KV caches")


def budget_options(args: argparse.Namespace) -> dict[str, Any]:
    given = {name: value for name in vars(Budget()) if (value := getattr(args, name)) is not None}
    Budget(**given)  # refuse a bad value before the model loads
    return given
