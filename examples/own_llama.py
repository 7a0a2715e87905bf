"""A plain Llama-style diffusion decoder, and the same one on lown's kernels, with no engine."""

import copy
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu

from lown_kernels import (
    W8A8Linear,
    add_rms_norm,
    predict,
    rotate_and_store,
    select_confident,
    swiglu,
)

VOCAB, MASK_ID, WIDTH, HEADS, FFN_WIDTH, EPS = 1000, 999, 1024, 8, 2816, 1e-5
HEAD_DIM = WIDTH // HEADS
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Layer(nn.Module):
    """The queries, keys and values come from one product, and so do the gate and the up half."""

    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.Parameter(torch.ones(WIDTH))
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.output = nn.Linear(WIDTH, WIDTH, bias=False)
        self.ffn_norm = nn.Parameter(torch.ones(WIDTH))
        self.gate_up = nn.Linear(WIDTH, 2 * FFN_WIDTH, bias=False)
        self.down = nn.Linear(FFN_WIDTH, WIDTH, bias=False)


class Llama(nn.Module):
    """It has random weights, and no causal mask."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCAB, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(2))
        self.norm = nn.Parameter(torch.ones(WIDTH))
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)


def cos_and_sin(length: int) -> tuple[Tensor, Tensor]:
    frequencies = 10000 ** -(torch.arange(0, HEAD_DIM, 2, device=DEVICE) / HEAD_DIM)
    angles = torch.arange(length, device=DEVICE)[:, None, None] * frequencies
    return angles.cos(), angles.sin()


def attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    heads_first = (each.transpose(0, 1)[None] for each in (queries, keys, values))
    return scaled_dot_product_attention(*heads_first)[0].transpose(0, 1).flatten(1)


def plain_forward(model: Llama, ids: Tensor) -> Tensor:
    cos, sin = cos_and_sin(len(ids))

    def rotated(heads: Tensor) -> Tensor:
        first, second = heads.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    hidden = model.embedding(ids)
    for layer in model.layers:
        normed = rms_norm(hidden, [WIDTH], layer.attention_norm, EPS)
        queries, keys, values = layer.qkv(normed).view(len(ids), -1, HEAD_DIM).chunk(3, 1)
        hidden = hidden + layer.output(attention(rotated(queries), rotated(keys), values))
        gate, up = layer.gate_up(rms_norm(hidden, [WIDTH], layer.ffn_norm, EPS)).chunk(2, -1)
        hidden = hidden + layer.down(silu(gate) * up)
    return model.head(rms_norm(hidden, [WIDTH], model.norm, EPS))


def round_to_eight_bits(model: Llama) -> None:
    for layer in model.layers:
        for name, linear in layer.named_children():
            setattr(layer, name, W8A8Linear.from_linear(linear))


def fused_forward(model: Llama, ids: Tensor) -> Tensor:
    """Each residual sum waits for the next norm, which also rounds the next product's input."""
    cos, sin = cos_and_sin(len(ids))
    rotary = torch.cat([cos, cos, -sin, sin], -1).view(len(ids), 2, 1, HEAD_DIM)
    hidden, update = model.embedding(ids), None
    for layer in model.layers:
        hidden, normed = add_rms_norm(hidden, update, layer.attention_norm, EPS, quantize="w8a8")
        heads = layer.qkv(normed).view(len(ids), -1, HEAD_DIM)
        update = layer.output(attention(*rotate_and_store(heads, rotary, kv_heads=HEADS)))
        hidden, normed = add_rms_norm(hidden, update, layer.ffn_norm, EPS, quantize="w8a8")
        update = layer.down(swiglu(layer.gate_up(normed), quantize="w8a8"))
    return model.head(add_rms_norm(hidden, update, model.norm, EPS)[1])


def decode(model: Llama, prompt: Tensor, gen_length: int) -> list[int]:
    response = torch.full((1, gen_length), MASK_ID, device=DEVICE)
    while (masked := response == MASK_ID).any():
        logits = fused_forward(model, torch.cat([prompt, response[0]]))[None, -gen_length:]
        tokens, confidence = predict(logits, banned=[MASK_ID])
        response = torch.where(select_confident(confidence, masked, "factor:1"), tokens, response)
    return response[0].tolist()


def seconds(forward: Callable[[Llama, Tensor], Tensor], model: Llama, ids: Tensor) -> float:
    started = time.perf_counter()
    forward(model, ids)[0, 0].item()  # reading a value waits for a GPU
    return time.perf_counter() - started


if __name__ == "__main__":
    torch.manual_seed(0)
    plain = Llama().to(DEVICE).requires_grad_(False)
    fused = copy.deepcopy(plain)
    round_to_eight_bits(fused)
    prompt = torch.randint(MASK_ID, (128,), device=DEVICE)
    expected = plain_forward(plain, prompt)
    error = (fused_forward(fused, prompt) - expected).norm() / expected.norm()
    speedups = [
        seconds(plain_forward, plain, prompt) / seconds(fused_forward, fused, prompt)
        for _ in range(5)
    ]
    print(f"tokens: {decode(fused, prompt, 8)}")
    print(f"a forward is {statistics.median(speedups):.1f} times as fast as the plain float32 one")
    print(f"the logits differ from the plain model's by {error:.4f}")
