"""VidLaDA (ziHoHe/VidLaDA-8B): LLaDA-V fine-tuned on video. Only its defaults differ."""

from dataclasses import replace
from pathlib import PurePath

from lown.checkpoints.checkpoint import Checkpoint
from lown.models.llada_v import LLADA_V
from lown.vision.sampling import FrameSampling


def _recognises(checkpoint: Checkpoint, name: str) -> bool:
    # The tensors cannot tell the two apart, and the config may not.
    kind = f"{checkpoint.config.get('architectures')} {checkpoint.config.get('model_type')}"
    trained_from = PurePath(str(checkpoint.config.get("_name_or_path"))).name.lower()
    is_vidlada = "video" in kind.lower() or "vidlada" in name or "vidlada" in trained_from
    return is_vidlada and LLADA_V.recognises(checkpoint, name)


VIDLADA = replace(
    LLADA_V,
    name="vidlada",
    recognises=_recognises,
    cut_head_to_tokenizer=False,
    think_switch="/{}",
    frame_sampling=FrameSampling(max_frames=64, fps=1.0),
)
