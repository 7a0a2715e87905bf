"""The server's routes."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException

from lown import __version__
from lown.model import Model
from lown.server import playground
from lown.server.chat_reply import ChatReply
from lown.server.config import ServerConfig
from lown.server.errors import ApiError, ErrorReply, JsonReply
from lown.server.metrics import Metrics
from lown.server.middleware import CHAT_PATH, RESPONSES_PATH, CheckKey, CountOutcomes
from lown.server.origins import CheckOrigin
from lown.server.responses_reply import ResponsesReply
from lown.server.schema import ChatRequest, ResponsesRequest
from lown.server.service import Exchange, Service
from lown.server.worker import engine_stopped

_ERROR = {"model": ErrorReply, "description": "An error, in OpenAI's shape"}
_ANSWER = {
    "description": "The answer, or with `stream` its pieces as server-sent events",
    "content": {"text/event-stream": {}},
}
_SCHEMAS = "#/components/schemas/{model}"


def make_app(model: Model, config: ServerConfig) -> FastAPI:
    """Return an ASGI application. Its engine's thread runs from its startup to its shutdown."""
    service = Service(model, config)
    metrics = Metrics(service.worker)
    card = {"id": model.name, "object": "model", "created": int(time.time()), "owned_by": "lown"}

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        service.worker.start()
        try:
            yield
        finally:
            service.close()

    app = FastAPI(
        title="lown",
        version=__version__,
        lifespan=lifespan,
        default_response_class=JsonReply,
        responses={"4XX": _ERROR, "5XX": _ERROR},
        redirect_slashes=False,
        docs_url=None,  # these two pages load their scripts from another site
        redoc_url=None,
    )
    app.state.service = service
    app.add_middleware(CheckKey, config=config)
    app.add_middleware(CheckOrigin, config=config)
    app.add_middleware(CountOutcomes, metrics=metrics)  # the last to be added is the outermost
    for kind in (HTTPException, Exception):
        app.add_exception_handler(kind, _error_reply)
    app.include_router(playground.make_router(service))

    # FastAPI would parse these two bodies on the event loop, so `Exchange` reads them itself.
    @app.post(CHAT_PATH, responses={200: _ANSWER}, openapi_extra=_taking("ChatRequest"))
    async def chat_completions() -> Response:
        return Exchange(service, ChatRequest, ChatReply)

    @app.post(RESPONSES_PATH, responses={200: _ANSWER}, openapi_extra=_taking("ResponsesRequest"))
    async def responses() -> Response:
        return Exchange(service, ResponsesRequest, ResponsesReply)

    @app.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> dict[str, Any]:
        """Return the one model, under any name."""
        return card

    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    async def health() -> dict[str, str]:
        """Return 200 while the engine's thread is alive."""
        if not service.worker.is_alive:
            raise engine_stopped()
        return {"status": "ok"}

    @app.get("/metrics", response_class=Response)
    async def prometheus_metrics() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    _describe_bodies(app)
    return app


def _taking(schema_name: str) -> dict[str, Any]:
    """Return OpenAPI's words for a route that takes this body."""
    content = {"application/json": {"schema": {"$ref": _SCHEMAS.format(model=schema_name)}}}
    return {"requestBody": {"required": True, "content": content}}


def _describe_bodies(app: FastAPI) -> None:
    """Add the schemas that `_taking` refers to. FastAPI keeps the document once it has made it."""
    bodies: Any = [(ChatRequest, "validation"), (ResponsesRequest, "validation")]
    _, described = models_json_schema(bodies, ref_template=_SCHEMAS)
    app.openapi()["components"]["schemas"] |= described["$defs"]


async def _error_reply(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return error.reply()
    if isinstance(error, HTTPException):  # no such route or method
        message = f"{error.detail}: {request.method} {request.scope['path'][:100]}"
        if error.status_code == 404:
            message += f". Ask for an answer with POST {CHAT_PATH} or POST {RESPONSES_PATH}"
        return ApiError(error.status_code, message, headers=error.headers).reply()
    # uvicorn logs the cause.
    return ApiError(500, "the request failed; see the server's log").reply()
