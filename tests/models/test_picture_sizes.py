"""Every family answers about a picture of any shape, with as many tokens as it planned."""

import random

import pytest
from PIL import Image

from lown.engine.planning import make_plan
from lown.models.loading import FAMILIES
from lown.request import Request

# With these, every grid has one row or one column at least once.
CORNERS = [(1, 1), (1, 150), (150, 1), (20, 300), (300, 20), (28, 28), (5, 900), (900, 5)]


def seeded_sizes(seed, count):
    generator = random.Random(seed)
    for _ in range(count):
        short = round(2 ** generator.uniform(0, 8))
        long = min(round(short * 2 ** generator.uniform(0, 7)), 2000)
        yield generator.choice([(short, long), (long, short)])


@pytest.mark.parametrize("family", FAMILIES)
def test_the_planned_tokens_are_the_real_ones(tiny, family, monkeypatch):
    model = tiny(family)
    encode, encoded = model.parts.vision.encode, []
    monkeypatch.setattr(
        model.parts.vision, "encode", lambda *a: encoded.append(encode(*a)) or encoded[-1]
    )
    modes = {"dream-vl": [None], "mmada": ["crop", "squash"]}.get(family, [None, None, "pad"])
    sizes = [*CORNERS, *seeded_sizes(family, 4)]
    if family == "mmada":  # its grid is always the same, and is slow to encode
        sizes = sizes[:3]
    for index, size in enumerate(sizes):
        options = {"image_mode": modes[index % len(modes)], "gen_length": 1, "stop": []}
        request = Request([5, -200, 6], [Image.effect_noise(size, 50)], **options)
        planned = make_plan(model.parts, request).visual_tokens
        result = model.generate(**vars(request))
        assert (len(result.tokens), result.cost.visual_tokens) == (1, planned), size
        assert len(encoded[-1].embeddings) == planned, size
