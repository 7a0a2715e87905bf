"""Adopting LOWN in a decoder whose forward takes no position ids, as LLaDA's own code does not.

Such a model rotates row i by position i. With the visual rows dropped, the text after the image
would slide to positions that it never has in the FULL view. So the rotation must be told which
positions were kept. That is the whole change, and here it is made without editing the model.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

import lown

VOCAB, MASK_ID, WIDTH, HEADS = 100, 99, 64, 4


class Rotary(nn.Module):
    """Rotary position embedding. It takes the positions to be 0, 1, 2 and so on."""

    def forward(self, heads: Tensor) -> Tensor:
        return self.rotate(heads, torch.arange(heads.shape[-2]))

    def rotate(self, heads: Tensor, positions: Tensor) -> Tensor:
        first, second = heads.chunk(2, -1)
        half = first.shape[-1]
        angles = positions[:, None] * 10000 ** (-torch.arange(half) / half)
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class Decoder(nn.Module):
    """Someone else's model, with random weights: embeddings in, logits out, and no position ids."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.rotary = Rotary()
        self.head = nn.Linear(WIDTH, VOCAB)

    def forward(self, hidden: Tensor, visible: Tensor | None = None) -> Tensor:
        projected = self.qkv(3 * hidden).unflatten(1, (3, HEADS, -1))
        queries, keys, values = projected.permute(1, 2, 0, 3)
        queries = self.rotary(queries)
        keys = self.rotary(keys)
        mixed = scaled_dot_product_attention(queries, keys, values, attn_mask=visible)
        return self.head(hidden + mixed.transpose(0, 1).flatten(1))


@contextmanager
def rotating_by(model: nn.Module, positions: Tensor) -> Iterator[None]:
    """Within this block, every rotary module of the model uses these positions."""

    def rotate(rotary: Rotary, inputs: tuple[Tensor], _: Tensor) -> Tensor:
        return rotary.rotate(inputs[0], positions)

    rotaries = [module for module in model.modules() if isinstance(module, Rotary)]
    hooks = [rotary.register_forward_hook(rotate) for rotary in rotaries]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()


if __name__ == "__main__":
    torch.manual_seed(0)
    model = Decoder().requires_grad_(False)
    # The prompt is two tokens, an image of 200 rows, and three more tokens.
    before, after = model.embed(torch.tensor([1, 2, 5, 17, 42])).split([2, 3])
    prompt = torch.cat([before, torch.randn(200, WIDTH), after])
    gen_length = 16
    is_text = torch.ones(len(prompt) + gen_length, dtype=torch.bool)
    is_text[2:202] = False
    kept_positions = is_text.nonzero()[:, 0]

    def forward(response_ids: Tensor, with_image: bool) -> Tensor:
        hidden = torch.cat([prompt, model.embed(response_ids)])
        if with_image:
            return model(hidden)[-gen_length:]
        with rotating_by(model, kept_positions):
            return model(hidden[kept_positions])[-gen_length:]

    # A check worth making on any model: dropping the visual rows must equal hiding them.
    masks = torch.full((gen_length,), MASK_ID)
    whole = torch.cat([prompt, model.embed(masks)])
    expected = model(whole, visible=is_text[None])[-gen_length:]
    kept_error = (forward(masks, False) - expected).abs().max()
    renumbered_error = (model(whole[kept_positions])[-gen_length:] - expected).abs().max()
    print(f"error with the kept positions {kept_error:.1e}, renumbered {renumbered_error:.1e}")

    result = lown.decode(forward, mask_id=MASK_ID, gen_length=gen_length, device="cpu")
    print(f"lown.decode: {result.cost.full_forwards} FULL forwards, {result.tokens}")
