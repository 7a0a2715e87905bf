"""A request's prompt as embeddings: the images encoded once, spliced in and perhaps pruned."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lown.decoding.transfer import upload
from lown.engine.planning import Plan
from lown.models.loaded import LoadedModel
from lown.text.chat import PLACEHOLDER
from lown.vision.pruning import sensitive_and_diverse


@dataclass(frozen=True)
class EmbeddedPrompt:
    embeddings: Tensor  # [tokens, width]; a row's index is its position id in both views
    text_rows: Tensor
    visual_rows: Tensor
    flops: int = 0

    def keep_visual(self, picks: Tensor) -> "EmbeddedPrompt":
        """Keep these of the visual rows, in their old order, and renumber the positions."""
        visual = self.visual_rows.index_select(0, picks.sort().values)
        kept = torch.cat([self.text_rows, visual]).sort().values
        return EmbeddedPrompt(
            self.embeddings.index_select(0, kept),
            torch.searchsorted(kept, self.text_rows),
            torch.searchsorted(kept, visual),
            self.flops,
        )


def embed_prompt(parts: LoadedModel, plan: Plan) -> tuple[EmbeddedPrompt, int]:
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
    sensitivity = parts.vision.sensitivity() if pruning and pruning.method == "zoo" else None
    encoded = [parts.vision.encode(v, v.read_tiles(), sensitivity) for v in plan.visuals]
    scores = [each.scores for each in encoded if each.scores is not None]
    visual = torch.cat([each.embeddings for each in encoded])
    prompt = replace(prompt, flops=sum(each.flops for each in encoded))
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
