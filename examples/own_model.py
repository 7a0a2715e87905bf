"""Bring your own model: `lown.decode` needs only a function from response ids to logits."""

import torch
from torch import nn

import lown


class ToyModel(nn.Module):
    """A bidirectional transformer with random weights, a fixed prompt and a made-up image."""

    vocab, mask_id, width = 100, 99, 32

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.tokens = nn.Embedding(self.vocab, self.width)
        self.positions = nn.Embedding(512, self.width)
        self.layer = nn.TransformerEncoderLayer(self.width, 4, 64, dropout=0, batch_first=True)
        self.head = nn.Linear(self.width, self.vocab)
        self.image = torch.randn(256, self.width)  # a vision tower's output, computed once
        self.prompt = torch.tensor([5, 17, 42])
        self.looks = 0

    def forward(self, response_ids: torch.Tensor, with_image: bool) -> torch.Tensor:
        hidden = torch.cat([self.image, self.tokens(torch.cat([self.prompt, response_ids]))])
        hidden = hidden + self.positions(torch.arange(len(hidden)))
        if not with_image:
            # Drop the visual rows after positions are given: the rest must keep their own.
            hidden = hidden[len(self.image) :]
        self.looks += with_image
        return self.head(self.layer(hidden[None])[0, -len(response_ids) :])


if __name__ == "__main__":
    model = ToyModel()
    result = lown.decode(model.forward, mask_id=model.mask_id, gen_length=16, device="cpu")
    print(f"lown.decode: {result.cost.full_forwards} FULL forwards, {result.tokens}")
