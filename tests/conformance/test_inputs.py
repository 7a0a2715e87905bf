"""Geometry, pixels, embeddings, first forwards and prompts against each family's own code."""

import numpy as np
import PIL
import pytest
import torch
from PIL import Image
from pytest import approx

from lown.engine.planning import make_plan
from lown.models.llada import CHAT
from lown.text.chat import PLACEHOLDER, make_turns
from lown.vision.pixels import normalise
from lown.vision.qwen2_vl import Preprocessing
from lown.vision.sampling import FrameSampling, time_instruction
from support import cases
from support.byte_tokenizer import load_byte_tokenizer
from support.checkpoints import read
from support.helpers import embedded_prompt, encoded, forwards_of, predict_view, sequence_of

same_pillow = pytest.mark.skipif(
    int(PIL.__version__.split(".")[0]) < 13,
    reason="the pixels were recorded with Pillow 13, which rounds some tall images differently",
)


def test_llada_v_geometry(tiny):
    tiling = tiny("llada-v").parts.vision.tiling
    for row in read("llada-v", "preprocessing"):
        layout = tiling.anyres_layout(row["width"], row["height"])
        assert layout.grid == (row["grid_rows"], row["grid_columns"]), row
        assert layout.size == (row["feature_rows"], row["feature_columns"]), row
        assert (layout.tiles, layout.tokens) == (row["tiles"], row["visual_tokens"]), row
    assert tiling.anyres_layout(586, 640).tokens == 3483  # the authors' example


def test_lavida_geometry(tiny):
    model = tiny("lavida")
    for row in read("lavida", "preprocessing"):
        image = Image.new("RGB", (row["width"], row["height"]))
        plan = make_plan(
            model.parts, cases.request("lavida", cases.named("lavida", "plain"), images=[image])
        )
        assert list(plan.visuals[0].layout.grid[::-1]) == row["tiles_across_down"], row
        assert plan.visual_tokens == row["visual_tokens"], row


def test_vidlada_frame_sampling():
    for row in read("vidlada", "frame_sampling"):
        sampling = FrameSampling(
            row["max_frames"], None if row["force_sample"] else row["target_fps"]
        )
        indices, times = sampling.choose(row["total_frames"], row["avg_fps"])
        expected = row["expected"]
        assert indices == expected["indices"]
        assert time_instruction(row["total_frames"] / row["avg_fps"], times) == (
            f"The video lasts for {expected['duration']} seconds, and {len(indices)} frames are "
            f"uniformly sampled from it. These frames are located at {expected['times']}. Please "
            "answer the following questions related to this video.\n"
        )


@pytest.mark.parametrize("row", read("llada-v", "prompts"))
def test_prompt_ids(tmp_path, row):
    tokenizer = load_byte_tokenizer(tmp_path)
    images = row["turns"][0].count("<image>")
    turns = [row["turns"][0].partition("\n")[2] if images else row["turns"][0], *row["turns"][1:]]
    messages = [
        {"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)
    ]
    # Upstream splits its string at <image>, tokenises each piece alone, and drops the first token
    # of every piece but the first.
    expected, *pieces = map(tokenizer.encode_with_controls, row["prompt"].split("<image>"))
    for piece in pieces:
        expected += [PLACEHOLDER, *piece[1:]]
    assert tokenizer.encode_chat(make_turns(messages, images, CHAT)) == expected


@pytest.mark.parametrize(("family", "case"), cases.params("llada-v"))
@same_pillow
def test_llada_v_visual_tokens(tiny, family, case):
    loaded = tiny(family).parts
    plan = make_plan(loaded, cases.request(family, case))
    for visual, expected in zip(plan.visuals, case["expected"]["visuals"], strict=True):
        pixels = normalise(visual.read_tiles(), loaded.device).double().flatten(1)
        assert pixels.mean(1).tolist() == approx(expected["pixel_mean"], abs=1e-5)
        assert pixels.std(1, correction=0).tolist() == approx(expected["pixel_std"], abs=1e-5)
        embeddings = encoded(loaded, visual)
        assert len(embeddings) == expected["visual_tokens"]
        assert embeddings.mean().item() == approx(expected["embedding_mean"], abs=1e-4)
        for row, values in expected["embedding_rows"].items():
            assert embeddings[int(row), :4].tolist() == approx(values, abs=1e-4)


@pytest.mark.parametrize(("family", "case"), cases.params("lavida", "vidlada"))
@same_pillow
def test_probes(tiny, family, case):
    loaded, expected = tiny(family).parts, case["expected"]
    probes, plan = expected["probes"], make_plan(loaded, cases.request(family, case))
    pixels = normalise(
        [tile for visual in plan.visuals for tile in visual.read_tiles()], loaded.device
    )
    flat = pixels.double().flatten(1)
    assert flat.mean(1).tolist() == approx(probes["pixel_mean"], abs=1e-5)
    assert flat.square().mean(1).sqrt().tolist() == approx(probes["pixel_rms"], abs=1e-5)
    features = loaded.vision.tower(pixels)[:, 400]
    torch.testing.assert_close(features[:, :4], torch.tensor(probes["tower"]), atol=1e-4, rtol=0)
    projected = loaded.vision.project(features)[:, :4]
    torch.testing.assert_close(projected, torch.tensor(probes["projector"]), atol=1e-6, rtol=0)
    sequence = sequence_of(loaded, cases.request(family, case))
    prompt = embedded_prompt(sequence)
    assert_prompt_lengths(sequence, expected)
    for row, values in probes["prompt_rows"].items():
        assert prompt[int(row), :4].tolist() == approx(values, abs=1e-6)


def assert_prompt_lengths(sequence, expected):
    assert sequence.prompt.length == expected["full_prompt_length"]
    # With no image there is one view, and a case may leave the other's length out.
    text_length = expected["text_only_prompt_length"] or expected["full_prompt_length"]
    assert len(sequence.prompt.text_ids) == text_length


@pytest.mark.parametrize(
    ("size", "by_the_file", "by_the_evaluation"),
    [
        ((1, 1), (56, 56), (448, 448)),
        ((154, 126), (168, 112), (504, 420)),
        ((300, 17), (504, 28), (1904, 112)),
        ((640, 480), (644, 476), (644, 476)),
        ((1024, 1024), (1036, 1036), (1036, 1036)),
        ((4000, 3000), (2044, 1540), (4004, 2996)),
        ((10000, 10), (28000, 28), (28000, 28)),
    ],
)
def test_dream_vl_geometry(size, by_the_file, by_the_evaluation):
    for limits, expected in (((None, None), by_the_file), ((200704, 12845056), by_the_evaluation)):
        grid = Preprocessing().with_limits(*limits).grid(size, 28)
        assert (28 * grid.columns, 28 * grid.rows) == expected


@pytest.mark.parametrize(("family", "case"), cases.params("dream-vl"))
@same_pillow
def test_dream_vl_probes(tiny, family, case):
    loaded, expected = tiny(family).parts, case["expected"]
    probes, vision = expected["probes"], loaded.vision
    sequence = sequence_of(loaded, cases.request(family, case))
    grids = [[visual.layout.rows, visual.layout.columns] for visual in sequence.plan.visuals]
    assert grids == expected["grids"]
    for index, visual in enumerate(sequence.plan.visuals):
        (image,) = visual.read_tiles()
        pixels = vision.normalise(image)
        rms = pixels.double().square().mean().sqrt()
        assert pixels.double().mean().item() == approx(probes["pixel_mean"][index], abs=2e-5)
        assert rms.item() == approx(probes["pixel_rms"][index], abs=2e-5)
        patch = vision.patches(pixels)[6, [0, 15, 196, 500, 1175]]
        assert patch.tolist() == approx(probes["patch"][index], abs=2e-5)
        features = vision.tower(pixels)
        middle = features[len(features) // 2]
        assert middle[:4].tolist() == approx(probes["tower"][index], abs=1e-4)
        assert vision.project(middle)[:4].tolist() == approx(probes["projector"][index], abs=1e-6)
    assert_prompt_lengths(sequence, expected)
    prompt = embedded_prompt(sequence)
    for row, values in probes["prompt_rows"].items():
        assert prompt[int(row), :4].tolist() == approx(values, abs=1e-6)
    for view in ("full", "text"):
        forward = sequence.plan_forward(view, sequence.state.response, sequence.state.candidates)
        assert forward.positions[forward.prompt_length] == expected["response_position"]


@pytest.mark.parametrize(("family", "case"), cases.params("mmada"))
@same_pillow
def test_mmada_probes(tiny, family, case):
    loaded, expected = tiny(family).parts, case["expected"]
    probes, sequence = expected["probes"], sequence_of(loaded, cases.request(family, case))
    assert_prompt_lengths(sequence, expected)
    for visual in sequence.plan.visuals:
        (image,) = visual.read_tiles()
        pixels = normalise([image], loaded.device).double()
        assert pixels.mean().item() == approx(probes["pixel_mean"], abs=1e-5)
        assert pixels.square().mean().sqrt().item() == approx(probes["pixel_rms"], abs=1e-5)
        latent = loaded.vision.latent(image)
        for cell, values in probes["latent"].items():
            assert latent[int(cell)].tolist() == approx(values, abs=1e-4)
        assert loaded.vision.token_ids(latent).tolist() == probes["image_ids"]
        rows = loaded.transformer.embedding.weight[probes["image_ids"]]
        assert torch.equal(sequence.prompt.visual_embeddings, rows)


@pytest.mark.parametrize(("family", "case"), cases.params(*cases.FAMILIES))
def test_first_forward(tiny, family, case):
    loaded = tiny(family).parts
    whole = cases.request(family, case, block_length=None)
    for view, key in (("full", "full"), ("text", "text_only")):
        if (expected := case["expected"]["first_forward"].get(key)) is None:
            continue
        forwards, hidden = forwards_of(loaded, whole), []
        with loaded.transformer.register_forward_hook(
            lambda *call, into=hidden: into.append(call[-1])
        ):
            tokens, scores = predict_view(forwards, view)
        assert tokens.tolist() == expected.get("tokens", expected.get("predictions"))
        # The engine ranks by the logarithm of a probability or a margin.
        ranked = scores if whole.confidence == "entropy" else np.exp(scores)
        assert ranked.tolist() == approx(expected.get("scores", expected["confidences"]), abs=1e-3)
        if "probes" in case["expected"]:
            assert forwards.sequence.state.candidates.tolist() == expected["positions"]
            assert hidden[0][0, :4].tolist() == approx(
                case["expected"]["probes"]["final_hidden"][key], abs=1e-3
            )
