"""A policy of your own, around a model that lown loaded: look at the image at most a few times.

It follows LOWN until its FULL forwards are spent. After that it keeps the last FULL forward's
tokens even where the text-only test fails.
"""

from collections.abc import Callable

import torch
from torch import Tensor

import lown
from lown.demo import PROMPT
from lown.demo.scenes import make_scene
from lown_kernels import certify_and_select, predict

GEN_LENGTH = 48
Forward = Callable[[Tensor, bool], Tensor]


def capped(forward: Forward, model: lown.Model, most_looks: int) -> tuple[list[int], int]:
    """The response, and the number of FULL forwards that it took."""
    response = torch.full((1, GEN_LENGTH), model.mask_id, device=model.device)
    anchor = torch.full_like(response, -1)  # no FULL forward yet
    confidence = torch.zeros(1, GEN_LENGTH, device=model.device)
    looks = 0
    while (masked := response == model.mask_id).any():
        if looks == most_looks:
            unmask = masked
        else:
            text, _ = predict(forward(response[0], False)[None], banned=model.banned)
            step = certify_and_select(text, anchor, confidence, response, masked, k=1)
            if step.needs_full.item():
                looks += 1
                anchor, confidence = predict(forward(response[0], True)[None], banned=model.banned)
                step = certify_and_select(text, anchor, confidence, response, masked, 1, fresh=True)
            unmask = step.unmask
        response = torch.where(unmask, anchor, response)
    return response[0].tolist(), looks


if __name__ == "__main__":
    model = lown.load("demo")
    forward = model.prepare(PROMPT, make_scene("test", 0, 0).draw())  # the image is encoded once

    result = lown.decode(
        forward,
        mask_id=model.mask_id,
        banned=model.banned,
        gen_length=GEN_LENGTH,
        device=model.device,
    )
    text = model.tokenizer.decode(result.tokens)
    print(f"LOWN: {result.cost.full_forwards} FULL forwards, {text}")
    for most_looks in (GEN_LENGTH, 3, 1):
        tokens, looks = capped(forward, model, most_looks)
        print(f"at most {most_looks}: {looks} FULL forwards, {model.tokenizer.decode(tokens)}")
