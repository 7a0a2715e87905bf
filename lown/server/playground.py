"""The playground's files, and the demo model's scenes for it."""

import base64
import io
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Response

from lown import demo
from lown.demo.scenes import make_scene
from lown.model import Model
from lown.server.errors import ApiError

_STATIC = Path(__file__).parent / "static"
_MEDIA_TYPES = {"playground.js": "text/javascript", "playground.css": "text/css"}
SCENES = (11, 1, 2, 12, 0)  # of the test split, with one, two and three shapes among them
_HEADERS = {
    # The browser itself then refuses anything from elsewhere, and any script but the page's own.
    "Content-Security-Policy": (
        "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def make_router(model: Model) -> APIRouter:
    router = APIRouter(include_in_schema=False)
    examples = _examples(model)

    @router.get("/")
    async def page() -> Response:
        return _file("index.html", "text/html")

    @router.get("/static/{name}")
    async def static_file(name: str) -> Response:
        if name not in _MEDIA_TYPES:
            raise ApiError(404, "the playground has no such file")
        return _file(name, _MEDIA_TYPES[name])

    @router.get("/examples")
    async def list_examples() -> dict[str, Any]:
        return examples

    return router


def _file(name: str, media_type: str) -> Response:
    return Response((_STATIC / name).read_bytes(), headers=_HEADERS, media_type=media_type)


def _examples(model: Model) -> dict[str, Any]:
    """Only the demo model has any: scenes that it was not trained on."""
    if model.name != "demo":
        return {"notice": "", "scenes": []}
    scenes = []
    for index in SCENES:
        scene = make_scene("test", 0, index)
        file = io.BytesIO()
        scene.draw().save(file, "PNG")
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        label = ", ".join(f"{figure.colour} {figure.shape}" for figure in scene.figures)
        scenes.append({"url": url, "label": label})
    return {"notice": demo.NOTICE, "scenes": scenes}
