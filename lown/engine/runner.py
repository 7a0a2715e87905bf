"""Packs the live requests' due forwards into one pass of the transformer, with no padding."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from lown.decoding.loop import Forward
from lown.decoding.state import State
from lown.decoding.transfer import upload
from lown.engine.job import Job
from lown.models.loaded import LoadedModel


class PackedRunner:
    """Made for one call, so that calls on other threads share only the weights."""

    def __init__(self, parts: LoadedModel) -> None:
        self.device = parts.device
        self.backend: str | None = parts.backend
        banned = np.array([parts.mask_id, *parts.ids_of(parts.family.banned)], np.int64)
        self.banned = upload({"ids": banned}, self.device)["ids"]
        self.jobs: dict[State, Job] = {}
        self._transformer = parts.transformer

    def pack(self, states: Sequence[State]) -> tuple[dict[str, np.ndarray], Forward]:
        shares = [self.jobs[state].next_rows() for state in states]
        segments = [share.segment for share in shares]
        starts = np.cumsum([0, *(segment.length for segment in segments[:-1])])
        indices = {
            "ids": np.concatenate([share.ids for share in shares]),
            "positions": np.concatenate([share.positions for share in shares]),
            "rows": np.concatenate(
                [start + share.candidates for start, share in zip(starts, shares, strict=True)]
            ),
        }
        transformer = self._transformer
        if (highest := indices["ids"].max()) >= transformer.config.embedding_rows:
            raise ValueError(
                f"the model chose token {highest}, for which its checkpoint has no embedding"
            )

        def forward(batch: Mapping[str, Tensor]) -> Tensor:
            lengths = [len(share.ids) for share in shares]
            embedded = transformer.embed(batch["ids"]).split_with_sizes(lengths)
            tails = zip(embedded, batch["positions"].split_with_sizes(lengths), strict=True)
            pieces = [
                p
                for share, tail in zip(shares, tails, strict=True)
                for p in (share.prompt, tail)
                if p
            ]
            hidden, positions = (torch.cat(column) for column in zip(*pieces, strict=True))
            counts = [len(share.candidates) for share in shares]
            return transformer.logits(
                transformer(hidden, positions, segments, batch["rows"], counts)
            )

        return indices, forward
