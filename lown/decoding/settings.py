"""One request's decoding options, checked and in token ids."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lown.decoding.parallel import Parallel
from lown.decoding.policies import BASELINE, Policy
from lown.decoding.schedules import Schedule
from lown.errors import check_ids, check_integer, check_number
from lown_kernels import MAX_LENGTH

MAX_GEN_LENGTH = MAX_LENGTH


@dataclass(frozen=True)
class Settings:
    mask_id: int
    gen_length: int
    steps: int
    block_length: int
    temperature: float
    seed: int | None  # None only where nothing is random
    stops: tuple[tuple[int, ...], ...]
    draft: tuple[int, ...]
    suffix: tuple[int, ...]
    schedule: Schedule
    policy: Policy
    parallel: Parallel | None
    repeatable_token: int | None


def check_lengths(gen_length: Any, steps: Any, block_length: Any) -> tuple[int, int, int]:
    gen_length = check_integer("gen_length", gen_length, 1, MAX_GEN_LENGTH)
    steps = gen_length if steps is None else check_integer("steps", steps, 1)
    block_length = (
        gen_length if block_length is None else check_integer("block_length", block_length, 1)
    )
    if gen_length % block_length:
        raise ValueError(f"block_length ({block_length}) must divide gen_length ({gen_length})")
    if steps % (blocks := gen_length // block_length):
        raise ValueError(f"steps ({steps}) must be a multiple of the number of blocks ({blocks})")
    return gen_length, steps, block_length


def make_settings(
    *,
    mask_id: int,
    has_image: bool,
    gen_length: Any,
    steps: Any,
    block_length: Any,
    temperature: Any,
    seed: Any,
    stop: Any,
    draft: Any,
    schedule: Any,
    policy: Any,
    parallel: Any,
    repeatable_token: int | None,
    suffix: Sequence[int] = (),
) -> Settings:
    gen_length, steps, block_length = check_lengths(gen_length, steps, block_length)
    if not isinstance(stop, (list, tuple)):
        raise ValueError("stop must be a list of stop sequences")
    stops = tuple(check_ids("each stop", ids) for ids in stop)
    if any(not ids or mask_id in ids for ids in stops):
        raise ValueError("a stop must not be empty or hold the mask token")
    draft = () if draft is None else check_ids("draft", draft)
    if len(draft) > gen_length:
        raise ValueError(f"the draft has {len(draft)} tokens, more than gen_length ({gen_length})")

    temperature = check_number("temperature", temperature, 1e6, zero=True)
    policy = Policy.parse(policy)
    if not has_image:  # there is only one view
        policy = BASELINE
    if seed is not None:
        seed = check_integer("seed", seed, 0)
    elif temperature > 0 or policy.probability < 1:
        seed = int(torch.randint(2**31, (), device="cpu"))
    return Settings(
        mask_id=mask_id,
        gen_length=gen_length,
        steps=steps,
        block_length=block_length,
        temperature=temperature,
        seed=seed,
        stops=stops,
        draft=draft,
        suffix=tuple(suffix),
        schedule=Schedule.parse(schedule),
        policy=policy,
        parallel=Parallel.parse(parallel),
        repeatable_token=repeatable_token,
    )
