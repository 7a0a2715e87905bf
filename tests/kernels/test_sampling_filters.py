"""`predict`'s `top_k`, `top_p`, `tempered` and `return_argmax`, against literal statements."""

import math
import random

import pytest
import torch

from lown_kernels import predict
from lown_kernels.reference.noise import gumbel
from lown_kernels.scores import SCORES
from support.backends import on
from tests.kernels.test_prediction import DTYPES, backend, log_probabilities, noise, other_scores

__all__ = ["backend"]
INF, NAN = math.inf, math.nan
# The interpreter computes with numpy, which warns of the NaNs that these tests want.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def run(backend, logits, **options):
    options = {name: on(backend, value) for name, value in options.items()}
    return [each.cpu() for each in predict(on(backend, logits), **options, backend=backend)]


def literal_row(logits, banned, temperature, top_k, top_p, gumbels, score, tempered):
    """Return one row's token, score and argmax, by a sort and in float64."""
    logits = logits.double().index_fill(0, torch.tensor(banned, dtype=torch.int64), -INF)
    has_nan = logits.isnan().any()
    logits[logits.isnan()] = -INF
    argmax = logits.argmax().item()
    if not logits[argmax].isfinite():
        return argmax, NAN, argmax

    if 0 < top_k <= len(logits):
        logits[logits < logits.sort(descending=True).values[top_k - 1]] = -INF
    token, scored = argmax, logits.clone()
    if temperature > 0:
        if top_p < 1:
            falling = logits.sort(descending=True).values
            sums = (falling / temperature).softmax(0).cumsum(0)
            logits[logits < falling[(sums < top_p).sum()]] = -INF
        token = (logits + temperature * gumbels).float().argmax().item()
        if tempered:
            scored = logits / temperature
    log_p = log_probabilities(scored)
    scores = {"probability": log_p[token], **other_scores(log_p)}
    return token, NAN if has_nan else scores[score].item(), argmax


def check(backend, logits, temperature, top_k, top_p, banned=(), seed=0, **scoring):
    """Each of the three options is a list with a value for each row."""
    rows, vocab = logits.shape
    scoring = {"score": "probability", "tempered": False} | scoring
    tokens, scores, argmax = run(
        backend, logits, banned=banned, temperature=torch.tensor(temperature), seed=seed,
        top_k=torch.tensor(top_k), top_p=torch.tensor(top_p), return_argmax=True, **scoring,
    )  # fmt: skip
    gumbels = gumbel(torch.full((rows, 1), seed), torch.arange(rows)[:, None], vocab)
    by_row = zip(logits, temperature, top_k, top_p, gumbels, strict=True)
    expected = [literal_row(row, banned, *options, **scoring) for row, *options in by_row]
    expected_tokens, expected_scores, expected_argmax = map(list, zip(*expected, strict=True))
    assert (tokens.tolist(), argmax.tolist()) == (expected_tokens, expected_argmax)
    torch.testing.assert_close(
        scores, torch.tensor(expected_scores), rtol=2e-4, atol=1e-30, equal_nan=True
    )


def random_row(rng, vocab):
    row = noise(vocab, seed=rng.randrange(2**31))
    place = rng.randrange(vocab)
    match rng.choice(["plain", "peaked", "ties", "flat", "narrow", "rising", "masked", "broken"]):
        case "peaked":
            row[rng.choices(range(vocab), k=4)] += 20
        case "ties":
            row = row.round()
        case "flat":
            row.fill_(rng.choice([0.0, -7.5]))
        case "narrow":
            row = 100 + row / 16
        case "rising":
            row = row.sort().values
        case "masked":  # at times, one finite logit is left
            row[torch.arange(vocab) % rng.choice([3, vocab]) != place] = rng.choice([-INF, -6e4])
        case "broken":
            row[place] = rng.choice([NAN, NAN, INF])
    return row


@pytest.mark.parametrize("seed", range(16))
def test_random_rows_follow_the_literal_rules(backend, seed):
    rng = random.Random(seed)
    vocab = [1, 2, 7, 33, 300, 1025, 2048, 5003][seed % 8]
    rows = 3 if backend == "triton" else 24  # the interpreter is slow
    logits = torch.stack([random_row(rng, vocab) for _ in range(rows)]).to(DTYPES[seed % 3])
    check(
        backend,
        logits.T.contiguous().T if seed % 5 == 0 else logits,
        temperature=rng.choices([0.0, 0.25, 1.0, 3.0], k=rows),
        top_k=rng.choices([0, 0, 0, -1, 1, 2, 50, vocab // 2, vocab - 1, vocab, 2**40], k=rows),
        top_p=rng.choices([1.0, 1.0, 0.0, 0.0123, 0.456, 0.901, 0.987], k=rows),
        banned=[logits[0].argmax().item(), rng.randrange(vocab)][: rng.randrange(3)],
        seed=seed,
        score=rng.choice(SCORES) if seed % 2 else "probability",
        tempered=rng.random() < 0.5,
    )


def test_long_rows(backend, two_threads):
    """Flat rows keep more than a kernel's shortlist holds, and so does a crowd in one lane."""
    logits = noise(4, 16001).bfloat16()
    logits[2, 5:16000:4096] = torch.tensor([12.0, 13, 12.5, 14]).bfloat16()
    logits[3, 15000] = 30
    options = ([1.0, 0.5, 1.0, 2.0], [0, 9000, 3, 50], [0.9, 0.95, 0.8, 1.0])
    check(backend, logits, *options, banned=[15000, 7], tempered=True)


@pytest.mark.parametrize("top_k", [1, 3, 4, 5, 7])
def test_top_k_tells_apart_the_nearest_and_the_furthest_logits(backend, top_k):
    lowest = torch.finfo(torch.float32).min
    near = [-0.0, 2e-38, 0.0, 2.0000002e-38, -2e-38, lowest, 1.0, 1.0000001]
    far = [lowest, -lowest, 0.0, -1e38, 1e38, -INF, -INF, -INF]
    check(backend, torch.tensor([near, far]), [0.0] * 2, [top_k] * 2, [1.0] * 2)


def test_ties_at_the_edge_stay(backend):
    logits = torch.tensor([1.0, 0.0, -0.1, 0.0, -0.1])
    for options in ({"top_k": 2}, {"top_p": 0.5, "temperature": 1.0, "tempered": True}):
        _, margin = run(backend, logits, score="margin", **options)
        assert margin.item() == pytest.approx((math.e - 1) / (math.e + 2), rel=1e-4)


def test_rows_with_nothing_to_choose_from(backend):
    logits = torch.tensor([[-INF] * 3, [NAN] * 3, [0, INF, INF], [-INF, NAN, 1], [5, -INF, -INF]])
    check(backend, logits, [1.0] * 5, [2] * 5, [0.5] * 5, banned=[0], tempered=True)


@pytest.mark.parametrize("temperature", [1e-42, 1e-6, 1e30])
def test_extreme_temperatures(backend, temperature):
    logits = noise(2, 50)
    logits[:, 3] = -INF
    check(backend, logits, [temperature] * 2, [0, 5], [0.71, 1.0], score="entropy", tempered=True)


@pytest.mark.parametrize(
    "filters", [{}, {"top_k": 5}, {"top_p": 0.6}, {"top_k": 9, "top_p": 0.8}], ids=str
)
def test_one_value_is_that_value_in_each_row(backend, filters):
    logits = noise(2, 3, 300)[:, 2:]
    options = {"temperature": 1.5, "seed": 3, "tempered": True, "return_argmax": True}
    by_row = {name: torch.full((2, 1), value) for name, value in filters.items()}
    expected = run(backend, logits, **options, **{"top_k": torch.tensor(0)} | by_row)
    torch.testing.assert_close(run(backend, logits, **options, **filters), expected)
    options = {"temperature": 1.5, "seed": 3, "confidence": False, "return_argmax": True}
    tokens, nothing, argmax = predict(on(backend, logits), **options, **filters, backend=backend)
    assert nothing is None and torch.equal(logits, noise(2, 3, 300)[:, 2:])
    assert torch.equal(tokens.cpu(), expected[0]) and torch.equal(argmax.cpu(), logits.argmax(-1))


def sorting_sampler(logits, temperature, top_k, top_p, seed):
    """The engine's sampler when it sorted, in float32, whose tokens a seed must keep giving."""
    logits = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -INF)
    falling = logits.sort(descending=True).values
    tempered = (falling.float() - falling[:, :1].float()) / temperature
    last = (tempered.softmax(1).cumsum(1) < top_p).sum(1, keepdim=True)
    nucleus = logits.masked_fill(logits < falling.gather(1, last), -INF)
    return predict(nucleus, temperature=temperature, seed=seed, backend="reference")[0]


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_seed_gives_the_tokens_that_a_sort_gave(backend, dtype):
    logits = noise(2 if backend == "triton" else 64, 3001).to(dtype)
    for seed, top_k in enumerate([50, 3001]):
        options = {"temperature": 1.5, "top_k": top_k, "top_p": 0.5, "seed": seed}
        assert torch.equal(run(backend, logits, **options)[0], sorting_sampler(logits, **options))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("top_k", -1),
        ("top_k", 1.5),
        ("top_k", torch.ones(2)),
        ("top_k", torch.ones(3, dtype=torch.int64)),
        ("top_p", -0.1),
        ("top_p", 1.5),
        ("top_p", NAN),
        ("top_p", "0.9"),
        ("top_p", torch.ones(2, dtype=torch.int64)),
        ("top_p", torch.ones(2, device="meta")),
        ("tempered", True),
    ],
)
def test_bad_arguments_are_named(name, value):
    with pytest.raises(ValueError, match=f"{name} (must|is on)"):
        predict(torch.zeros(2, 5), confidence=False, **{name: value})
