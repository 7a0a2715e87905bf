"""From a format's automaton over bytes to one over a model's tokens."""

import json
import time
from dataclasses import dataclass

import numpy as np
import torch

from lown.formats.byte_automaton import (
    DEAD,
    MAX_CPU_SECONDS,
    ByteAutomaton,
    byte_automaton,
    too_large,
)
from lown.formats.options import Format
from lown.formats.stopping import raise_if_stopped
from lown.formats.vocabulary import ModelTokens, Spellings, Vocabulary, read_vocabulary
from lown_kernels import Automaton

MAX_TOKEN_EDGES = 2**24  # pairs of a state and a token, which bound the memory


@dataclass(frozen=True)
class CompiledFormat:
    """A format, ready for one model's decoder. Requests share it."""

    option: str
    automaton: Automaton
    text_automaton: ByteAutomaton

    def fits(self, text: str) -> bool:
        """Return whether a finished answer's text fits the format, whatever its tokens were."""
        if not self.text_automaton.accepts(text):
            return False
        try:
            if self.option == "json_schema":
                json.loads(text)
        except ValueError:  # Python refuses an integer of thousands of digits
            return False
        return True

    def check_room(self, max_tokens: int, what_to_raise: str = "max_tokens") -> None:
        if self.automaton.shortest > max_tokens:
            raise ValueError(
                f"the shortest answer that fits {self.option} has {self.automaton.shortest} "
                f"tokens, and the limit is {max_tokens}: raise {what_to_raise}"
            )


def compile_format(format: Format, tokens: ModelTokens) -> CompiledFormat:
    vocabulary = read_vocabulary(tokens)
    text_automaton = byte_automaton(format)
    start = len(text_automaton.is_final)  # a state of its own, since a first token reads otherwise
    sources, ids, targets = _token_edges(format.option, text_automaton, vocabulary, start)
    accepting = np.flatnonzero(np.append(text_automaton.is_final, text_automaton.is_final[0]))
    if format.option == "one_of":
        _check_each_can_be_written(format.value, text_automaton, targets)
    elif start not in accepting and not np.isin(targets, accepting).any():
        raise ValueError(f"this model's tokens can spell no answer that fits {format.option}")
    try:
        automaton = Automaton(
            *map(torch.from_numpy, (sources, ids, targets)),
            start=start,
            accepting=accepting.tolist(),
            end_tokens=tokens.end_tokens,
            vocab_size=tokens.vocab_size,
        )
    except ValueError as error:
        raise too_large(format.option, str(error)) from None
    return CompiledFormat(format.option, automaton, text_automaton)


def _token_edges(
    option: str, text_automaton: ByteAutomaton, vocabulary: Vocabulary, start: int
) -> tuple[np.ndarray, ...]:
    """Return the sources, tokens and targets of the edges that can be reached from `start`."""
    edges = []
    num_edges = 0
    states = [start]
    is_found = np.zeros(start, bool)
    deadline = time.thread_time() + MAX_CPU_SECONDS
    for state in states:  # which grows
        raise_if_stopped()
        if time.thread_time() > deadline:
            reason = f"matching it with the vocabulary takes over {MAX_CPU_SECONDS} s"
            raise too_large(option, reason)
        if state == start:
            places, targets = _read_tokens(text_automaton, 0, vocabulary.as_first)
        else:
            places, targets = _read_tokens(text_automaton, state, vocabulary.as_later)
        edges.append((np.full_like(targets, state), vocabulary.ids[places], targets))
        num_edges += len(targets)
        if num_edges > MAX_TOKEN_EDGES:
            raise too_large(option, f"its states allow over {MAX_TOKEN_EDGES:,} tokens in all")
        new_states = np.unique(targets[~is_found[targets]])
        is_found[new_states] = True
        states += new_states.tolist()
    return tuple(np.concatenate(column) for column in zip(*edges, strict=True))


def _read_tokens(
    text_automaton: ByteAutomaton, state: int, spellings: Spellings
) -> tuple[np.ndarray, np.ndarray]:
    """Return the places of the tokens that a state allows, and the state after each.

    All tokens advance together, a byte at a time. Each leaves when it ends or is refused.
    """
    next_state = text_automaton.next_state
    places = spellings.starting_with(next_state[state] != DEAD)
    cursors = spellings.starts[places]
    states = np.full(len(places), state, np.int32)
    ended_places, ended_states = [places[:0]], [states[:0]]
    while len(places):
        is_alive = states != DEAD
        has_more = cursors < spellings.stops[places]
        ended = np.flatnonzero(is_alive & ~has_more)
        ended_places.append(places[ended])
        ended_states.append(states[ended])
        going = np.flatnonzero(is_alive & has_more)
        places, cursors = places[going], cursors[going]
        states = next_state[states[going], spellings.data[cursors]]
        cursors += 1
    return np.concatenate(ended_places), np.concatenate(ended_states)


def _check_each_can_be_written(
    texts: tuple[str, ...], text_automaton: ByteAutomaton, targets: np.ndarray
) -> None:
    """Refuse a text that the model could never choose, which would skew its answers unseen."""
    reached = set(np.unique(targets).tolist())
    for text in texts:
        if text_automaton.state_after(text) not in reached:
            raise ValueError(f"one_of holds {text[:50]!r}, which this model's tokens cannot spell")
