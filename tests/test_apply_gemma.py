"""`lown.apply` on transformers' own DiffusionGemma, with tiny random weights."""

import copy
import inspect

import pytest
import torch

import lown
from lown_kernels import predict
from support.sampling import assert_follows

host = pytest.importorskip("transformers.models.diffusion_gemma.generation_diffusion_gemma")
transformers = pytest.importorskip("transformers")

VOCAB, CANVAS = 61, 12
PROMPTS = torch.tensor([[2, 9, 17, 5], [2, 40, 8, 33], [2, 7, 7, 21]])
SHORT = {"max_new_tokens": 2 * CANVAS, "max_denoising_steps": 6}


@pytest.fixture(scope="module")
def original():
    layers = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 8}
    layers |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    experts = {"num_experts": 2, "top_k_experts": 1, "moe_intermediate_size": 8}
    text = {"vocab_size": VOCAB, "num_hidden_layers": 1, "layer_types": ["full_attention"]}
    config = transformers.DiffusionGemmaConfig(
        text_config=layers | experts | text | {"global_head_dim": 8},
        vision_config=layers | {"model_type": "gemma4_vision", "num_hidden_layers": 1},
        canvas_length=CANVAS,
    )
    torch.manual_seed(0)
    model = transformers.DiffusionGemmaForBlockDiffusion(config).eval()
    torch.nn.init.normal_(model.lm_head.weight, std=0.8)  # so that some positions are sure
    return model


@pytest.fixture
def model(original):
    return copy.deepcopy(original)


@pytest.fixture
def our_noise(monkeypatch):
    """The host samples with our noise, so that both draw the same numbers from one seed."""

    def multinomial(probs, num_samples):
        return predict(probs.log(), temperature=1.0)[0][:, None]

    monkeypatch.setattr(torch, "multinomial", multinomial)


def generate(model, prompts=PROMPTS, processors=(), **options):
    """Return the output, and the canvas and the self-conditioning that each step was given."""
    steps = []

    def record(module, args, kwargs):
        steps.append((kwargs["decoder_input_ids"].clone(), kwargs["self_conditioning_logits"]))

    with model.model.decoder.register_forward_pre_hook(record, with_kwargs=True):
        torch.manual_seed(1)
        output = model.generate(
            prompts.to(model.device),
            logits_processor=transformers.LogitsProcessorList(processors),
            **SHORT | options,
        )
    return output.sequences, output.tokens_per_forward, steps


def assert_same_run(model, backend=None, **options):
    expected = generate(model, **options)
    torch.testing.assert_close(generate(lown.apply(model, backend=backend), **options), expected)
    return expected


def ban_low_ids(input_ids, scores):
    return scores.masked_fill(torch.arange(VOCAB) < 20, -torch.inf)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"sampler_config": host.EntropyBoundSamplerConfig(2.0), "t_min": 0.9, "t_max": 1.7},
        {"sampler_config": host.EntropyBoundSamplerConfig(float("inf"))},
        {"t_min": None, "confidence_threshold": None},
        {"processors": [ban_low_ids]},
        {"cache_implementation": "static", "disable_compile": True},
        {"backend": "reference"},
    ],
    ids=lambda options: "+".join(options),
)
def test_every_step_equals_the_hosts_given_the_same_noise(model, our_noise, options):
    assert_same_run(model, **options)


def test_sequences_end_at_the_hosts_steps_and_then_stay(model, our_noise):
    class SureFromSomeStep(transformers.LogitsProcessor):
        def __call__(self, input_ids, scores, cur_step):
            is_sure = cur_step <= torch.tensor([6, 4, 0])
            has_ended = cur_step <= torch.tensor([3, 1, 0])
            is_best = torch.arange(VOCAB) == 30 + has_ended[:, None]
            return scores + 99 * (is_sure[:, None] & is_best)[:, None]

    for stability in (0, 2):
        options = {"processors": [SureFromSomeStep()], "stability_threshold": stability}
        _, tokens_per_forward, _ = assert_same_run(copy.deepcopy(model), **options)
        assert (2 * CANVAS / tokens_per_forward).tolist() == pytest.approx(
            [2 * (1 + stability), 2 * (3 + stability), 2 * 6]
        )


def test_a_bfloat16_model_is_conditioned_in_its_own_dtype(model, our_noise):
    assert_same_run(model.bfloat16(), max_denoising_steps=2, max_new_tokens=CANVAS)


def test_greedy_results_equal_the_hosts(model):
    """The host has no greedy mode, so its temperature is all but 0, and it keeps every token."""
    assert_same_run(model, t_min=2.0**-15, t_max=2.0**-14, max_new_tokens=CANVAS)


def test_samples_follow_the_tempered_softmax(model):
    logits = torch.full((VOCAB,), -torch.inf)
    logits[3:9] = torch.tensor([0.0, 0.3, -0.5, 1.0, -1.0, 0.6])
    _, _, steps = generate(
        lown.apply(model),
        PROMPTS.repeat(100, 1),
        [lambda input_ids, scores: logits.expand_as(scores)],
        sampler_config=host.EntropyBoundSamplerConfig(1e9),
        max_new_tokens=CANVAS,
        max_denoising_steps=2,
        t_max=0.6,
    )
    assert_follows(steps[1][0], (logits / 0.6).softmax(0))


def test_only_this_model_changes_and_only_until_it_is_undone(model, original, monkeypatch):
    before = dict(vars(model))
    signature = inspect.signature(model.generate)
    assert lown.apply(lown.apply(model)) is model
    assert inspect.signature(model.generate) == signature

    monkeypatch.setattr(torch, "multinomial", lambda *_, **__: pytest.fail("the host's step"))
    generate(model)
    with pytest.raises(pytest.fail.Exception):
        generate(original)
    del model.generate
    assert vars(model) == before
    with pytest.raises(pytest.fail.Exception):
        generate(model)


def test_another_sampler_is_left_to_the_host(model):
    class KeepsNothing(host.EntropyBoundSampler):
        def renoise_canvas(self, accepted_canvas, cur_step):
            return accepted_canvas * 0

    model._prepare_sampler = lambda config: KeepsNothing(config.sampler_config, CANVAS, VOCAB, 6)
    assert_same_run(model)


def test_logits_that_are_not_numbers_raise_as_they_do_in_the_host(model):
    processors = [lambda input_ids, scores: scores * torch.nan]
    with pytest.raises(RuntimeError):
        generate(model, processors=processors)
    with pytest.raises(RuntimeError, match="logits hold NaN"):
        generate(lown.apply(model), processors=processors)


def test_refuses_lowns_options_and_methods_that_it_does_not_know(model, monkeypatch):
    for options in ({"policy": "lown"}, {"accept": "all"}):
        with pytest.raises(ValueError, match="options of LOWN"):
            lown.apply(model, **options)
    with pytest.raises(ValueError, match="did you mean 'triton'"):
        lown.apply(model, backend="tritn")
    monkeypatch.setattr(host.EntropyBoundSampler, "accept_canvas", lambda *arguments: None)
    with pytest.raises(ValueError, match=r"does not know .*accept_canvas.* transformers 5\."):
        lown.apply(model)
    model._denoising_step = print
    with pytest.raises(ValueError, match="replaced _denoising_step"):
        lown.apply(model)
    assert "generate" not in vars(model)


@pytest.mark.gpu
def test_every_step_equals_the_hosts_on_a_gpu(model, our_noise):
    assert_same_run(model.cuda(), max_new_tokens=CANVAS, max_denoising_steps=3)
