"""The bundled demo model. It knows only its own scenes: a few coloured shapes on a grey ground."""

from pathlib import Path

from lown.models.loading import DEMO_CHECKPOINT

CHECKPOINT = DEMO_CHECKPOINT
PICTURE = Path(__file__).parent / "scene.png"
PROMPT = "Describe the image."
NOTICE = (
    "The demo model is a toy: it only describes its own scenes of one to three coloured shapes."
)
