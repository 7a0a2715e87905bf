"""From the length that a client asks for to a response that the server's own settings fit."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lown.decoding.schedules import Schedule
from lown.server.config import ServerConfig
from lown.server.errors import CONTEXT_TOO_LONG, ApiError
from lown.server.schema import Body

_MAX_TOKENS_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


@dataclass(frozen=True)
class Lengths:
    """How much is decoded, and how much of that the client gets."""

    gen_length: int
    steps: int | None
    shown_length: int  # the answer is cut after this many of the response's positions
    usual_length: int  # for a request that names none

    @property
    def notice(self) -> str | None:
        """A warning, if the response is far longer than the server's own."""
        if self.gen_length <= 2 * self.usual_length:
            return None
        return (
            f"a response of {self.gen_length} tokens is over twice this server's own "
            f"{self.usual_length}. A diffusion model pays for every position, and may answer "
            "worse: ask for fewer tokens, or start the server with a lower --max-gen-length"
        )


def fit_lengths(body: Body, config: ServerConfig, model_length: int, num_prefilled: int) -> Lengths:
    """Return a request's lengths. The client has written the first `num_prefilled` positions."""
    given = body.options()
    options = {**config.defaults, **given}
    longest = config.max_gen_length
    usual_length = min(config.defaults.get("gen_length") or model_length, longest)
    wanted_length = _wanted_length(body, usual_length, num_prefilled)
    shown_length = min(wanted_length, longest)

    block_length = options.get("block_length")
    gen_length = shown_length
    # A client that sets the blocks in lown's own terms is told if they do not fit its length.
    is_clients_layout = "block_length" in given and shown_length == (
        body.gen_length or usual_length
    )
    if block_length and not (is_clients_layout and _max_tokens(body) is None):
        gen_length = _whole_blocks(shown_length, block_length, longest)

    steps = given.get("steps")
    if steps is not None and steps > longest:
        raise ApiError(400, f"steps must be at most {longest}, not {reprlib.repr(steps)}", "steps")
    listed_tokens = sum(Schedule.parse(options.get("schedule")).listed)
    if listed_tokens and "schedule" not in given:
        if listed_tokens != block_length:  # the server's counts fit one length alone
            gen_length = min(listed_tokens, longest)
    elif steps is None:
        steps = _servers_steps(options, gen_length, usual_length)

    shown_length = min(shown_length, gen_length)
    if num_prefilled >= shown_length:
        raise ApiError(
            400,
            f"the last message starts the answer with {num_prefilled} tokens, which leaves no room "
            f"in a response of {shown_length}: raise gen_length, or the server's --max-gen-length",
            code=CONTEXT_TOO_LONG,
        )
    return Lengths(gen_length, steps, shown_length, usual_length)


def _max_tokens(body: Body) -> int | None:
    names = (*_MAX_TOKENS_FIELDS, "gen_length")
    lengths = {name: value for name in names if (value := getattr(body, name))}
    if len(set(lengths.values())) > 1:
        problem = f"{' and '.join(lengths)} mean the same, but differ: give only one"
        raise ApiError(400, problem, next(iter(lengths)))
    return next((lengths[name] for name in _MAX_TOKENS_FIELDS if name in lengths), None)


def _wanted_length(body: Body, usual_length: int, num_prefilled: int) -> int:
    """Return the response's length. `max_tokens` counts new tokens, and `gen_length` all."""
    if max_tokens := _max_tokens(body):
        return num_prefilled + max_tokens
    if body.gen_length:
        return body.gen_length
    has_room = num_prefilled <= usual_length // 2
    return usual_length if has_room else num_prefilled + usual_length


def _whole_blocks(length: int, block_length: int, longest: int) -> int:
    """Return `length` rounded up to whole blocks, or down if that would pass `longest`."""
    if block_length > longest:
        problem = f"block_length must be at most {longest}, not {block_length}"
        raise ApiError(400, problem, "block_length")
    num_blocks = min(_divide_up(length, block_length), longest // block_length)
    return num_blocks * block_length


def _servers_steps(options: Mapping[str, Any], gen_length: int, usual_length: int) -> int | None:
    """Return the server's steps, raised so that none unmasks more tokens than at its own length."""
    steps = options.get("steps")
    if steps is None:
        return None
    steps = max(steps, _divide_up(steps * gen_length, usual_length))
    num_blocks = _divide_up(gen_length, options.get("block_length") or gen_length)
    return _divide_up(steps, num_blocks) * num_blocks


def _divide_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
