"""A request's prompt, ready for forwards: the images encoded once, and perhaps pruned."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lown.decoding import transfer
from lown.engine.planning import Plan, Tiles
from lown.models.loaded import LoadedModel
from lown.text.chat import PLACEHOLDER
from lown.vision.pruning import sensitive_and_diverse


@dataclass(frozen=True)
class EncodedPrompt:
    """Text tokens and visual embeddings, interleaved. A token has one position in both views."""

    text_ids: np.ndarray
    text_positions: np.ndarray
    visual_positions: np.ndarray
    visual_embeddings: Tensor  # [visual tokens, hidden_size]

    @classmethod
    def interleave(
        cls, text_ids: np.ndarray, visuals_before: np.ndarray, visual_embeddings: Tensor
    ) -> "EncodedPrompt":
        """Return a prompt in which text token i follows `visuals_before[i]` visual tokens."""
        text_positions = np.arange(len(text_ids)) + visuals_before
        is_visual = np.ones(len(text_ids) + len(visual_embeddings), bool)
        is_visual[text_positions] = False
        return cls(text_ids, text_positions, np.flatnonzero(is_visual), visual_embeddings)

    @property
    def length(self) -> int:
        return len(self.text_positions) + len(self.visual_positions)

    def keep_visual(self, picks: Tensor) -> "EncodedPrompt":
        """Return the prompt with only these visual tokens, in their old order, renumbered."""
        kept = picks.sort().values
        before = self.text_positions - np.arange(len(self.text_positions))
        follows_all = before == len(self.visual_positions)
        if (follows_all | (before == 0)).all():
            kept_before = np.where(follows_all, len(kept), 0)
        else:  # only text between two visuals needs the picks to be read from the device
            kept_before = np.searchsorted(transfer.download(kept), before)
        embeddings = self.visual_embeddings.index_select(0, kept)
        return EncodedPrompt.interleave(self.text_ids, kept_before, embeddings)


def encode_prompt(loaded: LoadedModel, plan: Plan, tiles: Tiles) -> tuple[EncodedPrompt, int, int]:
    """Return the prompt, the FLOPs of projecting its visuals, and those of ZOO-Prune's scoring."""
    is_text = plan.prompt_ids != PLACEHOLDER
    visual_tokens = np.zeros(len(plan.prompt_ids), np.int64)
    visual_tokens[~is_text] = [visual.layout.tokens for visual in plan.visuals]
    visuals_before = visual_tokens.cumsum()[is_text]

    zoo = plan.pruning if plan.pruning and plan.pruning.method == "zoo" else None
    sensitivity = loaded.vision.sensitivity() if zoo else None
    encoded = [
        plan.pictures.encode(loaded.vision, visual, picture, sensitivity)
        for visual, picture in zip(plan.visuals, tiles, strict=True)
    ]
    hidden_size = loaded.transformer.config.hidden_size
    no_rows = torch.empty(0, hidden_size, dtype=loaded.dtype, device=loaded.device)
    embeddings = torch.cat([no_rows, *(visual.embeddings.to(loaded.dtype) for visual in encoded)])
    prompt = EncodedPrompt.interleave(plan.prompt_ids[is_text], visuals_before, embeddings)
    projection_flops = sum(visual.flops for visual in encoded)
    if zoo is None or sensitivity is None:
        return prompt, projection_flops, 0

    # ZOO-Prune chooses among the patches, and keeps every separator.
    is_patch = np.concatenate([visual.layout.is_patch() for visual in plan.visuals])
    on_host = {"patches": np.flatnonzero(is_patch), "separators": np.flatnonzero(~is_patch)}
    patches, separators = transfer.upload(on_host, loaded.device).values()
    scores = torch.cat([visual.scores for visual in encoded if visual.scores is not None])
    keep = zoo.kept(len(patches))
    picks = sensitive_and_diverse(
        embeddings.index_select(0, patches), scores.index_select(0, patches), keep
    )
    pruned = prompt.keep_visual(torch.cat([patches.index_select(0, picks), separators]))
    distance_flops = 2 * (keep - 1) * len(patches) * hidden_size
    return pruned, projection_flops, sensitivity.flops + distance_flops
