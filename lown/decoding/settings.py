"""The options that the loop uses, checked against one another and in token ids."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import torch

from lown.decoding.parallel import Parallel
from lown.decoding.policies import BASELINE, Policy
from lown.decoding.schedules import Schedule
from lown.errors import check_ids
from lown_kernels import MAX_LENGTH

MAX_GEN_LENGTH = MAX_LENGTH


@dataclass(frozen=True)
class Settings:
    """A field that is named as one of a request's options takes that option's value."""

    mask_id: int
    repeatable_token: int | None
    gen_length: int
    steps: int
    block_length: int
    temperature: float
    seed: int | None  # None only where nothing is random
    stop: tuple[tuple[int, ...], ...]
    draft: tuple[int, ...]
    suffix: tuple[int, ...]
    schedule: Schedule
    policy: Policy
    parallel: Parallel | None
    accept: Parallel | None


def fill_lengths(options: Mapping[str, Any]) -> dict[str, int]:
    """`steps` and `block_length`, which default to `gen_length` and must fit it."""
    gen_length = options["gen_length"]
    steps = options["steps"] or gen_length
    block_length = options["block_length"] or gen_length
    if gen_length % block_length:
        raise ValueError(f"block_length ({block_length}) must divide gen_length ({gen_length})")
    blocks = gen_length // block_length
    if steps % blocks:
        raise ValueError(f"steps ({steps}) must be a multiple of the number of blocks ({blocks})")
    return {"steps": steps, "block_length": block_length}


def make_settings(
    options: Mapping[str, Any], mask_id: int, repeatable_token: int | None, has_image: bool
) -> Settings:
    """Takes a request's checked options, with `gen_length` set."""
    lengths = fill_lengths(options)
    stop = tuple(check_ids("each stop", ids) for ids in options["stop"] or ())
    if any(not ids or mask_id in ids for ids in stop):
        raise ValueError("a stop must not be empty or hold the mask token")
    draft = check_ids("draft", options["draft"] or ())
    if len(draft) > options["gen_length"]:
        raise ValueError(
            f"the draft has {len(draft)} tokens, more than gen_length ({options['gen_length']})"
        )

    policy = options["policy"] if has_image else BASELINE  # with no image there is only one view
    seed = options["seed"]
    if seed is None and (options["temperature"] > 0 or policy.probability < 1):
        seed = int(torch.randint(2**31, (), device="cpu"))
    values = {
        **options,
        **lengths,
        "mask_id": mask_id,
        "repeatable_token": repeatable_token,
        "seed": seed,
        "stop": stop,
        "draft": draft,
        "suffix": options["suffix"] or (),
        "schedule": options["schedule"] or Schedule(),
        "policy": policy,
    }
    return Settings(**{field.name: values[field.name] for field in fields(Settings)})
