import pytest
import torch

import lown
from lown.demo import PROMPT
from support.helpers import answer, demo_request, scene, steps_of


@pytest.mark.parametrize(
    "options", [{}, {"suffix": "red"}, {"prefix_lm": True}, {"image_mode": "anyres"}]
)
def test_a_loop_around_a_prepared_model_gives_the_engines_steps(demo, options):
    forward = demo.prepare(PROMPT, [scene(0)], **options)
    for gen_length in (48, 7):
        ours = lown.decode(
            forward, mask_id=demo.mask_id, banned=demo.banned, gen_length=gen_length, device="cpu"
        )
        engines = answer(demo, demo_request(gen_length=gen_length, stop=[], **options))
        assert steps_of(ours) == steps_of(engines)


def test_the_image_is_encoded_once_and_only_the_full_view_sees_it(demo, monkeypatch):
    one, other = demo.prepare(PROMPT, scene(0)), demo.prepare(PROMPT, scene(1))
    monkeypatch.setattr(demo.parts.vision, "encode", None)
    masks = [demo.mask_id] * 5
    assert torch.equal(one(masks, False), other(torch.tensor(masks), False))
    assert not torch.equal(one(masks, True), other(masks, True))
    with torch.autocast("cpu"):
        logits = one(masks, True)
    assert (len(logits), logits.dtype) == (5, demo.dtype)
    logits[:, demo.banned] = -torch.inf  # the caller may change them


def test_bad_input(demo):
    with pytest.raises(ValueError, match=r"cache is an option of the loop"):
        demo.prepare(PROMPT, scene(0), cache="dual")
    forward = demo.prepare(PROMPT, scene(0))
    for response in ([], [10**6], [-1], torch.zeros(1, 4, dtype=torch.int64)):
        with pytest.raises(ValueError, match="response_ids"):
            forward(response, True)
