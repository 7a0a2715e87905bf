"""A checkpoint of trained weights in LLaDA-V's format. `python -m benchmarks.trained FOLDER`

Random weights have no outliers, so they cannot judge a precision. This joins two small public
models, which it downloads, by a random projector. It was never trained to fill masks, so its
answers are nonsense, and only its logits count.
"""

import argparse
import json
from pathlib import Path

import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file

from lown.models import llada
from lown.vision.siglip import TOWER

VISION_MODEL = "google/siglip-base-patch16-224"
LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TILE_SIZE = 224
PINPOINTS = [[TILE_SIZE * across, TILE_SIZE * down] for across in (1, 2) for down in (1, 2)]
# LLaDA's control tokens take over the ids of these tokens of the language model.
_RENAMED_TOKENS = {
    "<|im_start|>": llada.START_HEADER,
    "<|im_end|>": llada.END_OF_TURN,
    "<repo_name>": llada.START_OF_TEXT,
    "<reponame>": llada.END_HEADER,
    "<file_sep>": llada.MASK,
}
IMAGE_ID = 6  # one more spare token, which marks the visual rows for transformers


def joined_model() -> torch.nn.Module:
    """Return the two models as transformers' LLaVA-OneVision, in float32."""
    tower = transformers.SiglipVisionModel.from_pretrained(VISION_MODEL)
    language = transformers.AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL).float()
    config = transformers.LlavaOnevisionConfig(
        vision_config=tower.config,
        text_config=language.config,
        image_token_index=IMAGE_ID,
        image_grid_pinpoints=PINPOINTS,
        vision_aspect_ratio="anyres_max_4",
        vision_feature_layer=-2,
    )
    with torch.device("meta"):
        model = transformers.LlavaOnevisionForConditionalGeneration(config)
    model.model.vision_tower = tower
    model.model.language_model = language.model
    model.lm_head = language.lm_head

    torch.manual_seed(0)
    hidden_size = language.config.hidden_size
    projector = model.model.multi_modal_projector
    projector.linear_1 = torch.nn.Linear(tower.config.hidden_size, hidden_size)
    projector.linear_2 = torch.nn.Linear(hidden_size, hidden_size)
    newline = torch.randn(hidden_size) * language.model.embed_tokens.weight.std()
    model.model.image_newline = torch.nn.Parameter(newline)
    return model.eval().requires_grad_(False)


def write_checkpoint(model: torch.nn.Module, folder: Path) -> None:
    """Save the joined model under LLaDA-V's names, with both halves as their authors saved them.

    So the tower keeps its last layer and its head, and the language model's head is tied.
    """
    inner = model.model
    modules = {
        "model.": inner.language_model,
        "model.mm_projector.0.": inner.multi_modal_projector.linear_1,
        "model.mm_projector.2.": inner.multi_modal_projector.linear_2,
        TOWER: getattr(inner.vision_tower, "vision_model", inner.vision_tower),
    }
    tensors = {"model.image_newline": inner.image_newline}
    for prefix, module in modules.items():
        tensors |= module.state_dict(prefix=prefix)
    folder.mkdir(parents=True, exist_ok=True)
    save_file({name: t.contiguous() for name, t in tensors.items()}, folder / "model.safetensors")

    tokenizer = Path(hf_hub_download(LANGUAGE_MODEL, "tokenizer.json")).read_text(encoding="utf-8")
    for theirs, ours in _RENAMED_TOKENS.items():
        tokenizer = tokenizer.replace(f'"{theirs}"', f'"{ours}"')
    (folder / "tokenizer.json").write_text(tokenizer, encoding="utf-8")

    config = _hub_config(LANGUAGE_MODEL) | {
        "model_type": "llada",
        "architectures": ["LlavaLLaDAModelLM"],
        "image_aspect_ratio": "anyres_max_4",
        "image_grid_pinpoints": PINPOINTS,
        "mm_vision_select_layer": model.config.vision_feature_layer,
        "vision_config": _hub_config(VISION_MODEL)["vision_config"],
    }
    (folder / "config.json").write_text(json.dumps(config, indent=1))


def _hub_config(name: str) -> dict:
    return json.loads(Path(hf_hub_download(name, "config.json")).read_bytes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    write_checkpoint(joined_model(), parser.parse_args().folder)


if __name__ == "__main__":
    main()
