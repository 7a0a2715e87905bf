"""The vision encoders of Dream-VL and MMaDA on the CUDA path."""

import pytest
import torch

from lown.engine.planning import make_plan
from support import cases
from support.checkpoints import load_tiny
from support.gpu import ON_THE_FAST_PATHS, sync_mode
from support.helpers import encoded

pytestmark = ON_THE_FAST_PATHS


def embeddings_without_a_sync(model, case):
    (visual,) = make_plan(model.parts, cases.request(model.family, case)).visuals
    with sync_mode("error"):
        embeddings = encoded(model.parts, visual)
    return embeddings.cpu()


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.05)])
def test_dream_vls_tower_against_the_cpus(tiny, tiny_folder, dtype, tolerance):
    case = cases.named("dream-vl", "a_token_a_step")
    actual = embeddings_without_a_sync(load_tiny(tiny_folder("dream-vl"), "cuda", dtype), case)
    expected = embeddings_without_a_sync(tiny("dream-vl"), case)
    assert (actual - expected).norm() < tolerance * expected.norm()


def test_mmadas_codes_are_exact_in_a_16_bit_model_where_tf32_is_allowed(tiny_folder, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    model, case = load_tiny(tiny_folder("mmada"), "cuda", "bfloat16"), cases.named("mmada", "wide")
    table = model.parts.transformer.embedding.weight.cpu()
    expected = table[case["expected"]["probes"]["image_ids"]]
    assert torch.equal(embeddings_without_a_sync(model, case), expected)
