"""The compiled formats that were used last. Any thread may ask for one."""

import functools
import threading
from dataclasses import dataclass, field

from lown.formats.compiling import CompiledFormat, compile_format
from lown.formats.options import Format
from lown.formats.stopping import holding
from lown.formats.vocabulary import ModelTokens

MAX_FORMATS = 32
_compiling = threading.Semaphore(4)  # each may take a gigabyte


@dataclass
class _Entry:
    lock: threading.Lock = field(default_factory=threading.Lock)
    # A refusal is kept too, or each picture of a folder would wait for it again.
    outcome: CompiledFormat | str | None = None


@functools.lru_cache(maxsize=MAX_FORMATS)
def _entry(format: Format, tokens: ModelTokens) -> _Entry:
    return _Entry()


def compiled(format: Format, tokens: ModelTokens) -> CompiledFormat:
    """Return a compiled format. This thread compiles a new one, and a known one never waits."""
    entry = _entry(format, tokens)
    with holding(entry.lock):
        if entry.outcome is None:
            try:
                with holding(_compiling):
                    entry.outcome = compile_format(format, tokens)
            except ValueError as error:
                entry.outcome = str(error)
    if isinstance(entry.outcome, str):
        raise ValueError(entry.outcome)
    return entry.outcome
