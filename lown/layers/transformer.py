"""The one language model: Llama's arithmetic, with no causal mask, on packed rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, rms_norm, silu

from lown.layers.attention import Segment, attend, fused_attention_only
from lown.layers.flops import FlopModel
from lown.layers.linear import Head, Linear, StoredLayer, TensorSource, Weight
from lown.layers.names import LanguageNames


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
    qkv_bias: bool = False

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    @property
    def widths(self) -> FlopModel:
        kv_width = self.kv_heads * self.head_dim
        return FlopModel(self.layers, self.width, kv_width, self.ffn_width, self.vocab)


class Block(nn.Module):
    """One layer, as the two halves around attention: neither depends on how rows are packed."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config
        kv_width = config.kv_heads * config.head_dim
        self.attention_norm = Weight(config.width)
        self.qkv = Linear(config.width, [config.width, kv_width, kv_width], config.qkv_bias)
        self.output = Linear(config.width, [config.width])
        self.ffn_norm = Weight(config.width)
        self.gate_up = Linear(config.width, [config.ffn_width, config.ffn_width])
        self.down = Linear(config.ffn_width, [config.width])

    def before_attention(self, hidden: Tensor, rotary: Tensor) -> tuple[Tensor, Tensor]:
        """Return the rotated query and key heads, side by side, and the value heads."""
        config = self.config
        normed = rms_norm(hidden, (config.width,), self.attention_norm.weight, config.norm_eps)
        heads = self.qkv(normed).unflatten(1, (-1, config.head_dim))
        plain, values = heads.split_with_sizes([config.heads + config.kv_heads, config.kv_heads], 1)
        cos, signed_sin = rotary.unbind(1)
        rotated = torch.addcmul(plain * cos, plain.roll(config.head_dim // 2, -1), signed_sin)
        return rotated.to(hidden.dtype), values

    def after_attention(self, hidden: Tensor, attended: Tensor) -> Tensor:
        config = self.config
        hidden = hidden + self.output(attended)
        normed = rms_norm(hidden, (config.width,), self.ffn_norm.weight, config.norm_eps)
        gate, up = self.gate_up(normed).chunk(2, -1)
        return hidden + self.down(silu(gate) * up)


class Transformer(nn.Module):
    """Weights are left unset: a checkpoint or a training program fills them."""

    rotary: Tensor

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config
        self.embedding = Weight(config.embedding_rows, config.width)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = Weight(config.width)
        self.head = Head(config.width, config.vocab)
        self._compiled: dict[Callable, Callable] = {}

    @classmethod
    def blank(cls, config: TransformerConfig) -> "Transformer":
        """Shapes alone, on the meta device, ready for `load`."""
        with torch.device("meta"):
            return cls(config)

    def stored_layers(self, names: LanguageNames) -> Iterator[tuple[StoredLayer, list[str]]]:
        """Each layer, with the names of the stored layers that it is made of."""
        yield self.embedding, [names.embedding]
        yield self.norm, [names.norm]
        yield self.head, [names.head]
        for index, block in enumerate(self.blocks):
            for attribute, layer in block.named_children():
                assert isinstance(layer, StoredLayer)
                yield layer, names.in_block(index, attribute)

    def stored_tensors(self, names: LanguageNames) -> Iterator[tuple[str, Tensor]]:
        for layer, stored in self.stored_layers(names):
            yield from layer.stored_tensors(stored)

    def load(
        self, source: TensorSource, names: LanguageNames, device: torch.device, dtype: torch.dtype
    ) -> None:
        for layer, stored in self.stored_layers(names):
            layer.load(source, stored, device, dtype)
        self.eval()
        self.make_rotary_table()

    def make_rotary_table(self) -> None:
        """Call once the weights are on their device, in their dtype."""
        config = self.config
        exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float32) / config.head_dim
        positions = torch.arange(config.max_positions, dtype=torch.float32)
        angles = torch.outer(positions, 1.0 / config.rope_theta**exponents)
        cos, sin = angles.cos(), angles.sin()
        table = torch.cat([cos, cos, -sin, sin], 1).view(-1, 2, 1, config.head_dim)
        dtype = torch.float32 if config.rotate_in_float32 else self.head.weight.dtype
        self.register_buffer("rotary", table.to(self.head.weight.device, dtype), persistent=False)

    def compile_block(self) -> None:
        """Compile the block once for all layers. Attention stays one fused call a request."""
        halves: tuple[Callable, ...] = (Block.before_attention, Block.after_attention)
        self._compiled = {half: torch.compile(half, fullgraph=True) for half in halves}

    def embed(self, token_ids: Tensor) -> Tensor:
        return embedding(token_ids, self.embedding.weight)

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
        return rms_norm(states, (config.width,), self.norm.weight, config.norm_eps)

    def logits(self, states: Tensor) -> Tensor:
        return self.head(states)

    def _run(self, half: Callable, block: nn.Module, *inputs: Tensor) -> Any:
        # torch would compile a second graph for a length of 1.
        if half not in self._compiled or len(inputs[0]) == 1:
            return half(block, *inputs)
        # detach() drops the link to a view's base, whose shape the compiler would guard on too.
        inputs = tuple(rows.detach() for rows in inputs)
        for rows in inputs:
            torch._dynamo.mark_dynamic(rows, 0)
        return self._compiled[half](block, *inputs)
