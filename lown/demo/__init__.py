"""The bundled demo model. It knows only its own scenes: a few coloured shapes on a grey ground."""

from pathlib import Path

from lown.demo.scenes import COLOURS, SHAPES
from lown.models.loading import DEMO_CHECKPOINT

CHECKPOINT = DEMO_CHECKPOINT
PICTURE = Path(__file__).parent / "scene.png"  # the first unseen scene that has three shapes
PROMPT = "Describe the image."
LIST_PROMPT = "List the shapes as JSON."
EXAMPLE_QUESTIONS = (
    PROMPT,
    "How many shapes are there?",
    "What colour is the shape in the top left corner?",
    "What shape is in the bottom right corner?",
    "Is there a red circle?",
    "Where is the square?",
    LIST_PROMPT,
)
LIST_SCHEMA = {
    "type": "object",
    "properties": {
        "shapes": {
            "type": "array",
            "items": {
                "type": "object",
                "properties": {"colour": {"enum": list(COLOURS)}, "shape": {"enum": list(SHAPES)}},
                "required": ["colour", "shape"],
                "additionalProperties": False,
            },
        }
    },
    "required": ["shapes"],
    "additionalProperties": False,
}
NOTICE = (
    "The demo model is a toy. It knows only its own scenes of one to three coloured shapes, and "
    "only a few kinds of question about them."
)
