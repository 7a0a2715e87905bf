"""Checkpoints as training scripts leave them: each key is honoured, or refused with a way round."""

import ast
import json
import re
import shlex
import shutil

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import lown
from lown.cli.checkpoint import checkpoint_report
from lown.engine.planning import make_plan
from lown.models import llada
from lown.models.loading import open_model
from lown.models.options import LoadOptions
from lown.vision.siglip import NEWLINE, TOWER
from support.byte_tokenizer import write_byte_tokenizer
from support.checkpoints import read
from support.editing import edit_json, rewrite, stored_tensors
from support.first_demo import FIRST_DEMO
from support.helpers import answer, demo_request, encoded, scene
from support.weights import logits, weights

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

HEAD = "lm_head.weight"
EMBEDDING = "model.embed_tokens.weight"
WIDE = Image.effect_mandelbrot((200, 90), (-2, -1, 1, 1), 30).convert("RGB")


def features(model, images=(WIDE,), **options):
    plan = make_plan(model.parts, lown.Request([3, -200, 3], images, **options))
    return encoded(model.parts, plan.visuals[0])


def projected(model, images=(WIDE,), **options):
    """Each tile's features, before any pooling or arranging."""
    vision = model.parts.vision
    (visual,) = make_plan(model.parts, lown.Request([3, -200, 3], images, **options)).visuals
    tiles = visual.read_tiles()
    pixels = torch.stack([torch.tensor(bytearray(tile.tobytes())) for tile in tiles])
    pixels = pixels.view(len(tiles), *tiles[0].size, 3).permute(0, 3, 1, 2) / 127.5 - 1
    return vision.project(vision.tower(pixels))


def pooled(tiles):
    side = round(tiles.shape[1] ** 0.5)
    planes = tiles.unflatten(1, (side, side)).permute(0, 3, 1, 2)
    halved = torch.nn.functional.interpolate(planes, -(-side // 2), mode="bilinear")
    return halved.permute(0, 2, 3, 1).flatten(0, 2)


def refusal(folder, **options):
    with pytest.raises((ValueError, OSError)) as caught:
        lown.load(folder, "cpu", **options)
    return str(caught.value)


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        ("config", {"mm_newline_position": "frame"}),
        ("config", {"mm_spatial_pool_mode": "average"}),
        ("config", {"add_faster_video": True}),
        ("config", {"mm_patch_merge_type": "spatial"}),
        ("config", {"mm_use_im_start_end": True}),
        ("config", {"image_aspect_ratio": "highres"}),
        ("config", {"image_grid_pinpoints": [[336, 672]]}),
        ("config", {"rope_scaling": {"type": "linear", "factor": 2}}),
        ("config", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 10000}}),
        ("config", {"partial_rotary_factor": 0.5}),
        ("preprocessor_config", {"resample": 2}),
        ("preprocessor_config", {"do_normalize": False}),
        ("preprocessor_config", {"size": {"height": 224, "width": 224}}),
        ("tokenizer_config", {"chat_template": "{{ messages[0].role }}"}),
    ],
    ids=str,
)
def test_a_refusal_names_the_key_and_an_argument_that_gets_round_it(demo_copy, file, changes):
    edit_json(demo_copy / f"{file}.json", **changes)
    message = refusal(demo_copy)
    config = ast.literal_eval(re.search(r"config=(\{.*\}) \(--", message)[1])
    assert config.keys() == changes.keys()
    assert lown.load(demo_copy, "cpu", config=config).parts.options.config == config


def test_the_flags_that_a_refusal_names_get_round_it(demo_copy, cli):
    extra = ["score.weight", "model.faster_token", "model.layers.0.gate", "model.layers.1.gate"]
    config = {"mm_newline_position": "frame", "rope_parameters": {"rope_type": "yarn"}}
    rewrite(demo_copy, config, {name: torch.zeros(2, dtype=torch.int8) for name in extra})
    status, _, errors = cli("info", "--model", demo_copy)
    assert status == 2 and "matters only for video" in errors
    flags = shlex.split(" ".join(re.findall(r"\((--[^()]*)\)", errors)))
    status, output, errors = cli("info", "--model", demo_copy, *flags, "--json")
    assert (status, errors) == (0, "")
    verdict = json.loads(output)["model"]
    assert (verdict["family"], verdict["stops"]) == ("llada-v", {llada.END_OF_TURN: 5})
    assert verdict["tiling"].startswith("pad") and "<image>what is this?" in verdict["prompt"]


def test_an_option_that_does_nothing_is_not_silent():
    assert "did you mean 'image_aspect_ratio'" in refusal(
        FIRST_DEMO, config={"aspect_ratio": "pad"}
    )
    with pytest.warns(UserWarning, match="vocab_size has no effect"):
        lown.load(FIRST_DEMO, "cpu", config={"vocab_size": 50})
    with pytest.warns(UserWarning, match="'score.*' matches no tensor"):
        lown.load(FIRST_DEMO, "cpu", ignore_tensors=["score.*"])
    assert "check ignore_tensors" in refusal(FIRST_DEMO, ignore_tensors=["model.norm.*"])


def test_a_subfolder_and_a_missing_tokenizer_are_named(demo_copy, demo, tmp_path):
    (demo_copy / "tokenizer.json").unlink()
    assert "subfolder='model'" in refusal(tmp_path)
    assert "subfolder='model'" in refusal(tmp_path, subfolder="modle")
    assert "tokenizer=" in refusal(demo_copy)
    assert "has no tokenizer.json" in refusal(FIRST_DEMO, tokenizer=demo_copy)
    with pytest.raises(ValueError, match="tokenizer="):
        lown.load(demo_copy, "cpu", config={"mask_token_id": demo.mask_id}).generate("What?")
    model = lown.load(tmp_path, "cpu", subfolder="model", tokenizer=FIRST_DEMO)
    assert answer(model, demo_request()).text == answer(demo, demo_request()).text


@pytest.mark.parametrize(
    ("config", "has_head", "layers"),
    [
        ({"mm_vision_select_layer": -2}, False, 2),
        ({"mm_vision_select_layer": -3}, False, 1),
        ({"mm_vision_select_layer": 2}, False, 2),
        ({"mm_vision_select_layer": -1}, False, 3),
        ({"mm_vision_select_layer": -2, "vision_config": {"num_attention_heads": 2}}, True, 2),
        ({"mm_vision_select_layer": -2, "vision_config": {"num_attention_heads": 2}}, False, 3),
    ],
)
def test_a_whole_tower_runs_up_to_the_selected_layer(demo_copy, demo, config, has_head, layers):
    stored = stored_tensors(demo_copy)
    added = {n.replace(".1.", ".2."): t.clone() for n, t in stored.items() if "r.layers.1." in n}
    added[TOWER + "head.probe"] = torch.zeros(1) if has_head else None
    model = lown.load(rewrite(demo_copy, config, added), "cpu")
    assert len(model.parts.vision.encoder.layers) == layers
    assert torch.equal(features(model), features(demo)) == (layers == 2)


def test_siglips_own_vision_config_leaves_out_its_defaults(demo_copy):
    """transformers saves neither 12 heads nor 12 layers, and the tensors give the tile's size."""

    def narrowed(name, tensor):
        if name.startswith(TOWER):
            return tensor[tuple(slice(48 if size == 64 else None) for size in tensor.shape)]
        return tensor[:, :48] if name == "model.mm_projector.0.weight" else tensor

    tensors = {n: narrowed(n, t).contiguous() for n, t in stored_tensors(demo_copy).items()}
    config = {"vision_config": {"model_type": "siglip_vision_model", "patch_size": 8}}
    tower = lown.load(rewrite(demo_copy, config, tensors), "cpu").parts.vision.config
    assert (tower.num_heads, tower.tile_size, tower.num_layers) == (12, 128, 2)


def test_a_checkpoint_without_its_frozen_tower_is_told_what_it_lacks(demo_copy):
    tower = {name: None for name in stored_tensors(demo_copy) if name.startswith(TOWER)}
    message = refusal(rewrite(demo_copy, {"mm_vision_tower": "google/siglip"}, tower))
    assert "lacks its vision tower (google/siglip)" in message and "unknown" not in message


def write_adapter(folder, tensors, **config):
    folder.mkdir()
    edit_json(folder / "adapter_config.json", peft_type="LORA", r=1, lora_alpha=1, **config)
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


@pytest.mark.parametrize("family", ["llada-v", "lavida"])
def test_a_tied_head_is_the_embedding(tiny_folder, tmp_path, family):
    folder = shutil.copytree(tiny_folder(family), tmp_path / "model")
    head, key = {
        "llada-v": (HEAD, "tie_word_embeddings"),
        "lavida": ("model.transformer.ff_out.weight", "weight_tying"),
    }[family]
    assert f"config={{'{key}': True}}" in refusal(rewrite(folder, tensors={head: None}))
    edit_json(folder / "config.json", **{key: True})
    transformer = lown.load(folder, "cpu").parts.transformer
    assert torch.equal(transformer.head.weight, transformer.embedding.weight)


@pytest.mark.parametrize("stays_tied", [False, True])
def test_an_update_of_a_tied_embedding_reaches_the_head_only_if_peft_kept_them_tied(
    demo_copy, tmp_path, stays_tied
):
    base = stored_tensors(demo_copy)[EMBEDDING].float()
    rewrite(demo_copy, {"tie_word_embeddings": True}, {HEAD: None})
    name = "base_model.model.model.embed_tokens.lora_embedding_"
    factors = {name + "A": torch.ones(1, len(base)), name + "B": torch.ones(64, 1)}
    adapter = write_adapter(tmp_path / "lora", factors, ensure_weight_tying=stays_tied)
    merged = weights(lown.load(demo_copy, "cpu", adapter=adapter))
    assert torch.equal(merged[EMBEDDING], base + 1)
    assert torch.equal(merged[HEAD], base + stays_tied)


@pytest.mark.parametrize(
    "module",
    [
        "_orig_mod.base_model.model.model.layers.1.mlp.up_proj",
        "base_model.model._orig_mod.model.layers.1.mlp.up_proj",
        "module.base_model.model.model.layers.1._orig_mod.mlp.up_proj",
        "base_model.model.model.layers.1._fsdp_wrapped_module._checkpoint_wrapped_module.mlp.up_proj",
    ],
)
def test_a_lora_saved_inside_torchs_wrappers_is_merged(tmp_path, demo, module):
    factors = {"A": torch.ones(1, 64), "B": torch.ones(128, 1)}
    tensors = {f"{module}.lora_{letter}.weight": t for letter, t in factors.items()}
    adapter = write_adapter(tmp_path / "lora", tensors, alpha_pattern={"_orig_mod.mlp.up_proj": 3})
    name = "model.layers.1.mlp.up_proj.weight"
    merged = weights(lown.load(FIRST_DEMO, "cpu", adapter=adapter))[name]
    assert torch.equal(merged, weights(demo)[name] + 3)


def test_a_whole_model_saved_under_torch_compile_loads(demo_copy, demo):
    stored = stored_tensors(demo_copy)
    renamed = dict.fromkeys(stored) | {f"_orig_mod.{name}": t for name, t in stored.items()}
    assert torch.equal(logits(lown.load(rewrite(demo_copy, tensors=renamed), "cpu")), logits(demo))


@pytest.mark.parametrize(
    ("name", "value"), [("lm_head.lora_B.weight", "nan"), ("model.norm.weight", "inf")]
)
def test_an_adapter_that_diverged_is_refused(tmp_path, name, value):
    tensors = {
        "lm_head.lora_A.weight": torch.ones(1, 64),
        "lm_head.lora_B.weight": torch.ones(49, 1),
    }
    tensors["model.norm.weight"] = torch.ones(64)
    tensors[name][-1] = float(value)
    message = refusal(FIRST_DEMO, adapter=write_adapter(tmp_path / "lora", tensors))
    assert f"{name} holds NaN or infinity" in message


@pytest.mark.parametrize("aspect_ratio", ["square", "anyres"])
def test_a_flat_merge_puts_the_tiles_end_to_end(demo_copy, demo, aspect_ratio):
    config = {"mm_patch_merge_type": "flat", "image_aspect_ratio": aspect_ratio}
    model = lown.load(rewrite(demo_copy, config, {NEWLINE: None}), "cpu")
    tiles = projected(model)
    assert len(tiles) == (1 if aspect_ratio == "square" else 3)
    torch.testing.assert_close(features(model), tiles.flatten(0, 1), atol=1e-4, rtol=0)
    frames = {"images": None, "video": [WIDE, scene(0)]}
    expected = pooled(projected(model, **frames))
    torch.testing.assert_close(features(model, **frames), expected, atol=1e-4, rtol=0)
    assert model.generate("What?", [WIDE], gen_length=2, prune="zoo:0.5").tokens


def test_a_projectors_folder_from_pretraining_loads_as_an_adapter(tmp_path, demo):
    projector = {"model.mm_projector.2.bias": torch.ones(64)}
    save_file(projector, tmp_path / "mm_projector.safetensors")
    config = {"mm_patch_merge_type": "flat", "image_aspect_ratio": "square"}
    edit_json(tmp_path / "config.json", **config, image_grid_pinpoints=None)
    assert len(features(lown.load(FIRST_DEMO, "cpu", adapter=tmp_path))) == 256


@pytest.mark.parametrize(
    ("aspect_ratio", "merge", "tokens"),
    [("square", "spatial_unpad", 197), ("pad", "spatial_unpad", 197), ("pad", "flat", 196)],
)
def test_lavida_pools_a_single_tile_as_its_training_does(tiny_folder, aspect_ratio, merge, tokens):
    config = {"image_aspect_ratio": aspect_ratio, "mm_patch_merge_type": merge}
    model = lown.load(tiny_folder("lavida"), "cpu", config=config)
    ours = features(model)
    assert len(ours) == tokens
    torch.testing.assert_close(ours[:196], pooled(projected(model)), atol=1e-4, rtol=0)
    assert merge == "flat" or torch.equal(ours[196], model.parts.vision.newline)


def test_other_means_change_the_pixels_and_the_padding(demo_copy, demo):
    edit_json(demo_copy / "preprocessor_config.json", image_mean=[0.2, 0.4, 0.6], image_std=0.25)
    model = lown.load(demo_copy, "cpu")
    # The padding takes the mean's colour, so a picture of that colour is zero everywhere.
    expected = demo.parts.vision.project(demo.parts.vision.tower(torch.zeros(1, 3, 128, 128)))
    actual = features(model, [Image.new("RGB", (90, 30), (51, 102, 153))])
    torch.testing.assert_close(actual, expected[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("file", "stated"),
    [
        ("preprocessor_config", {"size": {"shortest_edge": 3136, "longest_edge": 50176}}),
        ("preprocessor_config", {"max_pixels": None, "size": {"max_pixels": 50176}}),
        ("processor_config", {"image_processor": {"size": {"longest_edge": 50176}}}),
    ],
)
def test_dream_vls_pixel_limits_in_an_adapters_folder(tiny_folder, tmp_path, file, stated):
    width = read("dream-vl", "config")["hidden_size"]
    adapter = write_adapter(tmp_path / "lora", {"model.norm.weight": torch.ones(width)})
    edit_json(adapter / f"{file}.json", **stated)
    model = lown.load(tiny_folder("dream-vl"), "cpu", adapter=adapter)
    assert len(features(model, [Image.new("RGB", (900, 900))])) == 64


def rename_token(folder, old, new):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).write_text((folder / name).read_text().replace(old, new))


def test_an_answer_stops_at_the_templates_own_end_of_turn(demo_copy, demo):
    rename_token(demo_copy, llada.END_OF_TURN, "<|im_end|>")
    result = answer(lown.load(demo_copy, "cpu"), demo_request())
    assert (result.text, result.finish_reason) == (answer(demo, demo_request()).text, "stop")


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_without_an_end_of_turn_the_eos_stops_an_answer_or_loading_fails(demo_copy, demo, file):
    rename_token(demo_copy, llada.END_OF_TURN, "<|im_end|>")
    edit_json(demo_copy / "tokenizer_config.json", chat_template="{{ messages[-1].content }}")
    assert re.search(r"lacks <\|eot_id\|>.*eos_token_id", refusal(demo_copy))

    end_of_text = demo.tokenizer.token_id(llada.END_OF_TEXT)
    edit_json(demo_copy / file, eos_token_id=[128001, end_of_text, 5])
    model = lown.load(demo_copy, "cpu")
    prompt = make_plan(demo.parts, demo_request()).prompt_ids
    assert model.generate(prompt, [scene(0)]).tokens == answer(demo, demo_request()).tokens
    assert end_of_text in demo.banned and end_of_text not in model.banned


def test_the_mask_may_be_token_zero(demo_copy, demo):
    order = [demo.mask_id, 1, 0, *range(3, 49)]  # swaps the mask with token 0
    stored = stored_tensors(demo_copy)
    (demo_copy / "tokenizer.json").unlink()
    rewrite(
        demo_copy, {"mask_token_id": 0}, {name: stored[name][order] for name in (HEAD, EMBEDDING)}
    )
    prompt = [order[i] if i >= 0 else i for i in make_plan(demo.parts, demo_request()).prompt_ids]
    result = lown.load(demo_copy, "cpu").generate(prompt, [scene(0)], stop=[[5]])
    assert result.tokens == answer(demo, demo_request()).tokens


def test_a_mask_id_that_the_tokenizer_contradicts_is_refused(demo_copy, demo):
    edit_json(demo_copy / "config.json", mask_token_id=7)
    assert "mask_token_id is 7, but" in refusal(demo_copy)
    for mask_id in (7, demo.mask_id):
        assert lown.load(demo_copy, "cpu", config={"mask_token_id": mask_id}).mask_id == mask_id


@pytest.mark.parametrize(
    "file", ["chat_template.jinja", "chat_template.json", "tokenizer_config.json"]
)
def test_an_adapters_template_needs_no_vocabulary_beside_it(tmp_path, demo, file):
    adapter = write_adapter(tmp_path / "lora", {"model.norm.weight": torch.ones(64)})
    template = "red {{ messages[-1].content }}"
    content = template if file.endswith("jinja") else json.dumps({"chat_template": template})
    (adapter / file).write_text(content)
    plan = make_plan(lown.load(FIRST_DEMO, "cpu", adapter=adapter).parts, lown.Request("blue"))
    assert plan.prompt_ids.tolist() == demo.tokenizer.encode("red blue")


def test_an_object_in_the_config_option_keeps_the_stored_keys_that_it_does_not_name():
    model = lown.load(FIRST_DEMO, "cpu", config={"vision_config": {"layer_norm_eps": 0.01}})
    assert (model.parts.vision.config.norm_eps, model.parts.vision.config.num_heads) == (0.01, 2)


def test_an_adapters_added_tokens_need_no_vocabulary_beside_them(tmp_path):
    adapter = write_adapter(tmp_path / "lora", {"model.norm.weight": torch.ones(64)})
    edit_json(adapter / "added_tokens.json", **{"<box>": 49})
    assert lown.load(FIRST_DEMO, "cpu", adapter=adapter).tokenizer.token_id("<box>") == 49


def test_the_opening_of_the_next_turn_is_not_taken_for_a_stop():
    template = "{% for m in messages %}{{ m.content }}{% endfor %}<|start_header_id|>assistant"
    family = lown.load(FIRST_DEMO, "cpu", config={"chat_template": template}).parts.family
    assert family.stops == (llada.END_OF_TURN,) and llada.START_HEADER in family.banned


@pytest.mark.parametrize("is_changed", [False, True])
def test_mmada_takes_an_adapters_template_only_if_it_was_changed(tiny_folder, tmp_path, is_changed):
    base = shutil.copytree(tiny_folder("mmada"), tmp_path / "model")
    write_byte_tokenizer(base, size=126349, words=[])
    adapter = write_adapter(tmp_path / "lora", {"model.transformer.ln_f.weight": torch.ones(48)})
    (base / "chat_template.jinja").write_text("Q{{ messages[0].content }}")
    (adapter / "chat_template.jinja").write_text("QA"[is_changed] + "{{ messages[0].content }}")
    options = LoadOptions(adapter=adapter, image_tokenizer=base / "image_tokenizer")
    prompt = checkpoint_report("model", open_model(base, options))["prompt"]
    assert prompt.endswith("AWhat is this?" if is_changed else "assistant<|end_header_id|>\n")
