"""Each pruner against a slow, literal version of its description."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import cosine_similarity

import lown
from lown.engine.prompt import EncodedPrompt
from lown.layers.fused import LayerKernels
from lown.vision.pruning import sensitive_and_diverse, zoo_directions
from lown.vision.siglip import normalise
from support import cases
from support.helpers import answer, embedded_prompt, sequence_of, steps_of

CASES = [("llada-v", "two_images_anyres"), ("lavida", "infill"), ("vidlada", "draft_suffix")]


def literal_picks(tokens, sensitivity, keep):
    spread = sensitivity.max() - sensitivity.min()
    weight = (
        (sensitivity - sensitivity.min()) / spread if spread > 0 else torch.ones_like(sensitivity)
    )
    picks = [int(weight.argmax())]
    while len(picks) < keep:
        merit = weight * (
            1 - cosine_similarity(tokens[:, None], tokens[picks][None], dim=-1, eps=1e-30)
        ).amin(1)
        merit[picks] = -1
        picks.append(int(merit.argmax()))
    return picks


@pytest.mark.parametrize(("family", "name"), CASES)
def test_zoo(tiny, tiny_folder, family, name):
    parts = tiny(family).parts
    request = cases.request(family, cases.named(family, name), prune="zoo:0.03")
    unpruned, pruned = sequence_of(parts, replace(request, prune=None)), sequence_of(parts, request)
    plan, whole = pruned.plan, embedded_prompt(unpruned)
    vision, scores = lown.load(tiny_folder(family), "cpu").parts.vision.double(), []
    for visual in plan.visuals:
        x = vision.tower(normalise(visual.read_tiles(), parts.device))
        moves = [
            (vision.project(x + 0.01 * u) - vision.project(x - 0.01 * u)).norm(dim=-1) / 0.02
            for u in zoo_directions(x.shape[-1]).double()
        ]
        per_patch = visual.layout.pool(torch.stack(moves).mean(0)[..., None])
        scores.append(visual.layout.arrange(per_patch, torch.tensor([math.nan]).double())[:, 0])
    is_patch = ~torch.cat(scores).isnan()
    patches = torch.from_numpy(unpruned.prompt.visual_positions)[is_patch]
    picks = literal_picks(
        whole[patches].double(),
        torch.cat(scores)[is_patch],
        math.floor(0.03 * len(patches)),
    )
    kept = sorted({*range(len(whole))} - {*patches.tolist()} | {*patches[picks].tolist()})

    assert torch.equal(embedded_prompt(pruned), whole[kept])
    text_rows = unpruned.prompt.text_positions.tolist()
    assert pruned.prompt.text_positions.tolist() == [kept.index(row) for row in text_rows]


def test_zoo_with_equal_scores_and_equal_tokens():
    tokens = torch.eye(3).repeat(2, 1)
    assert (
        sensitive_and_diverse(tokens, torch.ones(6), 6).tolist()
        == literal_picks(tokens, torch.ones(6), 6)
        == [*range(6)]
    )


@pytest.mark.parametrize(("family", "name"), CASES)
@pytest.mark.parametrize("cache", [None, "prefix"])
def test_redvtp(tiny, monkeypatch, family, name, cache):
    model, maps, forwards = tiny(family), [], []
    request = cases.request(family, cases.named(family, name), prune="redvtp:0.25", cache=cache)
    unpruned = sequence_of(model.parts, request)
    whole = embedded_prompt(unpruned)
    text_rows = unpruned.prompt.text_positions.tolist()
    visual_rows = torch.from_numpy(unpruned.prompt.visual_positions)
    rotate = model.parts.transformer.kernels.rotate_and_store

    def with_whole_map(*arguments):
        q, k, v = rotate(*arguments)
        if len(forwards) == 2:  # TEXT-ONLY comes first
            maps.append(
                (torch.einsum("qhd,khd->hqk", q.double(), k.double()) / q.shape[-1] ** 0.5)
                .softmax(-1)
                .mean(0)
            )
        return q, k, v

    kernels = LayerKernels(rotate_and_store=with_whole_map)
    monkeypatch.setattr(model.parts.transformer, "kernels", kernels)
    with model.parts.transformer.register_forward_pre_hook(lambda _, args: forwards.append(args)):
        result = answer(model, request)

    draft = request.draft or []
    masked = [
        p
        for p in range(request.gen_length)
        if draft[p : p + 1] in ([], [model.mask_id]) and p not in result.trace[0].positions
    ]
    attention = torch.stack(maps).mean(0)[[len(whole) + p for p in masked]].mean(0)
    best = visual_rows[attention[visual_rows].topk(len(visual_rows) // 4).indices]
    kept = sorted([*text_rows, *best.tolist()])
    assert result.cost.kept_visual_tokens == len(best)

    text_positions = forwards[2][1].positions[: len(text_rows) + 1].tolist()
    assert text_positions == [*(kept.index(row) for row in text_rows), len(kept)]
    hidden, batch, *_ = next(args for args in forwards[2:] if len(args[0]) > len(kept))
    assert torch.equal(hidden[: len(kept)], whole[kept])
    assert batch.positions.tolist() == [*range(len(hidden))]


@pytest.mark.parametrize(("family", "name"), CASES)
def test_a_ratio_of_one_prunes_nothing_and_batches_change_nothing(tiny, family, name):
    model, case = tiny(family), cases.named(family, name)
    specs = ["zoo:1", "redvtp:1", "zoo:0.1", "redvtp:0.5", "redvtp:0.00001"]
    requests = [
        cases.request(family, case, prune=spec, cache=cache)
        for spec, cache in zip(specs, [None, None, "dual", "prefix", None], strict=True)
    ]
    results = model.generate_batch(requests)
    assert results[0].tokens == results[1].tokens == case["expected"]["lown"]["tokens"]
    assert [*map(steps_of, results[2:])] == [
        steps_of(answer(model, request)) for request in requests[2:]
    ]
    assert results[4].cost.kept_visual_tokens == 1


def test_text_between_two_images_is_renumbered():
    prompt = EncodedPrompt.interleave(np.arange(4), np.array([0, 3, 3, 5]), torch.eye(5))
    pruned = prompt.keep_visual(torch.tensor([4, 0, 2]))
    assert pruned.text_positions.tolist() == [0, 3, 4, 6]
    assert pruned.visual_positions.tolist() == [1, 2, 5]
    assert torch.equal(pruned.visual_embeddings, torch.eye(5)[[0, 2, 4]])
