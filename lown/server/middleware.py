"""What stands before every route: the count of outcomes, the key, and the limits on a body."""

import asyncio
import hmac
import time
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lown.server.config import MAX_JSON_VALUES, ServerConfig
from lown.server.errors import ApiError
from lown.server.metrics import Metrics, outcome_of

CHAT_PATH = "/v1/chat/completions"
# A reply sets this key of the scope when its status does not tell how the request ended.
OUTCOME = "lown.outcome"
_KEYED_PATHS = ("/v1", "/metrics")
_LINGER_SECONDS = 2


class CountOutcomes:
    """Counts each chat request once, however it ends."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] != CHAT_PATH:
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


class Guard:
    """Refuses a request without the key, and a body that is too large or stops arriving."""

    def __init__(self, app: ASGIApp, config: ServerConfig) -> None:
        self._app = app
        self._config = config

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers = Headers(scope=scope)
        try:
            if scope["path"].startswith(_KEYED_PATHS):
                self._check_key(headers)
            self._check_size(int(headers.get("content-length", 0)))
            body = await self._read_body(receive)
        except ApiError as error:
            await _refuse(error, receive, send)
            return
        if body is None:
            scope[OUTCOME] = "disconnected"
            return

        unread = [{"type": "http.request", "body": body}]
        del body  # so that the route alone decides how long it is kept

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        await self._app(scope, receive_again, send)

    def _check_key(self, headers: Headers) -> None:
        key = self._config.api_key
        if key is None:
            return
        scheme, _, given = headers.get("authorization", "").partition(" ")
        matches = hmac.compare_digest(given.strip().encode(), key.encode())
        if not matches or scheme.lower() != "bearer":
            raise ApiError(
                401,
                "the API key is missing or wrong: send it as `Authorization: Bearer KEY`",
                code="invalid_api_key",
                headers={"WWW-Authenticate": "Bearer"},
            )

    def _check_size(self, size: int) -> None:
        limit = self._config.max_request_bytes
        if size > limit:
            problem = f"the body is over this server's limit of {limit:,} bytes"
            raise ApiError(413, f"{problem} (--max-request-bytes)", code="request_too_large")

    async def _read_body(self, receive: Receive) -> bytes | None:
        """None if the client left. A chunked body declares no length, so its bytes are counted."""
        body = bytearray()
        while True:
            try:
                message = await asyncio.wait_for(receive(), self._config.stall_seconds)
            except asyncio.TimeoutError:
                problem = f"no more of the body came for {self._config.stall_seconds:g} seconds"
                raise ApiError(408, problem) from None
            if message["type"] == "http.disconnect":
                return None
            body += message.get("body", b"")
            self._check_size(len(body))
            if not message.get("more_body"):
                _check_values(body)
                return bytes(body)


def _check_values(body: bytearray) -> None:
    """Millions of tiny values would take gigabytes to parse, and hold up every other client."""
    # Each JSON value but the first follows one of these signs, and base64 has none of them.
    if sum(body.count(sign) for sign in b",[{") > MAX_JSON_VALUES:
        raise ApiError(400, f"the body has over {MAX_JSON_VALUES:,} commas and opening brackets")


async def _refuse(error: ApiError, receive: Receive, send: Send) -> None:
    """Send the whole error at once, and then throw away the body for a moment.

    Most clients read nothing until they have sent everything. If the connection closed under
    them, they would report a broken pipe, and not the error.
    """

    async def discard_body() -> None:
        while (await receive()).get("more_body"):
            pass

    reply = error.reply()
    start = {"status": reply.status_code, "headers": reply.raw_headers}
    await send({"type": "http.response.start", **start})
    await send({"type": "http.response.body", "body": reply.body, "more_body": True})
    with suppress(asyncio.TimeoutError):
        await asyncio.wait_for(discard_body(), _LINGER_SECONDS)
    await send({"type": "http.response.body"})
