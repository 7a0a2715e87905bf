"""What the demo model's middle layers are taught, on the way to an answer.

To choose a letter, the model must look a figure up, know each choice's words, and match the two. No
one of those lowers the loss without the others, so alone it stays at chance. A hint rewards each.
"""

from collections.abc import Sequence

from lown.demo.questions import FACT_VALUES, NOTHING, Question
from lown.demo.scenes import Scene
from lown.files.choices import LETTERS

Hints = dict[int, str]  # for some positions of the text, the words that they should hold


def lookup_hints(scene: Scene, words: Sequence[str]) -> Hints:
    """Each colour and shape in the text should hold the other facts of the figures that have it."""
    hints = {}
    for position, word in enumerate(words):
        if word in FACT_VALUES["colour"] or word in FACT_VALUES["shape"]:
            meant = [figure for figure in scene.figures if word in figure.facts]
            others = [fact for figure in meant for fact in figure.facts if fact != word]
            hints[position] = " ".join(others) or NOTHING
    return hints


def letter_hints(question: Question, words: Sequence[str]) -> Hints:
    """Each letter should hold its choice."""
    choices = zip(LETTERS, question.choices, strict=False)
    return {words.index(letter): choice for letter, choice in choices}


def answer_hint(question: Question, response_start: int) -> Hints:
    """A short response should start with the answer itself, even if it must write a letter."""
    choices = dict(zip(LETTERS, question.choices, strict=False))
    return {response_start: " ".join(choices.get(answer, answer) for answer in question.answers)}
