"""Random arguments for `certify_and_select`."""

import math
import random

import torch

MASK = 99
AWKWARD = [0.0, -0.0, 1e-45, -1e-45, 6e-8, math.inf, -math.inf, math.nan, -math.nan, 1.0, -1.0]


def random_row(rng, length):
    """Few distinct tokens and scores, so that ties and repetitions are common."""
    tokens = rng.choice([2, 5, 90])
    scores = rng.choice(
        [[0.5], [0.1, 0.2, 0.3], AWKWARD, [rng.gauss(0, 1) for _ in range(length + 1)]]
    )
    masked, disagreeing = rng.choice([0, 0.3, 0.8, 1, 1]), rng.choice([0, 0, 0.05, 0.5, 1])
    start, end = rng.choice([(0, length), sorted(rng.randint(0, length) for _ in range(2))])
    response = [MASK if rng.random() < masked else rng.randrange(tokens) for _ in range(length)]
    anchor = (
        [rng.randrange(tokens) for _ in range(length)] if rng.random() < 0.85 else [-1] * length
    )
    text = [token + (rng.random() < disagreeing) for token in anchor]
    candidates = [token == MASK and start <= i < end for i, token in enumerate(response)]
    return text, anchor, rng.choices(scores, k=length), response, candidates


def random_batch(seed, batch, length, dtype=torch.float32):
    rng = random.Random(seed)
    rows = [random_row(rng, length) for _ in range(batch)]
    dtypes = (torch.int64, torch.int64, dtype, torch.int64, torch.bool)
    tensors = [
        torch.tensor([row[i] for row in rows], dtype=kind).view(batch, length)
        for i, kind in enumerate(dtypes)
    ]
    choices = {
        "k": [-1, 0, 1, 1, 2, 2, 3, 9, 60, length + 5],
        "fresh": [False, True],
        "whole_prefix": [False, True],
        "disagreement_first": [False, True, True],
        "also_top": [0, 0, 1, 4, 50, length + 1],
        "repeatable_token": [-1, 0, 1],
        "take_last": [False, True],
    }
    return tensors, {
        name: torch.tensor(rng.choices(values, k=batch), dtype=torch.tensor(values).dtype)
        for name, values in choices.items()
    }
