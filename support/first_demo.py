"""The first demo model, for the tests that need only some model that captions the demo's scenes.

It is smaller than the bundled one, and never changes. It also wrote the records of format 1.
"""

from pathlib import Path

FIRST_DEMO = Path(__file__).parents[1] / "tests" / "data" / "first_demo"
