"""Our weights in eager layers, as the published decoders run them: one torch op for each step."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention, silu

import lown
from lown.engine.planning import make_plan
from lown.engine.single_forward import SingleForwards
from lown.layers.transformer import Transformer


def linear(rows: Tensor, weight: Tensor) -> Tensor:
    """The matmul is in the rows' dtype, so float32 rows run 16-bit weights in float32."""
    return torch.nn.functional.linear(rows, weight.to(rows.dtype))


def embedded_prompt(model: lown.Model, request: lown.Request) -> Tensor:
    """Return [tokens, width], for a prompt with at most one picture."""
    encoded = SingleForwards(model.parts, make_plan(model.parts, request)).sequence.prompt
    text = model.parts.transformer.embed(torch.from_numpy(encoded.text_ids).to(model.device))
    first_visual = int(encoded.visual_positions[0]) if request.images else 0
    return torch.cat([text[:first_visual], encoded.visual_embeddings, text[first_visual:]])


def _norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = hidden.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(hidden.dtype)


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.chunk(2, -1)
    return heads * cos + torch.cat([-second, first], -1) * sin


def layers(transformer: Transformer, hidden: Tensor, past: Tensor | None = None) -> Tensor:
    """Return the normed states of [batch, rows, width]. `past` stands for every layer's cache."""
    config = transformer.config
    table = transformer.rotary[: hidden.shape[1], :, 0]
    cos = table[:, 0]
    sin = table[:, 1].chunk(2, -1)[1].repeat(1, 2)
    for block in transformer.blocks:
        normed = _norm(hidden, block.attention_norm.weight, config.norm_eps)
        q, k, v = (
            linear(normed, weight).unflatten(-1, (-1, config.head_dim)).transpose(1, 2)
            for weight in block.qkv.weight.split(block.qkv.output_sizes)
        )
        q, k = _rotate(q, cos, sin), _rotate(k, cos, sin)
        if past is not None:
            k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
        attended = scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        hidden = hidden + linear(attended, block.output.weight)
        normed = _norm(hidden, block.ffn_norm.weight, config.norm_eps)
        gate, up = (linear(normed, weight) for weight in block.gate_up.weight.chunk(2))
        hidden = hidden + linear(silu(gate) * up, block.down.weight)
    return _norm(hidden, transformer.norm.weight, config.norm_eps)


def logits(transformer: Transformer, states: Tensor) -> Tensor:
    """Return float32 logits, from the head without its padding."""
    return linear(states, transformer.head.weight[: transformer.config.vocab_size]).float()
