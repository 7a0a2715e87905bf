"""From the length that a client asks for to a response that the server's own settings fit."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lown.decoding.lengths import DEFAULT_GROWTH, fixed_length_cause, round_up, whole_blocks
from lown.decoding.schedules import Schedule
from lown.errors import notify
from lown.server.config import ServerConfig
from lown.server.errors import CONTEXT_TOO_LONG, ApiError
from lown.server.schema import Body

_MAX_TOKENS_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


@dataclass(frozen=True)
class ServedLengths:
    """How much is decoded first, and how much the client may get."""

    gen_length: int
    steps: int | None
    max_tokens: int  # of the whole response, with any start that the client has written
    usual_length: int  # for a request that names none

    @property
    def notice(self) -> str | None:
        """A warning, if the response starts far longer than the server's own."""
        if self.gen_length <= 2 * self.usual_length:
            return None
        return (
            f"a response of {self.gen_length} tokens is over twice this server's own "
            f"{self.usual_length}. A diffusion model pays for every position, and may answer "
            "worse: ask for fewer tokens, or start the server with a lower --max-gen-length"
        )


def fit_lengths(
    body: Body, config: ServerConfig, model_length: int, num_prefilled: int
) -> ServedLengths:
    """Return a request's lengths. The client has written the first `num_prefilled` positions."""
    given = body.options()
    options = {**config.defaults, **given}
    longest = config.max_gen_length
    usual_length = min(config.defaults.get("gen_length") or model_length, longest)
    asked_tokens = _max_tokens(body)
    new_tokens = asked_tokens or config.defaults.get("max_tokens")
    has_no_end = body.ignore_eos or (config.defaults.get("stop") == [] and not given.get("stop"))

    has_room = num_prefilled <= usual_length // 2
    gen_length = body.gen_length or (usual_length if has_room else num_prefilled + usual_length)
    if new_tokens:
        max_tokens = num_prefilled + new_tokens
    elif "gen_length" in options or has_no_end:
        max_tokens = gen_length
    else:
        max_tokens = num_prefilled + DEFAULT_GROWTH * usual_length
    max_tokens = min(max_tokens, longest)
    if max_tokens < gen_length or (has_no_end and not body.gen_length):
        gen_length = max_tokens

    block_length = options.get("block_length")
    # A client that sets the blocks in lown's own terms is told if they do not fit its length.
    is_named_length = gen_length == (body.gen_length or usual_length)
    is_clients_layout = "block_length" in given and is_named_length and not asked_tokens
    if block_length and not is_clients_layout:
        try:
            gen_length = whole_blocks(gen_length, block_length, longest)
        except ValueError as error:
            raise ApiError(400, str(error), "block_length") from None

    steps = given.get("steps")
    if steps is not None and steps > longest:
        raise ApiError(400, f"steps must be at most {longest}, not {reprlib.repr(steps)}", "steps")
    schedule = Schedule.parse(options.get("schedule"))
    if schedule.listed and "schedule" not in given:
        if sum(schedule.listed) != block_length:  # the server's counts fit one length alone
            gen_length = min(sum(schedule.listed), longest)
    elif steps is None:
        steps = _servers_steps(options, gen_length, usual_length)

    cause = fixed_length_cause(options | {"stop": [] if has_no_end else None, "schedule": schedule})
    if cause and max_tokens > gen_length:
        max_tokens = gen_length
        if asked_tokens:
            notify(f"max_tokens is lowered, since a response with {cause} does not grow")
    if num_prefilled >= min(gen_length, max_tokens):
        raise ApiError(
            400,
            f"the last message starts the answer with {num_prefilled} tokens, which leaves no room "
            f"in a response of {gen_length}: raise gen_length, or the server's --max-gen-length",
            code=CONTEXT_TOO_LONG,
        )
    return ServedLengths(gen_length, steps, max_tokens, usual_length)


def _max_tokens(body: Body) -> int | None:
    lengths = {name: value for name in _MAX_TOKENS_FIELDS if (value := getattr(body, name))}
    if len(set(lengths.values())) > 1:
        problem = f"{' and '.join(lengths)} mean the same, but differ: give only one"
        raise ApiError(400, problem, next(iter(lengths)))
    return next(iter(lengths.values()), None)


def _servers_steps(options: Mapping[str, Any], gen_length: int, usual_length: int) -> int | None:
    """Return the server's steps, raised so that none unmasks more tokens than at its own length."""
    steps = options.get("steps")
    if steps is None:
        return None
    steps = max(steps, _divide_up(steps * gen_length, usual_length))
    num_blocks = _divide_up(gen_length, options.get("block_length") or gen_length)
    return round_up(steps, num_blocks)


def _divide_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
