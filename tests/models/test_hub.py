"""The real hub client, offline, on a cache that holds only part of what a repository lists."""

import json
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

import lown
from lown.checkpoints.files import read_header
from lown.demo import CHECKPOINT
from tests import checkpoints

COMMIT = "a" * 40
UP = "model.layers.1.mlp.up_proj"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Adds a repository: a copy of a folder, and the names of files that were never downloaded."""
    tree_cache = pytest.importorskip("huggingface_hub._tree_cache")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def add(name, folder, absent=()):
        root = tmp_path / "cache" / f"models--someone--{name}"
        snapshot = shutil.copytree(folder, root / "snapshots" / COMMIT)
        (root / "refs").mkdir()
        (root / "refs" / "main").write_text(COMMIT)
        listed = [*(path.name for path in snapshot.iterdir()), *absent]
        entries = dict.fromkeys(listed, tree_cache.TreeCacheEntry(size=1, blob_id="b" * 40))
        tree_cache.write_tree_cache(str(root), COMMIT, entries)
        return snapshot

    return add


@pytest.fixture
def sharded(demo_copy):
    tensors = {n: t.clone() for n, t in load_file(demo_copy / "model.safetensors").items()}
    (demo_copy / "model.safetensors").unlink()
    config = json.loads((demo_copy / "config.json").read_text())
    return checkpoints.write_checkpoint(demo_copy, config, tensors, shards=2)


@pytest.fixture
def lora(tmp_path):
    folder = tmp_path / "lora"
    folder.mkdir()
    config = {
        "peft_type": "LORA",
        "r": 1,
        "lora_alpha": 2,
        "base_model_name_or_path": "someone/toy",
    }
    (folder / "adapter_config.json").write_text(json.dumps(config))
    factors = {"A": torch.ones(1, 64), "B": torch.ones(128, 1)}
    tensors = {f"base_model.model.{UP}.lora_{x}.weight": t for x, t in factors.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def gate_up(model):
    return model.parts.transformer.blocks[1].gate_up.weight


def test_files_that_nothing_reads_need_not_be_cached(cache, sharded, demo):
    unread = ["trainer_state.json", "generation_config.json", "special_tokens_map.json"]
    unread += ["vocab.json", "model.safetensors", "ema.safetensors", "checkpoint-500/config.json"]
    cache("toy", sharded, [*unread, "checkpoint-500/model-00001-of-00002.safetensors"])
    assert torch.equal(gate_up(lown.load("someone/toy", "cpu")), gate_up(demo))


@pytest.mark.parametrize("file", ["model-00002-of-00002.safetensors", "tokenizer.json"])
def test_a_needed_file_that_is_not_cached_is_named(cache, sharded, file):
    (cache("toy", sharded) / file).unlink()
    with pytest.raises(OSError, match=f"someone/toy: .*{file}"):
        lown.load("someone/toy", "cpu")


def test_an_adapter_and_its_base_come_from_the_hub(cache, lora, demo):
    cache("toy", CHECKPOINT)
    cache("lora", lora, ["checkpoint-9/adapter_model.safetensors", "training_args.bin"])
    expected = gate_up(demo) + torch.tensor([0] * 128 + [2] * 128)[:, None]
    assert torch.equal(gate_up(lown.load("someone/lora", "cpu")), expected)
    assert torch.equal(gate_up(lown.load("demo", "cpu", adapter="someone/lora")), expected)


def test_a_pickle_that_stays_on_the_hub_is_not_overlooked(cache, lora):
    cache("lora", lora, ["non_lora_trainables.bin"])
    with pytest.raises(ValueError, match=r"non_lora_trainables\.bin.*hf download.*convert"):
        lown.load("demo", "cpu", adapter="someone/lora")


def test_an_adapter_beside_weights_is_refused_before_they_download(cache, lora):
    (lora / "adapter_config.json").unlink()
    cache("toy", lora, ["model.safetensors"])
    with pytest.raises(ValueError, match="also an adapter"):
        lown.load("someone/toy", "cpu")


def test_info_asks_the_hub_for_headers_and_downloads_no_weights(
    cache, cli, monkeypatch, tiny_folder
):
    folders = {"model": tiny_folder("mmada"), "codes": tiny_folder("mmada") / "image_tokenizer"}
    for name, folder in folders.items():
        for weights in cache(name, folder).glob("*.safetensors"):
            weights.unlink()

    def header(repository, file, revision):
        tensors = read_header(folders[repository.removeprefix("someone/")] / file)
        return SimpleNamespace(tensors={tensor.key: tensor for tensor in tensors})

    monkeypatch.setattr(huggingface_hub, "parse_safetensors_file_metadata", header)
    sizes = []
    for model, codes in (("someone/model", "someone/codes"), folders.values()):
        status, output, errors = cli("info", "--model", model, "--image-tokenizer", codes, "--json")
        assert status == 0, errors
        sizes.append([row["total"] for row in json.loads(output)["model"]["precisions"]])
    assert sizes[0] == sizes[1]


def test_an_image_tokenizer_comes_from_the_hub(cache, tiny_folder):
    folder = tiny_folder("mmada")
    with pytest.raises(OSError, match=r"showlab/magvitv2: .*`image_tokenizer`"):
        lown.load(folder, "cpu")
    cache("codes", folder / "image_tokenizer")
    model = lown.load(folder, "cpu", image_tokenizer="someone/codes")
    assert model.image_tokenizer == "someone/codes"
