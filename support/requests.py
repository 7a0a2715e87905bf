"""Requests with all kinds of options, and the comparison of their results."""

import itertools
import random
from dataclasses import replace

import lown
from support.helpers import scene, steps_of

POLICIES = ["lown", "baseline", "routing", "routing+order", "period:2", "random:0.5"]


def ragged_requests():
    rng = random.Random(0)
    return [
        lown.Request(
            rng.choice(["Describe the image.", "What do you see?", "What is in the image?"]),
            [scene(index), scene(index + 1)][: rng.choice([0, 1, 1, 1, 1, 2])],
            policy=policy,
            cache=cache,
            refresh_interval=rng.choice([2, 32]) if cache else 32,
            temperature=temperature,
            seed=index,
            **rng.choice(
                [
                    {"gen_length": 8},
                    {"steps": 12},
                    {"gen_length": 24, "block_length": 8, "steps": 9},
                ]
            ),
            parallel=rng.choice([None, None, "factor:1", "threshold:0.9"]),
            prune=rng.choice([None, None, "redvtp:0.5", "zoo:0.5"]),
            prefix_lm=rng.random() < 0.25,
            suffix=rng.choice([None, "the corner"]),
        )
        for index, (policy, cache, temperature) in enumerate(
            itertools.product(POLICIES, [None, "prefix", "dual"], [0.0, 0.8])
        )
    ]


def same(results, expected):
    assert [steps_of(result) for result in results] == [steps_of(result) for result in expected]
    for ours, theirs in zip(results, expected, strict=True):
        assert (ours.text, replace(ours.cost, seconds=0)) == (
            theirs.text,
            replace(theirs.cost, seconds=0),
        )


def toy_requests(**options):
    mixes = itertools.product(["prefix", "dual"], ["lown", "baseline"], [False, True])
    return [
        lown.Request(
            "w7 " * index,
            [scene(index)],
            block_length=4,
            stop=[],
            **{"cache": cache, "policy": policy, "prefix_lm": prefix_lm} | options,
        )
        for index, (cache, policy, prefix_lm) in enumerate(mixes)
    ]
