"""`lown.apply` on diffusers' own LLaDA2 pipeline and scheduler."""

import copy
import inspect
import pickle
import random
from types import SimpleNamespace

import pytest
import torch

import lown
from support.backends import BACKENDS, on
from support.sampling import assert_follows

diffusers = pytest.importorskip("diffusers", minversion="0.40")

VOCAB, BLOCK, MASK = 50, 8, 49


class StandIn(torch.nn.Module):
    """LLaDA2's model is remote code. Here a position's logits depend on every token too."""

    def __init__(self):
        super().__init__()
        self.tokens = torch.nn.Embedding(VOCAB, VOCAB)
        self.positions = torch.nn.Embedding(64, VOCAB)

    def forward(self, input_ids, attention_mask, position_ids):
        context = self.tokens(input_ids).mean(1, keepdim=True)
        logits = 4 * (context + self.positions(position_ids))
        return SimpleNamespace(logits=logits.index_fill(2, torch.tensor(MASK), -torch.inf))

    @property
    def device(self):
        return self.tokens.weight.device


@pytest.fixture
def pipeline():
    torch.manual_seed(0)
    scheduler = diffusers.BlockRefinementScheduler(block_length=BLOCK)
    pipeline = diffusers.LLaDA2Pipeline(StandIn(), scheduler)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def schedulers(steps=4, backend=None, **config):
    """Return the host's scheduler, and one that we have changed."""
    theirs = diffusers.BlockRefinementScheduler(block_length=BLOCK, **config)
    theirs.set_timesteps(steps)
    return theirs, lown.apply(copy.deepcopy(theirs), backend=backend)


def run(pipeline, **options):
    """Return the sequences, and what each step wrote."""
    steps = []
    names = ["transfer_index", "editing_transfer_index", "sampled_tokens", "sampled_probs"]
    output = pipeline(
        input_ids=torch.tensor([[3, 8, 21], [40, 2, 2]]),
        gen_length=20,
        mask_token_id=MASK,
        callback_on_step_end=lambda pipeline, step, timestep, values: steps.append(values) or {},
        callback_on_step_end_tensor_inputs=names,
        **options,
    )
    return output.sequences, steps


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_inference_steps": 3, "threshold": 2.0, "editing_threshold": None},
        {"sampling_method": "greedy", "temperature": 0.5, "top_k": 2, "editing_threshold": 0.3},
    ],
)
def test_the_greedy_pipeline_takes_the_hosts_steps(pipeline, options):
    expected = run(pipeline, **options)
    assert lown.apply(pipeline) is pipeline
    torch.testing.assert_close(run(pipeline, **options), expected)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_step_equals_the_hosts_given_the_same_tokens(backend, monkeypatch):
    rng = random.Random(0)
    torch.manual_seed(0)
    for _ in range(6 if backend == "triton" else 150):
        config = {"threshold": 0.6, "editing_threshold": rng.choice([None, 0.4])}
        theirs, ours = schedulers(rng.choice([1, 3, 12]), backend, **config)
        logits = on(backend, 3 * torch.randn(3, 2 * BLOCK, VOCAB))[:, BLOCK:]
        sample = torch.randint(MASK, (3, BLOCK))
        sample[torch.rand(3, BLOCK) < rng.choice([0, 0.5, 1])] = MASK
        arguments = (logits, rng.choice([0, 2, torch.tensor(11)]), on(backend, sample))
        options = {
            "mask_token_id": MASK,
            "temperature": rng.choice([0, 0.7, 1.5]),
            "top_k": rng.choice([None, -1, 0, 9, 999]),
            "top_p": rng.choice([None, 0.99, 1, 1.5]),
            "sampling_method": rng.choice(["auto", "greedy", "multinomial"]),
            "threshold": rng.choice([None, 0.0, 0.3, 0.9]),
            "editing_threshold": rng.choice([None, 0.0, 0.2]),
            "prompt_mask": rng.choice([None, on(backend, torch.arange(BLOCK) < 3)]),
        }
        step = ours.step(*arguments, **options, return_dict=False)
        monkeypatch.setattr(torch, "multinomial", lambda *_, s=step, **__: s[3].view(-1, 1))
        torch.testing.assert_close(step, theirs.step(*arguments, **options, return_dict=False))


@pytest.mark.parametrize(
    ("options", "kept"),
    [({}, 6), ({"top_k": 4}, 4), ({"top_p": 0.8}, 3), ({"top_k": 3, "top_p": 0.8}, 2)],
)
def test_both_sample_from_one_distribution(options, kept):
    logits = torch.tensor([1.0, 0.6, 0.2, 0.0, -0.5, -1.0])
    probabilities = (logits / 0.6).masked_fill(torch.arange(6) >= kept, -torch.inf).softmax(0)
    arguments = (logits.expand(500, BLOCK, 6), 0, torch.full((500, BLOCK), MASK))
    for scheduler in schedulers():
        generator = torch.Generator().manual_seed(0)
        step = scheduler.step(
            *arguments, mask_token_id=MASK, temperature=0.6, generator=generator, **options
        )
        assert_follows(step.sampled_tokens, probabilities)
        torch.testing.assert_close(step.sampled_probs, probabilities[step.sampled_tokens])


def test_the_generator_alone_decides_the_samples(pipeline):
    lown.apply(pipeline)
    global_state = torch.get_rng_state()
    generator = torch.Generator().manual_seed(5)
    first, second = (run(pipeline, temperature=2.0, generator=generator)[0] for _ in range(2))
    again = run(pipeline, temperature=2.0, generator=generator.manual_seed(5))[0]
    assert first.tolist() == again.tolist() != second.tolist()
    assert torch.equal(torch.get_rng_state(), global_state)


def test_only_this_scheduler_changes_and_only_until_it_is_undone(monkeypatch):
    theirs, ours = schedulers()
    assert inspect.signature(ours.step) == inspect.signature(theirs.step)
    monkeypatch.setattr(torch, "softmax", lambda *_, **__: pytest.fail("the host's step"))

    def step(scheduler):
        scheduler.step(torch.randn(1, BLOCK, 5), 0, torch.zeros(1, BLOCK).long(), mask_token_id=0)

    for scheduler in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        step(scheduler)
    del ours.step
    assert vars(ours).keys() == vars(theirs).keys()
    for scheduler in (theirs, ours):
        with pytest.raises(pytest.fail.Exception):
            step(scheduler)


def test_what_our_step_cannot_honour_is_left_to_the_host():
    logits, sample = torch.randn(2, BLOCK, VOCAB), torch.full((2, BLOCK), MASK)
    masked = {"mask_token_id": MASK}

    def step(scheduler, logits, options):
        torch.manual_seed(0)
        return scheduler.step(logits, 0, sample, **options, return_dict=False)

    theirs, ours = schedulers()
    with_nan = logits.index_fill(2, torch.tensor(7), torch.nan)
    for case in [(logits, {"temperature": 1.0}), (logits.double(), masked), (with_nan, masked)]:
        torch.testing.assert_close(step(ours, *case), step(theirs, *case), equal_nan=True)
    with pytest.raises(RuntimeError, match="nan"):
        step(ours, with_nan, masked | {"temperature": 1.0})
    with pytest.raises(ValueError, match="`temperature` must be"):
        step(ours, logits, masked | {"temperature": -1.0})
    with pytest.raises(ValueError, match="`top_p` must be"):
        step(ours, logits, masked | {"temperature": 1.0, "top_p": 0.0})
    with pytest.raises(TypeError, match="top_q"):
        step(ours, logits, masked | {"top_q": 0.5})
    step(ours, logits.requires_grad_(), masked)[4].sum().backward()
    assert logits.grad.any()


def test_refuses_lowns_options_and_a_scheduler_that_it_does_not_know(pipeline):
    class Another(diffusers.BlockRefinementScheduler):
        @staticmethod
        def _top_k_filtering(logits, top_k):
            return logits

    with pytest.raises(ValueError, match="options of LOWN"):
        lown.apply(pipeline, policy="baseline")
    with pytest.raises(ValueError, match="does not know this Another's _top_k_filtering"):
        lown.apply(Another())
    pipeline.scheduler = diffusers.DDIMScheduler()
    with pytest.raises(ValueError, match="does not know DDIMScheduler"):
        lown.apply(pipeline)
