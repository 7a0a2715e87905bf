"""A folder that training saves into more than once: before a load, or during it."""

import os
import shutil

import pytest
import torch
from safetensors.torch import save_file

import lown
from lown.checkpoints import files
from lown.demo import CHECKPOINT
from tests.models.editing import edit_json, rewrite, stored_tensors
from tests.models.weights import weights

NORM = "model.norm.weight"


@pytest.mark.parametrize("keeps_shards", [True, False])
def test_a_newer_single_file_comes_before_an_index(demo_copy, demo, keeps_shards):
    rewrite(demo_copy, tensors={NORM: torch.zeros(64)}, shards=2)
    if not keeps_shards:
        for shard in demo_copy.glob("model-*"):
            shard.unlink()
    shutil.copy(CHECKPOINT / files.WEIGHTS, demo_copy)
    torch.testing.assert_close(weights(lown.load(demo_copy, "cpu")), weights(demo), rtol=0, atol=0)


def test_an_older_single_file_beside_shards_is_refused(demo_copy):
    rewrite(demo_copy, shards=2)
    os.utime(shutil.copy(CHECKPOINT / files.WEIGHTS, demo_copy), (0, 0))
    with pytest.raises(ValueError, match="also newer shards"):
        lown.load(demo_copy, "cpu")


def test_an_index_may_name_the_single_file_among_its_shards(demo_copy, demo):
    tensors = stored_tensors(demo_copy)
    save_file({NORM: tensors.pop(NORM)}, demo_copy / "norm.safetensors")
    save_file(tensors, demo_copy / files.WEIGHTS)
    weight_map = dict.fromkeys(tensors, files.WEIGHTS) | {NORM: "norm.safetensors"}
    edit_json(demo_copy / files.INDEX, weight_map=weight_map)
    torch.testing.assert_close(weights(lown.load(demo_copy, "cpu")), weights(demo), rtol=0, atol=0)
