"""The flag --metric, which names a built-in metric or a Python function."""

import argparse
import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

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
        module = _import_file(source) if source.endswith(".py") else _import_module(source)
    except Exception as error:  # the user's code may raise anything
        raise ValueError(
            f"--metric {given}: {source} cannot be imported ({type(error).__name__}: {error})"
        ) from error
    function = getattr(module, name, None)
    if not callable(function):
        raise ValueError(f"--metric {given}: {source} has no function named {name!r}")
    return function


def _import_file(name: str) -> ModuleType:
    path = existing_file(name).resolve()
    spec = importlib.util.spec_from_file_location("lown_user_metric", path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module  # a dataclass in it looks its own module up
    sys.path.append(str(path.parent))  # it may import its neighbours
    spec.loader.exec_module(module)
    return module


def _import_module(name: str) -> ModuleType:
    sys.path.append(str(Path.cwd()))  # an installed command does not search the current folder
    return importlib.import_module(name)
