"""What stands before every route: the count of outcomes, and the key."""

import asyncio
import hmac
import time
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lown.server.config import ServerConfig
from lown.server.errors import ApiError
from lown.server.metrics import Metrics, outcome_of

CHAT_PATH = "/v1/chat/completions"
RESPONSES_PATH = "/v1/responses"
# A reply sets this key of the scope when its status does not tell how the request ended.
OUTCOME = "lown.outcome"
_KEYED_PATHS = ("/v1", "/metrics")
_LINGER_SECONDS = 2


class CountOutcomes:
    """Counts each request for an answer once, however it ends."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or scope["path"] not in (CHAT_PATH, RESPONSES_PATH):
            await self._app(scope, receive, send)
            return
        started = time.perf_counter()
        status = 500

        async def send_and_note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, send_and_note)
        finally:
            outcome = scope.get(OUTCOME) or outcome_of(status)
            self._metrics.count(outcome, time.perf_counter() - started)


class CheckKey:
    """Refuses a request that lacks the API key."""

    def __init__(self, app: ASGIApp, config: ServerConfig) -> None:
        self._app = app
        self._key = config.api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_keyed = scope["type"] == "http" and scope["path"].startswith(_KEYED_PATHS)
        if not is_keyed or self._has_key(Headers(scope=scope)):
            await self._app(scope, receive, send)
            return
        error = ApiError(
            401,
            "the API key is missing or wrong: send it as `Authorization: Bearer KEY`",
            code="invalid_api_key",
            headers={"WWW-Authenticate": "Bearer"},
        )
        await refuse(error.reply(), receive, send)

    def _has_key(self, headers: Headers) -> bool:
        if self._key is None:
            return True
        scheme, _, given = headers.get("authorization", "").partition(" ")
        matches = hmac.compare_digest(given.strip().encode(), self._key.encode())
        return matches and scheme.lower() == "bearer"


async def refuse(reply: Response, receive: Receive, send: Send) -> None:
    """Send the whole error at once, and then throw away the body for a moment.

    Most clients read nothing until they have sent everything. If the connection closed under
    them, they would report a broken pipe, and not the error.
    """

    async def discard_body() -> None:
        while (await receive()).get("more_body"):
            pass

    # The connection closes, so that the client's next request does not wait behind this one.
    headers = [*reply.raw_headers, (b"connection", b"close")]
    start = {"status": reply.status_code, "headers": headers}
    await send({"type": "http.response.start", **start})
    await send({"type": "http.response.body", "body": reply.body, "more_body": True})
    with suppress(asyncio.TimeoutError):
        await asyncio.wait_for(discard_body(), _LINGER_SECONDS)
    await send({"type": "http.response.body"})
