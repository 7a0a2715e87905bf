"""MMaDA, beyond its conformance cases."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from lown.vision import magvit
from support import cases
from support.byte_tokenizer import write_byte_tokenizer
from support.checkpoints import load_tiny
from support.helpers import answer, scene, sequence_of, steps_of

CASE = cases.named("mmada", "wide")


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder("mmada"), tmp_path / "model")


@pytest.mark.parametrize(
    "telltale", [{"model_type": "mmada"}, {"architectures": ["MMadaModelLM"]}, {"codebook_size": 8}]
)
def test_any_one_key_tells_it_from_lavida(folder, telltale):
    path = folder / "config.json"
    plain = {"model_type": "llada", "architectures": ["LLaDAModelLM"], "codebook_size": None}
    path.write_text(json.dumps(json.loads(path.read_text()) | plain | telltale))
    assert load_tiny(folder).family == "mmada"


def test_the_codes_are_float32s_beside_a_16_bit_model_and_under_autocast(tiny_folder):
    loaded = load_tiny(tiny_folder("mmada"), dtype="bfloat16").parts
    with torch.autocast("cpu"):
        embeddings = sequence_of(loaded, cases.request("mmada", CASE)).prompt.visual_embeddings
    rows = loaded.transformer.embedding.weight[CASE["expected"]["probes"]["image_ids"]]
    assert embeddings.dtype == torch.bfloat16 and torch.equal(embeddings, rows)


def test_a_batch_with_caches_thresholds_and_pruning_gives_the_solo_tokens(tiny):
    model = tiny("mmada")
    mixes = [
        {"cache": "prefix", "parallel": "threshold:0.5"},
        {"cache": "dual", "accept": "threshold:0.5", "prune": "redvtp:0.25"},
    ]
    requests = [cases.request("mmada", CASE, block_length=4, **mix) for mix in mixes]
    results = model.generate_batch(requests)
    assert [*map(steps_of, results)] == [steps_of(answer(model, r)) for r in requests]
    assert [result.cost.kept_visual_tokens for result in results] == [1024, 256]
    assert all(any(step.cached for step in result.trace) for result in results)


def test_a_text_prompt_and_its_answer(folder):
    model = load_tiny(write_byte_tokenizer(folder, 126349, words=[300, 301, 302]))
    draft = [300, 130000, 301, 126081, 302]
    result = model.generate("What?", [scene(0)], gen_length=6, draft=draft)
    assert (result.text, result.finish_reason) == (" w300 w301", "stop")
    assert result.tokens[:5] == draft and result.cost.visual_tokens == 1024
    assert model.parts.transformer.config.vocab_size == 134656


def test_a_long_strip_is_cropped_without_being_enlarged_whole(monkeypatch):
    strip = Image.fromarray(np.random.RandomState(0).randint(0, 256, (4, 300, 3), np.uint8))
    cropped = np.asarray(magvit.crop(strip), int)
    assert magvit.crop(strip.resize((100_000, 1))).size == (512, 512)
    monkeypatch.setattr(magvit, "_LONGEST_RESIZED_STRIP", 10**6)
    assert np.abs(cropped - np.asarray(magvit.crop(strip))).max() <= 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"video": [scene(0)], "images": None}, "video"),
        ({"images": [scene(0), scene(1)]}, "one image a request, not 2"),
        ({"image_mode": "anyres"}, "image_mode 'anyres' does not apply.*crop or squash"),
        ({"min_pixels": 3136}, "min_pixels and max_pixels do not apply"),
        ({"prune": "zoo:0.5"}, "'zoo' needs a projector"),
    ],
)
def test_what_cannot_apply_is_refused_by_name(tiny, changes, message):
    with pytest.raises(ValueError, match=message):
        answer(tiny("mmada"), cases.request("mmada", CASE, **changes))


def test_other_families_refuse_its_modes(demo):
    with pytest.raises(ValueError, match="image_mode 'crop' does not apply"):
        demo.generate("What?", [scene(0)], image_mode="crop")


def fourteen_bits(tensors):
    return tensors | {
        "encoder.conv_out.weight": torch.zeros(14, 96, 3, 3),
        "encoder.conv_out.bias": torch.zeros(14),
        "encoder.quant_conv.weight": torch.zeros(14, 14, 1, 1),
        "encoder.quant_conv.bias": torch.zeros(14),
    }


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _: {"other.weight": torch.zeros(2)}, "image_tokenizer is no MAGVIT-v2"),
        (
            lambda t: {n: w for n, w in t.items() if "quant_conv" not in n},
            "quant_conv.weight is missing",
        ),
        (lambda t: t | {"encoder.down.0.attn.0.q.weight": torch.zeros(2)}, "no place for tensor"),
        (lambda t: t | {"encoder.conv_in.weight": torch.zeros(8, 3, 3, 3)}, "multiple of 32"),
        (fourteen_bits, "16384 codes.*134656 embeddings"),
    ],
)
def test_a_wrong_image_tokenizer_is_refused(folder, change, message):
    path = folder / "image_tokenizer" / "pytorch_model.safetensors"
    tensors = change({name: tensor.clone() for name, tensor in load_file(path).items()})
    path.unlink()
    save_file(tensors, path.with_name("model.safetensors"))
    with pytest.raises(ValueError, match=message):
        load_tiny(folder)
