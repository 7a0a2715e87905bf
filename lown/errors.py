"""Checks and error wording that every layer shares. Bad input is a ValueError or an OSError."""

import difflib
import numbers
import reprlib
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

# What a request can fail with, while others go on.
INPUT_ERRORS = (ValueError, OSError)


class OutOfMemoryError(OSError):
    """The device or the host ran out of memory."""


class PromptTooLongError(ValueError):
    """A prompt is longer than the model takes."""


_notices: ContextVar[list[str] | None] = ContextVar("notices", default=None)


def notify(notice: str) -> None:
    """Tell a request's sender something: through `collect_notices`, or else as a warning."""
    collected = _notices.get()
    if collected is None:
        warnings.warn(notice, stacklevel=3)
    elif notice not in collected:
        collected.append(notice)


@contextmanager
def collect_notices() -> Iterator[list[str]]:
    """Yield a list that takes what this thread passes to `notify`. No other thread is affected."""
    collected: list[str] = []
    token = _notices.set(collected)
    try:
        yield collected
    finally:
        _notices.reset(token)


def one_line(error: BaseException, max_length: int | None = 300) -> str:
    """Return an error's text on one line. By default, only its start, to quote in a message."""
    return " ".join(str(error).split())[:max_length]


def install_advice(extra: str) -> str:
    """Return the words that tell a user how to install one of lown's extras."""
    return f"install lown's `{extra}` extra: run `pip install \".[{extra}]\"` in lown's clone"


def suggestion(word: object, known: Iterable[str]) -> str:
    """Return a hint for a word that is not known: the nearest known one, or all of them."""
    known = list(known)
    close = difflib.get_close_matches(str(word)[:100], known, n=1)
    return f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(known)}"


def near_miss(word: str, known: Iterable[str]) -> str | None:
    """Return the known name that `word` is probably a typo of, or None."""
    close = difflib.get_close_matches(word[:100].lower(), list(known), n=1, cutoff=0.8)
    return close[0] if close else None


def check_choice(name: str, value: object, known: Collection[str]) -> str:
    if not isinstance(value, str) or value not in known:
        raise ValueError(f"unknown {name} {reprlib.repr(value)}: {suggestion(value, known)}")
    return value


def check_integer(name: str, value: object, lowest: int, highest: int = 2**63 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ValueError(f"{name} must be a whole number, not {reprlib.repr(value)}")
    if not lowest <= int(value) <= highest:
        bound = f"at least {lowest}" if int(value) < lowest else f"at most {highest}"
        raise ValueError(f"{name} must be {bound}, not {reprlib.repr(value)}")
    return int(value)


def check_number(name: str, value: Any, highest: float, *, zero: bool = False) -> float:
    """Return `value` as a float. It must be above 0 (or 0, with `zero`), up to `highest`."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if is_number and 0 <= value <= highest and (zero or value != 0):
        return float(value)
    allowed = f"{'[' if zero else '('}0, {highest:g}]"
    raise ValueError(f"{name} must be a number in {allowed}, not {reprlib.repr(value)}")


def check_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be true or false, not {reprlib.repr(value)}")
    return value


def check_ids(name: str, ids: object, lowest: int = 0, highest: int = 2**63 - 1) -> tuple[int, ...]:
    """Return the token ids of a list, an array or a tensor as a tuple."""
    if hasattr(ids, "tolist"):
        ids = ids.tolist()
    if not isinstance(ids, (list, tuple, range)):
        raise ValueError(f"{name} must be a list of token ids, not {reprlib.repr(ids)}")
    return tuple(check_integer(f"each id in {name}", token, lowest, highest) for token in ids)


def split_spec(option: str, spec: object, kinds: Collection[str]) -> tuple[str, float | None]:
    """Return the kind and the number of "kind:number". A bare "kind" has the number None."""
    if not isinstance(spec, str):
        raise ValueError(f"{option} must be a string, not {reprlib.repr(spec)}")
    kind, colon, number = spec.partition(":")
    check_choice(option, kind, kinds)
    try:
        return kind, float(number) if colon else None
    except ValueError:
        raise ValueError(f"{option} {reprlib.repr(spec)} must end in a number") from None


def is_out_of_memory(error: BaseException) -> bool:
    # torch's CPU allocator, its mapping of files, and cuBLAS raise a plain RuntimeError.
    signs = ("allocate memory", "out of memory", "bad_alloc", "ALLOC_FAILED", "start new thread")
    typed = isinstance(error, (MemoryError, torch.OutOfMemoryError))
    return typed or any(sign in str(error) for sign in signs)


@contextmanager
def explain_out_of_memory(what_to_lower: str) -> Iterator[None]:
    """Turn any library's out-of-memory error into ours, which says what to lower."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise OutOfMemoryError(f"out of memory: {what_to_lower}") from error
