"""A policy of your own, around a model that lown loaded: look at the image at most a few times.

It follows LOWN until its FULL forwards are spent. Then it writes all that the last one predicted.
"""

import torch

import lown
from lown.demo import PROMPT
from lown.demo.scenes import make_scene
from lown_kernels import certify_and_select, predict

GEN_LENGTH = 48
ACCEPT = "factor:1"

model = lown.load("demo")
end_of_turn = model.tokenizer.token_id("<|eot_id|>")
forward = model.prepare(PROMPT, make_scene("test", 0, 0).draw())  # the image is encoded once


def capped(most_looks: int) -> tuple[list[int], int]:
    """The answer's tokens, and the number of FULL forwards that it took."""
    response = torch.full((1, GEN_LENGTH), model.mask_id, device=model.device)
    anchor = torch.full_like(response, -1)  # no FULL forward yet
    confidence = torch.zeros(1, GEN_LENGTH, device=model.device)
    looks = 0
    while True:
        before_end = (response == end_of_turn).cumsum(1) == 0
        candidates = (response == model.mask_id) & before_end
        if not candidates.any():
            return response[before_end].tolist(), looks
        if looks == most_looks:
            response = torch.where(candidates, anchor, response)
            continue

        text, _ = predict(forward(response[0], False)[None], banned=model.banned)
        step = certify_and_select(text, anchor, confidence, response, candidates, 1, accept=ACCEPT)
        if step.needs_full.item():
            looks += 1
            anchor, confidence = predict(forward(response[0], True)[None], banned=model.banned)
            step = certify_and_select(text, anchor, confidence, response, candidates, 1, fresh=True)
        response = torch.where(step.unmask, anchor, response)


result = lown.decode(
    forward,
    mask_id=model.mask_id,
    banned=model.banned,
    gen_length=GEN_LENGTH,
    stop=[[end_of_turn]],
    accept=ACCEPT,
    device=model.device,
)
print(f"LOWN: {result.cost.full_forwards} FULL forwards, {model.tokenizer.decode(result.tokens)}")
for most_looks in (GEN_LENGTH, 2, 1):
    tokens, looks = capped(most_looks)
    print(f"at most {most_looks}: {looks} FULL forwards, {model.tokenizer.decode(tokens)}")
