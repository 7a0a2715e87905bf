"""What a decode cost: the paper's formula, and the matrix products that really ran."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Widths:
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
        projection = 2 * self.width * (self.width + 2 * self.kv_width)
        last = (
            self.layer_flops(candidates, candidates * keys) // self.layers
            + (rows - candidates) * projection
        )
        earlier = self.layer_flops(rows, pairs) // self.layers * (self.layers - 1)
        return earlier + last + self.head_flops(candidates)

    def paper_flops(self, rows: int, pairs: int | None = None) -> int:
        """The paper's C(n), which charges the head for every row."""
        return self.layer_flops(rows, rows**2 if pairs is None else pairs) + self.head_flops(rows)


@dataclass
class Cost:
    """The cost of one request. A figure that the decoder cannot know is `None`."""

    full_forwards: int = 0
    text_forwards: int = 0
    visual_tokens: int | None = None
    # The paper's formula: this decode over `steps` whole, unpruned FULL forwards.
    relative_flops: float | None = None
    # Matrix products that ran, the vision tower excluded.
    executed_flops: int | None = None
    # Wall time. In a batch, this request's share of it.
    seconds: float = 0.0
    # A pruner's scoring, which both FLOP figures include, and the visual tokens that it kept.
    scoring_flops: int | None = None
    kept_visual_tokens: int | None = None
