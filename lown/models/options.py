"""The options of `lown.load`, each declared once.

The command line's flags, the lmms-eval plugin's arguments and a record's settings follow from this
declaration.
"""

# ruff: noqa: RUF009 (`_option` returns a field, and no shared default)

import json
import os
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path, PurePosixPath
from typing import Any, Literal

import torch

from lown.checkpoints.files import read_json_object
from lown.devices import dtype_name
from lown.errors import check_flag, one_line
from lown.text import readers

Location = str | os.PathLike  # a folder, or an id on the hub
# An option says which model it is, how its weights are rounded, or only how the work is done.
Role = Literal["checkpoint", "precision", "speed"]
Check = Callable[[str, Any], Any]


@dataclass(frozen=True)
class LoadOption:
    """What is declared about one option."""

    role: Role
    help: str
    reader: readers.Reader  # reads the value from text, as a flag gives it
    check: Check | None  # given the name and a value, raises or returns the value as it is used


def _option(
    role: Role, help: str, reader: readers.Reader = readers.TEXT, check: Check | None = None
) -> Any:
    return field(default=None, metadata={"option": LoadOption(role, help, reader, check)})


def _check_location(name: str, value: object) -> Location:
    if not isinstance(value, (str, os.PathLike)) or value == "":
        raise ValueError(f"{name} must be a folder or a hub id, not {reprlib.repr(value)}")
    return value


def _check_revision(name: str, value: object) -> str:
    if not isinstance(value, str) or value == "":
        raise ValueError(f"{name} must be a branch, tag or commit, not {reprlib.repr(value)}")
    return value


def _check_subfolder(name: str, value: object) -> str | None:
    if isinstance(value, (str, os.PathLike)):
        path = PurePosixPath(Path(value).as_posix())
        if not path.is_absolute() and ".." not in path.parts:
            return str(path) if path.parts else None
    raise ValueError(f"{name} must be a path inside the model's folder, not {reprlib.repr(value)}")


def _check_config(name: str, value: object) -> dict[str, Any] | None:
    """Return a copy as JSON would hold it, so that a record's settings compare equal to it."""
    problem = f"{name} must map keys of config.json to JSON values, not {reprlib.repr(value)}"
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise ValueError(problem)
    try:
        return json.loads(json.dumps(dict(value), allow_nan=False)) or None
    except (TypeError, ValueError, RecursionError):
        raise ValueError(problem) from None


def _check_patterns(name: str, value: Any) -> list[str] | None:
    patterns = [value] if isinstance(value, str) else value
    is_list = isinstance(patterns, (list, tuple, set, frozenset))
    if not is_list or not all(isinstance(each, str) and each for each in patterns):
        raise ValueError(
            f"{name} must be a list of tensors' names, in which * matches anything, not "
            f"{reprlib.repr(value)}"
        )
    return sorted(set(patterns)) or None


def _read_config(text: str) -> dict[str, Any]:
    if text.lstrip().startswith("{"):
        return json.loads(text)
    key, equals, value = text.partition("=")
    if not equals:
        return read_json_object(Path(text))
    try:
        return {key.strip(): json.loads(value)}
    except ValueError:
        python_spellings = {"True": True, "False": False, "None": None}
        if value.lstrip().startswith(("{", "[")):
            raise
        return {key.strip(): python_spellings.get(value, value)}


def _read_patterns(text: str) -> list[str]:
    patterns = readers.text_or_list(text)
    return patterns if isinstance(patterns, list) else text.replace(",", " ").split()


CONFIG_READER = readers.Reader(_read_config, "KEY=VALUE, a JSON object, or a JSON file")
PATTERNS_READER = readers.Reader(_read_patterns, "tensors' names")


@dataclass(frozen=True)
class LoadOptions:
    """The options of one call of `lown.load`. `None` leaves the choice to the loader.

    Making it checks every value that needs neither a device nor the model's files.
    """

    family: str | None = _option(
        "checkpoint", "llada-v, lavida, vidlada, dream-vl or mmada (default: told from the files)"
    )
    revision: str | None = _option(
        "checkpoint", "a branch, tag or commit on the hub", check=_check_revision
    )
    subfolder: str | None = _option(
        "checkpoint", "the checkpoint's folder inside the model's", check=_check_subfolder
    )
    adapter: Location | None = _option(
        "checkpoint", "a LoRA fine-tune to merge: a folder or a hub id", check=_check_location
    )
    tokenizer: Location | None = _option(
        "checkpoint",
        "a folder or a hub id with the tokenizer and chat template (default: the model's own)",
        check=_check_location,
    )
    config: Mapping[str, Any] | None = _option(
        "checkpoint",
        "values that replace those of config.json: KEY=VALUE, a JSON object, or a JSON file",
        CONFIG_READER,
        _check_config,
    )
    ignore_tensors: Sequence[str] | None = _option(
        "checkpoint",
        "stored tensors to leave out, such as 'score.*'",
        PATTERNS_READER,
        _check_patterns,
    )
    image_tokenizer: Location | None = _option(
        "checkpoint",
        "for MMaDA: a folder or a hub id (default: the released one)",
        check=_check_location,
    )
    pool_images: bool | None = _option(
        "checkpoint", "pool image tiles, as LaViDa does", readers.FLAG, check_flag
    )
    device: torch.device | str | None = _option("speed", "default: a GPU if there is one")
    dtype: torch.dtype | str | None = _option(
        "precision", "float16, bfloat16 or float32 (default: the family's on a GPU, else float32)"
    )
    quantize: str | None = _option(
        "precision", "round the language model's layers as they load: w8a8, int8, int4 or fp8"
    )
    backend: str | None = _option(
        "speed", "the kernels: triton, cpp or reference (default: by device)"
    )
    compile: bool | None = _option(
        "speed", "compile the transformer's block", readers.FLAG, check_flag
    )
    cuda_graphs: bool | None = _option(
        "speed",
        "replay TEXT-ONLY and cached steps as CUDA graphs (default: on a GPU)",
        readers.FLAG,
        check_flag,
    )

    def __post_init__(self) -> None:
        for name, option in LOAD_OPTIONS.items():
            value = getattr(self, name)
            if value is not None and option.check:
                object.__setattr__(self, name, option.check(name, value))

    def settings(self) -> dict[str, Any]:
        """Return the given options that can change an answer, as JSON values."""
        settings = {}
        for name, option in LOAD_OPTIONS.items():
            value = getattr(self, name)
            if value is None or option.role == "speed":
                continue
            if isinstance(value, os.PathLike):
                value = os.fspath(value)
            elif isinstance(value, torch.dtype):
                value = dtype_name(value)
            settings[name] = value
        return settings


LOAD_OPTIONS: dict[str, LoadOption] = {
    each.name: each.metadata["option"] for each in fields(LoadOptions)
}


def read_load_option(name: str, text: str) -> Any:
    """Return an option's value from its text, as a flag or a plugin's argument gives it."""
    reader = LOAD_OPTIONS[name].reader
    try:
        return reader.read(text)
    except (ValueError, KeyError, OSError, RecursionError) as error:
        cause = "" if isinstance(error, KeyError) else f" ({one_line(error)})"
        raise ValueError(
            f"{name} must be {reader.expected}, not {reprlib.repr(text)}{cause}"
        ) from error
