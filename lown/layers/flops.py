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

    def layer_flops(self, num_tokens: int, num_pairs: int) -> int:
        """Return the FLOPs of all the layers, which attend over `num_pairs` query-key pairs."""
        per_token = self.width * (4 * self.width + 4 * self.kv_width + 6 * self.ffn_width)
        return self.layers * (num_tokens * per_token + 4 * num_pairs * self.width)

    def head_flops(self, num_tokens: int) -> int:
        return 2 * num_tokens * self.width * self.vocab

    def executed_flops(
        self, num_tokens: int, num_pairs: int, num_keys: int, num_candidates: int
    ) -> int:
        """Return the FLOPs of a forward as lown runs it.

        After the last layer's keys and values, only the candidates run, up to the head.
        """
        whole_layer = self.layer_flops(num_tokens, num_pairs) // self.layers
        candidates_layer = (
            self.layer_flops(num_candidates, num_candidates * num_keys) // self.layers
        )
        qkv_per_token = 2 * self.width * (self.width + 2 * self.kv_width)
        last_layer = candidates_layer + (num_tokens - num_candidates) * qkv_per_token
        return (self.layers - 1) * whole_layer + last_layer + self.head_flops(num_candidates)

    def paper_flops(self, num_tokens: int, num_pairs: int | None = None) -> int:
        """Return the paper's C(n), which charges the head for every token."""
        if num_pairs is None:
            num_pairs = num_tokens**2
        return self.layer_flops(num_tokens, num_pairs) + self.head_flops(num_tokens)
