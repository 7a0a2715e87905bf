"""Reading a request's body, within limits on its size, its time, and all bodies together."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from lown.server.config import MAX_JSON_VALUES, ServerConfig
from lown.server.errors import ApiError, server_busy

SMALL_BYTES = 2**20
_STALLS_PER_BODY = 10  # a whole body may take as long as this many of the longest pauses
# Tells the budget that a request holds this many more bytes. It raises if there is no room.
Charge = Callable[[int], None]


class ByteBudget:
    """Bounds the bodies and downloads that are held at once. It belongs to the event loop."""

    def __init__(self, capacity: int) -> None:
        self.held = 0
        self._capacity = capacity

    @contextmanager
    def account(self) -> Iterator[Charge]:
        """Yield the way to charge one request's bytes. They are released when the block ends."""
        own_bytes = 0

        def charge(size: int) -> None:
            nonlocal own_bytes
            # The last quarter is kept for small requests, so that large ones cannot shut them out.
            is_small = own_bytes + size <= SMALL_BYTES
            limit = self._capacity if is_small else self._capacity * 3 // 4
            if self.held + size > limit:
                raise server_busy("the server holds too many uploads")
            own_bytes += size
            self.held += size

        try:
            yield charge
        finally:
            self.held -= own_bytes


async def read_body(
    headers: Headers, receive: Receive, charge: Charge, config: ServerConfig
) -> bytearray:
    """Return a request's body. Raises `ClientDisconnect` if its client leaves."""
    _check_size(int(headers.get("content-length", 0)), config)
    _check_type(headers)
    loop = asyncio.get_running_loop()
    longest_seconds = _STALLS_PER_BODY * config.stall_seconds
    deadline = loop.time() + longest_seconds
    body = bytearray()
    num_values = 0
    while True:
        try:
            message = await asyncio.wait_for(receive(), config.stall_seconds)
        except asyncio.TimeoutError:
            problem = f"no more of the body came for {config.stall_seconds:g} seconds"
            raise ApiError(408, problem) from None
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        piece = message.get("body", b"")
        _check_size(len(body) + len(piece), config)  # a chunked body declares no length
        charge(len(piece))
        body += piece
        # Each JSON value but the first follows one of these signs, and base64 has none of them.
        num_values += sum(piece.count(sign) for sign in b",[{")
        # Millions of tiny values would take gigabytes to parse, and hold up every other client.
        if num_values > MAX_JSON_VALUES:
            problem = f"the body has over {MAX_JSON_VALUES:,} commas and opening brackets"
            raise ApiError(400, problem)
        if not message.get("more_body"):
            return body
        if loop.time() > deadline:
            raise ApiError(408, f"the body did not arrive within {longest_seconds:g} seconds")


def _check_size(size: int, config: ServerConfig) -> None:
    limit = config.max_request_bytes
    if size > limit:
        problem = f"the body is over this server's limit of {limit:,} bytes"
        raise ApiError(413, f"{problem} (--max-request-bytes)", code="request_too_large")


def _check_type(headers: Headers) -> None:
    """Refuse what another site's page can send without a preflight: another type, or none."""
    media_type = headers.get("content-type", "").partition(";")[0].strip().lower()
    is_json = media_type.startswith("application/") and media_type.endswith(("/json", "+json"))
    is_from_a_program = not media_type and "origin" not in headers
    if not is_json and not is_from_a_program:
        raise ApiError(400, "the body must be a JSON object, sent as application/json")
