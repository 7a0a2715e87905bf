"""How long a response starts, and how long its answer may grow."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lown_kernels import MAX_LENGTH

MAX_GEN_LENGTH = MAX_LENGTH
DEFAULT_GROWTH = 4  # with no length given, an answer may have this many times the model's own


@dataclass(frozen=True)
class Lengths:
    """A request's `gen_length` and `max_tokens`, with the defaults filled in."""

    gen_length: int  # this many masks are decoded first, and added whenever the response fills
    max_tokens: int  # the answer is cut here


def fixed_length_cause(options: Mapping[str, Any]) -> str | None:
    """Return what keeps a request with these checked options from growing, if anything does."""
    if options["stop"] == []:
        return "no stop"
    if options.get("draft"):
        return "a draft"
    if options.get("suffix"):
        return "a suffix"
    if options["schedule"] and options["schedule"].listed:
        return "a listed schedule"
    return None


def response_lengths(options: Mapping[str, Any], model_length: int) -> Lengths:
    """Return the lengths for a request's checked options."""
    gen_length = options["gen_length"] or model_length
    max_tokens = options["max_tokens"]
    is_fixed = fixed_length_cause(options) is not None
    if max_tokens is None:
        if is_fixed or options["gen_length"]:
            return Lengths(gen_length, gen_length)
        return Lengths(gen_length, min(DEFAULT_GROWTH * gen_length, MAX_GEN_LENGTH))

    if options["stop"] == [] and options["gen_length"] is None:
        gen_length = max_tokens  # nothing can end the answer sooner
    # A listed schedule fits only its own length, so there the answer is cut instead.
    is_listed = options["schedule"] and options["schedule"].listed
    if max_tokens < gen_length and not is_listed:
        gen_length = max_tokens
    if options["block_length"] and gen_length != options["gen_length"]:
        gen_length = whole_blocks(gen_length, options["block_length"], MAX_GEN_LENGTH)
    return Lengths(gen_length, min(max_tokens, gen_length) if is_fixed else max_tokens)


def whole_blocks(length: int, block_length: int, longest: int) -> int:
    """Return `length` rounded up to whole blocks, or down if that would pass `longest`."""
    if block_length > longest:
        raise ValueError(f"block_length must be at most {longest}, not {block_length}")
    return min(round_up(length, block_length), longest - longest % block_length)


def round_up(number: int, multiple: int) -> int:
    return number + -number % multiple
