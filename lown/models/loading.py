"""From a checkpoint's name to its family and its weights, with no remote code."""

import os
from pathlib import Path

import torch

from lown.checkpoints.config import Config, Overrides
from lown.checkpoints.opening import CheckpointOpener
from lown.errors import check_choice
from lown.models.blank import BlankModel
from lown.models.dream_vl import DREAM_VL
from lown.models.family import Family
from lown.models.lavida import LAVIDA
from lown.models.llada_v import LLADA_V
from lown.models.mmada import MMADA
from lown.models.options import LoadOptions
from lown.models.vidlada import VIDLADA

# The first that recognises a checkpoint takes it.
FAMILIES = {family.name: family for family in (DREAM_VL, MMADA, LAVIDA, VIDLADA, LLADA_V)}
DEMO_CHECKPOINT = Path(__file__).parents[1] / "demo" / "checkpoint"
NAMED_FOLDERS = {"demo": DEMO_CHECKPOINT}


def open_model(model: str | os.PathLike, options: LoadOptions) -> BlankModel:
    """Find a checkpoint, tell its family and check it. No shard is downloaded yet."""
    if options.family is not None:
        check_choice("family", options.family, FAMILIES)

    def candidates(config: Config) -> list[Family]:
        return [FAMILIES[options.family]] if options.family else _families_by_model_type(config)

    overrides = Overrides(options.config)
    opener = CheckpointOpener(candidates, NAMED_FOLDERS, overrides, options.ignore_tensors or ())
    tokenizer_source = None
    if options.tokenizer is not None:
        tokenizer_source = opener.repository(options.tokenizer, role="a tokenizer")
    checkpoint = opener.open(model, options.revision, options.subfolder, options.adapter)

    for family in candidates(checkpoint.base_config):
        if options.family or family.recognises(checkpoint, checkpoint.name):
            if family.refuse_lookalikes:
                family.refuse_lookalikes(checkpoint)
            return BlankModel(checkpoint, family, options, tokenizer_source)
    raise _unknown_family(f"{checkpoint.folder}: its tensors have other names")


def _families_by_model_type(config: Config) -> list[Family]:
    """Return the families that a config may be of.

    Tensors' names are not enough: causal models store the same tensors under the same names.
    """
    model_type = str(config.get("model_type", "")).lower()
    candidates = [family for family in FAMILIES.values() if family.has_model_type(model_type)]
    if candidates:
        return candidates
    stated = f"{config.where('model_type')} is {model_type!r}"
    for family in FAMILIES.values():
        for word, reason in family.unsupported_model_types.items():
            if word in model_type:
                raise ValueError(f"{stated}: {reason}")
    raise _unknown_family(stated)


def _unknown_family(cause: str) -> ValueError:
    return ValueError(
        f"{cause}, so it is of an unknown model family; if it is one of {', '.join(FAMILIES)}, "
        "say which with the `family` option"
    )


def gpu_dtype(family: Family, quantize: str | None) -> torch.dtype:
    """Return the language model's default dtype. Float8 matmuls give bfloat16."""
    return torch.bfloat16 if quantize == "fp8" else family.gpu_dtype
