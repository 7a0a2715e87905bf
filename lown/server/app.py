"""The server's routes."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from lown import __version__
from lown.model import Model
from lown.server import playground
from lown.server.chat import ChatResponse, ChatService
from lown.server.config import ServerConfig
from lown.server.errors import ApiError, ErrorReply, JsonReply
from lown.server.metrics import Metrics
from lown.server.middleware import CHAT_PATH, CountOutcomes, Guard
from lown.server.notices import route_warnings
from lown.server.schema import ChatRequest, validation_error
from lown.server.worker import engine_stopped

_ERROR = {"model": ErrorReply, "description": "An error, in OpenAI's shape"}
_CHAT_REPLY = {
    "description": "A chat completion, or with `stream` its chunks as server-sent events",
    "content": {"text/event-stream": {}},
}


def make_app(model: Model, config: ServerConfig) -> FastAPI:
    """An ASGI application. Its engine's thread runs from its startup to its shutdown."""
    service = ChatService(model, config)
    metrics = Metrics(service.worker)
    card = {"id": model.name, "object": "model", "created": int(time.time()), "owned_by": "lown"}

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        service.worker.start()
        try:
            with route_warnings():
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
    app.add_middleware(Guard, config=config)
    app.add_middleware(CountOutcomes, metrics=metrics)  # the last to be added is the outermost
    for kind in (RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_reply)
    app.include_router(playground.make_router(model))

    @app.post(CHAT_PATH, responses={200: _CHAT_REPLY})
    async def chat_completions(body: ChatRequest) -> Response:
        return ChatResponse(service, body)

    @app.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> dict[str, Any]:
        """Every name stands for the one model."""
        return card

    @app.get("/health")
    async def health() -> dict[str, str]:
        """200 while the engine's thread is alive."""
        if not service.worker.is_alive:
            raise engine_stopped()
        return {"status": "ok"}

    @app.get("/metrics", response_class=Response)
    async def prometheus_metrics() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


async def _error_reply(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        return validation_error(error.errors()).reply()
    if isinstance(error, ApiError):
        return error.reply()
    if isinstance(error, HTTPException):  # no such route, or a body that cannot be parsed
        message = f"{error.detail}: {request.method} {request.scope['path'][:100]}"
        return ApiError(error.status_code, message, headers=error.headers).reply()
    # uvicorn logs the cause.
    return ApiError(500, "the request failed; see the server's log").reply()
