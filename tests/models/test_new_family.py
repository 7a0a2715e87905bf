"""The engine on a family that it has never heard of."""

import pytest
import torch
from torch.nn.functional import linear, rms_norm, silu

import lown
from lown.engine.planning import make_plan
from lown.models.loading import FAMILIES
from support import toy_family as toy
from support.helpers import answer, encoded, scene, steps_of
from support.requests import toy_requests


@pytest.fixture
def weights(tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, "toy", toy.TOY)
    return toy.write_checkpoint(tmp_path)


@pytest.fixture
def model(tmp_path, weights):
    return lown.load(tmp_path, "cpu")


def literal_logits(weights, hidden, positions, closed_prefix):
    """The toy's forward in float64, on every row, with the shift that Dream's code applies."""
    w = {name: tensor.double() for name, tensor in weights.items()}
    head_dim = toy.WIDTH // toy.HEADS
    angles = positions[:, None, None] * 100.0 ** -(torch.arange(0, head_dim, 2) / head_dim)
    blocked = torch.zeros(len(hidden), len(hidden), dtype=torch.bool)
    blocked[:closed_prefix, closed_prefix:] = True

    def norm(name):
        return rms_norm(hidden, (toy.WIDTH,), w[f"{name}.weight"], 1e-5)

    def project(x, name):
        return linear(x, w[f"{name}.weight"], w.get(f"{name}.bias"))

    def rotate(heads):
        turned = torch.complex(*heads.chunk(2, -1)) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag], -1)

    for floor in (f"floor{index}" for index in range(toy.LAYERS)):
        x = norm(f"{floor}.norm1")
        q, k, v = (project(x, f"{floor}.{name}").unflatten(1, (-1, head_dim)) for name in "qkv")
        k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
        scores = torch.einsum("qhd,khd->hqk", rotate(q), rotate(k)) / head_dim**0.5
        attended = torch.einsum("hqk,khd->qhd", scores.masked_fill(blocked, -1e9).softmax(-1), v)
        hidden = hidden + project(attended.flatten(1), f"{floor}.o")
        x = norm(f"{floor}.norm2")
        gated = silu(project(x, f"{floor}.gate")) * project(x, f"{floor}.up")
        hidden = hidden + project(gated, f"{floor}.down")
    logits = project(norm("last_norm"), "guess")
    return torch.cat([logits[:1], logits[:-1]])


@pytest.mark.parametrize("prefix_lm", [False, True])
@pytest.mark.parametrize("policy", ["lown", "baseline"])
@pytest.mark.parametrize(
    ("prompt", "before", "after"),
    [("w7 w8", [1], [7, 8, 3, 2]), ([9, -200], [9], []), ([-200], [], [])],
    ids=["chat", "image last", "image alone"],
)
def test_it_decodes_as_its_literal_forward(
    model, weights, prompt, before, after, policy, prefix_lm
):
    request = lown.Request(prompt, [scene(0)], policy=policy, prefix_lm=prefix_lm, block_length=4)
    visual = encoded(model.parts, make_plan(model.parts, request).visuals[0]).double()
    words = weights["words.weight"].double()

    def forward(response, with_image):
        hidden = torch.cat([words[before], visual, words[after], words[response]])
        rows = torch.arange(len(hidden))
        if not with_image:
            rows = rows[(rows < len(before)) | (rows >= len(before) + len(visual))]
        closed = len(rows) - len(response) if prefix_lm else 0
        return literal_logits(weights, hidden[rows], rows, closed)[-len(response) :]

    options = {"gen_length": 12, "block_length": 4, "policy": policy, "device": "cpu"}
    expected = lown.decode(forward, mask_id=0, banned=[1, 2], stop=[[3]], max_tokens=48, **options)
    result = answer(model, request)
    assert model.family == "toy" and steps_of(result) == steps_of(expected)
    assert result.text == " ".join(f"w{token}" for token in expected.tokens)


def test_cached_and_batched_it_gives_its_solo_tokens(model):
    results = model.generate_batch(toy_requests())
    assert [*map(steps_of, results)] == [steps_of(answer(model, r)) for r in toy_requests()]
    assert all(any(step.cached for step in result.trace) for result in results)


def test_refreshed_at_every_step_it_gives_the_uncached_tokens(model):
    refreshed = model.generate_batch(toy_requests(refresh_interval=1))
    uncached = model.generate_batch(toy_requests(cache=None))
    assert [*map(steps_of, refreshed)] == [*map(steps_of, uncached)]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"prune": "zoo:0.5", "images": [scene(0)]}, "needs a projector"), ({"video": []}, "video")],
)
def test_what_it_cannot_do_is_refused_by_name(model, options, message):
    with pytest.raises(ValueError, match=message):
        model.generate("w7", **options)
