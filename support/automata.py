"""Small random automata, and a search of all their paths that knows nothing of classes."""

import math
from dataclasses import dataclass

import torch

from lown_kernels import Automaton

ENDED = "ended"


def automaton_of(edges, accepting, vocab_size, end_tokens=(0,), start=0, **options):
    """Take a dict from a state and a token to the next state."""
    rows = [(*key, target) for key, target in edges.items()]
    columns = torch.tensor(rows, dtype=torch.int64).view(-1, 3).T
    return Automaton(
        *columns, start=start, accepting=accepting, end_tokens=end_tokens, vocab_size=vocab_size,
        **options,
    )  # fmt: skip


@dataclass
class Language:
    """Answers over a few tokens, in which 0 is the end token and the start state."""

    edges: dict
    accepting: set
    vocab: int

    @classmethod
    def draw(cls, rng, vocab):
        """Its states have gaps between their numbers, and some are dead or cannot be reached."""
        states = range(0, 7 * rng.randint(2, 6), 7)
        kinds = [rng.randrange(4) for _ in range(vocab)]  # tokens of one kind act alike
        moves = {(state, kind): rng.choice(states) for state in states for kind in range(4)}
        moves = {key: target for key, target in moves.items() if rng.random() < 0.6}
        edges = {
            (state, token): moves[state, kinds[token]]
            for state in states
            for token in range(1, vocab)
            if (state, kinds[token]) in moves
        }
        language = cls(edges, set(rng.sample(states, rng.randint(1, 2))), vocab)
        return language if language.can_end(0, len(states)) else cls.draw(rng, vocab)

    def automaton(self):
        return automaton_of(self.edges, self.accepting, self.vocab)

    def after(self, state, token):
        if state == ENDED or (token == 0 and state in self.accepting):
            return ENDED
        return self.edges.get((state, token))

    def can_end(self, state, room):
        states = {state}
        for _ in range(room):
            states = {self.after(each, token) for each in states for token in range(self.vocab)}
        return bool(states & {ENDED, *self.accepting})

    def paths(self, scores, room, state=0):
        """Yield the total and the tokens of each path, given each position's score by token."""
        if not scores:
            if self.can_end(state, room):
                yield 0.0, []
            return
        for token, score in enumerate(scores[0]):
            target = self.after(state, token)
            if target is not None and score > -math.inf:
                for total, rest in self.paths(scores[1:], room, target):
                    yield score + total, [token, *rest]
