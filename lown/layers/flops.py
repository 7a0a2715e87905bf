"""The FLOPs of a forward: by the paper's formula, and as the matmuls really run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FlopModel:
    """The sizes of a language model that its FLOPs depend on."""

    num_layers: int
    hidden_size: int
    kv_size: int
    intermediate_size: int
    vocab_size: int

    def layer_flops(self, num_tokens: int, num_pairs: int) -> int:
        """Return the FLOPs of all the layers, which attend over `num_pairs` query-key pairs."""
        per_token = self.hidden_size * (
            4 * self.hidden_size + 4 * self.kv_size + 6 * self.intermediate_size
        )
        return self.num_layers * (num_tokens * per_token + 4 * num_pairs * self.hidden_size)

    def head_flops(self, num_tokens: int) -> int:
        return 2 * num_tokens * self.hidden_size * self.vocab_size

    def executed_flops(
        self, num_tokens: int, num_pairs: int, num_keys: int, num_candidates: int
    ) -> int:
        """Return the FLOPs of a forward as lown runs it.

        After the last layer's keys and values, only the candidates run, up to the head.
        """
        whole_layer = self.layer_flops(num_tokens, num_pairs) // self.num_layers
        candidates_layer = (
            self.layer_flops(num_candidates, num_candidates * num_keys) // self.num_layers
        )
        qkv_per_token = 2 * self.hidden_size * (self.hidden_size + 2 * self.kv_size)
        last_layer = candidates_layer + (num_tokens - num_candidates) * qkv_per_token
        return (self.num_layers - 1) * whole_layer + last_layer + self.head_flops(num_candidates)

    def paper_flops(self, num_tokens: int, num_pairs: int | None = None) -> int:
        """Return the paper's C(n), which charges the head for every token."""
        if num_pairs is None:
            num_pairs = num_tokens**2
        return self.layer_flops(num_tokens, num_pairs) + self.head_flops(num_tokens)
