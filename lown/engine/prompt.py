"""A request's prompt as embeddings: the images encoded once, spliced in and perhaps pruned."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lown.decoding.transfer import upload
from lown.engine.planning import Plan
from lown.models.parts import Parts
from lown.text.special_tokens import PLACEHOLDER
from lown.vision.encoder import VisionEncoder, normalise
from lown.vision.pruning import Sensitivity, sensitive_and_diverse
from lown.vision.visuals import Visual

_TILES_AT_ONCE = 8


@dataclass(frozen=True)
class EmbeddedPrompt:
    embeddings: Tensor  # [tokens, width]; a row's index is its position id in both views
    text_rows: Tensor
    visual_rows: Tensor

    def keep_visual(self, picks: Tensor) -> "EmbeddedPrompt":
        """Keep these of the visual rows, in their old order, and renumber the positions."""
        visual = self.visual_rows.index_select(0, picks.sort().values)
        kept = torch.cat([self.text_rows, visual]).sort().values
        return EmbeddedPrompt(
            self.embeddings.index_select(0, kept),
            torch.searchsorted(kept, self.text_rows),
            torch.searchsorted(kept, visual),
        )


def encode_visual(
    vision: VisionEncoder, visual: Visual, sensitivity: Sensitivity | None = None
) -> tuple[Tensor, Tensor | None]:
    """The [tokens, width] embeddings and, if asked for, each one's ZOO-Prune score."""
    layout, tiles = visual.layout, visual.read_tiles()
    projected, scores = [], []
    for start in range(0, len(tiles), _TILES_AT_ONCE):
        features = vision.tower(
            normalise(tiles[start : start + _TILES_AT_ONCE], vision.newline.device)
        )
        projected.append(layout.pool(vision.project(features)))
        if sensitivity:
            scores.append(layout.pool(sensitivity(features)))
    embeddings = layout.arrange(torch.cat(projected), vision.newline)
    # Scores take the same pooling and cropping as the features that they belong to.
    return embeddings, layout.arrange(torch.cat(scores), scores[0].new_zeros(1))[
        :, 0
    ] if scores else None


def embed_prompt(parts: Parts, plan: Plan) -> tuple[EmbeddedPrompt, int]:
    """Returns the FLOPs of any ZOO-Prune scoring too."""
    is_placeholder = plan.prompt_ids == PLACEHOLDER
    repeats = np.ones(len(plan.prompt_ids), np.int64)
    repeats[is_placeholder] = [visual.layout.tokens for visual in plan.visuals]
    is_visual = is_placeholder.repeat(repeats)
    is_patch = np.concatenate(
        [np.empty(0, bool), *(visual.layout.is_patch() for visual in plan.visuals)]
    )
    host = {
        "ids": plan.prompt_ids[~is_placeholder],
        "text_rows": np.flatnonzero(~is_visual),
        "visual_rows": np.flatnonzero(is_visual),
        "patches": np.flatnonzero(is_patch),
        "separators": np.flatnonzero(~is_patch),
    }
    on_device = upload(host, parts.device)
    text = parts.transformer.embed(on_device["ids"])
    embeddings = text.new_empty(len(is_visual), text.shape[1]).index_copy_(
        0, on_device["text_rows"], text
    )
    prompt = EmbeddedPrompt(embeddings, on_device["text_rows"], on_device["visual_rows"])
    if not plan.visuals:
        return prompt, 0

    pruning = plan.pruning
    sensitivity = Sensitivity(parts.vision) if pruning and pruning.method == "zoo" else None
    encoded, scores = zip(
        *(encode_visual(parts.vision, v, sensitivity) for v in plan.visuals), strict=True
    )
    visual = torch.cat(encoded)
    embeddings.index_copy_(0, prompt.visual_rows, visual)
    if pruning is None or sensitivity is None:
        return prompt, 0

    patches = on_device["patches"]
    keep = pruning.kept(len(patches))
    picks = sensitive_and_diverse(
        visual.index_select(0, patches), torch.cat(scores).index_select(0, patches), keep
    )
    distance_flops = 2 * (keep - 1) * len(patches) * visual.shape[1]
    kept = torch.cat([patches.index_select(0, picks), on_device["separators"]])
    return prompt.keep_visual(kept), sensitivity.flops + distance_flops
