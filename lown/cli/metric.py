"""The flag --metric, which names a built-in metric or a Python function."""

import argparse
import pkgutil
import runpy
import sys
from pathlib import Path

from lown.evaluation.metrics import MetricFunction
from lown.evaluation.scoring import METRIC_NAMES
from lown.paths import existing_file


def add_metric_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--metric",
        help=f"{', '.join(METRIC_NAMES)}, or a function(text, reference) as FILE.py:NAME or "
        "MODULE:NAME (default: choice with choices, exact with answers, facts on demo scenes, "
        "else agreement)",
    )


def read_metric(given: str | None) -> str | MetricFunction | None:
    if given is None or ":" not in given:
        return given
    source, _, name = given.rpartition(":")
    try:
        if source.endswith(".py"):
            path = existing_file(source).resolve()
            sys.path.append(str(path.parent))  # it may import its neighbours
            function = runpy.run_path(str(path)).get(name)
        else:
            sys.path.append(str(Path.cwd()))  # an installed command does not search this folder
            function = pkgutil.resolve_name(given)
    except Exception as error:  # the user's code may raise anything
        raise ValueError(
            f"--metric {given} cannot be imported ({type(error).__name__}: {error})"
        ) from error
    if not callable(function):
        raise ValueError(f"--metric {given}: {source} has no function named {name!r}")
    return function
