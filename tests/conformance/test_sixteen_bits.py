"""Each family in the 16-bit dtype that it takes on a GPU. The other cases run in float32."""

import pytest
import torch

from support import cases
from support.checkpoints import load_tiny, read

# From each family's own code: its dtype, and whether it rotates queries and keys in float32.
UPSTREAM = {
    "llada-v": (torch.float16, False),
    "lavida": (torch.bfloat16, True),
    "vidlada": (torch.float16, False),
    "dream-vl": (torch.bfloat16, False),
    "mmada": (torch.bfloat16, True),
}


def upstream_rotation(heads, positions, theta, in_float32):
    """Rotate [tokens, heads, head_dim], rounding after each operation as their own code does."""
    head_dim = heads.shape[-1]
    frequencies = 1.0 / theta ** (torch.arange(0, head_dim, 2).float() / head_dim)
    angles = torch.outer(positions.float(), frequencies).repeat(1, 2)[:, None]
    values = heads.float() if in_float32 else heads
    first, second = values.chunk(2, dim=-1)
    swapped = torch.cat([-second, first], dim=-1)
    return (values * angles.cos().to(values) + swapped * angles.sin().to(values)).to(heads)


def check_rotation(model, theta, in_float32):
    transformer = model.parts.transformer
    config = transformer.config
    block = transformer.blocks[0]
    positions = torch.arange(0, 4000, 97)
    states = torch.randn(
        len(positions), config.hidden_size, generator=torch.Generator().manual_seed(0)
    )
    states = states.to(model.dtype)
    rotary = transformer.rotary[positions]
    queries, keys, _ = block.before_attention(states, rotary, transformer.kernels)
    heads = block.qkv(states).unflatten(1, (-1, config.head_dim))[:, : -config.num_kv_heads]
    ours = torch.cat([queries, keys], dim=1)
    right, wrong = (
        upstream_rotation(heads, positions, theta, f) for f in (in_float32, not in_float32)
    )
    # Ours fuses a product with the sum, and so may round once less.
    torch.testing.assert_close(
        ours, right, rtol=0, atol=torch.finfo(ours.dtype).eps * heads.abs().max()
    )
    assert (ours != right).sum() < 0.75 * (ours != wrong).sum()


@pytest.mark.parametrize("family", cases.FAMILIES)
@torch.inference_mode()
def test_it_rounds_as_its_own_code_does_and_stays_near_float32(tiny, tiny_folder, family):
    dtype, in_float32 = UPSTREAM[family]
    assert tiny(family).parts.family.gpu_dtype == dtype
    # Without this key of OLMo's configs, the family's own default decides.
    config = {"rope_full_precision": None} if in_float32 else None
    model = load_tiny(tiny_folder(family), dtype=dtype, config=config)
    check_rotation(model, read(family, "config")["rope_theta"], in_float32)

    request = cases.request(family, read(family, "cases")[0])
    visuals = {"video": request.video} if request.video else {"images": request.images}
    masks = torch.full((4,), model.mask_id)
    ours, exact = (m.prepare(request.prompt, **visuals)(masks, True) for m in (model, tiny(family)))
    error = (ours.float() - exact).norm() / exact.norm()
    assert 0 < error < 8 * torch.finfo(dtype).eps


def test_olmos_config_can_ask_for_a_rotation_in_16_bits(tiny_folder):
    config = {"rope_full_precision": False}
    model = load_tiny(tiny_folder("lavida"), dtype=torch.bfloat16, config=config)
    check_rotation(model, read("lavida", "config")["rope_theta"], in_float32=False)
