"""The real hub client, against a hub on loopback and against its own cache."""

import json
import logging
import shutil

import huggingface_hub
import pytest
import torch
from safetensors.torch import save_file

import lown
from lown.models.identity import model_digest
from lown.models.options import LoadOptions
from support.editing import edit_json, rewrite
from support.first_demo import FIRST_DEMO

UP = "model.layers.1.mlp.up_proj"
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]


@pytest.fixture
def sharded(demo_copy):
    return rewrite(demo_copy, shards=2)


@pytest.fixture
def lora(tmp_path):
    folder = tmp_path / "lora"
    folder.mkdir()
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 2}
    edit_json(folder / "adapter_config.json", **config, base_model_name_or_path="someone/toy")
    factors = {"A": torch.ones(1, 64), "B": torch.ones(128, 1)}
    tensors = {f"base_model.model.{UP}.lora_{x}.weight": t for x, t in factors.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def gate_up(model):
    return model.parts.transformer.blocks[1].gate_up.weight


def add_files(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("{}")


def downloaded_weights(hub):
    return sorted(name for name in hub.whole_downloads if name.endswith(".safetensors"))


def test_only_what_is_read_is_downloaded_and_a_second_load_is_silent(
    hub, sharded, demo, capfd, caplog, monkeypatch
):
    unread = ["trainer_state.json", "vocab.json", "ema.safetensors", "modeling.py", "model.bin"]
    unread += ["checkpoint-500/config.json", f"checkpoint-500/{SHARDS[0]}"]
    add_files(sharded, *unread)
    hub.push("someone/toy", sharded)
    assert torch.equal(gate_up(lown.load("someone/toy", "cpu")), gate_up(demo))
    assert not set(unread) & set(hub.whole_downloads)

    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "propagate", True)
    capfd.readouterr()
    lown.load("someone/toy", "cpu")
    hub.go_offline()
    assert torch.equal(gate_up(lown.load("someone/toy", "cpu")), gate_up(demo))
    assert capfd.readouterr() == ("", "") and not caplog.records


def test_a_single_file_on_the_hub_comes_before_an_index(hub, sharded):
    shutil.copy(FIRST_DEMO / "model.safetensors", sharded)
    hub.push("someone/toy", sharded)
    lown.load("someone/toy", "cpu")
    assert downloaded_weights(hub) == ["model.safetensors"]


def test_all_that_is_wrong_is_reported_before_any_shard_is_downloaded(hub, demo_copy, cli):
    tensors = {"score.weight": torch.zeros(2, 64), f"{UP}.weight": None}
    config = {"hidden_act": "relu", "mm_newline_position": "frame"}
    edit_json(demo_copy / "tokenizer_config.json", chat_template="Hello")
    hub.push("someone/toy", rewrite(demo_copy, config, tensors, shards=2))
    with pytest.raises(ValueError, match="5 problems") as caught:
        lown.load("someone/toy", "cpu")
    status, _, errors = cli("info", "--model", "someone/toy")
    for cause in (*config, "score.weight", f"{UP}.weight is missing", "chat template leaves out"):
        assert cause in str(caught.value) and cause in errors
    assert status == 2 and downloaded_weights(hub) == []


@pytest.mark.parametrize(
    ("kind", "message"), [("llava_qwen", "unknown model family"), ("llava_dream", "LaViDa-Dream")]
)
def test_another_model_is_refused_from_its_config_alone(hub, demo_copy, kind, message):
    hub.push("someone/toy", rewrite(demo_copy, {"model_type": kind}))
    with pytest.raises(ValueError, match=message):
        lown.load("someone/toy", "cpu")
    assert hub.whole_downloads == ["config.json"]


def test_an_older_commit_loads_offline_by_its_hash(hub, sharded, cli):
    first = hub.push("someone/toy", sharded)
    digest = lown.load("someone/toy", "cpu").parts.digest
    second = hub.push("someone/toy", rewrite(sharded, {"default_gen_length": 7}, shards=2))
    assert second in cli("info", "--model", "someone/toy")[1]
    assert model_digest("someone/toy", LoadOptions()) != digest
    assert next((sharded.parent / "cache").glob("*/refs/main")).read_text() == second
    hub.go_offline()
    with pytest.raises(OSError, match=f"{SHARDS[0]}.*`revision`"):
        lown.load("someone/toy", "cpu")
    assert lown.load("someone/toy", "cpu", revision=first).parts.digest == digest


def test_a_load_offline_finds_the_commit_that_was_loaded_last(hub, sharded):
    for gen_length in (7, 9):
        hub.push("someone/toy", rewrite(sharded, {"default_gen_length": gen_length}, shards=2))
        assert lown.load("someone/toy", "cpu").parts.gen_length == gen_length
    hub.go_offline()
    assert lown.load("someone/toy", "cpu").parts.gen_length == 9


def test_a_rate_limit_on_a_header_is_retried_and_then_named(hub, sharded, demo, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    hub.push("someone/toy", sharded)
    hub.ranges_to_refuse = 100
    with pytest.raises(OSError, match="limiting your requests"):
        lown.load("someone/toy", "cpu")
    hub.ranges_to_refuse = 2
    assert torch.equal(gate_up(lown.load("someone/toy", "cpu")), gate_up(demo))
    assert hub.ranges_to_refuse == 0


@pytest.mark.parametrize("content", [b"version https://git-lfs", b"\2\0\0\0\0\0\0\0[]"])
def test_a_shard_on_the_hub_that_is_no_safetensors_is_named(hub, sharded, content):
    (sharded / SHARDS[1]).write_bytes(content)
    hub.push("someone/toy", sharded)
    with pytest.raises(ValueError, match=f"{SHARDS[1]} is not a safetensors file"):
        lown.load("someone/toy", "cpu")


def test_a_failed_shard_says_that_a_rerun_resumes(hub, sharded):
    hub.push("someone/toy", sharded)
    hub.failing = {SHARDS[1]}
    with pytest.raises(OSError, match=f"{SHARDS[1]}.*a rerun resumes") as caught:
        lown.load("someone/toy", "cpu")
    assert "check the name" not in str(caught.value)
    hub.failing = set()
    lown.load("someone/toy", "cpu")
    assert downloaded_weights(hub) == SHARDS


def test_a_small_file_that_fails_to_download_is_done_without_only_offline(hub, sharded):
    add_files(sharded, "special_tokens_map.json")
    hub.push("someone/toy", sharded)
    lown.load("someone/toy", "cpu")
    cached = next((sharded.parent / "cache").glob("*/snapshots/*/special_tokens_map.json"))
    cached.resolve().unlink()
    cached.unlink()
    hub.failing = {cached.name}
    with pytest.raises(OSError, match=f"{cached.name} could not be downloaded"):
        lown.load("someone/toy", "cpu")
    hub.go_offline()
    assert lown.load("someone/toy", "cpu").tokenizer


@pytest.mark.parametrize("file", [SHARDS[1], "tokenizer.json"])
def test_a_needed_file_that_is_not_cached_is_named(hub, sharded, file):
    hub.push("someone/toy", sharded)
    lown.load("someone/toy", "cpu")
    next((sharded.parent / "cache").glob(f"*/snapshots/*/{file}")).unlink()
    hub.go_offline()
    with pytest.raises(OSError, match=f"someone/toy: .*{file}"):
        lown.load("someone/toy", "cpu")


def test_what_the_hub_lacks_is_named(hub):
    hub.push("someone/toy", FIRST_DEMO)
    with pytest.raises(OSError, match=r"someone/absent: .*no such model.*HF_TOKEN"):
        lown.load("someone/absent")
    with pytest.raises(OSError, match="no such revision"):
        lown.load("someone/toy", revision="v9")
    hub.go_offline()
    with pytest.raises(OSError, match=r"someone/toy: .*could not be downloaded.*network"):
        lown.load("someone/toy")


def test_a_gated_model_asks_for_a_token(hub):
    hub.push("someone/toy", FIRST_DEMO)
    hub.is_gated = True
    with pytest.raises(OSError, match=r"someone/toy: .*gated.*HF_TOKEN"):
        lown.load("someone/toy")


def test_a_subfolder_and_a_tokenizer_come_from_the_hub(hub, sharded, tmp_path, demo):
    hub.push("someone/words", FIRST_DEMO)
    (sharded / "tokenizer.json").unlink()
    hub.push("someone/run", shutil.copytree(sharded, tmp_path / "run" / "stage [2]").parent)
    with pytest.raises(OSError, match=r"subfolder='stage \[2\]'"):
        lown.load("someone/run", "cpu")
    model = lown.load("someone/run", "cpu", subfolder="stage [2]", tokenizer="someone/words")
    assert torch.equal(gate_up(model), gate_up(demo))
    assert model.tokenizer.encode("a red") == demo.tokenizer.encode("a red")
    assert "model.safetensors" not in hub.whole_downloads


def test_an_adapter_and_its_base_come_from_the_hub(hub, lora, demo):
    hub.push("someone/toy", FIRST_DEMO)
    add_files(lora, "checkpoint-9/adapter_model.safetensors", "training_args.bin")
    hub.push("someone/lora", lora)
    expected = gate_up(demo) + torch.tensor([0] * 128 + [2] * 128)[:, None]
    assert torch.equal(gate_up(lown.load("someone/lora", "cpu")), expected)
    hub.go_offline()
    assert torch.equal(gate_up(lown.load(FIRST_DEMO, "cpu", adapter="someone/lora")), expected)


def test_a_pickle_that_stays_on_the_hub_is_not_overlooked(hub, lora):
    add_files(lora, "non_lora_trainables.bin")
    hub.push("someone/lora", lora)
    with pytest.raises(ValueError, match=r"non_lora_trainables\.bin.*hf download.*convert"):
        lown.load(FIRST_DEMO, "cpu", adapter="someone/lora")


def test_an_adapter_is_refused_if_the_hub_cannot_say_whether_it_has_a_projector(
    hub, lora, monkeypatch
):
    shutil.copy(FIRST_DEMO / "config.json", lora)
    hub.push("someone/lora", lora)
    lown.load(FIRST_DEMO, "cpu", adapter="someone/lora")
    hub.go_offline()
    monkeypatch.setattr(huggingface_hub, "get_cached_repo_tree", None)  # an older client has none
    with pytest.raises(OSError, match=r"could not be asked.*non_lora_trainables") as caught:
        lown.load(FIRST_DEMO, "cpu", adapter="someone/lora")
    assert lown.load(FIRST_DEMO, "cpu", adapter=str(caught.value).rpartition(": ")[2]).adapter


def test_an_adapter_beside_weights_is_refused_before_they_download(hub, lora):
    (lora / "adapter_config.json").unlink()
    add_files(lora, "model.safetensors")
    hub.push("someone/toy", lora)
    with pytest.raises(ValueError, match="also an adapter"):
        lown.load("someone/toy", "cpu")
    assert "model.safetensors" not in hub.whole_downloads


def test_an_image_tokenizer_is_sized_by_its_header_and_then_downloaded(hub, cli, tiny_folder):
    folder = tiny_folder("mmada")
    with pytest.raises(OSError, match=r"showlab/magvitv2: .*`image_tokenizer`"):
        lown.load(folder, "cpu")
    hub.push("showlab/magvitv2", folder / "image_tokenizer")
    sizes = []
    for flags in ([], ["--image-tokenizer", folder / "image_tokenizer"]):
        status, output, errors = cli("info", "--model", folder, *flags, "--json")
        assert status == 0, errors
        sizes.append([row["total"] for row in json.loads(output)["model"]["precisions"]])
    assert sizes[0] == sizes[1] and downloaded_weights(hub) == []
    assert lown.load(folder, "cpu").image_tokenizer == "showlab/magvitv2"
