"""Which web pages may use the server from a browser."""

import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from lown.server.config import ANY_ORIGIN, ServerConfig
from lown.server.errors import ApiError
from lown.server.middleware import refuse


class CheckOrigin:
    """Lets in the pages of `--allow-origin`, and keeps other sites' out of an unguarded server.

    A site can make its own name resolve to loopback. A browser then takes the server for a part
    of that site, and asks for no permission. Only the `Origin` header gives such a page away.
    """

    def __init__(self, app: ASGIApp, config: ServerConfig) -> None:
        self._app = app
        self._config = config
        self._with_cors = CORSMiddleware(
            app,
            allow_origins=config.allowed_origins,
            allow_methods=("GET", "HEAD", "POST"),
            allow_headers=("*",),
            expose_headers=("Retry-After",),
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        config = self._config
        origin = Headers(scope=scope).get("origin") if scope["type"] == "http" else None
        is_unguarded = config.is_loopback and config.api_key is None
        if origin is None:
            await self._app(scope, receive, send)
        elif origin in config.allowed_origins or ANY_ORIGIN in config.allowed_origins:
            await self._with_cors(scope, receive, send)
        elif scope["method"] == "OPTIONS" or (is_unguarded and not _is_loopback(origin)):
            problem = f"pages of {origin[:100]!r} may not use this server: see --allow-origin"
            await refuse(ApiError(403, problem, code="origin_not_allowed").reply(), receive, send)
        else:
            await self._app(scope, receive, send)


def _is_loopback(origin: str) -> bool:
    try:
        host = urlsplit(origin).hostname or ""
        is_localhost = host == "localhost" or host.endswith(".localhost")
        return is_localhost or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
