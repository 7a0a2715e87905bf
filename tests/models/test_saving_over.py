"""A folder that training saves into more than once: before a load, or during it."""

import os
import shutil

import pytest
import torch
from safetensors.torch import save_file

import lown
from lown.checkpoints import files
from lown.checkpoints.checkpoint import Checkpoint
from lown.models import identity
from support.editing import edit_json, rewrite, stored_tensors
from support.first_demo import FIRST_DEMO
from support.weights import weights

NORM = "model.norm.weight"


@pytest.mark.parametrize("keeps_shards", [True, False])
def test_a_newer_single_file_comes_before_an_index(demo_copy, demo, keeps_shards):
    rewrite(demo_copy, tensors={NORM: torch.zeros(64)}, shards=2)
    if not keeps_shards:
        for shard in demo_copy.glob("model-*"):
            shard.unlink()
    shutil.copy(FIRST_DEMO / files.WEIGHTS, demo_copy)
    torch.testing.assert_close(weights(lown.load(demo_copy, "cpu")), weights(demo), rtol=0, atol=0)


def test_an_older_single_file_beside_shards_is_refused(demo_copy):
    rewrite(demo_copy, shards=2)
    os.utime(shutil.copy(FIRST_DEMO / files.WEIGHTS, demo_copy), (0, 0))
    with pytest.raises(ValueError, match="also newer shards"):
        lown.load(demo_copy, "cpu")


def test_an_index_may_name_the_single_file_among_its_shards(demo_copy, demo):
    tensors = stored_tensors(demo_copy)
    save_file({NORM: tensors.pop(NORM)}, demo_copy / "norm.safetensors")
    save_file(tensors, demo_copy / files.WEIGHTS)
    weight_map = dict.fromkeys(tensors, files.WEIGHTS) | {NORM: "norm.safetensors"}
    edit_json(demo_copy / files.INDEX, weight_map=weight_map)
    torch.testing.assert_close(weights(lown.load(demo_copy, "cpu")), weights(demo), rtol=0, atol=0)


def save_before(monkeypatch, owner, name, save):
    """Make `save` run once, just before the first call of a function."""
    function = getattr(owner, name)

    def saving_first(*arguments):
        monkeypatch.setattr(owner, name, function)
        save()
        return function(*arguments)

    monkeypatch.setattr(owner, name, saving_first)


SAVES = {
    "new values": lambda folder: rewrite(folder, tensors={NORM: torch.zeros(64)}, shards=2),
    "a missing tensor": lambda folder: rewrite(folder, tensors={NORM: None}, shards=2),
    "one shard in place": lambda folder: os.utime(next(folder.glob("model-*")), (0, 0)),
    "a single file": lambda folder: shutil.copy(FIRST_DEMO / files.WEIGHTS, folder),
    "the config": lambda folder: edit_json(folder / files.CONFIG, rope_theta=5.0),
}


@pytest.mark.parametrize("save", SAVES)
def test_a_save_during_a_load_is_an_error(demo_copy, monkeypatch, save):
    rewrite(demo_copy, shards=2)
    save_before(monkeypatch, Checkpoint, "copy_into", lambda: SAVES[save](demo_copy))
    with pytest.raises(OSError, match="changed while the model was loading"):
        lown.load(demo_copy, "cpu")


def test_so_is_a_save_of_the_adapter(tmp_path, monkeypatch):
    path = tmp_path / "non_lora_trainables.safetensors"
    save_file({NORM: torch.ones(64)}, path)
    new_weights = {NORM: torch.zeros(64, dtype=torch.float16)}
    save_before(monkeypatch, Checkpoint, "copy_into", lambda: save_file(new_weights, path))
    with pytest.raises(OSError, match=f"{path.name}: the file changed"):
        lown.load(FIRST_DEMO, "cpu", adapter=tmp_path)


def test_so_is_a_save_between_the_weights_and_their_digest(demo_copy, monkeypatch):
    save_before(monkeypatch, identity, "_describe", lambda: SAVES["new values"](demo_copy))
    with pytest.raises(OSError, match="changed while the model was loading"):
        lown.load(demo_copy, "cpu")


def test_a_trainers_other_files_may_change(demo_copy, demo, monkeypatch):
    save_before(monkeypatch, Checkpoint, "copy_into", (demo_copy / "ema.safetensors").touch)
    assert lown.load(demo_copy, "cpu").parts.digest == demo.parts.digest
