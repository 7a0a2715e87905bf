"""A format as an automaton over the bytes of a text, which no tokenizer has a part in."""

import json
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from subprocess import PIPE, Popen, TimeoutExpired
from typing import Any

import numpy as np

from lown.formats import outlines_process
from lown.formats.options import Format, reduced_schema
from lown.formats.regexes import translate_regex
from lown.formats.stopping import POLL_SECONDS, raise_if_stopped

DEAD = -1
MAX_STATES = 4000
MAX_CPU_SECONDS = 10
MAX_WALL_SECONDS = 60  # for a busy machine, or one that cannot limit a process's CPU time
MAX_MEMORY_BYTES = 2**30
_HOW_TO_SHRINK = {
    "json_schema": "drop or lower maxLength and maxItems, or use fewer fields",
    "regex": r"lower its counts, or start it with (?a), so that \w and \d mean only ASCII",
    "one_of": "give fewer or shorter texts",
}


@dataclass(frozen=True)
class ByteAutomaton:
    """A deterministic automaton that starts in state 0."""

    next_state: np.ndarray  # [states, 256], with `DEAD` where a byte is not allowed
    is_final: np.ndarray  # [states]

    def accepts(self, text: str) -> bool:
        state = self.state_after(text)
        return state != DEAD and bool(self.is_final[state])

    def state_after(self, text: str) -> int:
        state = 0
        for byte in text.encode():
            state = self.next_state.item(state, byte)
            if state == DEAD:
                break
        return state

    def may_contain(self, text: str) -> bool:
        """Return whether this can be a part of an accepted text."""
        states = np.arange(len(self.is_final))
        for byte in text.encode():
            states = self.next_state[states, byte]
            states = states[states != DEAD]
            if not len(states):
                return False
        return True


def byte_automaton(format: Format) -> ByteAutomaton:
    if format.option == "one_of":
        return _trie(format.value)
    if format.option == "regex":
        task: dict[str, Any] = {"regex": translate_regex("regex", format.value)}
    else:
        task = {"schema": reduced_schema(format.value)}
    built = _run_outlines(format.option, task)
    if "Found no transitions" in built.get("error", ""):
        raise ValueError(f"{format.option} has a class with no character that an answer can hold")
    if "error" in built:
        raise ValueError(
            f"outlines-core cannot compile this {format.option}: {built['error'][:200]}"
        )
    _check_states(format.option, len(built["bytes"]))

    next_state = np.full((len(built["bytes"]), 256), DEAD, np.int32)
    for row, allowed, targets in zip(next_state, built["bytes"], built["targets"], strict=True):
        row[allowed] = targets
    return ByteAutomaton(next_state, np.isin(np.arange(len(next_state)), built["finals"]))


def too_large(option: str, reason: str) -> ValueError:
    return ValueError(f"{option} is too large, since {reason}: {_HOW_TO_SHRINK[option]}")


def _check_states(option: str, num_states: int) -> None:
    if num_states > MAX_STATES:
        raise too_large(option, f"it has {num_states} states, and the limit is {MAX_STATES}")


def _trie(texts: Sequence[str]) -> ByteAutomaton:
    children: dict[tuple[int, int], int] = {}
    finals = []
    for text in texts:
        state = 0
        for byte in text.encode():
            state = children.setdefault((state, byte), len(children) + 1)
        finals.append(state)
    _check_states("one_of", len(children) + 1)

    next_state = np.full((len(children) + 1, 256), DEAD, np.int32)
    for edge, child in children.items():
        next_state[edge] = child
    return ByteAutomaton(next_state, np.isin(np.arange(len(next_state)), finals))


def _run_outlines(option: str, task: dict[str, Any]) -> dict[str, Any]:
    limits = {"seconds": MAX_CPU_SECONDS, "memory_bytes": MAX_MEMORY_BYTES}
    command = [sys.executable, outlines_process.__file__]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    # `communicate` drops the rest of its input after a timeout, so the task goes through a file.
    with tempfile.TemporaryFile() as task_file:
        task_file.write(json.dumps(task | limits).encode())
        task_file.seek(0)
        with Popen(command, stdin=task_file, stdout=PIPE, stderr=PIPE, env=environment) as child:
            try:
                output, errors = _wait_for(child, option)
            finally:
                child.kill()
    if child.returncode < 0 or b"MemoryError" in errors:  # a limit ends it with a signal
        memory = f"{MAX_MEMORY_BYTES / 2**30:g} GiB"
        raise too_large(option, f"compiling it takes over {MAX_CPU_SECONDS} s or {memory}")
    if child.returncode:
        last_words = errors.decode(errors="replace").strip().rpartition("\n")[2]
        raise OSError(f"outlines-core failed on this {option}: {last_words}")
    return json.loads(output)


def _wait_for(child: Popen[bytes], option: str) -> tuple[bytes, bytes]:
    deadline = time.monotonic() + MAX_WALL_SECONDS
    while time.monotonic() < deadline:
        raise_if_stopped()
        with suppress(TimeoutExpired):
            return child.communicate(timeout=POLL_SECONDS)
    raise TimeoutError(f"compiling {option} was stopped after {MAX_WALL_SECONDS} s")
