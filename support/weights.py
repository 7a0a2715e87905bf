"""What the tests of quantisation and of adapters share."""

import torch

TOKEN_IDS = torch.arange(1, 37, 3)


class Stored:
    """Stands in for a checkpoint."""

    def __init__(self, tensors):
        self.tensors = tensors

    def copy_into(self, name, target, first_row=0):
        target.copy_(self.tensors[name][first_row:][: len(target)])


@torch.inference_mode()
def logits(model):
    """Of a short text, at every position."""
    transformer = model.parts.transformer
    positions = torch.arange(len(TOKEN_IDS), device=model.device)
    hidden = transformer.embed(TOKEN_IDS.to(model.device))
    states = transformer.run_sequences(hidden, [len(hidden)], positions, positions)
    return transformer.logits(states)


def weights(model):
    """Every tensor, under its name in the checkpoint."""
    loaded = model.parts
    language = loaded.transformer.stored_tensors(loaded.family.tensors)
    return dict([*language, *loaded.vision.stored_tensors()])
