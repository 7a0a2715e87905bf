import math
import random

import pytest
import torch

from lown_kernels import Automaton, AutomatonBatch, predict, predict_constrained
from lown_kernels.reference.noise import gumbel
from support.automata import Language, automaton_of
from support.backends import device_of, on
from tests.kernels.test_prediction import backend

__all__ = ["backend"]
INF, NAN = math.inf, math.nan
MASK = 10**6
# The interpreter computes with numpy, which warns of the NaNs that these tests want.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def run(backend, logits, automata, response=None, **options):
    response = torch.full(logits.shape[:2], MASK) if response is None else response
    options = {name: on(backend, value) for name, value in options.items()}
    batch = AutomatonBatch.stack(automata, device_of(backend))
    results = predict_constrained(
        on(backend, logits), on(backend, response), batch, mask_id=MASK, backend=backend, **options
    )
    return [result.cpu() for result in results]


def log_probabilities(logits, tokens, banned=()):
    logits = logits.double().clone()
    logits[..., list(banned)] = -INF
    return logits.log_softmax(-1).gather(-1, tokens[..., None])[..., 0].float()


def check_against_all_paths(backend, seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    batch, length, vocab = 3, rng.randint(1, 5), rng.randint(3, 5)
    languages = [Language.draw(rng, vocab) for _ in range(batch)]
    automata = [language.automaton() for language in languages]
    response = torch.tensor(rng.choices([MASK] * 20 + [*range(vocab)], k=batch * length))
    response = response.view(batch, length)
    max_tokens = [rng.randint(length - 1, length + 2) for _ in range(batch)]
    cells = [cell for cell in range(batch * length) if rng.random() < 0.8]
    rng.shuffle(cells)
    banned = rng.sample(range(vocab), rng.randint(0, 1))
    # Whole numbers add up exactly, and often tie.
    logits = torch.randint(-3, 3, (len(cells), vocab), generator=generator).float()
    temperature = rng.choice([0.0, 0.0, 1.5])
    noisy = logits + temperature * gumbel(
        torch.full((len(cells), 1), seed), torch.arange(len(cells))[:, None], vocab
    )
    noisy[:, banned] = -INF

    tokens, scores, states = run(
        backend, logits, automata, response, cells=torch.tensor(cells, dtype=torch.int32),
        max_tokens=torch.tensor(max_tokens), banned=banned, temperature=temperature, seed=seed,
    )  # fmt: skip
    expected_scores = log_probabilities(logits, tokens, banned)
    for owner, language in enumerate(languages):
        written = response[owner, : max_tokens[owner]].tolist()
        rows = {
            position: cells.index(owner * length + position)
            for position in range(len(written))
            if owner * length + position in cells
        }
        by_position = [
            noisy[rows[position]].tolist() if position in rows else [0.0] * vocab
            for position in range(len(written))
        ]
        for position, token in enumerate(written):
            if token != MASK:
                by_position[position] = [0.0 if each == token else -INF for each in range(vocab)]
        paths = list(language.paths(by_position, room=max_tokens[owner] - len(written)))
        own = list(rows.values())
        if not paths:
            expected_scores[own] = NAN
            assert not tokens[own].any() and not states[own].any()
            continue
        top = max(total for total, _ in paths)
        best = [path for total, path in paths if total > top - 1e-4]
        found = tokens[own].tolist()
        assert found in [[path[position] for position in rows] for path in best]
        expected_scores[[row for position, row in rows.items() if written[position] != MASK]] = 0
        if len(rows) == len(written):
            assert found == min(best)
            assert states[own].tolist() == [automata[owner].walk(found[:n]) for n in rows]
    torch.testing.assert_close(scores, expected_scores, rtol=1e-4, atol=1e-6, equal_nan=True)


def test_the_path_is_the_best_of_all_paths(backend):
    for seed in range(6 if backend == "triton" else 60):
        check_against_all_paths(backend, seed)


def wide_automaton(vocab, num_states, seed):
    """Half of the tokens act alike, and the others fall into 60 classes."""
    generator = torch.Generator().manual_seed(seed)
    kinds = torch.randint(-60, 61, (vocab,), generator=generator).clamp(min=0)
    kinds[: vocab // 3] = 0
    table = torch.randint(-num_states // 2, num_states, (num_states, 61), generator=generator)
    table = table[:, kinds]
    sources, tokens = (table >= 0).nonzero().T
    edges = (sources, tokens, table[sources, tokens])
    return Automaton(*edges, start=0, accepting=[3], end_tokens=[vocab - 1], vocab_size=vocab)


def randn(*shape):
    return 2 * torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("dtype", "vocab", "step", "temperature"),
    [(torch.bfloat16, 4099, 1, 0.0), (torch.float32, 2500, 1, 0.7), (torch.float16, 300, 2, 0.0)],
)
def test_a_mixed_batch_of_wide_rows_is_as_each_alone_in_the_reference(
    backend, two_threads, dtype, vocab, step, temperature
):
    # The first has more edges than a tile holds, and more states than the narrowest tables.
    automata = [wide_automaton(vocab, 300 if vocab == 300 else 60, 1), None]
    automata.append(wide_automaton(vocab, 9, 2))
    logits = randn(3, 6, vocab * step + 1).to(dtype)[..., 1::step]
    banned = [*logits[:, 0].argmax(-1).tolist(), 5]
    options = {"banned": banned, "temperature": temperature, "seed": 7}
    offset = torch.arange(6)[None]
    tokens, scores, states = run(backend, logits, automata, offset=offset, **options)
    for owner in (0, 2):
        alone = run("reference", logits[owner, None], [automata[owner]], offset=offset, **options)
        assert torch.equal(tokens[owner], alone[0][0]) and torch.equal(states[owner], alone[2][0])
        assert automata[owner].accepts(tokens[owner].tolist())
    assert torch.equal(tokens[1], predict(logits[1], **options)[0]) and not states[1].any()
    torch.testing.assert_close(scores, log_probabilities(logits, tokens, banned), rtol=1e-4, atol=0)


ONES_THEN_TWO = automaton_of({(0, 1): 0, (0, 2): 1}, [1], vocab_size=4)


def test_a_prefix_may_be_left_out_and_padding_rows_are_plain(backend):
    logits = torch.tensor([[0.0, 3, 1, 2], [0, 0, 0, 9], [0, 0, 9, 0], [0, 9, 0, 0]])
    response, cells = torch.full((1, 2), MASK), torch.tensor([0, 1, -1, 2])
    for prefix, expected in (([1], [1, 2, 2, 1]), ([1, 2], [0, 3, 2, 1])):
        start = ONES_THEN_TWO.walk(prefix)
        tokens, _, _ = run(backend, logits, [ONES_THEN_TWO], response, cells=cells, start=start)
        assert tokens.tolist() == expected


def test_scores_near_certainty_keep_their_accuracy(backend):
    logits = torch.tensor([[[0.0, 40, 0, 0], [0, 0, 70, 0]]])
    _, scores, _ = run(backend, logits, [ONES_THEN_TWO])
    expected = torch.tensor([[-3 * math.exp(-40), -3 * math.exp(-70)]])
    torch.testing.assert_close(scores, expected, rtol=1e-4, atol=0)


def test_odd_values_give_nan_and_no_stray_access(backend):
    logits = torch.zeros(7, 2, 4)
    logits[0, 0, 3] = NAN
    logits[1, 0, 1] = INF
    logits[2, 1] = -INF
    logits[3, :, 2] = -INF  # which every answer needs
    response = torch.full((7, 2), MASK)
    response[4, 0] = 2**40
    start = torch.tensor([1, 1, 1, 1, 1, 2**40 + 1, -1])
    tokens, scores, _ = run(backend, logits, [ONES_THEN_TWO] * 7, response, start=start)
    assert tokens.tolist() == [[1, 2]] * 2 + [[0, 0]] * 5
    assert scores.isnan().tolist() == [[True, False]] * 2 + [[True, True]] * 5


def test_no_rows(backend):
    response, cells = torch.full((1, 2), MASK), torch.zeros(0, dtype=torch.int64)
    results = run(backend, torch.zeros(0, 4), [ONES_THEN_TWO], response, cells=cells)
    assert [result.shape for result in results] == [(0,)] * 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"logits": torch.zeros(1, 2, 5)}, "vocab_size is 4, but each row has 5 logits"),
        ({"logits": torch.zeros(2, 4)}, r"with no cells, must have shape \[1, 2, 4\]"),
        ({"cells": torch.arange(3)}, r"cells must have shape \[1, 2\]"),
        ({"response": torch.zeros(2, 2).long()}, "one for each response"),
        ({"response": torch.zeros(1, 2)}, "response must be torch.int64"),
        ({"automata": ONES_THEN_TWO}, "must be an AutomatonBatch, not Automaton"),
        ({"max_tokens": -1}, "max_tokens must be at least 0"),
        ({"start": torch.ones(3).long()}, r"start must have shape \[1\]"),
    ],
)
def test_bad_arguments(change, message):
    arguments = {
        "logits": torch.zeros(1, 2, 4),
        "response": torch.full((1, 2), MASK),
        "automata": AutomatonBatch.stack([ONES_THEN_TWO]),
    }
    with pytest.raises(ValueError, match=message):
        predict_constrained(**arguments | change, mask_id=MASK)


def test_it_is_one_op_to_the_compiler():
    logits, response = randn(1, 3, 4), torch.full((1, 3), MASK)
    automata = AutomatonBatch.stack([ONES_THEN_TWO])

    def step(logits, response):
        options = {"banned": [3], "temperature": 0.5, "seed": 3, "max_tokens": 9}
        return predict_constrained(logits, response, automata, mask_id=MASK, **options)

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(logits, response), step(logits, response))
    by_response = (torch.tensor([3]), torch.tensor([1]))
    arguments = (logits[0], response, [*automata], MASK, torch.arange(3), *by_response)
    torch.library.opcheck(torch.ops.lown.predict_constrained, (*arguments, None, [], None))
