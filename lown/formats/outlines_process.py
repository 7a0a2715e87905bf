"""The child process in which outlines-core turns a schema or a regex into an automaton over bytes.

A short regex can take it any amount of time and memory, and only a process can be stopped. This
file is run by its path, with a task as JSON on standard input, and imports nothing of lown's.
"""

import json
import os
import sys
from collections.abc import Collection
from typing import Any

_DEAD = -1
_END = 256  # outlines-core needs an end token


def limit_resources(seconds: int, memory_bytes: int) -> None:
    """Have Linux end this process at either limit, even if its parent is gone."""
    if sys.platform == "linux":
        import resource

        os.nice(10)  # the engine comes first
        limits = {
            resource.RLIMIT_CPU: seconds,
            resource.RLIMIT_DATA: memory_bytes,
            resource.RLIMIT_CORE: 0,
        }
        for kind, limit in limits.items():
            _, ceiling = resource.getrlimit(kind)
            if ceiling == resource.RLIM_INFINITY or limit < ceiling:
                resource.setrlimit(kind, (limit, limit))


def build(task: dict[str, Any]) -> dict[str, Any]:
    """Return the bytes that each state allows, where they lead, and the final states."""
    from outlines_core import Index, Vocabulary
    from outlines_core.json_schema import build_regex_from_schema

    regex = task.get("regex") or build_regex_from_schema(json.dumps(task["schema"]), "[ ]?")
    each_byte = Vocabulary(_END, {bytes([byte]): [byte] for byte in range(256)})
    # Without \z the engine stops at its first match, so that "a|ab" would lose "ab". It refuses
    # a \z that can be reached with no input, hence the "@", which is stepped over.
    index = Index(rf"@(?:{regex})\z", each_byte)
    transitions = index.get_transitions()
    start = transitions.pop(index.get_initial_state())[ord("@")]
    finals = index.get_final_states()
    for state in finals:
        del transitions[state][_END]

    numbers = merge_equivalent([start, *sorted(transitions.keys() - {start})], transitions, finals)
    edges = {number: transitions[state] for state, number in numbers.items()}.values()
    return {
        "bytes": [list(by_byte) for by_byte in edges],
        "targets": [[numbers[target] for target in by_byte.values()] for by_byte in edges],
        "finals": [numbers[state] for state in finals],
    }


def merge_equivalent(
    states: list[int], transitions: dict[int, dict[int, int]], finals: Collection[int]
) -> dict[int, int]:
    """Number the states from 0, so that those that accept the same endings share a number.

    outlines-core leaves up to five times the states that are needed, and every step of a decode
    would pay for them. This is Moore's algorithm, which splits groups until none can be split.
    """
    # Bytes that act alike in every state need be tried only once.
    columns = {
        tuple(transitions[state].get(byte, _DEAD) for state in states) for byte in range(256)
    }
    numbers = {state: int(state in finals) for state in states}
    while True:
        signatures = zip(numbers.values(), *(map(numbers.get, c) for c in columns), strict=True)
        groups: dict[tuple, int] = {}
        refined = [groups.setdefault(signature, len(groups)) for signature in signatures]
        is_stable = len(groups) == len(set(numbers.values()))
        numbers = dict(zip(states, refined, strict=True))
        if is_stable:
            return numbers


if __name__ == "__main__":
    given = json.load(sys.stdin)
    limit_resources(given["seconds"], given["memory_bytes"])
    try:
        print(json.dumps(build(given)))
    except ValueError as error:
        print(json.dumps({"error": str(error)}))
