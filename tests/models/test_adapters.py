"""The oracle is the real peft: it writes each adapter, and its own merge says what is right."""

import json
import re
import shlex
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import lown
from lown.checkpoints import checkpoint
from lown.checkpoints.opening import adapter_digest
from lown.models.loading import FAMILIES, NAMED_FOLDERS
from lown.vision.siglip import TOWER
from support import checkpoints
from support.checkpoints import load_tiny
from support.first_demo import FIRST_DEMO
from support.helpers import answer, demo_request, read_jsonl, write_requests
from support.weights import TOKEN_IDS, logits, weights

UP = "model.layers.1.mlp.up_proj"
PROJECTOR = "model.mm_projector.2.weight"


def module_tree(tensors):
    """A torch module with these parameters, under these names, for peft to wrap."""
    root = nn.Module()
    for name, tensor in tensors.items():
        *path, parameter = name.split(".")
        module = root
        for depth, part in enumerate(path, 1):
            if not hasattr(module, part):
                is_layer = depth == len(path) and f"{'.'.join(path)}.weight" in tensors
                module.add_module(part, layer_for(path, tensors) if is_layer else nn.Module())
            module = getattr(module, part)
        setattr(module, parameter, nn.Parameter(tensor.float().clone()))
    return root


def layer_for(path, tensors):
    shape = tensors[".".join([*path, "weight"])].shape
    if len(shape) == 4:
        return nn.Conv2d(shape[1], shape[0], shape[2], stride=shape[2], bias=False)
    if len(shape) != 2:
        return nn.Module()
    if path[-1] in ("embed_tokens", "wte", "position_embedding"):
        return nn.Embedding(*shape)
    return nn.Linear(shape[1], shape[0], bias=False)


def train_with_peft(base, folder, **options):
    """Write an adapter with random values. Returns the folder of peft's own merge."""
    peft = pytest.importorskip("peft")

    tensors = {}
    for shard in base.glob("*.safetensors"):
        tensors |= load_file(shard)
    torch.manual_seed(0)
    model = peft.get_peft_model(module_tree(tensors), peft.LoraConfig(**options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder / "adapter")
    merged = shutil.copytree(base, folder / "merged", ignore=shutil.ignore_patterns("model*"))
    save_file(model.merge_and_unload().state_dict(), merged / "model.safetensors")
    return merged


def assert_same_model(ours, theirs):
    for (name, mine), expected in zip(weights(ours).items(), weights(theirs).values(), strict=True):
        assert torch.equal(mine, expected) or (mine - expected).abs().max() <= 1e-6, name
    assert (logits(ours) - logits(theirs)).abs().max() <= 1e-4


@pytest.mark.parametrize("family", FAMILIES)
def test_the_logits_are_those_of_pefts_own_merge(family, tiny, tiny_folder, tmp_path):
    names = FAMILIES[family].tensors
    _, key, value = names.block["qkv"]
    _, up = names.block["gate_up"]
    merged = train_with_peft(
        tiny_folder(family),
        tmp_path,
        r=4,
        lora_alpha=6,
        use_rslora=family != "vidlada",
        # In OLMo's names, the down projection's also matches the head.
        target_modules=[key, value, up, *names.block["output"], *names.block["down"]],
        rank_pattern={value: 2, rf"1\.{up}": 7},
        alpha_pattern={rf"0\.{key}": 20, value: 3},
        modules_to_save=[names.norm, "mm_projector"],
        bias="all",
    )
    adapted = load_tiny(tiny_folder(family), adapter=tmp_path / "adapter")
    assert_same_model(adapted, load_tiny(merged))
    assert (logits(adapted) - logits(tiny(family))).abs().max() > 0.1


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Holds "adapter" for the demo model, on every kind of layer, and peft's "merged"."""
    folder = tmp_path_factory.mktemp("trained")
    targets = ["q_proj", "up_proj", "embed_tokens", "lm_head", "patch_embedding", "mm_projector.0"]
    train_with_peft(FIRST_DEMO, folder, r=3, lora_alpha=5, target_modules=targets)
    return folder


@pytest.fixture
def adapter(trained, tmp_path):
    return shutil.copytree(trained / "adapter", tmp_path / "adapter")


def configure(adapter, **options):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | options))


def change_tensors(adapter, changes):
    """A tensor set to None is dropped."""
    path = adapter / "adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    tensors |= {f"base_model.model.{name}": tensor for name, tensor in changes.items()}
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, path)


def test_embeddings_convolutions_and_the_tower_merge_in_pieces(trained, monkeypatch):
    expected = lown.load(trained / "merged", "cpu")
    monkeypatch.setattr(checkpoint, "_ELEMENTS_AT_ONCE", 1000)
    assert_same_model(lown.load(FIRST_DEMO, "cpu", adapter=trained / "adapter"), expected)


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "bfloat16"},
        {"dtype": "bfloat16", "quantize": "int8"},
        {"quantize": "int4"},
        {"quantize": "w8a8"},
    ],
)
def test_the_merge_is_in_float32_and_comes_before_any_rounding(trained, options, monkeypatch):
    monkeypatch.setattr("lown.layers.quantized._ELEMENTS_AT_ONCE", 1000)
    ours = lown.load(FIRST_DEMO, "cpu", adapter=trained / "adapter", **options).parts.transformer
    theirs = lown.load(trained / "merged", "cpu", **options).parts.transformer
    for mine, expected in zip(ours.parameters(), theirs.parameters(), strict=True):
        # Only a sum that falls on a rounding boundary may differ.
        assert (~torch.isclose(mine.float(), expected.float())).float().mean() < 0.002


@pytest.mark.parametrize("base", ["demo", str(FIRST_DEMO), "../model"])
def test_an_adapters_folder_loads_on_the_base_that_it_names(
    trained, adapter, demo_copy, base, monkeypatch
):
    monkeypatch.setitem(NAMED_FOLDERS, "demo", FIRST_DEMO)
    configure(adapter, base_model_name_or_path=base)
    model = lown.load(adapter, "cpu")
    assert_same_model(model, lown.load(trained / "merged", "cpu"))
    assert adapter_digest(adapter, None) == adapter_digest(FIRST_DEMO, adapter) == model.adapter
    assert adapter_digest(demo_copy, None) is None


@pytest.mark.parametrize("base", [None, "/the/trainers/disk/llada-v"])
def test_an_adapter_whose_base_is_not_found_says_what_to_do(adapter, base):
    configure(adapter, base_model_name_or_path=base)
    with pytest.raises((ValueError, OSError), match=r"is a LoRA adapter.*as its `adapter`"):
        lown.load(adapter, "cpu")


def test_an_adapter_beside_the_weights_is_never_ignored(trained, adapter, demo_copy):
    with pytest.raises(ValueError, match="only one adapter"):
        lown.load(adapter, "cpu", adapter=trained / "adapter")
    shutil.copy(adapter / "adapter_model.safetensors", demo_copy)
    with pytest.raises(ValueError, match=r"adapter_model\.safetensors.*give the same folder"):
        lown.load(demo_copy, "cpu")
    shutil.copy(adapter / "adapter_config.json", demo_copy)
    both = lown.load(demo_copy, "cpu", adapter=demo_copy)
    assert_same_model(both, lown.load(trained / "merged", "cpu"))


def test_llavas_pickle_is_refused_with_a_command_that_converts_it(
    tmp_path, adapter, demo, monkeypatch
):
    folder = adapter.rename(tmp_path / "Ann's run")
    projector = torch.randn(64, 128)[:, ::2]
    torch.save({f"base_model.model.{PROJECTOR}": projector}, folder / "non_lora_trainables.bin")
    with pytest.raises(ValueError, match=r"non_lora_trainables\.bin.*never loaded") as caught:
        lown.load(FIRST_DEMO, "cpu", adapter=folder)
    command = str(caught.value).partition("convert it with: python")[2]
    _, program, *paths = shlex.split(command)
    monkeypatch.setattr(sys, "argv", ["-c", *paths])
    exec(program, {})
    (folder / "config.json").write_text(json.dumps({"image_aspect_ratio": "square"}))
    model = lown.load(FIRST_DEMO, "cpu", adapter=folder)
    assert torch.equal(weights(model)[PROJECTOR], projector)
    assert demo.parts.vision.tiling.single_image_mode == "pad"
    assert model.parts.vision.tiling.single_image_mode == "square"


@pytest.mark.parametrize(
    "file", ["mm_projector.bin", "mm_projector.safetensors", "model.safetensors"]
)
def test_a_projector_alone_is_named_and_loads_as_an_adapter(tmp_path, file):
    projector = torch.randn(64, 64)
    shutil.copy(FIRST_DEMO / "config.json", tmp_path)
    save_file({PROJECTOR: projector}, tmp_path / file)
    with pytest.raises(ValueError, match=r"a projector alone.*`adapter`"):
        lown.load(tmp_path, "cpu")
    (tmp_path / file).rename(tmp_path / "mm_projector.safetensors")
    assert torch.equal(
        weights(lown.load(FIRST_DEMO, "cpu", adapter=tmp_path))[PROJECTOR], projector
    )


def test_weights_saved_from_inside_pefts_wrapper_are_named(tmp_path):
    stored = load_file(FIRST_DEMO / "model.safetensors")
    config = json.loads((FIRST_DEMO / "config.json").read_text())
    wrapped = {f"base_model.model.{name}": tensor for name, tensor in stored.items()}
    with pytest.raises(ValueError, match=r"peft's wrapper.*base_model\.model.*merge_and_unload"):
        lown.load(checkpoints.write_checkpoint(tmp_path, config, wrapped), "cpu")


def test_a_fine_tune_that_added_tokens_brings_its_tokenizer(tmp_path, demo):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(FIRST_DEMO / "tokenizer.json"))
    tokenizer.add_tokens(["<box>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    shutil.copy(FIRST_DEMO / "tokenizer_config.json", tmp_path)
    grown = {
        f"base_model.model.{name}": nn.functional.pad(weights(demo)[name], (0, 0, 0, 1))
        for name in ("lm_head.weight", "model.embed_tokens.weight")
    }
    save_file(grown, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    model = lown.load(FIRST_DEMO, "cpu", adapter=tmp_path)
    assert model.tokenizer.encode("<box>") == [demo.tokenizer.size]
    assert logits(model).shape[1] == demo.tokenizer.size + 1
    assert answer(model, demo_request()).text == answer(demo, demo_request()).text


@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True},
        {"peft_type": "IA3"},
        {"init_lora_weights": "pissa_niter_4"},
        {"lora_bias": True},
        {"fan_in_fan_out": True},
        {"layer_replication": [[0, 2], [1, 2]]},
        {"trainable_token_indices": [3]},
        {"alora_invocation_tokens": [5]},
        {"next_years_config": {"on": 1}},
        {"next_years_scale": 0.5},
        {"r": "3"},
        {"lora_alpha": None},
        {"use_rslora": "false"},
        {"rank_pattern": {"(": 2}},
        {"modules_to_save": ["norm"]},
    ],
    ids=str,
)
def test_an_option_that_cannot_be_honoured_is_refused_by_name(adapter, options):
    configure(adapter, **options)
    with pytest.raises(ValueError, match=rf"adapter_config\.json: .*{next(iter(options))}"):
        lown.load(FIRST_DEMO, "cpu", adapter=adapter)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{UP}.lora_B.weight": None}, f"lora_B of {UP} is missing"),
        ({f"{UP}.lora_A.weight": torch.zeros(0)}, "gives it the rank 3"),
        ({f"{UP}.lora_A.weight": torch.zeros(3, 4096)}, "[128, 4096]"),
        ({f"{UP}.lora_magnitude_vector": torch.zeros(128)}, "lora_magnitude_vector"),
        ({f"other.lora_{x}.weight": torch.zeros(3, 3) for x in "AB"}, "other.weight"),
        ({"score.weight": torch.zeros(2, 64)}, "no place for tensor score.weight"),
        ({TOWER + "encoder.layers.1.mlp.fc2.bias": torch.zeros(5)}, "fc2.bias has shape"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(adapter, changes, message):
    change_tensors(adapter, changes)
    with pytest.raises(ValueError, match=rf"adapter_model\.safetensors: .*{re.escape(message)}"):
        lown.load(FIRST_DEMO, "cpu", adapter=adapter)


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors"])
@pytest.mark.parametrize("damage", ["cut", "missing"])
def test_a_damaged_adapter_is_named(adapter, name, damage):
    (adapter / name).write_bytes((adapter / name).read_bytes()[:-40])
    if damage == "missing":
        (adapter / name).unlink()
    with pytest.raises((ValueError, OSError), match=name):
        lown.load(FIRST_DEMO, "cpu", adapter=adapter)


@pytest.mark.parametrize(
    ("name", "message"),
    [(FIRST_DEMO, "not an adapter"), ("absent", "an adapter is a folder"), (["a"], "must be a")],
)
def test_what_is_no_adapter_is_refused(name, message):
    with pytest.raises((ValueError, OSError), match=message):
        lown.load(FIRST_DEMO, "cpu", adapter=name)


def test_a_resume_needs_the_same_adapter_and_quantisation(cli, tmp_path, adapter):
    output = tmp_path / "answers.jsonl"
    command = ["generate", "--model", FIRST_DEMO, "--device", "cpu", "--gen-length", 2]
    command += ["--input", write_requests(tmp_path, 1), "--output", output]
    assert cli(*command, "--adapter", adapter, "--quantize", "int8")[0] == 0
    (record,) = read_jsonl(output)
    assert record["settings"]["quantize"] == "int8"
    assert record["settings"]["adapter"] == lown.load(FIRST_DEMO, "cpu", adapter=adapter).adapter

    moved = adapter.rename(tmp_path / "moved")
    assert cli(*command, "--adapter", moved, "--quantize", "int8")[0] == 0
    change_tensors(moved, {f"{UP}.lora_B.weight": torch.ones(128, 3)})
    for others in (["--adapter", moved, "--quantize", "int8"], ["--quantize", "int8"]):
        status, _, errors = cli(*command, *others)
        assert status == 2 and "adapter" in errors
    status, _, errors = cli(*command, "--adapter", moved)
    assert status == 2 and "quantize" in errors
    assert read_jsonl(output) == [record]


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_the_logits_are_those_of_transformers_llama_under_peft(tmp_path):
    """Here the forward is not ours either, and peft also saves the embeddings that it wrapped."""
    peft = pytest.importorskip("peft")
    import transformers

    config = json.loads((FIRST_DEMO / "config.json").read_text())
    stored = load_file(FIRST_DEMO / "model.safetensors")
    keys = [*vars(FAMILIES["llada-v"].config_keys).values(), "rope_theta", "rms_norm_eps"]
    sizes = {key: config[key] for key in keys} | {"vocab_size": len(stored["lm_head.weight"])}
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    llama.load_state_dict({name: stored[name] for name in llama.state_dict()})
    torch.manual_seed(0)
    targets = ["k_proj", "gate_proj", "embed_tokens"]
    lora = peft.LoraConfig(r=2, lora_alpha=1, target_modules=targets, init_lora_weights=False)
    wrapped = peft.get_peft_model(llama, lora)
    wrapped.save_pretrained(tmp_path)
    no_mask = torch.zeros(1, 1, len(TOKEN_IDS), len(TOKEN_IDS))
    expected = wrapped.merge_and_unload()(TOKEN_IDS[None], attention_mask=no_mask).logits[0]
    actual = logits(lown.load(FIRST_DEMO, "cpu", adapter=tmp_path))
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)
