"""Named decoding settings for lmms-eval's tasks: the paper's protocol, and each family's own."""

import functools
import importlib.util
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lown.decoding.settings import ACCEPT_ALL
from lown.errors import check_choice
from lown.models.llada import END_OF_TURN

# For each benchmark, what follows its name in those of lmms-eval's tasks that ask the same kind of
# question. Its other tasks, such as chartqa_reasoning or mme_cot_reason, want other answers.
_ENDINGS = {
    "ai2d": "lite no_mask",
    "chartqa": "lite",
    "docvqa": "test val val_lite",
    "egoschema": "subset",
    "gqa": "lite",
    "infovqa": "test val val_lite",
    "llava_in_the_wild": "arabic bengali chinese french hindi japanese ko russian spanish urdu",
    "mathverse": (
        "testmini testmini_text testmini_text_dominant testmini_text_lite testmini_text_only "
        "testmini_vision testmini_vision_dominant testmini_vision_intensive testmini_vision_only"
    ),
    "mathvista": "test testmini testmini_cot testmini_format testmini_solution",
    "mlvu": "dev test",
    "mmbench": (
        "cn cn_cc cn_dev cn_dev_lite cn_test en en_dev en_dev_lite en_dev_static en_test ko_dev "
        "ru_dev"
    ),
    "mmmu": (
        "pro pro_composite pro_standard pro_vision test test_group_img val val_group_img val_qwen"
    ),
    "mmstar": "ko oc qwen",
    "pope": "adv full pop random",
    "seedbench": "2 2_plus ko lite",
    "videomme": "long long_w_subtitle w_subtitle",
}


@dataclass(frozen=True)
class Preset:
    """How one benchmark is asked, decoded and trimmed."""

    gen_length: int
    steps: int
    think: str | None = "no_think"  # the switch that follows the question, if the family has one
    others: dict[str, Any] = field(default_factory=dict)
    parse_choice: bool = False  # reduce the answer to a letter with the harness's parser
    # LLaDA-V's evaluation ignores a task's stop strings, and drops a final full stop.
    trims_as_llada_v: bool = True
    first_image_only: bool = False

    @property
    def options(self) -> dict[str, Any]:
        lengths = {"gen_length": self.gen_length, "steps": self.steps}
        return {**lengths, "temperature": 0.0, **self.others}


def _for_each(benchmarks: str, preset: Preset) -> dict[str, Preset]:
    return dict.fromkeys(benchmarks.split(), preset)


def _on_first_image(gen_length: int, steps: int, **others: Any) -> Preset:
    return Preset(gen_length, steps, None, others, trims_as_llada_v=False, first_image_only=True)


_dream_vl = functools.partial(_on_first_image, min_pixels=200704, max_pixels=12845056)
_CHART = Preset(16, 16, others={"stop": ["\n", END_OF_TURN]})
_VIDEO = Preset(128, 128, "think", {"block_length": 32, "max_frames": 32, "fps": 1})
_PAPER = {
    "mathvista": Preset(100, 50, "think"),
    "scienceqa_img": Preset(16, 16, parse_choice=True),
    "chartqa": _CHART,
    **_for_each("mme mmbench gqa", Preset(16, 16)),
    "docvqa": Preset(32, 16),
    "llava_in_the_wild": Preset(64, 32),
    **_for_each("caparena decapbench", Preset(128, 64, think=None)),
    **_for_each("egoschema mlvu", _VIDEO),
}
PRESETS = {
    "paper": {
        task: replace(preset, others={**preset.others, "accept": ACCEPT_ALL})
        for task, preset in _PAPER.items()
    },
    "llada-v": {
        **_for_each("mmmu mmstar ai2d seedbench mmbench mme realworldqa muirbench", Preset(2, 2)),
        **_for_each("videomme mlvu egoschema", Preset(2, 2)),
        "chartqa": _CHART,
        **_for_each("docvqa infovqa", Preset(32, 16)),
        "mathvista": Preset(96, 48, "think"),
        "mathverse": Preset(64, 32, "think"),
    },
    # From DreamLM/Dream-VLX at a72fa41, vl/eval.
    "dream-vl": {
        **_for_each("mmmu seedbench ai2d", _dream_vl(3, 1)),
        "mmstar": _dream_vl(8, 8),
        **_for_each("mmbench chartqa realworldqa", _dream_vl(16, 16)),
        **_for_each("docvqa infovqa", _dream_vl(32, 32)),
        **_for_each("mathvista mathverse", _dream_vl(128, 128)),
    },
    # From Gen-Verse/MMaDA at 3cdb870, whose evaluation runs in VLMEvalKit.
    "mmada": {
        **_for_each("mmmu mmstar ai2d seedbench mmbench mme realworldqa", _on_first_image(2, 2)),
        **_for_each("pope gqa scienceqa_img", _on_first_image(2, 2)),
        "mathvista": _on_first_image(96, 96, block_length=48),
        "mathverse": _on_first_image(256, 128, block_length=32),
        "mmvet": _on_first_image(512, 256, block_length=128),
    },
}


def find_preset(name: str, task: str) -> Preset | None:
    """Return a task's settings. A user's own takes those of the benchmark that starts its name."""
    for benchmark, preset in PRESETS[check_choice("preset", name, PRESETS)].items():
        if task == benchmark:
            return preset
        if task.startswith(f"{benchmark}_"):
            is_meant = task.removeprefix(f"{benchmark}_") in _ENDINGS.get(benchmark, "").split()
            return preset if is_meant or task not in _tasks_of_the_harness() else None
    return None


@functools.cache
def _tasks_of_the_harness() -> set[str]:
    """Return their names, read from its files as text. Its own index takes seconds to build."""
    installed = importlib.util.find_spec("lmms_eval")
    if installed is None or installed.origin is None:
        return set()
    name = re.compile(r"""^(?:task|group): *["']?([\w.-]+)""", re.MULTILINE)
    files = (Path(installed.origin).parent / "tasks").rglob("*.yaml")
    return {task for file in files for task in name.findall(file.read_text("utf-8", "replace"))}
