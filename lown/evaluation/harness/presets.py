"""Named decoding settings for lmms-eval's tasks: the paper's protocol, and LLaDA-V's own."""

from dataclasses import dataclass, field
from typing import Any

from lown.errors import check_choice
from lown.models.llada import END_OF_TURN


@dataclass(frozen=True)
class Preset:
    gen_length: int
    steps: int
    think: str | None = (
        "no_think"  # the switch that follows the question, for families that have one
    )
    others: dict[str, Any] = field(default_factory=dict)
    parse_choice: bool = False  # reduce the answer to a letter with the harness's parser

    @property
    def options(self) -> dict[str, Any]:
        return {
            "gen_length": self.gen_length,
            "steps": self.steps,
            "temperature": 0.0,
            **self.others,
        }


_CHART = Preset(16, 16, others={"stop": ["\n", END_OF_TURN]})
_TWO_TOKEN_TASKS = (
    "mmmu mmstar ai2d seedbench mmbench mme realworldqa muirbench videomme mlvu egoschema"
)
# A key covers the task of that name, and those that add "_..." to it.
PRESETS = {
    "paper": {
        "mathvista": Preset(100, 50, "think"),
        "scienceqa_img": Preset(16, 16, parse_choice=True),
        "chartqa": _CHART,
        **dict.fromkeys(("mme", "mmbench", "gqa"), Preset(16, 16)),
        "docvqa": Preset(32, 16),
        "llava_in_the_wild": Preset(64, 32),
        **dict.fromkeys(("caparena", "decapbench"), Preset(128, 64, think=None)),
        **dict.fromkeys(
            ("egoschema", "mlvu"),
            Preset(128, 128, "think", {"block_length": 32, "max_frames": 32, "fps": 1}),
        ),
    },
    "llada-v": {
        **dict.fromkeys(_TWO_TOKEN_TASKS.split(), Preset(2, 2)),
        "chartqa": _CHART,
        **dict.fromkeys(("docvqa", "infovqa"), Preset(32, 16)),
        "mathvista": Preset(96, 48, "think"),
        "mathverse": Preset(64, 32, "think"),
    },
}


def find_preset(name: str, task: str) -> Preset | None:
    presets = PRESETS[check_choice("preset", name, PRESETS)]
    return next(
        (preset for key, preset in presets.items() if f"{task}_".startswith(f"{key}_")), None
    )
