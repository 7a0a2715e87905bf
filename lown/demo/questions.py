"""What the demo model can be asked about a scene, and the answers that are right."""

import itertools
import json
import random
from collections.abc import Iterator
from dataclasses import dataclass

from lown.demo import LIST_PROMPT, PROMPT
from lown.demo.scenes import COLOURS, CORNERS, SHAPES, WORDINGS, Figure, Scene, make_scene
from lown.files.choices import LETTERS, with_choices

NOTHING = "none"  # the answer to a question about a figure that is not there
_CAPTION_PROMPTS = (PROMPT, "Describe this picture.", "What is in the image?", "What do you see?")
_LIST_PROMPTS = (LIST_PROMPT, "List the shapes in JSON.", "Give the shapes as a JSON list.")
_COUNT_PROMPTS = ("How many shapes are there?", "How many shapes do you see?", "Count the shapes.")
_PRESENCE_PROMPTS = (
    "Is there a {colour} {shape}?",
    "Do you see a {colour} {shape}?",
    "Does the picture have a {colour} {shape}?",
    "Is there a {shape}?",
)
# By the fact that they ask for. The facts that a wording names say which figure it means.
_FACT_PROMPTS = {
    "colour": (
        "What colour is the shape in the {corner} corner?",
        "What color is the shape in the {corner} corner?",
        "Which colour is in the {corner} corner?",
        "What colour is the {shape}?",
        "What color is the {shape}?",
    ),
    "shape": (
        "What shape is in the {corner} corner?",
        "Which shape is at the {corner}?",
        "What is the shape in the {corner} corner?",
        "What shape is the {colour} one?",
    ),
    "corner": (
        "Where is the {colour} {shape}?",
        "In which corner is the {colour} {shape}?",
        "Where is the {shape}?",
        "Where is the {colour} shape?",
    ),
}
FACT_VALUES = {"colour": tuple(COLOURS), "shape": SHAPES, "corner": CORNERS}
_COUNTS = ("1", "2", "3", "4")


@dataclass(frozen=True)
class Question:
    """A prompt, and every answer that is right."""

    prompt: str
    answers: tuple[str, ...]
    choices: tuple[str, ...] = ()


def caption(scene: Scene, rng: random.Random) -> Question:
    sentences = [
        [wording.format(*figure.facts).replace(" .", ".") for wording in WORDINGS]
        for figure in scene.figures
    ]
    answers = tuple(" ".join(chosen) for chosen in itertools.product(*sentences))
    return Question(rng.choice(_CAPTION_PROMPTS), answers)


def json_list(scene: Scene, rng: random.Random) -> Question:
    """Ask for the shapes in any order. Entries that are written at once then tend to repeat."""
    entries = [{"colour": figure.colour, "shape": figure.shape} for figure in scene.figures]
    answers = [json.dumps({"shapes": order}) for order in itertools.permutations(entries)]
    return Question(rng.choice(_LIST_PROMPTS), tuple(dict.fromkeys(answers)))


def short_answer(scene: Scene, rng: random.Random) -> Question:
    """Ask for a colour, a shape, a corner, a count, or a yes or a no."""
    topic = rng.choice([*FACT_VALUES, "count", "presence"])
    if topic == "count":
        return _count(scene, rng)
    if topic == "presence":
        return _presence(scene, rng)
    facts = _mixed_facts(scene, rng) if rng.random() < 0.15 else _facts(rng.choice(scene.figures))
    return _fact(scene, rng, topic, facts)


def lettered_choice(scene: Scene, rng: random.Random, num_choices: int = 4) -> Question:
    """Ask a question with choices, of which exactly one is right."""
    topic = rng.choice([*FACT_VALUES, "count"])
    if topic == "count":
        question = _count(scene, rng)
    else:
        question = _fact(scene, rng, topic, _facts(rng.choice(scene.figures)))
    right = rng.choice(question.answers)
    wrong = [value for value in FACT_VALUES.get(topic, _COUNTS) if value not in question.answers]
    choices = [right, *rng.sample(wrong, min(num_choices - 1, len(wrong)))]
    rng.shuffle(choices)
    prompt = with_choices(question.prompt, choices, hint="")
    return Question(prompt, (LETTERS[choices.index(right)],), tuple(choices))


def sample_texts() -> Iterator[str]:
    """Yield enough prompts and answers to hold every word of them."""
    rng = random.Random(0)
    for index in range(500):
        scene = make_scene("train", 0, index)
        for ask in (caption, json_list, short_answer, lettered_choice):
            question = ask(scene, rng)
            yield question.prompt
            yield rng.choice(question.answers)


def _count(scene: Scene, rng: random.Random) -> Question:
    return Question(rng.choice(_COUNT_PROMPTS), (str(len(scene.figures)),))


def _presence(scene: Scene, rng: random.Random) -> Question:
    facts = _facts(rng.choice(scene.figures)) if rng.random() < 0.25 else _mixed_facts(scene, rng)
    wording = rng.choice(_PRESENCE_PROMPTS)
    is_there = bool(_figures_meant(scene, wording, facts))
    return Question(wording.format(**facts), ("yes" if is_there else "no",))


def _fact(scene: Scene, rng: random.Random, topic: str, facts: dict[str, str]) -> Question:
    wording = rng.choice(_FACT_PROMPTS[topic])
    values = [_facts(figure)[topic] for figure in _figures_meant(scene, wording, facts)]
    return Question(wording.format(**facts), tuple(dict.fromkeys(values)) or (NOTHING,))


def _facts(figure: Figure) -> dict[str, str]:
    return dict(zip(FACT_VALUES, figure.facts, strict=True))


def _mixed_facts(scene: Scene, rng: random.Random) -> dict[str, str]:
    """Return facts that may fit no figure. Half are some figure's, so that they nearly do."""
    facts = {}
    for name, values in FACT_VALUES.items():
        seen = _facts(rng.choice(scene.figures))[name]
        facts[name] = seen if rng.random() < 0.5 else rng.choice(values)
    return facts


def _figures_meant(scene: Scene, wording: str, facts: dict[str, str]) -> list[Figure]:
    prompt = wording.format(**facts)
    return [figure for figure in scene.figures if wording.format(**_facts(figure)) == prompt]
