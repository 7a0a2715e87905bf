import itertools
import pickle
import random

import pytest
import torch

from lown_kernels import Automaton, AutomatonBatch
from lown_kernels.automaton import MAX_CLASSES, MAX_STATES
from support.automata import Language, automaton_of


@pytest.mark.parametrize("seed", range(20))
def test_it_accepts_just_what_its_edges_do(seed):
    language = Language.draw(random.Random(seed), vocab=5)
    automaton = pickle.loads(pickle.dumps(language.automaton()))
    for length in range(5):
        accepted = [tokens for _, tokens in language.paths([[0] * 5] * length, room=0)]
        everything = map(list, itertools.product(range(5), repeat=length))
        assert list(filter(automaton.accepts, everything)) == accepted
    assert automaton.shortest == next(n for n in range(9) if language.can_end(0, n))
    assert not automaton.accepts([5]) and not automaton.accepts([-1])


def test_tokens_that_act_alike_share_a_class_and_dead_states_go():
    edges = {(0, 1): 1, (0, 2): 1, (0, 3): 1, (1, 3): 2, (0, 4): 8, (9, 1): 2}
    automaton = automaton_of(edges, [2], vocab_size=8, end_tokens=[0, 7])
    classes = automaton.token_classes.tolist()
    members = [[token for token in range(8) if classes[token] == each] for each in range(4)]
    assert members[0] == [4, 5, 6] and sorted(members[1:]) == [[0, 7], [1, 2], [3]]
    assert (automaton.num_states, automaton.num_classes) == (4, 4)


def test_end_tokens_and_banned_tokens_are_no_part_of_an_answer():
    edges = {(0, 0): 1, (0, 1): 1, (0, 2): 2, (2, 3): 1}
    automaton = automaton_of(edges, [1], vocab_size=5, end_tokens=[0, 4], banned=[1, 4])
    assert automaton.shortest == 2 and automaton.end_tokens == (0,)
    assert automaton.accepts([2, 3, 0, 1]) and not automaton.accepts([2, 3, 4])


CHAIN = {(state, 1): state + 1 for state in range(MAX_STATES - 1)}
# Token t has an edge from the states that are its bits, so that no two tokens act alike.
BITS = {(bit, token): bit + 1 for bit in range(13) for token in range(4100) if token >> bit & 1}
DENSE = {(state, token): (state + token) % 520 for state in range(520) for token in range(1, 520)}


@pytest.mark.parametrize(
    ("edges", "options", "message"),
    [
        ({(0, 1): 1}, {"accepting": [2]}, "accepts no answer"),
        ({(0, 1): 1}, {"banned": [1]}, "accepts no answer"),
        ({(0, 1): 1}, {"end_tokens": []}, "end_tokens must hold a token"),
        ({(0, 1): 1}, {"end_tokens": [5000]}, "each of end_tokens must be .* at most 4999"),
        ({(0, 5000): 1}, {}, "each of tokens must be .* at most 4999"),
        ({(0, 1): -1}, {}, "each of targets must be at least 0"),
        (CHAIN, {}, f"at least {MAX_STATES + 1:,} states; the limit is {MAX_STATES:,}"),
        (BITS, {"accepting": [13]}, f"classes of tokens; the limit is {MAX_CLASSES:,}"),
        (DENSE, {}, "edges; the limit is 262,144"),
    ],
)
def test_it_refuses(edges, options, message):
    with pytest.raises(ValueError, match=message):
        automaton_of(edges, **{"accepting": [1], "vocab_size": 5000, **options})


def test_it_refuses_two_edges_for_one_token_and_columns_that_differ():
    sources, tokens, targets = torch.tensor([[0, 0], [1, 1], [1, 2]])
    options = {"start": 0, "accepting": [1, 2], "end_tokens": [0], "vocab_size": 3}
    with pytest.raises(ValueError, match="must be deterministic"):
        Automaton(sources, tokens, targets, **options)
    with pytest.raises(ValueError, match=r"targets must have shape \[2\]"):
        Automaton(sources, tokens, targets[:1], **options)


def test_a_batch_holds_each_automaton_once_and_needs_one_vocabulary():
    first, second, wider = (automaton_of({(0, 1): 1}, [1], vocab) for vocab in (3, 3, 4))
    batch = AutomatonBatch.stack([second, None, first, second])
    assert batch.indices.tolist() == [0, -1, 1, 0] and len(batch.token_classes) == 2
    for automata in ([first, wider], [None], []):
        with pytest.raises(ValueError, match="at least one automaton, and one vocab_size"):
            AutomatonBatch.stack(automata)
