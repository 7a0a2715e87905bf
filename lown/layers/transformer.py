"""The one language model: Llama's arithmetic, with no causal mask, on packed tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding
from torch.utils._pytree import tree_map

from lown.layers.attention import Attention, AttentionProbe, SpanAttention, TunedAttention
from lown.layers.batch import ForwardBatch, whole_sequences
from lown.layers.eight_bit import EightBitLinear
from lown.layers.flops import FlopModel
from lown.layers.fused import REFERENCE_KERNELS, LayerKernels
from lown.layers.linear import Head, Linear, StoredLayer, TensorSource, Weight
from lown.layers.names import LanguageNames
from lown.layers.precisions import QUANTIZED_LAYERS
from lown.layers.trials import LayerSizes, Rows

# Entering compiled code costs the host more than it saves a short forward.
_MIN_TOKENS_TO_COMPILE = 256


@dataclass(frozen=True)
class TransformerConfig:
    """The language model's sizes and constants."""

    num_layers: int
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    intermediate_size: int
    vocab_size: int  # the number of logits
    embedding_rows: int
    rope_theta: float
    norm_eps: float
    max_positions: int
    rotate_in_float32: bool = False
    qkv_bias: bool = False
    quantize: str | None = None  # how the blocks' matrices are stored

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_heads

    @property
    def cached_values_per_token(self) -> int:
        return 2 * self.num_layers * self.num_kv_heads * self.head_dim

    @property
    def layer_sizes(self) -> LayerSizes:
        sizes = (
            self.num_heads,
            self.num_kv_heads,
            self.head_dim,
            self.intermediate_size,
            self.vocab_size,
        )
        return LayerSizes(*sizes, self.rotate_in_float32, self.linear_class.recipe)

    @property
    def linear_class(self) -> type[Linear]:
        return QUANTIZED_LAYERS[self.quantize] if self.quantize else Linear

    @property
    def flop_model(self) -> FlopModel:
        kv_size = self.num_kv_heads * self.head_dim
        return FlopModel(
            self.num_layers, self.hidden_size, kv_size, self.intermediate_size, self.vocab_size
        )


class Block(nn.Module):
    """One layer, as the two halves around attention: neither depends on the packing."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config
        kv_size = config.num_kv_heads * config.head_dim
        linear = config.linear_class
        # With an eight-bit recipe, the norm and SwiGLU round the rows that the next matmul takes.
        self.recipe = linear.recipe
        self.attention_norm = Weight(config.hidden_size)
        self.qkv = linear(
            config.hidden_size, [config.hidden_size, kv_size, kv_size], config.qkv_bias
        )
        self.output = linear(config.hidden_size, [config.hidden_size])
        self.ffn_norm = Weight(config.hidden_size)
        self.gate_up = linear(
            config.hidden_size, [config.intermediate_size, config.intermediate_size]
        )
        self.down = linear(config.intermediate_size, [config.hidden_size])

    def before_attention(
        self,
        normed: Rows,
        rotary: Tensor,
        kernels: LayerKernels,
        cache: Tensor | None = None,
        cache_slots: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the queries, keys and values. The last two also go to this layer's cache."""
        heads = self.qkv(normed).view(rotary.shape[0], -1, self.config.head_dim)
        return kernels.rotate_and_store(heads, rotary, self.config.num_kv_heads, cache, cache_slots)

    def after_attention(
        self,
        hidden: Tensor,
        attended: Tensor,
        next_norm: Tensor,
        kernels: LayerKernels,
        is_last: bool = False,
    ) -> tuple[Tensor, Any]:
        """Return the residual stream, and its norm for the next block or for the head."""
        eps, recipe = self.config.norm_eps, self.recipe
        update = self.output(attended)
        hidden, normed = kernels.add_rms_norm(hidden, update, self.ffn_norm.weight, eps, recipe)
        update = self.down(kernels.swiglu(self.gate_up(normed), recipe))
        return kernels.add_rms_norm(hidden, update, next_norm, eps, None if is_last else recipe)


class CompiledHalves:
    """The block's two halves under `torch.compile`, once for all layers and lengths."""

    def __init__(self, kernels: LayerKernels) -> None:
        self._kernels = kernels
        self._before = torch.compile(Block.before_attention, fullgraph=True)
        self._after = torch.compile(Block.after_attention, fullgraph=True)

    def before_attention(self, block: Block, normed: Rows, rotary: Tensor) -> Any:
        return self._before(
            block,
            tree_map(_with_dynamic_length, normed),
            _with_dynamic_length(rotary),
            self._kernels,
        )

    def after_attention(
        self, block: Block, hidden: Tensor, attended: Tensor, next_norm: Tensor
    ) -> Any:
        inputs = (_with_dynamic_length(hidden), _with_dynamic_length(attended), next_norm)
        return self._after(block, *inputs, self._kernels)


def _with_dynamic_length(rows: Tensor) -> Tensor:
    # detach() drops the link to a view's base, whose shape the compiler would guard on too.
    rows = rows.detach()
    torch._dynamo.mark_dynamic(rows, 0)
    return rows


class Transformer(nn.Module):
    """The language model. Its weights are unset until a checkpoint or training fills them."""

    rotary: Tensor

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config
        self.embedding = Weight(config.embedding_rows, config.hidden_size)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.num_layers))
        self.norm = Weight(config.hidden_size)
        self.head = Head(config.hidden_size, config.vocab_size)
        self.kernels = REFERENCE_KERNELS
        self.long_attention = TunedAttention(
            config.num_layers, config.num_heads, config.num_kv_heads, config.head_dim
        )
        self._compiled: CompiledHalves | None = None

    @classmethod
    def blank(cls, config: TransformerConfig) -> "Transformer":
        """Return a model on the meta device, which holds only shapes and is ready for `load`."""
        with torch.device("meta"):
            return cls(config)

    def stored_layers(self, names: LanguageNames) -> Iterator[tuple[StoredLayer, list[str]]]:
        """Yield each layer, with the names of the stored layers that it is made of."""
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

    def use_kernels(self, kernels: LayerKernels) -> None:
        self.kernels = kernels
        for layer in self.modules():
            if isinstance(layer, EightBitLinear):
                layer.kernels = kernels

    def make_rotary_table(self) -> None:
        """Compute each position's rotation. The weights must have their device and dtype."""
        config = self.config
        exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float32) / config.head_dim
        positions = torch.arange(config.max_positions, dtype=torch.float32)
        angles = torch.outer(positions, 1.0 / config.rope_theta**exponents)
        cos, sin = angles.cos(), angles.sin()
        table = torch.cat([cos, cos, -sin, sin], 1).view(-1, 2, 1, config.head_dim)
        dtype = torch.float32 if config.rotate_in_float32 else self.head.weight.dtype
        self.register_buffer("rotary", table.to(self.head.weight.device, dtype), persistent=False)

    def compile_block(self) -> None:
        """Compile the block for long forwards. Attention stays outside the compiled code."""
        # The compiler fuses the plain ops by itself, but not a row's rounding to eight bits.
        kernels = REFERENCE_KERNELS
        if self.config.linear_class.recipe:
            kernels = replace(self.kernels, rotate_and_store=kernels.rotate_and_store)
        self._compiled = CompiledHalves(kernels)

    @property
    def is_compiled(self) -> bool:
        return self._compiled is not None

    def embed(self, token_ids: Tensor) -> Tensor:
        return embedding(token_ids, self.embedding.weight)

    def forward(
        self,
        hidden: Tensor,
        batch: ForwardBatch[Tensor],
        attention: Attention,
        cache: Tensor | None = None,
        probes: Sequence[AttentionProbe] = (),
    ) -> Tensor:
        """Run the batch's [rows, hidden_size] embeddings, and return its logit rows' normed states.

        `cache` is a whole arena: [layers, 2, tokens, num_kv_heads, head_dim].
        """
        kernels = self.kernels
        blocks = cast(list[Block], list(self.blocks))
        norms = [*(block.attention_norm.weight for block in blocks), self.norm.weight]
        is_long = hidden.shape[0] >= _MIN_TOKENS_TO_COMPILE and not attention.is_short
        compiled = self._compiled if is_long else None
        rotary = self.rotary.index_select(0, batch.positions)
        cache_slots = None if cache is None else batch.cache_slots
        eps, recipe = self.config.norm_eps, blocks[0].recipe
        hidden, normed = kernels.add_rms_norm(hidden, None, norms[0], eps, recipe)

        for layer, block in enumerate(blocks):
            layer_cache = None if cache is None else cache[layer]
            if compiled and layer_cache is None:
                queries, keys, values = compiled.before_attention(block, normed, rotary)
            else:
                queries, keys, values = block.before_attention(
                    normed, rotary, kernels, layer_cache, cache_slots
                )
            for probe in probes:
                probe.add(queries, keys)
            if layer_cache is not None:
                keys, values = layer_cache.unbind()

            # Past the last layer's keys and values, only the logit rows matter.
            is_last = layer == len(blocks) - 1
            if is_last:
                queries = queries.index_select(0, batch.logit_rows)
                hidden = hidden.index_select(0, batch.logit_rows)
            attended = attention(queries, keys, values, is_last).flatten(1)
            next_norm = norms[layer + 1]
            if compiled and not is_last:
                hidden, normed = compiled.after_attention(block, hidden, attended, next_norm)
            else:
                hidden, normed = block.after_attention(
                    hidden, attended, next_norm, kernels, is_last
                )
        return normed

    def run_sequences(
        self, hidden: Tensor, lengths: Sequence[int], positions: Tensor, logit_rows: Tensor
    ) -> Tensor:
        """Run `forward` on whole sequences packed end to end, with no cache, as training does."""
        batch = whole_sequences(lengths, positions.cpu().numpy(), logit_rows.cpu().numpy())
        arrays = vars(batch).items()
        tensors = {name: torch.from_numpy(array).to(hidden.device) for name, array in arrays}
        return self(hidden, ForwardBatch(**tensors), SpanAttention(batch))

    def logits(self, states: Tensor) -> Tensor:
        return self.head(states)
