"""The playground's files, and the routes that only it uses."""

import base64
import io
import itertools
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request, Response
from PIL import Image
from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect

from lown import demo
from lown.decoding.policies import Policy
from lown.demo.scenes import make_scene
from lown.model import Model
from lown.request import (
    IMAGE_OPTIONS,
    OPTIONS,
    applicable_defaults,
    changed_options,
    without_speed_ups,
)
from lown.server.errors import ApiError, reworded
from lown.server.prepare import Preparation
from lown.server.service import Service
from lown.server.uploads import Charge, read_body
from lown.text.messages import Media
from lown.vision.encoder import ImageOptions
from lown.vision.sources import HeldImage


def _first_unseen(num_shapes: int, count: int) -> list[int]:
    indices = (i for i in itertools.count() if len(make_scene("test", 0, i).figures) == num_shapes)
    return list(itertools.islice(indices, count))


# Indices in the test split, chosen by their numbers of shapes, however the model does on them.
SCENES = (*_first_unseen(3, 2), *_first_unseen(2, 2), *_first_unseen(1, 1))
_STATIC = Path(__file__).parent / "static"
_MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
_HEADERS = {
    # The browser itself then refuses anything from elsewhere, and any script but the page's own.
    "Content-Security-Policy": (
        "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_PREVIEW_SIZE = (768, 768)
_BYTES_FOR_THE_QUESTION = 4096  # the room that a picture must leave in a request's body


class _PreviewRequest(BaseModel):
    url: str  # a data URI


def make_router(service: Service) -> APIRouter:
    """Return the playground's routes. Those under /v1 need the API key, if there is one."""
    router = APIRouter(include_in_schema=False)
    files = {path.name: path for path in _STATIC.iterdir() if path.suffix in _MEDIA_TYPES}
    examples = _examples(service.model)

    @router.get("/")
    async def page() -> Response:
        return _file(files["index.html"])

    @router.get("/static/{name}")
    async def static_file(name: str) -> Response:
        if name not in files:
            raise ApiError(404, "the playground has no such file")
        return _file(files[name])

    @router.get("/examples")
    async def list_examples() -> dict[str, Any]:
        return examples

    @router.get("/v1/playground")
    async def settings() -> dict[str, Any]:
        return _settings(service)

    @router.post("/v1/playground/preview")
    async def preview(request: Request) -> dict[str, Any]:
        try:
            with service.uploads.account() as charge:
                body = await read_body(request.headers, request.receive, charge, service.config)
                with service.places(1):
                    return await _preview(service, body, charge)
        except ClientDisconnect:
            raise ApiError(400, "the upload was cut off") from None
        except Exception as error:
            raise reworded(error, _without_subject) from None

    return router


def _without_subject(message: str) -> str:
    """Return a message less the words in whose place the page puts the file's name."""
    return message.removeprefix("url: ").removeprefix("the image: ")


def _file(path: Path) -> Response:
    return Response(path.read_bytes(), headers=_HEADERS, media_type=_MEDIA_TYPES[path.suffix])


def _settings(service: Service) -> dict[str, Any]:
    """Return the options that the server's flags give each panel, and the limit on a file."""
    flags = changed_options(applicable_defaults(service.config.defaults, None))
    policy = flags.pop("policy", OPTIONS["policy"].default)
    is_random = flags.get("temperature", 0) > 0 or Policy.parse(policy).probability < 1
    max_base64_bytes = max(service.config.max_request_bytes - _BYTES_FOR_THE_QUESTION, 0)
    return {
        "model": service.model.name,
        "options": {"policy": policy, **flags},
        "baseline_options": {"policy": "baseline", **without_speed_ups(flags)},
        "needs_seed": is_random and "seed" not in flags,
        "max_file_bytes": max_base64_bytes // 4 * 3,
    }


async def _preview(service: Service, body: bytearray, charge: Charge) -> dict[str, Any]:
    """Return a small copy of an uploaded file's first page, and the number of its pages."""
    preparation = Preparation(service.lanes, service.model.parts, service.config, charge, [])
    try:
        given = await preparation.run("photo", _PreviewRequest.model_validate_json, body)
    except ValidationError:
        raise ApiError(400, "the body must be a JSON object with a url", "url") from None
    image, lane = await preparation.hold_pages(Media("image", given.url, "url"), download=None)
    url = await preparation.run(lane, _models_view, service, image.pages)
    return {"url": url, "pages": len(image.pages)}


def _models_view(service: Service, pages: list[HeldImage]) -> str:
    """Return the first page as the model gets it, with any bars or any crop."""
    options = ImageOptions(*(service.config.defaults.get(name) for name in IMAGE_OPTIONS))
    first_page = replace(pages[0], read=cache(pages[0].read))
    visuals = service.model.parts.vision.size_images([first_page, *pages[1:]], options)
    tiles = visuals[0].read_tiles()
    # Several tiles together show the whole page, in its own proportions.
    view = tiles[0] if len(tiles) == 1 else first_page.read()
    view.thumbnail(_PREVIEW_SIZE)
    return _data_uri(view)


def _examples(model: Model) -> dict[str, Any]:
    """Return a schema to try and, for the demo model, its questions and some unseen scenes."""
    with_schema = {"question": demo.LIST_PROMPT, "schema": demo.LIST_SCHEMA}
    if model.name != "demo":
        return {"notice": "", "scenes": [], "questions": [], "with_schema": with_schema}
    scenes = []
    for index in SCENES:
        scene = make_scene("test", 0, index)
        label = ", ".join(f"{figure.colour} {figure.shape}" for figure in scene.figures)
        scenes.append({"url": _data_uri(scene.draw()), "label": label})
    return {
        "notice": demo.NOTICE,
        "scenes": scenes,
        "questions": demo.EXAMPLE_QUESTIONS,
        "with_schema": with_schema,
    }


def _data_uri(image: Image.Image) -> str:
    file = io.BytesIO()
    image.save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
