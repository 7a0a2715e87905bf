"""The loop against a literal statement of each policy, on made-up models."""

import doctest
import itertools
import math
import random
import warnings
import zlib

import pytest
import torch

import lown
from lown.decoding import selection
from lown.decoding.schedules import Schedule
from lown.integrations import decode as custom
from lown_kernels.reference.noise import gumbel
from support.backends import BACKENDS, device_of
from support.helpers import steps_of
from support.walk import walk

VOCAB, MASK = 8, 7
POLICIES = ["lown", "baseline", "routing", "routing+order", "period:3"]
# Random options leave some idle, and the flat model ignores its image.
pytestmark = pytest.mark.filterwarnings("ignore:.*(has no effect|identical logits)")


def made_up_model(seed):
    """Logits that depend on the state, and in the FULL view on the "image" at some positions."""

    def noise(*key):
        generator = torch.Generator().manual_seed(zlib.crc32(repr((seed, key)).encode()))
        return torch.randn(32, VOCAB, generator=generator)

    def forward(ids, with_image):
        logits = 3 * noise("base") + 0.5 * noise(ids.tolist())
        return (logits + with_image * 3 * noise("image") * (noise("where")[:, :1] > 0.5))[
            : len(ids)
        ]

    return forward


def random_options(seed):
    rng = random.Random(seed)
    blocks, block_length = rng.randint(1, 3), rng.randint(1, 10)
    return {
        "gen_length": blocks * block_length,
        "block_length": block_length,
        "steps": blocks * rng.randint(1, block_length + 1),
        "stop": rng.choice([[], [], [[3]], [[1, 2], [4, 0], [5, 6]]]),
        "draft": rng.choice([[], rng.choices([MASK, MASK, 0, 1], k=rng.randint(0, block_length))]),
        "repeatable_token": rng.choice([None, 2]),
        "parallel": rng.choice([None, None, "threshold:0.8", "factor:1"]),
        "accept": rng.choice(["all", "threshold:0.9", "factor:1", None]),
    }


def random_samplers(seed):
    rng = random.Random(-seed)
    options = random_options(seed) | {
        "confidence": rng.choice(["probability", "margin", "entropy"]),
        "top_k": rng.choice([0, 2, 3, 50]),
        "top_p": rng.choice([1.0, 0.3, 0.9]),
        "temperature": rng.choice([0.0, 0.7, 3.0]),
        "seed": seed,
        "schedule": rng.choice([None, "dream", "listed"]),
    }
    if options["confidence"] != "probability":
        options.update(parallel=None)
    if options["schedule"] == "listed":
        length = options["block_length"]
        cuts = [0, *sorted(rng.choices(range(length + 1), k=3)), length]
        counts = [end - start for start, end in itertools.pairwise(cuts)]
        options.update(schedule=counts, steps=None, draft=[])
    return options


def literal_counts(schedule, masks, steps):
    if schedule is None:
        schedule = [masks // steps + (step < masks % steps) for step in range(steps)]
    elif schedule == "dream":
        schedule = []
        for step in range(steps - 1):
            schedule.append(999 * (masks - sum(schedule)) // (1000 * steps - 999 * step))
        schedule.append(masks - sum(schedule))
    return [count for count in schedule if count]


def literal_prediction(logits, noise, confidence, top_k, top_p, temperature):
    """One position's token and score, from the float64 logits of the tokens that are allowed."""
    falling = logits.argsort(descending=True).tolist()
    spanned = falling[:top_k] if top_k else falling
    p = logits[spanned].softmax(0).tolist()
    rank = 0
    if temperature:
        tempered = (logits[spanned] / temperature).softmax(0).tolist()
        nucleus = [i for i in range(len(spanned)) if top_p == 1 or sum(tempered[:i]) < top_p]
        rank = max(nucleus, key=lambda i: logits[spanned[i]] + temperature * noise[spanned[i]])
    scores = {
        "probability": p[rank],
        "margin": p[0] - p[1],
        "entropy": math.exp(sum(each * math.log(each) for each in p)),
    }
    return spanned[rank], scores[confidence]


def parallel_count(rule, confidences, masks_left, floor):
    kind, _, number = rule.partition(":")
    falling = sorted(confidences, reverse=True)
    if kind == "threshold":
        return max(sum(c >= float(number) for c in falling), floor)
    sure = [n for n, c in enumerate(falling, 1) if (n + 1) * (1 - c) <= float(number)]
    count = max([floor, *sure])
    return count + (masks_left - count == 1 and len(falling) == masks_left)


def literal_decode(
    forward, policy, gen_length, block_length, steps, stop, draft, repeatable_token, parallel,
    accept, schedule=None, seed=0, max_tokens=0, **sampler,
):  # fmt: skip
    response, stop_at, trace = draft + [MASK] * (gen_length - len(draft)), gen_length, []

    certifies = policy not in ("baseline", "period:3")
    sampler = {"confidence": "probability", "top_k": 0, "top_p": 1, "temperature": 0} | sampler

    def predictions(with_image):
        logits = forward(torch.tensor(response), with_image).double()[:, :MASK]
        offsets = torch.arange(len(response)) + (0 if certifies else len(trace) * gen_length)
        noise = gumbel(torch.full((len(response), 1), seed), offsets[:, None], MASK)
        rows = [literal_prediction(*row, **sampler) for row in zip(logits, noise, strict=True)]
        return [token for token, _ in rows], [score for _, score in rows]

    for start in range(0, max(gen_length, max_tokens), block_length):
        if start == stop_at == len(response):
            response += [MASK] * gen_length
            stop_at = len(response)
        masks, block_steps = (
            response[start : start + block_length].count(MASK),
            (steps or 0) * block_length // gen_length,
        )
        anchor, confidence = [-1] * len(response), [0.0] * len(response)
        for step in range(gen_length):
            candidates = [
                start <= i < min(start + block_length, stop_at) and t == MASK
                for i, t in enumerate(response)
            ]
            if not any(candidates):
                break
            k = literal_counts(schedule, masks, block_steps)[: step + 1][-1]
            text, text_confidence = predictions(False)
            if certifies:
                chosen, full, *_ = walk(
                    text,
                    anchor,
                    confidence,
                    response,
                    candidates,
                    k,
                    whole_prefix=policy == "lown",
                    repeatable_token=repeatable_token,
                    accept={"all": None, None: "factor:1"}.get(accept, accept),
                )
            elif not (full := policy == "baseline" or len(trace) % 3 == 0):
                anchor = text
                chosen = walk(text, text, text_confidence, response, candidates, k, fresh=True)[0]
            if full:
                anchor, confidence = predictions(True)
                live = [c for c, candidate in zip(confidence, candidates, strict=True) if candidate]
                floor = 0 if certifies else 1
                extra = parallel and parallel_count(parallel, live, response.count(MASK), floor)
                k = 1 if parallel and not certifies else k
                chosen = walk(
                    text,
                    anchor,
                    confidence,
                    response,
                    candidates,
                    k,
                    fresh=True,
                    disagreement_first=policy in ("lown", "routing+order"),
                    also_top=extra or 0,
                )[0]
            for i in chosen:
                response[i] = anchor[i]
            trace.append(("full" if full else "text", chosen, [response[i] for i in chosen]))
            stop_at = min(
                [stop_at]
                + [i for s in stop for i in range(len(response)) if response[i : i + len(s)] == s]
            )
    return response[:stop_at], trace


def decode(forward, **options):
    return lown.decode(forward, mask_id=MASK, **{"device": "cpu", **options})


@pytest.mark.parametrize("policy", POLICIES)
def test_each_policy_is_its_literal_statement(policy):
    for seed in range(60):
        forward, options = made_up_model(seed), random_options(seed)
        result = decode(forward, policy=policy, **options)
        assert (result.tokens, steps_of(result)) == literal_decode(forward, policy, **options), seed


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("policy", ["lown", "baseline"])
def test_each_sampler_is_its_literal_statement(policy, backend):
    for seed in range(6 if backend == "triton" else 80):
        forward, options = made_up_model(seed), random_samplers(seed)
        result = decode(
            forward, policy=policy, backend=backend, device=device_of(backend), **options
        )
        assert (result.tokens, steps_of(result)) == literal_decode(forward, policy, **options), seed


@pytest.mark.parametrize("policy", POLICIES)
def test_growth_is_its_literal_statement(policy):
    num_grown = 0
    for seed in range(40):
        options = random_samplers(seed) | {"draft": [], "stop": [[1, 2], [5, 6, 0]]}
        if isinstance(options["schedule"], list) or options["gen_length"] > 16:
            continue
        options["max_tokens"] = 32 - 32 % options["gen_length"]
        forward = made_up_model(seed)
        result = decode(forward, policy=policy, **options)
        assert (result.tokens, steps_of(result)) == literal_decode(forward, policy, **options), seed
        num_grown += len(result.tokens) > options["gen_length"]
    assert num_grown >= 10


def test_a_response_never_grows_past_the_longest_that_the_kernels_take():
    def forward(ids, with_image):
        lengths.append(len(ids))
        return torch.zeros(len(ids), VOCAB)

    lengths = []
    options = {"gen_length": 5000, "steps": 1, "stop": [[3]], "policy": "baseline"}
    result = decode(forward, max_tokens=8192, **options)
    assert (lengths, len(result.tokens), result.finish_reason) == ([5000, 8192], 8192, "length")


@pytest.mark.parametrize("seed", range(40))
def test_lown_is_never_slower_and_writes_only_what_the_image_gave(seed):
    model, calls = made_up_model(seed), []
    options = random_options(seed) | {"stop": [], "parallel": None}

    def forward(ids, with_image):
        logits = model(ids, with_image)
        confidences, tokens = logits[:, :MASK].double().softmax(-1).max(-1)
        calls.append((with_image, tokens.tolist(), confidences))
        return logits

    result = decode(forward, **options)
    anchors = iter([prediction for with_image, *prediction in calls if with_image])
    for step in result.trace:
        if step.route == "full":
            anchor, confidences = next(anchors)
        assert step.tokens == [anchor[position] for position in step.positions]
        assert step.confidences == pytest.approx(confidences[step.positions].tolist(), rel=1e-4)
        assert len(step.positions) >= step.need and (step.anchor_age == 0) == (step.route == "full")
    assert len(result.trace) <= len(decode(model, policy="baseline", **options).trace)
    assert result.cost.full_forwards + result.cost.text_forwards == len(calls)
    assert result.cost.relative_flops is result.cost.visual_tokens is result.text is None


def flat(ids, with_image):
    return torch.zeros(len(ids), 500)


def test_lown_shares_its_noise_across_views_and_steps():
    """If the image changes nothing, the dice must not make the views disagree."""
    options = {"gen_length": 12, "temperature": 1.0, "seed": 3}
    result, baseline = decode(flat, **options), decode(flat, policy="baseline", **options)
    assert result.cost.full_forwards == 1
    assert result.tokens == decode(flat, steps=1, **options).tokens
    assert baseline.tokens != decode(flat, policy="baseline", steps=1, **options).tokens
    assert result.tokens != decode(flat, **options | {"seed": 4}).tokens


def test_a_drawn_seed_is_reported():
    result = decode(flat, gen_length=6, temperature=1.0)
    assert decode(flat, gen_length=6, temperature=1.0, seed=result.seed).tokens == result.tokens


def test_random_policy_looks_at_its_share_of_steps():
    def routes(seed):
        return [
            step.route
            for step in decode(flat, gen_length=200, policy="random:0.3", seed=seed).trace
        ]

    assert 40 <= routes(0).count("full") <= 80
    assert routes(0) == routes(0) != routes(1)


@pytest.mark.parametrize(
    "spec", [None, "shift:0.1", "shift:0.33", "shift", "cosine", "logit_normal", "linear"]
)
def test_schedules_unmask_everything(spec):
    for masks in (1, 2, 13, 100):
        for steps in (1, 5, 13, 128):
            counts = Schedule.parse(spec).counts(masks, steps)
            assert sum(counts) == masks and min(counts) >= 1 and len(counts) == min(masks, steps)


def test_dreams_schedule_is_its_formula():
    assert Schedule.parse("dream").counts(8, 8) == [1, 1, 1, 1, 1, 1, 2]
    for masks, steps in itertools.product([1, 2, 7, 128, 1500], [1, 2, 7, 128, 1000, 2100]):
        counts = Schedule.parse("dream").counts(masks, steps)
        assert counts == literal_counts("dream", masks, steps)
    assert sum(Schedule.parse("dream").counts(128, 10**15)) == 128


@pytest.mark.parametrize(
    ("options", "counts"),
    [
        ({"schedule": [1, 0, 5]}, [1, 5]),
        ({"schedule": torch.tensor([4, 2]), "steps": 2}, [4, 2]),
        ({"schedule": [1, 2], "block_length": 3}, [1, 2, 1, 2]),
        ({"schedule": [3, 2, 1], "block_length": 3}, [3, 2, 1]),
        ({"schedule": [3, 1], "draft": [1, MASK, 2]}, [3, 1]),
    ],
)
def test_a_listed_schedule_covers_the_response_or_each_block(options, counts):
    result = decode(flat, gen_length=6, policy="baseline", **options)
    assert [len(step.positions) for step in result.trace] == counts


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schedule": "cosine"}, "schedule has no effect while each step unmasks one"),
        ({"schedule": [4, 4], "parallel": "factor:1", "policy": "baseline"}, "replaces it"),
        ({"accept": "factor:1", "policy": "routing"}, "accept has no effect"),
        ({"top_p": 0.5}, "top_p has no effect"),
    ],
)
def test_an_idle_option_is_pointed_out(options, message):
    with pytest.warns(UserWarning, match=message):
        decode(made_up_model(0), gen_length=8, **options)


def test_a_forward_that_ignores_the_image_is_pointed_out():
    with pytest.warns(UserWarning, match="identical logits") as warned:
        decode(flat, gen_length=8, block_length=4)
    assert len(warned) == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        decode(made_up_model(0), gen_length=8, steps=4, schedule="cosine", accept="factor:1")
        decode(flat, gen_length=8, policy="baseline", top_p=1)


def test_on_step_gets_copies_and_logits_may_have_a_leading_axis():
    forward, seen = made_up_model(1), []

    def on_step(response, trace):
        seen.append((len(trace), response.count(MASK)))
        trace.pop().tokens.clear()

    result = decode(lambda *inputs: forward(*inputs)[None], gen_length=9, on_step=on_step)
    assert steps_of(result) == steps_of(decode(forward, gen_length=9))
    written = itertools.accumulate(len(step.positions) for step in result.trace)
    assert seen == [(steps, 9 - count) for steps, count in enumerate(written, 1)]


def test_top_k_spares_the_callers_logits_and_keeps_ties():
    logits = torch.tensor([[1.0, 0.0, 0.0, -1.0, -2, -2, -2, 9]])
    result = decode(lambda *_: logits, gen_length=1, top_k=2)
    assert result.trace[0].confidences == pytest.approx([math.e / (math.e + 2)])
    assert logits.isfinite().all()


def test_a_draft_with_no_holes_takes_no_step():
    result = decode(flat, gen_length=3, draft=[1, 2, 3], stop=[[3]])
    assert (result.tokens, result.trace) == ([1, 2], [])


@pytest.mark.parametrize(
    ("forward", "options", "message"),
    [
        (lambda ids, _: torch.zeros(2, 4, 8), {}, r"shape \[4, vocab\]"),
        (lambda ids, image: torch.full((4, 8), 0.0 if image else torch.nan), {}, "NaN.*dtype"),
        (flat, {"banned": [500]}, "banned id 500"),
        (flat, {"block_length": 3}, "must divide"),
        (flat, {"block_length": 2, "steps": 3}, "multiple of the number of blocks"),
        (flat, {"schedule": [1, 2]}, "sum to 3, but the response has 4"),
        (flat, {"schedule": [1, 3], "block_length": 2}, "crosses the end of block 0"),
        (flat, {"schedule": [1, 3], "steps": 4}, "the schedule lists 2"),
        (flat, {"schedule": [5, -1]}, "each count in schedule"),
        (flat, {"schedule": []}, "at least one count"),
        (flat, {"confidence": "entropy", "parallel": "factor:1"}, "needs confidence 'probability'"),
        (flat, {"top_k": -1}, "top_k must be at least 0"),
        (flat, {"top_p": 1.5}, "top_p must be"),
        (flat, {"accept": "factor"}, "F in accept"),
        (flat, {"accept": "none"}, "paper's rule, give 'all'"),
        (flat, {"policy": "lwon"}, "did you mean 'lown'"),
    ],
)
def test_bad_input(forward, options, message):
    with pytest.raises(ValueError, match=message):
        decode(forward, gen_length=4, **options)


def test_docstring_example():
    failed, attempted = doctest.testmod(custom)
    assert attempted > 0 and failed == 0


def test_a_kernel_that_unmasks_nothing_is_an_error_and_not_a_hang(monkeypatch):
    select, calls = selection.certify_and_select, itertools.count()

    def broken(*arguments, **options):
        assert next(calls) < 10
        decision = select(*arguments, **options)
        decision.unmask.zero_()
        return decision

    monkeypatch.setattr(selection, "certify_and_select", broken)
    with pytest.raises(ValueError, match=r"unmasked nothing.*'reference'"):
        decode(flat, gen_length=4)


def test_an_answer_that_ends_in_padding_is_told_of_repeatable_token(recwarn):
    def padded(ids, with_image):
        return (8.0 + with_image) * torch.eye(VOCAB)[[1, 2, 3] + [0] * 27]

    with pytest.warns(UserWarning, match="repeatable_token=0") as warned:
        assert decode(padded, gen_length=30).cost.full_forwards > 20
    assert len(warned) == 1
    assert decode(padded, gen_length=30, repeatable_token=0).cost.full_forwards == 1
    decode(padded, gen_length=30, policy="baseline")
    assert not recwarn
