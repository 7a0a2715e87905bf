"""The demo model's world: generated scenes, their captions, and how a caption is scored."""

import random
import re
from dataclasses import dataclass

from PIL import Image, ImageDraw

SIZE = 128
COLOURS = {
    "red": (220, 50, 47),
    "green": (40, 160, 70),
    "blue": (40, 90, 220),
    "yellow": (240, 200, 30),
    "purple": (150, 60, 190),
    "black": (30, 30, 30),
}
SHAPES = ("circle", "square", "triangle", "cross")
CORNERS = ("top left", "top right", "bottom left", "bottom right")
# Each sentence picks its wording at random, so no single forward can settle a caption.
WORDINGS = (
    "you can see a {} {} and it lies in the {} corner .",
    "the picture shows a {} {} and it sits at the {} corner .",
    "we have here a {} {} and it is near the {} corner .",
)
_SUPERSAMPLING = 2


@dataclass(frozen=True)
class Figure:
    """One coloured shape. Its centre and its radius are in pixels."""

    colour: str
    shape: str
    corner: str
    x: int
    y: int
    radius: int

    @property
    def facts(self) -> tuple[str, str, str]:
        return self.colour, self.shape, self.corner


@dataclass(frozen=True)
class Scene:
    """One to three figures on a grey ground, each in a corner of its own."""

    figures: tuple[Figure, ...]  # in reading order
    grey: int

    def draw(self) -> Image.Image:
        image = Image.new("RGB", (SIZE * _SUPERSAMPLING,) * 2, (self.grey,) * 3)
        pen = ImageDraw.Draw(image)
        for figure in self.figures:
            x, y, r = (value * _SUPERSAMPLING for value in (figure.x, figure.y, figure.radius))
            fill = COLOURS[figure.colour]
            if figure.shape == "circle":
                pen.ellipse((x - r, y - r, x + r, y + r), fill)
            elif figure.shape == "square":
                pen.rectangle((x - r, y - r, x + r, y + r), fill)
            elif figure.shape == "triangle":
                pen.polygon([(x, y - r), (x + r, y + r), (x - r, y + r)], fill)
            else:
                pen.rectangle((x - r, y - r // 3, x + r, y + r // 3), fill)
                pen.rectangle((x - r // 3, y - r, x + r // 3, y + r), fill)
        return image.reduce(_SUPERSAMPLING)

    def caption(self, rng: random.Random) -> str:
        return " ".join(rng.choice(WORDINGS).format(*figure.facts) for figure in self.figures)

    def fact_score(self, text: str) -> float:
        """Return the share of colours, shapes and corners that `text` gets right.

        Each sentence is held to one figure. A figure left out or invented is three wrong facts.
        """
        said = [_stated_facts(sentence) for sentence in _sentences(text)]
        right = sum(
            stated == true
            for facts, figure in zip(said, self.figures, strict=False)
            for stated, true in zip(facts, figure.facts, strict=True)
        )
        return right / (3 * max(len(said), len(self.figures)))


def make_scene(split: str, seed: int, index: int) -> Scene:
    """Return a seeded scene. The splits "train" and "test" are separate random streams."""
    rng = random.Random(f"{split}/{seed}/{index}")
    half = SIZE // 2
    figures = []
    for corner in sorted(rng.sample(range(len(CORNERS)), rng.randint(1, 3))):
        radius = rng.randint(14, 24)
        x = half * (corner % 2) + rng.randint(radius + 2, half - radius - 2)
        y = half * (corner // 2) + rng.randint(radius + 2, half - radius - 2)
        colour, shape = rng.choice(list(COLOURS)), rng.choice(SHAPES)
        figures.append(Figure(colour, shape, CORNERS[corner], x, y, radius))
    return Scene(tuple(figures), rng.randint(205, 250))


def grammar_score(text: str) -> float:
    """Return the share of sentences that follow one wording from start to end, right or wrong."""
    sentences = _sentences(text)
    well_formed = sum(
        any(f"{sentence} ." == wording.format(*_stated_facts(sentence)) for wording in WORDINGS)
        for sentence in sentences
    )
    return well_formed / max(len(sentences), 1)


def _sentences(text: str) -> list[str]:
    return [sentence.strip() for sentence in text.split(".") if sentence.strip()]


def _stated_facts(sentence: str) -> list[str | None]:
    """Return a sentence's colour, shape and corner. Each is `None` unless exactly one is named."""
    found = (re.findall("|".join(words), sentence) for words in (COLOURS, SHAPES, CORNERS))
    return [words[0] if len(words) == 1 else None for words in found]
