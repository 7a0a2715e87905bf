"""The text that the demo model learns from: a question, and a response that is partly masked."""

import functools
import random
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from tokenizers import Tokenizer

from lown.demo import export, questions
from lown.demo.hints import Hints, answer_hint, letter_hints, lookup_hints
from lown.demo.scenes import Scene
from lown.models import llada

Key = TypeVar("Key")

# A response may end before its answer does, as one that grows does. Long ones are slow, so rare.
_LONG_ANSWER_LENGTHS = {16: 12, 32: 12, 40: 8, 48: 56, 64: 5, 96: 5, 144: 1, 256: 1}
_SHORT_ANSWER_LENGTHS = {4: 35, 8: 30, 16: 15, 32: 4, 48: 13, 96: 2.5, 256: 0.5}
_PADDING_WEIGHT = 0.05


@dataclass(frozen=True)
class Example:
    """The tokens that follow the picture, and what to predict at the masked ones."""

    tokens: np.ndarray
    masked: np.ndarray  # indices into `tokens`
    targets: np.ndarray  # [masked, vocab_size] probabilities, times each position's weight
    hints: tuple[np.ndarray, np.ndarray]  # [tokens, vocab_size], for an early layer and a later one


class Examples:
    """Makes examples in one tokenizer's ids."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._encode = functools.lru_cache(2**16)(lambda text: tokenizer.encode(text).ids)
        self._vocab_size = tokenizer.get_vocab_size()
        self._words = range(len(export.SPECIAL_TOKENS), self._vocab_size)
        self._mask_id = tokenizer.get_vocab()[llada.MASK]
        facts = [*questions.FACT_VALUES["colour"], *questions.FACT_VALUES["shape"]]
        names = sorted(tokenizer.get_vocab(), key=tokenizer.get_vocab().__getitem__)
        self._names = [name.lstrip("▁") for name in names]
        self._is_fact = np.isin(self._names, facts)
        self.opening = self._encode(f"{llada.START_OF_TEXT}{_header('user')}")

    def make(self, scene: Scene, task: str, rng: random.Random) -> Example:
        if task == "caption":
            question = questions.caption(scene, rng)
        elif task == "list":
            question = questions.json_list(scene, rng)
        elif task == "short":
            question = questions.short_answer(scene, rng)
        else:
            question = questions.lettered_choice(scene, rng, rng.choice((2, 3, 4, 4, 4)))
        prompt = self._encode(question.prompt)
        if task == "caption" and rng.random() < 0.2:  # any other prompt gets a caption too
            prompt = rng.choices(self._words, k=rng.randint(1, 16))
        prompt = prompt + self._encode(llada.END_OF_TURN + _header("assistant"))

        is_short = task in ("short", "choice")
        length = pick(_SHORT_ANSWER_LENGTHS if is_short else _LONG_ANSWER_LENGTHS, rng)
        # A question's right answers all have one length.
        answers = np.array([self._encode(text + llada.END_OF_TURN) for text in question.answers])
        answers = answers[:, :length]
        answer = answers[rng.randrange(len(answers))]
        is_masked = self._masks(answer, length, is_short, rng)
        padding = rng.choices(self._words, k=length - len(answer))
        response = np.where(is_masked, self._mask_id, [*answer, *padding])
        masked = np.flatnonzero(is_masked)
        targets = self._targets(answers, response)[masked]

        tokens = np.concatenate([prompt, response])
        words = [self._names[token] for token in tokens]
        early = lookup_hints(scene, words) | letter_hints(question, words)
        later = answer_hint(question, len(prompt)) if is_short else {}
        hints = self._spread(early, len(tokens)), self._spread(later, len(tokens))
        return Example(tokens, len(prompt) + masked, targets, hints)

    def _spread(self, hints: Hints, length: int) -> np.ndarray:
        """Return probabilities that are even over each hint's words, and 0 where there is none."""
        targets = np.zeros((length, self._vocab_size), np.float32)
        for position, text in hints.items():
            tokens = self._encode(text)
            np.add.at(targets[position], tokens, 1 / len(tokens))
        return targets

    def _masks(
        self, answer: np.ndarray, length: int, is_short: bool, rng: random.Random
    ) -> np.ndarray:
        """Return which positions to mask, in the patterns that a decoder leaves."""
        rates = np.full(length, rng.uniform(0.0, 1.2))
        # A decoder writes the sure words first, so the facts have a rate of their own.
        rates[: len(answer)][self._is_fact[answer]] = rng.uniform(0.2, 1.1)
        if rng.random() < 0.25:  # it is writing from the left
            rates[: rng.randrange(len(answer))] = 0
        if rng.random() < 0.25:  # it has not reached the right
            rates[rng.randrange(len(answer)) :] = 1
        if rng.random() < 0.8:
            rates[len(answer) :] = 1
        rates[0 if is_short and rng.random() < 0.9 else rng.randrange(len(answer))] = 1
        return np.array([rng.random() < rate for rate in rates])

    def _targets(self, answers: np.ndarray, response: np.ndarray) -> np.ndarray:
        """Return each position's probabilities, over the right answers that fit what is written.

        They teach what one answer drawn at random would, with far less noise.
        """
        length = answers.shape[1]
        written = response[:length]
        fitting = answers[((answers == written) | (written == self._mask_id)).all(1)]
        targets = np.zeros((len(response), self._vocab_size), np.float32)
        np.add.at(targets, (np.arange(length), fitting), 1 / len(fitting))
        # Any word may follow the end. Those positions stay unsure, so no step is spent on them.
        targets[length:, self._words] = _PADDING_WEIGHT / len(self._words)
        return targets


def pick(weights: Mapping[Key, float], rng: random.Random) -> Key:
    return rng.choices(list(weights), list(weights.values()))[0]


def _header(role: str) -> str:
    return f"{llada.START_HEADER}{role}{llada.END_HEADER}"
