"""The one language model: Llama's arithmetic, with no causal mask, on packed rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, linear, rms_norm, silu

from lown.layers.attention import Segment, attend, fused_attention_only
from lown.layers.flops import FlopModel


@dataclass(frozen=True)
class TransformerConfig:
    layers: int
    width: int
    heads: int
    kv_heads: int
    ffn_width: int
    vocab: int  # rows of the head
    embedding_rows: int
    rope_theta: float
    norm_eps: float
    max_positions: int
    rotate_in_float32: bool = False

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    @property
    def widths(self) -> FlopModel:
        kv_width = self.kv_heads * self.head_dim
        return FlopModel(self.layers, self.width, kv_width, self.ffn_width, self.vocab)


def _weight(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape), requires_grad=False)


class Block(nn.Module):
    """One layer, as the two halves around attention: neither depends on how rows are packed."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config
        self.attention_norm = _weight(config.width)
        self.qkv = _weight(config.width + 2 * config.widths.kv_width, config.width)
        self.output = _weight(config.width, config.width)
        self.ffn_norm = _weight(config.width)
        self.gate_up = _weight(2 * config.ffn_width, config.width)
        self.down = _weight(config.width, config.ffn_width)

    def before_attention(self, hidden: Tensor, rotary: Tensor) -> tuple[Tensor, Tensor]:
        """Return the rotated query and key heads, side by side, and the value heads."""
        config = self.config
        normed = rms_norm(hidden, (config.width,), self.attention_norm, config.norm_eps)
        heads = linear(normed, self.qkv).unflatten(1, (-1, config.head_dim))
        plain, values = heads.split_with_sizes([config.heads + config.kv_heads, config.kv_heads], 1)
        cos, signed_sin = rotary.unbind(1)
        rotated = torch.addcmul(plain * cos, plain.roll(config.head_dim // 2, -1), signed_sin)
        return rotated.to(hidden.dtype), values

    def after_attention(self, hidden: Tensor, attended: Tensor) -> Tensor:
        config = self.config
        hidden = hidden + linear(attended, self.output)
        normed = rms_norm(hidden, (config.width,), self.ffn_norm, config.norm_eps)
        gate, up = linear(normed, self.gate_up).chunk(2, -1)
        return hidden + linear(silu(gate) * up, self.down)


class Transformer(nn.Module):
    """Weights are left unset: a checkpoint or a training program fills them."""

    rotary: Tensor

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config
        self.embedding = _weight(config.embedding_rows, config.width)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = _weight(config.width)
        self.head = _weight(config.vocab, config.width)
        self._compiled: dict[Callable, Callable] = {}

    def make_rotary_table(self) -> None:
        """Call once the weights are on their device, in their dtype."""
        config = self.config
        exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float32) / config.head_dim
        positions = torch.arange(config.max_positions, dtype=torch.float32)
        angles = torch.outer(positions, 1.0 / config.rope_theta**exponents)
        cos, sin = angles.cos(), angles.sin()
        table = torch.cat([cos, cos, -sin, sin], 1).view(-1, 2, 1, config.head_dim)
        dtype = torch.float32 if config.rotate_in_float32 else self.head.dtype
        self.register_buffer("rotary", table.to(self.head.device, dtype), persistent=False)

    def compile_block(self) -> None:
        """Compile the block once for all layers. Attention stays one fused call a request."""
        halves: tuple[Callable, ...] = (Block.before_attention, Block.after_attention)
        self._compiled = {half: torch.compile(half, fullgraph=True) for half in halves}

    def embed(self, token_ids: Tensor) -> Tensor:
        return embedding(token_ids, self.embedding)

    def forward(
        self,
        hidden: Tensor,
        positions: Tensor,
        segments: Sequence[Segment],
        rows: Tensor,
        row_counts: list[int] | None = None,
    ) -> Tensor:
        """Run packed [tokens, width] embeddings; return the normed states of `rows` only.

        Given how many of `rows` each segment has, the last layer finishes those rows alone.
        """
        config = self.config
        rotary = self.rotary.index_select(0, positions)
        with fused_attention_only(hidden.device):
            for layer, block in enumerate(self.blocks):
                rotated, values = self._run(Block.before_attention, block, hidden, rotary)
                queries, keys = rotated.split_with_sizes([config.heads, config.kv_heads], 1)
                only = (rows, row_counts) if row_counts and layer == config.layers - 1 else None
                attended = attend(queries, keys, values, segments, layer, only)
                if only:
                    hidden = hidden.index_select(0, rows)
                hidden = self._run(Block.after_attention, block, hidden, attended)
        states = hidden if row_counts else hidden.index_select(0, rows)
        return rms_norm(states, (config.width,), self.norm, config.norm_eps)

    def logits(self, states: Tensor) -> Tensor:
        return linear(states, self.head)

    def _run(self, half: Callable, block: nn.Module, *inputs: Tensor) -> Any:
        # torch would compile a second graph for a length of 1.
        if half not in self._compiled or len(inputs[0]) == 1:
            return half(block, *inputs)
        # detach() drops the link to a view's base, whose shape the compiler would guard on too.
        inputs = tuple(rows.detach() for rows in inputs)
        for rows in inputs:
            torch._dynamo.mark_dynamic(rows, 0)
        return self._compiled[half](block, *inputs)
