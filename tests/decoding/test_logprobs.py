"""`Result.logprobs`, against a float64 softmax of the logits that each forward really gave."""

import random
from dataclasses import replace

import pytest
import torch

import lown
from lown.engine.runner import Runner
from support.backends import BACKENDS, device_of
from support.helpers import answer
from support.requests import ragged_requests
from tests.decoding.test_loop import MASK, POLICIES, decode, made_up_model, random_samplers

pytestmark = pytest.mark.filterwarnings("ignore:.*(has no effect|identical logits)")


def exact_logprobs(logits, banned):
    return logits.double().cpu().index_fill(1, torch.tensor(banned), -torch.inf).log_softmax(1)


def assert_as_the_forwards_gave(result, forwards, certifies, suffix_length=0):
    """`forwards` has each forward's view and its log-probabilities by position, in order."""
    anchors = iter([rows for view, rows in forwards if view == "full" or not certifies])
    written = {}
    for step in result.trace:
        if step.route == "full" or not certifies:
            anchor = next(anchors)
        for position, token in zip(step.positions, step.tokens, strict=True):
            written[position] = pytest.approx(anchor[position][token].item(), 1e-4, 1e-7)
    answer_length = len(result.tokens) - suffix_length
    expected = [written.get(position) for position in range(answer_length)]
    assert result.logprobs == expected + [None] * suffix_length


def decode_beside_oracle(seed, policy, **changed):
    model, forwards = made_up_model(seed), []

    def forward(ids, with_image):
        logits = model(ids, with_image).to(torch.bfloat16 if seed % 4 == 3 else torch.float32)
        forwards.append(("full" if with_image else "text", exact_logprobs(logits, [MASK, 6])))
        return logits

    result = decode(forward, policy=policy, banned=[6], **random_samplers(seed) | changed)
    certifies = policy not in ("baseline", "period:3")
    assert_as_the_forwards_gave(result, forwards, certifies)
    return result


@pytest.mark.parametrize("backend", BACKENDS)
def test_they_are_the_models_own_under_every_sampler_and_policy(backend):
    for seed in range(2 if backend == "triton" else 100):
        policy = POLICIES[seed % len(POLICIES)]
        decode_beside_oracle(seed, policy, backend=backend, device=device_of(backend))


def test_a_response_that_grows_keeps_them():
    layout = {"gen_length": 6, "block_length": 3, "steps": 4, "schedule": None, "draft": []}
    results = [
        decode_beside_oracle(seed, "lown", **layout, max_tokens=16, stop=[[1, 2]])
        for seed in range(10)
    ]
    assert sum(len(result.logprobs) > 12 for result in results) >= 3


def test_a_certified_token_has_the_probability_that_the_image_gave_it():
    def forward(ids, with_image):
        sure, unsure = (0.98, 0.01) if with_image else (0.4, 0.3)
        return torch.tensor([[sure, unsure, unsure], [unsure, sure, unsure]]).log()

    result = lown.decode(forward, mask_id=3, gen_length=2, device="cpu")
    assert [step.route for step in result.trace] == ["full", "text"]
    assert torch.tensor(result.logprobs).exp().tolist() == pytest.approx([0.98, 0.98])


def test_each_request_of_a_mixed_batch_gets_its_own(demo, monkeypatch, patient):
    rng = random.Random(0)
    requests = [
        replace(
            request,
            parallel=None,
            top_k=rng.choice([0, 2]),
            top_p=rng.choice([1, 0.8]),
            confidence=rng.choice(["probability", "margin", "entropy"]),
        )
        for request in ragged_requests()[::5]
    ]
    forwards, sequences_now = {}, []
    real_run, real_logits = Runner.run, Runner._logits

    def run(runner, sequences):
        sequences_now[:] = sequences
        return real_run(runner, sequences)

    def logits(*arguments):
        given = real_logits(*arguments)
        rows = iter(exact_logprobs(given, demo.parts.banned_ids))
        for sequence in sequences_now:
            state = sequence.state
            by_position = {position: next(rows) for position in state.candidates.tolist()}
            forwards.setdefault(sequence.request_id, []).append((state.view, by_position))
        return given

    monkeypatch.setattr(Runner, "run", run)
    monkeypatch.setattr(Runner, "_logits", logits)
    for index, result in demo.generate_stream(requests):
        request = requests[index]
        certifies = bool(request.images) and request.policy.startswith(("lown", "routing"))
        suffix_length = len(demo.tokenizer.encode(request.suffix or ""))
        assert_as_the_forwards_gave(result, forwards[index], certifies, suffix_length)
    assert len(forwards) == len(requests)


def test_a_drafts_and_a_suffixs_tokens_have_none(demo):
    mask = demo.parts.mask_id
    request = lown.Request("What?", gen_length=4, stop=[], draft=[9, mask, 9], suffix=[9])
    has_one = [logprob is not None for logprob in answer(demo, request).logprobs]
    assert has_one == [False, True, False, True, False]
