"""The FLOPs of a forward: by the paper's formula, and as the matrix products really run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FlopModel:
    """The sizes of a language model that its FLOPs depend on."""

    layers: int
    width: int
    kv_width: int
    ffn_width: int
    vocab: int

    def layer_flops(self, rows: int, pairs: int) -> int:
        """All layers on `rows` tokens, with `pairs` query-key pairs attended."""
        per_row = self.width * (4 * self.width + 4 * self.kv_width + 6 * self.ffn_width)
        return self.layers * (rows * per_row + 4 * pairs * self.width)

    def head_flops(self, rows: int) -> int:
        return 2 * rows * self.width * self.vocab

    def executed_flops(self, rows: int, pairs: int, keys: int, candidates: int) -> int:
        """Past the last layer's keys and values, only the candidates run, and then the head."""
        whole_layer = self.layer_flops(rows, pairs) // self.layers
        candidates_layer = self.layer_flops(candidates, candidates * keys) // self.layers
        qkv_a_row = 2 * self.width * (self.width + 2 * self.kv_width)
        last_layer = candidates_layer + (rows - candidates) * qkv_a_row
        return (self.layers - 1) * whole_layer + last_layer + self.head_flops(candidates)

    def paper_flops(self, rows: int, pairs: int | None = None) -> int:
        """The paper's C(n), which charges the head for every row."""
        return self.layer_flops(rows, rows**2 if pairs is None else pairs) + self.head_flops(rows)
