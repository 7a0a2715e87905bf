"""The options that the loop uses, checked against one another and in token ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import torch

from lown.decoding.lengths import fixed_length_cause, response_lengths, round_up
from lown.decoding.policies import BASELINE, Policy
from lown.decoding.schedules import CURVES, Schedule
from lown.decoding.stops import TextStops
from lown.errors import check_ids, notify
from lown_kernels import Automaton, ConfidenceRule, parse_rule

# For each value of the option `confidence`, the score of `predict` that ranks by it. All three
# are logarithms, which keep apart the positions that float32 would round to certainty.
CONFIDENCES = {"probability": "probability", "margin": "log_margin", "entropy": "entropy"}
# A margin and exp(-entropy) are never above the top probability, so this is safe under all three.
DEFAULT_ACCEPT = "factor:1"
ACCEPT_ALL = "all"  # the paper's rule


@dataclass(frozen=True)
class Settings:
    """One request's options, as the loop uses them. A field named as an option takes its value."""

    mask_id: int
    repeatable_token: int | None
    end_tokens: tuple[int, ...]  # these end the answer's text, while the decoding goes on
    gen_length: int
    max_tokens: int
    steps: int  # for each `gen_length` of the response
    block_length: int
    schedule: Schedule
    # How many positions each step must unmask, in the blocks of the first `gen_length`.
    counts_by_block: Sequence[Sequence[int]]
    temperature: float
    top_k: int  # 0 is off
    top_p: float  # 1 is off
    confidence: str
    seed: int | None  # None only where nothing is random
    stop: tuple[tuple[int, ...], ...]
    text_stops: TextStops | None
    draft: tuple[int, ...]
    suffix: tuple[int, ...]
    policy: Policy
    parallel: ConfidenceRule | None
    accept: ConfidenceRule | None  # None accepts all
    automaton: Automaton | None  # of the answer's format

    def with_automaton(self, automaton: Automaton) -> "Settings":
        """Return the settings under a format, whose answer any of its end tokens stops.

        A stop string cannot lie in a fitting answer, so none is looked for.
        """
        stop = tuple((token,) for token in automaton.end_tokens)
        return replace(self, automaton=automaton, stop=stop, text_stops=None)


def check_together(options: Mapping[str, Any]) -> None:
    """Refuse options that do not fit one another, as far as that needs no model."""
    _check_confidence(options)
    # Only the model knows which of a draft's ids are masks, and a list of counts must match those.
    is_listed = options["schedule"] is not None and options["schedule"].listed
    needs_mask_id = is_listed and options["draft"] is not None
    if options["gen_length"] is not None and not needs_mask_id:
        _layout(options, options["gen_length"], draft_masks=[])


def _check_confidence(options: Mapping[str, Any]) -> None:
    if options["parallel"] and options["confidence"] not in (None, "probability"):
        subject = "parallel, which fast turns on," if options["fast"] else "parallel"
        raise ValueError(
            f"{subject} is a rule about probabilities, so it needs confidence 'probability', not "
            f"{options['confidence']!r}"
        )


def _layout(
    options: Mapping[str, Any], model_length: int, draft_masks: Sequence[bool]
) -> dict[str, Any]:
    """Return the settings that lay the response out in blocks and steps."""
    lengths = response_lengths(options, model_length)
    gen_length = lengths.gen_length
    if len(draft_masks) > gen_length:
        limit = "max_tokens" if gen_length == options["max_tokens"] else "gen_length"
        raise ValueError(
            f"the draft has {len(draft_masks)} tokens, more than {limit} ({gen_length})"
        )
    block_length = options["block_length"] or gen_length
    if gen_length % block_length:
        raise ValueError(f"block_length ({block_length}) must divide gen_length ({gen_length})")
    is_mask = [*draft_masks] + [True] * (gen_length - len(draft_masks))
    starts = range(0, gen_length, block_length)
    masks = [sum(is_mask[start : start + block_length]) for start in starts]

    schedule = options["schedule"] or Schedule()
    steps = options["steps"] or gen_length
    if gen_length != (options["gen_length"] or model_length):
        steps = round_up(steps, len(masks))  # `max_tokens` has changed the number of blocks
    if not schedule.listed and steps % len(masks):
        raise ValueError(
            f"steps ({steps}) must be a multiple of the number of blocks ({len(masks)})"
        )
    counts_by_block = schedule.counts_by_block(masks, steps)
    if schedule.listed:
        steps = schedule.listed_steps(masks)
        if options["steps"] not in (None, steps):
            raise ValueError(
                f"steps is {options['steps']}, but the schedule lists {steps}: leave steps out"
            )
    return {
        **vars(lengths),
        "steps": steps,
        "block_length": block_length,
        "schedule": schedule,
        "counts_by_block": counts_by_block,
    }


def make_settings(
    options: Mapping[str, Any],
    model_length: int,
    mask_id: int,
    repeatable_token: int | None,
    has_image: bool,
    id_stops: Sequence[Sequence[int]],
    text_stops: TextStops | None = None,
    end_tokens: Sequence[int] = (),
) -> Settings:
    """Return the settings for a request's checked options, whose draft and suffix are token ids."""
    _check_confidence(options)
    stop = tuple(check_ids("each stop", ids) for ids in id_stops)
    if any(not ids or mask_id in ids for ids in stop):
        raise ValueError("a stop must not be empty or hold the mask token")
    draft = check_ids("draft", options["draft"] or ())
    layout = _layout(options, model_length, [token == mask_id for token in draft])

    policy = options["policy"] if has_image else BASELINE  # with no image there is only one view
    is_sampled = options["temperature"] > 0
    seed = options["seed"]
    if seed is None and (is_sampled or policy.probability < 1):
        seed = int(torch.randint(2**31, (), device="cpu"))
    accept = options["accept"] or parse_rule(DEFAULT_ACCEPT)
    values = {
        **options,
        **layout,
        "mask_id": mask_id,
        "repeatable_token": repeatable_token,
        "end_tokens": tuple(end_tokens),
        "top_k": options["top_k"] or 0,
        "top_p": options["top_p"] if options["top_p"] and is_sampled else 1.0,
        "confidence": options["confidence"] or "probability",
        "seed": seed,
        "stop": stop,
        "text_stops": text_stops,
        "draft": draft,
        "suffix": options["suffix"] or (),
        "policy": policy,
        "accept": accept if policy.whole_prefix and accept != ACCEPT_ALL else None,
        "automaton": None,
    }
    return Settings(**{field.name: values[field.name] for field in fields(Settings)})


def warn_of_idle_options(given: Mapping[str, Any], settings: Settings) -> None:
    """Point out an option that the caller gave, and that the others leave with nothing to do."""
    problems = []
    schedule = given["schedule"]
    takes_one_per_step = all(max(counts, default=1) == 1 for counts in settings.counts_by_block)
    if schedule and settings.parallel and settings.policy == BASELINE:
        problems.append("schedule has no effect on the baseline with parallel, which replaces it")
    elif schedule and schedule.kind in CURVES and takes_one_per_step:
        problems.append("schedule has no effect while each step unmasks one token: lower steps")
    if given["accept"] not in (None, ACCEPT_ALL) and not given["policy"].whole_prefix:
        problems.append("accept has no effect unless the policy is lown")
    if given["max_tokens"] and given["max_tokens"] > settings.max_tokens:
        problems.append(
            f"max_tokens has no effect above {settings.max_tokens}, since a response with "
            f"{fixed_length_cause(given)} does not grow: raise gen_length"
        )
    if given["top_p"] not in (None, 1) and settings.temperature == 0:
        problems.append("top_p has no effect at temperature 0")
    for problem in problems:
        notify(problem)
