"""From a chat request to plans for the engine. It decodes images, so it runs on a thread."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lown.engine.engine import Engine
from lown.engine.planning import Plan, Tiles
from lown.request import Request
from lown.server import media
from lown.server.config import MAX_STOPS, ServerConfig
from lown.server.errors import ApiError
from lown.server.notices import collect_warnings
from lown.server.schema import ChatRequest, ImagePart, Message
from lown.vision.sampling import MAX_FRAMES

_LENGTH_FIELDS = ("max_tokens", "max_completion_tokens", "gen_length")
_SEEDS = 2**63


@dataclass(frozen=True)
class Prepared:
    """A chat request that is ready for the engine. Its choices share their images' tiles."""

    plans: list[Plan]  # one for each choice
    tiles: Tiles
    warnings: list[str]


def image_urls(messages: Sequence[Message]) -> dict[str, str]:
    """Each image's URL, in order, under the name of its field."""
    urls = {}
    for turn, message in enumerate(messages):
        for place, part in enumerate(message.content):
            if isinstance(part, ImagePart):
                urls[f"messages[{turn}].content[{place}].image_url"] = part.image_url.url
    if len(urls) > MAX_FRAMES:
        problem = f"a request takes at most {MAX_FRAMES} images, not {len(urls)}"
        raise ApiError(400, problem, "messages")
    return urls


def decoding_options(body: ChatRequest, config: ServerConfig, usual_length: int) -> dict[str, Any]:
    """The client's options over the server's defaults, within the server's limits."""
    options = {**config.defaults, **body.options()}

    lengths = {name: value for name in _LENGTH_FIELDS if (value := getattr(body, name))}
    if len(set(lengths.values())) > 1:
        problem = f"{' and '.join(lengths)} mean the same, but differ: give only one"
        raise ApiError(400, problem, next(iter(lengths)))
    wanted_length = next(iter(lengths.values()), options.get("gen_length") or usual_length)
    options["gen_length"] = min(wanted_length, config.max_gen_length)

    steps = options.get("steps") or 0
    if steps > config.max_gen_length:
        problem = f"steps must be at most {config.max_gen_length}, not {reprlib.repr(steps)}"
        raise ApiError(400, problem, "steps")
    stops = options.get("stop")
    if isinstance(stops, list) and len(stops) > MAX_STOPS:
        raise ApiError(400, f"stop takes at most {MAX_STOPS} sequences, not {len(stops)}", "stop")
    return options


def prepare(
    engine: Engine,
    body: ChatRequest,
    options: Mapping[str, Any],
    fetched: Mapping[str, bytes],
    most_pixels: int,
) -> Prepared:
    """Whatever is wrong with the request or its images is raised here, before a reply begins."""
    with collect_warnings() as warnings:
        images = []
        for param, url in image_urls(body.messages).items():
            images.append(media.image_bytes(param, fetched.get(param, url), most_pixels))

        request = Request([_chat_message(message) for message in body.messages], images, **options)
        plans = []
        for choice in range(body.n or 1):
            # Each choice needs a seed of its own, or all would be alike.
            seed = None if request.seed is None else (request.seed + choice) % _SEEDS
            plans.append(engine.plan(replace(request, seed=seed)))
        tiles = plans[0].read_tiles()
    return Prepared(plans, tiles, warnings)


def _chat_message(message: Message) -> dict[str, Any]:
    role = "system" if message.role == "developer" else message.role
    content = [
        {"type": "image"} if isinstance(part, ImagePart) else part.text for part in message.content
    ]
    return {"role": role, "content": content}
