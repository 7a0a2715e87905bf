"""What a decode cost: the paper's formula, and the matmuls that really ran."""

from dataclasses import dataclass


@dataclass
class Cost:
    """The cost of one request. A figure that the decoder cannot know is `None`."""

    full_forwards: int = 0
    text_forwards: int = 0
    visual_tokens: int | None = None
    # The paper's formula: this decode's FLOPs, divided by those of `steps` unpruned FULL forwards
    # at each length that the response has had.
    relative_flops: float | None = None
    # The FLOPs of the matmuls that ran, without the vision tower's.
    executed_flops: int | None = None
    # The wall time. In a batch, it is this request's share.
    seconds: float = 0.0
    # A pruner's scoring, which both FLOP figures include, and the visual tokens that it kept.
    scoring_flops: int | None = None
    kept_visual_tokens: int | None = None
