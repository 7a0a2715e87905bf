import math
import random

import pytest
import torch

from lown_kernels import MAX_LENGTH, certify_and_select, select_confident, select_top
from support.backends import BACKENDS, device_of, on
from support.batches import MASK, random_batch
from support.walk import accepted, walk

pytestmark = pytest.mark.parametrize("backend", BACKENDS)


def check(backend, tensors, options, return_order=False):
    moved = [on(backend, tensor) for tensor in tensors]
    decision = certify_and_select(
        *moved,
        **{name: on(backend, value) for name, value in options.items()},
        return_order=return_order,
        backend=backend,
    )
    batch, length = tensors[0].shape
    assert (decision.unmask.dtype, decision.unmask.shape) == (torch.bool, (batch, length))
    assert (decision.needs_full.dtype, decision.needs_full.shape) == (torch.bool, (batch,))
    assert (decision.certified.dtype, decision.certified.shape) == (torch.int32, (batch,))
    assert (decision.order is not None) == return_order
    for row in range(batch):
        settings = {
            name: torch.as_tensor(v).expand(batch)[row].item() for name, v in options.items()
        }
        unmask, needs_full, certified, order = walk(*(t[row].tolist() for t in tensors), **settings)
        assert decision.unmask[row].nonzero()[:, 0].tolist() == unmask
        assert decision.needs_full[row].item() == needs_full
        assert decision.certified[row].item() == certified
        if return_order:
            assert decision.order[row].tolist() == order + [-1] * (length - len(order))
    return decision


@pytest.mark.parametrize("length", [0, 1, 2, 7, 31, 32, 33, 127, 129])
def test_rows_in_different_states_match_the_walk(backend, length):
    check(backend, *random_batch(length, 40 if backend == "triton" else 400, length))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("length", [0, 1, 20, 33])
def test_order_matches_the_walk_in_every_dtype(backend, length, dtype):
    tensors, options = random_batch(length, 6 if backend == "triton" else 200, length, dtype)
    check(backend, tensors, options, return_order=True)


@pytest.mark.parametrize("length", [1025, 4096, MAX_LENGTH])
def test_long_rows(backend, length):
    check(backend, *random_batch(length, 5, length))


def test_float64_scores_are_not_rounded(backend):
    tokens = torch.arange(3)[None]
    confidence = 1 - torch.tensor([[3e-12, 1e-12, 2e-12]], dtype=torch.float64)
    tensors = [tokens, tokens, confidence, torch.full((1, 3), MASK), tokens >= 0]
    assert check(backend, tensors, {"k": 1, "fresh": True}, True).order.tolist() == [[1, 2, 0]]


@pytest.mark.parametrize(
    ("options", "unmasked"),
    [
        ({"k": 2}, [1, 2, 5]),
        ({"k": 3}, [1, 2, 5]),
        ({"k": 4}, []),
        ({"k": 4, "repeatable_token": 9}, [1, 2, 3, 5]),
        ({"k": 2, "whole_prefix": False}, [1, 5]),
        ({"k": 2, "fresh": True}, [4, 5]),
        ({"k": 2, "fresh": True, "disagreement_first": False}, [1, 5]),
        ({"k": 1, "fresh": True, "also_top": 2}, [1, 4, 5]),
        ({"k": torch.tensor(2)}, [1, 2, 5]),
    ],
)
def test_worked_example(backend, options, unmasked):
    response = torch.tensor([[7] + [MASK] * 5])
    text, anchor = torch.tensor([[0, 4, 9, 9, 8, 3]]), torch.tensor([[1, 4, 9, 9, 5, 3]])
    confidence = torch.tensor([[1.0, 0.9, 0.8, 0.7, 0.6, 0.95]])
    decision = check(backend, [text, anchor, confidence, response, response == MASK], options)
    assert decision.unmask[0].nonzero()[:, 0].tolist() == unmasked


@pytest.mark.parametrize(
    "layout",
    [
        lambda t: torch.cat([t, t, t], 1)[:, t.shape[1] : 2 * t.shape[1]],
        lambda t: t.T.contiguous().T,
        lambda t: t[:1].expand_as(t),
        lambda t: t.repeat_interleave(2, 1)[:, 1::2],
        lambda t: t.int() if t.dtype == torch.int64 else t,
    ],
    ids=["block slice", "transposed", "stride 0", "every other", "int32"],
)
def test_layouts(backend, layout):
    tensors, options = random_batch(5, 12, 19)
    tensors = [layout(tensor) for tensor in tensors]
    options = {name: layout(value[:, None])[:, 0] for name, value in options.items()}
    before = [tensor.clone() for tensor in tensors]
    check(backend, tensors, options)
    torch.testing.assert_close(tensors, before, rtol=0, atol=0, equal_nan=True)


ACCEPT_RULES = [None, "factor:1", "factor:0.3", "factor:7", "threshold:0.75", "threshold:0.96875"]


def certifiable_batch(seed, batch, length, dtype):
    """Long prefixes, with probabilities that every dtype holds exactly."""
    rng = random.Random(seed)
    tensors, options = random_batch(seed, batch, length, dtype)
    for row in range(batch):
        lowest = rng.choice([1, 200, 250])
        tensors[2][row] = torch.tensor([rng.randint(lowest, 256) / 256 for _ in range(length)])
        if rng.random() < 0.8:
            tensors[0][row] = tensors[1][row] = 100 + torch.arange(length)
            options["fresh"][row] = False
            options["whole_prefix"][row] = rng.random() < 0.9
            options["k"][row] = rng.choice([1, 1, 2, 4])
    return tensors, options


def check_accept(backend, tensors, options, accept, rules, confidence):
    decision = certify_and_select(
        *(on(backend, tensor) for tensor in (*tensors[:2], confidence, *tensors[3:])),
        **{name: on(backend, value) for name, value in options.items()},
        accept=on(backend, accept),
        backend=backend,
    )
    shortened = 0
    for row, rule in enumerate(rules):
        arguments = [tensor[row].tolist() for tensor in tensors]
        settings = {name: value[row].item() for name, value in options.items()}
        unmask, needs_full, certified, _ = walk(*arguments, **settings, accept=rule)
        assert decision.unmask[row].nonzero()[:, 0].tolist() == unmask
        assert (decision.needs_full[row], decision.certified[row]) == (needs_full, certified)
        shortened += unmask != walk(*arguments, **settings)[0]
    assert shortened > 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("length", [7, 32, 130])
def test_each_row_has_its_own_accept_rule(backend, length, dtype):
    batch = 12 if backend == "triton" else 300
    tensors, options = certifiable_batch(length, batch, length, dtype)
    rules = [ACCEPT_RULES[row % len(ACCEPT_RULES)] for row in range(batch)]
    check_accept(backend, tensors, options, as_tensor(rules), rules, tensors[2])


def as_tensor(rules):
    tensor = torch.zeros(len(rules), 2)
    for row, rule in enumerate(rules):
        if rule:
            kind, _, number = rule.partition(":")
            tensor[row, ["factor", "threshold"].index(kind)] = float(number)
    return tensor


def test_a_tensor_of_rules_may_have_any_strides(backend):
    tensors, options = certifiable_batch(0, 12, 32, torch.float32)
    rules = ACCEPT_RULES * 2
    check_accept(backend, tensors, options, as_tensor(rules).T.contiguous().T, rules, tensors[2])


@pytest.mark.parametrize("seed", range(8))
def test_the_parallel_rules_match_their_statement(backend, seed):
    rng, batch = random.Random(seed), 10 if backend == "triton" else 200
    length = (2, 3, 33, 130)[seed % 4]
    log = seed >= 4
    dtype = torch.float32 if log else (torch.float16, torch.bfloat16, torch.float64)[seed % 3]
    tensors, options = certifiable_batch(seed, batch, length, dtype)
    tensors[0] = tensors[1] + (torch.rand(batch, length, generator=torch.manual_seed(seed)) < 0.3)
    options["fresh"] = torch.arange(batch) % 5 > 0
    # No probability lies on the edge of these rules, where a logarithm's rounding would decide.
    rules = rng.choices([None, "factor:0.9", "factor:0.31", "factor:7.1", "threshold:0.9"], k=batch)
    given = as_tensor(rules)
    if seed % 2:
        rules = [given := rules[-1] or "factor:0.9"] * batch
    moved = [on(backend, tensor) for tensor in tensors]
    moved[2] = moved[2].log() if log else moved[2]
    shared = {"log": log, "backend": backend}
    moved_options = {name: on(backend, value) for name, value in options.items()}
    decision = certify_and_select(*moved, **moved_options, parallel=on(backend, given), **shared)
    alone = select_confident(moved[2], moved[4], on(backend, given), **shared)

    for row, rule in enumerate(rules):
        arguments = [tensor[row].tolist() for tensor in tensors]
        settings = {name: value[row].item() for name, value in options.items()}
        unmask, _, _, order = walk(*arguments, **settings, parallel=rule)
        assert decision.unmask[row].nonzero()[:, 0].tolist() == unmask
        sure = accepted(rule, [arguments[2][i] for i in order]) if rule else 0
        assert alone[row].nonzero()[:, 0].tolist() == sorted(order[: max(sure, 1)])


@pytest.mark.parametrize(("log", "written"), [(False, 1), (True, 6), (None, 6)])
def test_log_says_what_a_confidence_of_zero_is(backend, log, written):
    tokens = on(backend, torch.arange(6)[None])
    tensors = (tokens, tokens, tokens.float() * 0, tokens * 0 + MASK, tokens >= 0)
    for rule in ({"accept": "threshold:0.9"}, {"parallel": "factor:1", "fresh": True}):
        assert (
            certify_and_select(*tensors, 1, **rule, log=log, backend=backend).unmask.sum()
            == written
        )


@pytest.mark.parametrize("compiles", [False, True])
def test_select_confident_tells_each_rows_probabilities_from_logarithms(backend, compiles):
    probabilities = torch.tensor([0.2, 0.3, 0.1, 0.99])
    confidence = on(backend, torch.stack([probabilities, probabilities.log()]))
    select = select_confident
    if compiles:
        torch.compiler.reset()
        select = torch.compile(select, fullgraph=True, backend="aot_eager")
    for rule in ("factor:1", "threshold:0.9"):
        unmask = select(confidence, confidence != 5, rule, backend=backend)
        assert unmask.int().tolist() == [[0, 0, 0, 1]] * 2


def within_bound(scores, candidates, bound):
    """The entropy bound, as it is stated."""
    order = sorted(
        (i for i, is_candidate in enumerate(candidates) if is_candidate),
        key=lambda i: (1, 0, i) if math.isnan(scores[i]) else (0, -scores[i], i),
    )
    taken, sum_before = [], 0.0
    for i in order:
        if sum_before > bound or math.isnan(scores[i]):
            break
        taken.append(i)
        sum_before += max(-scores[i], 0)
    return sorted(taken or order[:1])


def negative_entropies(rng, batch, length):
    """Multiples of 1/64, so that ties and sums that equal the bound are common."""
    odd = [0.0, -0.0, math.nan, -math.nan, -math.inf, math.inf, 0.25, -(2.0**-24)]
    rows = []
    for _ in range(batch):
        lowest, spread = rng.choice([0, 0, 1, 200]), rng.choice([0, 1, 8, 50])
        odd_share = rng.choice([0, 0, 0.2, 0.2, 1])
        some_odd = rng.sample(odd, rng.choice([1, 3]))
        row = [-(lowest + rng.randint(0, spread)) / 64 for _ in range(length)]
        rows.append([rng.choice(some_odd) if rng.random() < odd_share else each for each in row])
    return torch.tensor(rows).view(batch, length)


@pytest.mark.parametrize(
    ("length", "dtype"),
    [
        (0, torch.float32),
        (1, torch.float32),
        (7, torch.float64),
        (32, torch.float16),
        (33, torch.bfloat16),
        (256, torch.float32),
    ],
)
def test_the_entropy_bound_matches_its_statement(backend, length, dtype):
    rng, batch = random.Random(length), 6 if backend == "triton" else 200
    scores = negative_entropies(rng, batch, length).to(dtype).T.contiguous().T
    shares = torch.tensor([0, 0.5, 1, 1, 0.9, 1]).repeat(batch)[:batch, None]
    candidates = torch.rand(batch, length, generator=torch.manual_seed(length)) < shares
    by_row = torch.zeros(batch, 3)
    by_row[:, 2] = torch.tensor(rng.choices([2**-30, 1 / 64, 0.1, 0.5, 3, 1e6], k=batch))
    for rule, bounds in (("entropy:0.125", [0.125] * batch), (by_row, by_row[:, 2].tolist())):
        arguments = (on(backend, each) for each in (scores, candidates, rule))
        unmask = select_confident(*arguments, backend=backend)
        assert (unmask.dtype, unmask.shape) == (torch.bool, scores.shape)
        for row, bound in enumerate(bounds):
            expected = within_bound(scores[row].tolist(), candidates[row].tolist(), bound)
            assert unmask[row].nonzero()[:, 0].tolist() == expected


@pytest.mark.parametrize(("rule", "taken"), [("entropy:4", 4097), ("entropy:8", MAX_LENGTH)])
def test_the_entropy_bound_on_the_longest_row(backend, rule, taken):
    scores = on(backend, torch.full((1, MAX_LENGTH), -1 / 1024))
    unmask = select_confident(scores, scores < 0, rule, backend=backend)
    assert unmask[0].nonzero()[:, 0].tolist() == list(range(taken))


@pytest.mark.parametrize("compiles", [False, True])
def test_a_candidate_must_meet_each_rule_that_its_row_has_on(backend, compiles):
    scores = on(backend, torch.tensor([[-0.1, -0.2, -0.3, -0.4, math.nan]] * 6))
    rules = [[0, 0, 0], [0, 0, 0.35], [0, 0.8, 0], [0, 0.8, 0.35], [0, 0.5, 0.35], [0, 0, 99]]
    select = select_confident
    if compiles:
        torch.compiler.reset()
        select = torch.compile(select, fullgraph=True, backend="aot_eager")
    unmask = select(scores, scores != 5, on(backend, torch.tensor(rules)), backend=backend)
    assert unmask.sum(1).tolist() == [1, 3, 2, 2, 3, 4]
    assert select(scores, scores != 5, "entropy:0.35", backend=backend).sum(1).tolist() == [3] * 6


def test_a_bad_entropy_bound_is_refused(backend):
    scores = torch.zeros(2, 4)
    for rule in ("entropy", "entropy:0", "entropy:-1", "entropy:nan", "entropy:inf", "entrpy:1"):
        with pytest.raises(ValueError, match=r"^rule .* 'entropy:B' with B in"):
            select_confident(scores, scores == 0, rule, backend=backend)
    for rule in (torch.ones(1, 3), torch.ones(2, 4), torch.ones(2), torch.ones(2, 3).double()):
        with pytest.raises(ValueError, match=r"^rule "):
            select_confident(scores, scores == 0, rule, backend=backend)
    with pytest.raises(ValueError, match=r"^log must be left out"):
        select_confident(scores, scores == 0, "entropy:1", log=True, backend=backend)
    for name in ("accept", "parallel"):
        with pytest.raises(ValueError, match=f"^{name} .* only select_confident"):
            certify_and_select(*random_batch(0, 2, 4)[0], 1, **{name: "entropy:1"}, backend=backend)


def test_accept_all_writes_an_unsure_prefix_whole(backend):
    tokens = on(backend, torch.arange(6)[None])
    tensors = (tokens, tokens, tokens * 0 + 0.1, tokens * 0 + MASK, tokens >= 0)
    torch.compiler.reset()
    compiled = torch.compile(certify_and_select, fullgraph=True, backend="aot_eager")
    for step in (certify_and_select, compiled):
        assert step(*tensors, 1, accept="all", backend=backend).unmask.all()


def test_a_confidence_of_nan_is_never_sure(backend):
    confidence = on(backend, torch.tensor([[math.nan, -0.01, math.nan, -0.02], [math.nan] * 4]))
    for rule in ("factor:1000", "threshold:0.01"):
        unmask = select_confident(confidence, confidence != 5, rule, backend=backend)
        assert unmask.int().tolist() == [[0, 1, 0, 1], [1, 0, 0, 0]]


@pytest.mark.parametrize("rule", ["factor:0.9", "threshold:0.9"])
def test_accept_reads_the_log_probabilities_that_predict_gives(backend, rule):
    tensors, options = certifiable_batch(1, 20, 40, torch.float32)
    check_accept(backend, tensors, options, rule, [rule] * 20, tensors[2].log())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("length", [0, 1, 33, 130])
def test_select_top_takes_the_first_of_the_order(backend, length, dtype):
    tensors, options = random_batch(length, 8 if backend == "triton" else 200, length, dtype)
    confidence = on(backend, tensors[2]).T.contiguous().T
    orders = [walk(*(t[row].tolist() for t in tensors), 1)[3] for row in range(len(confidence))]
    for k in (0, 3, options["k"], options["also_top"].int()):
        unmask = select_top(confidence, on(backend, tensors[4]), on(backend, k), backend=backend)
        assert (unmask.dtype, unmask.shape) == (torch.bool, confidence.shape)
        counts = torch.as_tensor(k).expand(len(orders)).clamp(min=0)
        for row, order in enumerate(orders):
            assert unmask[row].nonzero()[:, 0].tolist() == sorted(order[: counts[row]])


def test_select_top_names_a_bad_argument(backend):
    confidence = torch.zeros(2, 4)
    with pytest.raises(ValueError, match=r"^k "):
        select_top(confidence, confidence == 0, -1, backend=backend)
    with pytest.raises(ValueError, match=r"^candidates "):
        select_top(confidence, confidence[:1] == 0, 1, backend=backend)
    with pytest.raises(ValueError, match=r"^rule "):
        select_confident(confidence, confidence == 0, None, backend=backend)
    with pytest.raises(ValueError, match=r"^log "):
        select_confident(confidence, confidence == 0, "factor:1", log="yes", backend=backend)


def test_empty_batch(backend):
    check(backend, *random_batch(0, 0, 8), return_order=True)


def test_threads_share_the_rows(backend, two_threads):
    check(backend, *random_batch(1, 9, 1024))


def test_row_offsets_past_32_bits(backend):
    tensors, options = random_batch(3, 3, 16)
    storage = torch.empty(2**31 + 16, dtype=torch.bool, device=device_of(backend))
    far_apart = storage.as_strided((3, 16), (2**30, 1)).copy_(tensors[4])
    moved = {name: on(backend, value) for name, value in options.items()}
    decision = certify_and_select(
        *(on(backend, t) for t in tensors[:4]), far_apart, **moved, backend=backend
    )
    assert torch.equal(decision.unmask, check(backend, tensors, options).unmask)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("text_tokens", torch.zeros(4, dtype=torch.int64)),
        ("text_tokens", torch.zeros(2, MAX_LENGTH + 1, dtype=torch.int64)),
        ("text_tokens", [[1, 2]]),
        ("anchor_tokens", torch.zeros(2, 4)),
        ("anchor_confidence", torch.zeros(2, 4, dtype=torch.int64)),
        ("anchor_confidence", torch.zeros(2, 4).to_sparse()),
        ("response", torch.zeros(2, 5, dtype=torch.int64)),
        ("response", torch.zeros(2, 4, dtype=torch.int64, device="meta")),
        ("candidates", torch.zeros(2, 4, dtype=torch.uint8)),
        ("k", 0),
        ("k", 1.5),
        ("k", torch.ones(3, dtype=torch.int64)),
        ("k", torch.ones(2, dtype=torch.int64, device="meta")),
        ("fresh", torch.ones(2)),
        ("fresh", "yes"),
        ("also_top", -1),
        ("accept", "factor"),
        ("accept", "threshold:2"),
        ("accept", 0.9),
        ("accept", (1.0, 0.0)),
        ("accept", torch.zeros(2)),
        ("accept", torch.zeros(1, 2)),
        ("accept", torch.zeros(2, 2, dtype=torch.float16)),
        ("accept", torch.zeros(2, 2, device="meta")),
        ("repeatable_token", 2**63),
        ("parallel", "factor:0"),
        ("parallel", torch.zeros(2, 3)),
        ("take_last", 2),
        ("log", "yes"),
    ],
)
def test_bad_arguments_are_named(backend, name, value):
    names = ["text_tokens", "anchor_tokens", "anchor_confidence", "response", "candidates"]
    arguments = dict(zip(names, random_batch(0, 2, 4)[0], strict=True), k=1) | {name: value}
    with pytest.raises(ValueError, match=f"^{name} "):
        certify_and_select(**arguments, backend=backend)
