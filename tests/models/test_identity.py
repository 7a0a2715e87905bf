"""The options of `lown.load`, and the digest that tells one model from another."""

import inspect
import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

import lown
from lown.files.migrations import weights_digest
from lown.models import identity
from lown.models.identity import model_digest
from lown.models.options import LOAD_OPTIONS, LoadOptions, read_load_option
from support.editing import edit_json
from support.first_demo import FIRST_DEMO

UP = "base_model.model.model.layers.1.mlp.up_proj"


def flip_bit(path, offset=-2):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


def test_the_declaration_is_the_signature_of_load():
    assert set(inspect.signature(lown.load).parameters) == {"model", *LOAD_OPTIONS}


def test_settings_are_json_and_leave_out_what_only_changes_speed(tmp_path):
    options = LoadOptions(
        dtype=torch.float16,
        backend="reference",
        tokenizer=tmp_path,
        config={"a": (1, 2)},
        ignore_tensors="score.*",
        subfolder="./hf/",
    )
    assert options.settings() == {
        "subfolder": "hf",
        "tokenizer": str(tmp_path),
        "config": {"a": [1, 2]},
        "ignore_tensors": ["score.*"],
        "dtype": "float16",
    }


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("config", '{"a": null}', {"a": None}),
        ("config", "a=pad", {"a": "pad"}),
        ("config", "a=False", {"a": False}),
        ("config", "a=[[1, 2]]", {"a": [[1, 2]]}),
        ("ignore_tensors", "a.*, b", ["a.*", "b"]),
        ("ignore_tensors", '["a.*"]', ["a.*"]),
        ("pool_images", "False", False),
    ],
)
def test_an_option_is_read_from_text(name, text, value):
    assert read_load_option(name, text) == value


def test_a_config_file_that_cannot_be_read_says_why(tmp_path):
    (tmp_path / "mine.json").write_text('{"a": 1,}')
    with pytest.raises(ValueError, match=r"mine\.json: not valid JSON"):
        read_load_option("config", str(tmp_path / "mine.json"))


def test_the_digest_changes_with_all_that_decides_an_answer(demo_copy, tmp_path):
    lora = tmp_path / "lora"
    lora.mkdir()
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 2}
    edit_json(lora / "adapter_config.json", **config, base_model_name_or_path=str(demo_copy))
    factors = {f"{UP}.lora_A.weight": torch.ones(1, 64), f"{UP}.lora_B.weight": torch.ones(128, 1)}
    save_file(factors, lora / "adapter_model.safetensors")
    other_tokenizer = shutil.copytree(FIRST_DEMO, tmp_path / "tokenizer")

    changes = [
        lambda: None,
        lambda: flip_bit(demo_copy / "model.safetensors"),
        lambda: edit_json(demo_copy / "config.json", image_aspect_ratio="square"),
        lambda: edit_json(demo_copy / "tokenizer_config.json", eos_token="<|eot_id|>", x=1),
        lambda: edit_json(demo_copy / "preprocessor_config.json", do_resize=True),
        lambda: flip_bit(lora / "adapter_model.safetensors"),
        lambda: edit_json(lora / "adapter_config.json", lora_alpha=4),
        lambda: edit_json(lora / "config.json", image_aspect_ratio="pad"),
    ]
    digests = []
    for change in changes:
        change()
        digests.append(model_digest(lora, LoadOptions()))
    for options in (
        {"config": {"image_aspect_ratio": "square"}},
        {"pool_images": True},
        {"family": "vidlada"},
        {"tokenizer": other_tokenizer},
    ):
        digests.append(model_digest(lora, LoadOptions(**options)))
    edit_json(other_tokenizer / "tokenizer_config.json", x=1)
    digests.append(model_digest(lora, LoadOptions(tokenizer=other_tokenizer)))
    assert len(set(digests)) == len(digests)


def test_a_copy_has_the_digest_of_the_loaded_model(demo, demo_copy):
    (demo_copy / "README.md").write_text("Nothing reads this.")
    assert model_digest(demo_copy, LoadOptions(backend="reference")) == demo.parts.digest


def test_the_samples_of_a_large_file_cover_every_tensor(demo_copy, monkeypatch):
    monkeypatch.setattr(identity, "_WHOLE_FILE_BYTES", 0)
    path = demo_copy / "model.safetensors"
    content = path.read_bytes()
    first_value = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:first_value])
    header.pop("__metadata__", None)
    digests = {identity._file_digest(path)}
    for tensor in header.values():
        flip_bit(path, first_value + tensor["data_offsets"][1] - 1)
        digests.add(identity._file_digest(path))
    assert len(digests) == 1 + len(header)


def test_the_digest_in_older_records_is_still_computed(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(bytes(range(251)) * 9000)
    assert weights_digest(tmp_path) == "d8810332c6a97e9f"
