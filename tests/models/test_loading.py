import json
import shutil
from dataclasses import replace

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import lown
from lown.models.loading import FAMILIES
from lown.vision.siglip import TOWER
from support import cases
from support.byte_tokenizer import write_byte_tokenizer
from support.editing import rewrite
from support.first_demo import FIRST_DEMO
from support.helpers import answer, demo_request, embedded_prompt, scene, sequence_of

INDEX = "model.safetensors.index.json"
UP = "model.layers.1.mlp.up_proj.weight"


def same_answer(folder, demo):
    assert (
        answer(lown.load(folder, "cpu"), demo_request()).text == answer(demo, demo_request()).text
    )


def test_shards_and_a_config_that_names_remote_code(demo, demo_copy):
    (demo_copy / "evil.py").write_text("raise SystemExit('remote code ran')")
    rewrite(
        demo_copy,
        {"auto_map": {"AutoConfig": "evil.Config", "AutoTokenizer": "evil.Tokenizer"}},
        shards=3,
    )
    same_answer(demo_copy, demo)


def test_a_fine_tune_with_added_tokens(demo, demo_copy):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(demo_copy / "tokenizer.json"))
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save(str(demo_copy / "tokenizer.json"))
    stored = load_file(demo_copy / "model.safetensors")
    grown = {
        n: torch.nn.functional.pad(stored[n], (0, 0, 0, 2))
        for n in ("lm_head.weight", "model.embed_tokens.weight")
    }
    same_answer(rewrite(demo_copy, tensors=grown), demo)
    model = lown.load(demo_copy, "cpu")
    result = model.generate("<think>", gen_length=2, suffix="</think>")
    assert result.tokens[-1] == tokenizer.get_vocab_size() - 1 and result.text.endswith("</think>")


def test_llada_v_cuts_padding_rows_from_its_head(demo, demo_copy):
    head = load_file(demo_copy / "model.safetensors")["lm_head.weight"]
    same_answer(rewrite(demo_copy, tensors={"lm_head.weight": torch.cat([head, 2 * head])}), demo)


def test_families_are_told_apart_and_can_be_overridden(demo_copy, tiny_folder):
    assert lown.load(demo_copy, "cpu", family="vidlada").family == "vidlada"
    assert lown.load(demo_copy.rename(demo_copy.with_name("VidLaDA-8B")), "cpu").family == "vidlada"
    with pytest.raises(ValueError, match=r"config\.json: num_hidden_layers"):
        lown.load(tiny_folder("lavida"), family="llada-v")


def test_lavida_options_and_text(tiny, tiny_folder, tmp_path):
    folder = write_byte_tokenizer(
        shutil.copytree(tiny_folder("lavida"), tmp_path / "lavida"), 126349, words=range(1000, 1004)
    )
    config = json.loads((folder / "config.json").read_text())
    config["image_grid_pinpoints"] = str([tuple(pair) for pair in config["image_grid_pinpoints"]])
    (folder / "config.json").write_text(json.dumps(config))
    model, case = lown.load(folder, "cpu"), cases.named("lavida", "plain")
    assert model.parts.vision.tiling == tiny("lavida").parts.vision.tiling

    draft = [1000, 126085, 126086, 1001, 126348, 1002, 126081]
    result = model.generate("Hello", gen_length=7, draft=draft, suffix=[1003])
    assert (result.tokens, result.text) == ([*draft, 1003], " w1000 w1001 w1003")
    with pytest.raises(ValueError, match="not trained on video"):
        model.generate("Hello", video="clip.mp4")
    one_step = cases.request("lavida", case, gen_length=1, block_length=1, steps=1)
    assert (
        answer(lown.load(folder, "cpu", pool_images=False), one_step).cost.visual_tokens > 3 * 544
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tensors": {UP: None}}, f"{UP} is missing"),
        (
            {"tensors": {UP: torch.zeros(3, 64)}},
            rf"model.safetensors: tensor {UP} has shape \[3, 64\]",
        ),
        ({"tensors": {UP: torch.zeros(128, 64, dtype=torch.int8)}}, "unquantised"),
        (
            {"tensors": {TOWER + "encoder.layers.1.mlp.fc2.bias": torch.zeros(5)}},
            "fc2.bias has shape.*config.json",
        ),
        ({"tensors": {"model.extra.weight": torch.zeros(1)}}, "no place for tensor model.extra"),
        ({"config": {"num_hidden_layers": 3}}, "no place for tensor model.layers.3"),
        ({"config": {"num_hidden_layers": 10**9}}, "is missing"),
        ({"config": {"num_attention_heads": 7}}, "do not fit"),
        ({"config": {"rope_scaling": {"factor": 2}}}, "rope_scaling"),
        ({"config": {"vision_config": None}}, "vision_config must give"),
        ({"config": {"image_grid_pinpoints": [[100, 128]]}}, "image_grid_pinpoints"),
        ({"config": {"model_type": "llava_qwen"}}, "unknown model family"),
        (
            {
                "tensors": {
                    "model.embed_tokens.weight": torch.zeros(152064, 1),
                    "model.layers.0.self_attn.q_proj.bias": torch.zeros(1),
                }
            },
            "LaViDa-Dream is not supported",
        ),
    ],
)
def test_wrong_contents_are_named(demo_copy, changes, message):
    with pytest.raises(ValueError, match=message) as caught:
        lown.load(rewrite(demo_copy, **changes), "cpu")
    assert str(demo_copy) in str(caught.value)


@pytest.mark.parametrize(
    "name",
    [
        "config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        INDEX,
        "model-00002-of-00002.safetensors",
    ],
)
@pytest.mark.parametrize("damage", ["cut", "empty", "missing"])
def test_damaged_files_are_named(demo_copy, name, damage):
    file = rewrite(demo_copy, shards=2) / name
    file.write_bytes(file.read_bytes()[: -40 if damage == "cut" else 0])
    if damage == "missing":
        file.unlink()
    if (name, damage) == ("tokenizer_config.json", "missing"):
        assert lown.load(demo_copy, "cpu").parts.tokenizer  # it has defaults
        return
    with pytest.raises((ValueError, OSError), match=name):
        lown.load(demo_copy, "cpu")


@pytest.mark.parametrize("outside", ["../other.safetensors", "/other.safetensors"])
def test_an_index_may_not_leave_its_folder(demo_copy, outside):
    (demo_copy / INDEX).write_text(json.dumps({"weight_map": {UP: outside}}))
    with pytest.raises(ValueError, match=f"{INDEX}.*outside"):
        lown.load(demo_copy)


def test_pickles_are_never_opened(demo_copy):
    (demo_copy / "model.safetensors").rename(demo_copy / "pytorch_model.bin")
    with pytest.raises(ValueError, match=r"pytorch_model\.bin.*convert"):
        lown.load(demo_copy)


def test_a_torchvision_for_another_torch_is_named(monkeypatch):
    def make_vision(*_):
        try:
            exec("raise RuntimeError('no torchvision::nms')", {"__name__": "torchvision"})
        except RuntimeError as error:  # as transformers does
            raise ModuleNotFoundError("Could not import module 'modeling_siglip'") from error

    monkeypatch.setitem(FAMILIES, "llada-v", replace(FAMILIES["llada-v"], make_vision=make_vision))
    with pytest.raises(ValueError, match=r"^torchvision cannot be imported.*::nms.*uninstall it"):
        lown.load(FIRST_DEMO, "cpu")


def test_nan_logits_suggest_another_dtype(demo_copy):
    rewrite(demo_copy, tensors={"model.norm.weight": torch.full((64,), 1e6)})
    with pytest.raises(ValueError, match="another dtype"):
        lown.load(demo_copy, "cpu", "float16").generate("What?")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "flaot16"}, "'float16'"),
        ({"device": "cuda:99"}, "device"),
        ({"family": "lavda"}, "'lavida'"),
        ({"backend": "x"}, "backend"),
        ({"image_tokenizer": "codes"}, "image_tokenizer does not apply to llada-v"),
        ({"config": ["a"]}, "config must map keys"),
        ({"config": {"a": object()}}, "config must map keys"),
        ({"config": {"tie_word_embeddings": "false"}}, "must be true or false"),
        ({"config": {"chat_template": ""}}, "chat_template must be text"),
        ({"ignore_tensors": [1]}, "ignore_tensors must be a list"),
        ({"subfolder": "../other"}, "subfolder must be a path inside"),
        ({"tokenizer": 5}, "tokenizer must be a folder"),
        ({"cuda_graphs": "no"}, "true or false"),
        ({"cuda_graphs": True, "device": "cpu"}, "cuda_graphs needs the backend 'triton' on a GPU"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        lown.load(FIRST_DEMO, **options)


@pytest.mark.parametrize(
    ("path", "family"),
    [
        ("my-vidlada/checkpoint-2000", "vidlada"),
        ("VidLaDA-tuned/checkpoints/step_40/merged", "vidlada"),
        ("vidlada-paper/LLaDA-V", "llada-v"),
        ("vidlada-paper/baseline/checkpoint-2000", "llada-v"),
    ],
)
def test_a_training_runs_own_name_tells_its_family(tmp_path, path, family):
    assert lown.load(shutil.copytree(FIRST_DEMO, tmp_path / path), "cpu").family == family


def test_a_fine_tune_is_of_the_family_that_it_was_trained_from(demo_copy):
    rewrite(demo_copy, {"_name_or_path": "ziHoHe/VidLaDA-8B"})
    assert lown.load(demo_copy, "cpu").family == "vidlada"


def test_a_square_fine_tune_squashes_a_picture_into_one_tile(demo, demo_copy):
    model = lown.load(rewrite(demo_copy, {"image_aspect_ratio": "square"}), "cpu")
    square = scene(0)
    wide = square.resize((2 * square.width, square.height))
    squashed = wide.resize(square.size, Image.Resampling.BICUBIC)
    ours, padded, expected = (
        embedded_prompt(sequence_of(each.parts, lown.Request("What?", [image])))
        for each, image in ((model, wide), (demo, wide), (demo, squashed))
    )
    assert torch.equal(ours, expected) and not torch.equal(ours, padded)
