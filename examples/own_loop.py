"""A plain masked-diffusion loop, and the same loop turned into LOWN with one more op."""

from collections.abc import Callable

import torch
from own_model import ToyModel

from lown_kernels import certify_and_select, predict, select_top

Forward = Callable[[torch.Tensor, bool], torch.Tensor]  # (response ids, with the image) to logits


def plain(forward: Forward, mask_id: int, length: int, k: int) -> list[int]:
    response = torch.full((1, length), mask_id)
    while (masked := response == mask_id).any():
        tokens, confidence = predict(forward(response[0], True)[None], banned=[mask_id])
        response = torch.where(select_top(confidence, masked, k), tokens, response)
    return response[0].tolist()


def with_lown(forward: Forward, mask_id: int, length: int, k: int) -> list[int]:
    response = torch.full((1, length), mask_id)
    anchor, confidence = torch.full((1, length), -1), torch.zeros(1, length)  # no anchor yet
    while (masked := response == mask_id).any():
        text, _ = predict(forward(response[0], False)[None], banned=[mask_id], confidence=False)
        step = certify_and_select(text, anchor, confidence, response, masked, k)
        if step.needs_full.item():  # the views disagree: look at the image
            anchor, confidence = predict(forward(response[0], True)[None], banned=[mask_id])
            step = certify_and_select(text, anchor, confidence, response, masked, k, fresh=True)
        response = torch.where(step.unmask, anchor, response)
    return response[0].tolist()


if __name__ == "__main__":
    for decoder in (plain, with_lown):
        model = ToyModel()
        tokens = decoder(model.forward, model.mask_id, length=16, k=1)
        print(f"{decoder.__name__}: {model.looks} FULL forwards, {tokens}")
