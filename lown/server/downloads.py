"""Fetching a request's images or video, from the hosts that the server allows."""

import asyncio
import ssl
from collections.abc import Callable, Sequence
from functools import cache

import httpx

from lown import __version__
from lown.paths import is_data_uri
from lown.server.config import ServerConfig
from lown.server.errors import bad_media
from lown.server.uploads import Charge
from lown.text.messages import Media

_MAX_REDIRECTS = 5
_DEFAULT_PORTS = {"http": 80, "https": 443}
# With no compression, the bytes that are counted are the bytes that are held.
_HEADERS = {"Accept-Encoding": "identity", "User-Agent": f"lown/{__version__}"}


async def download_media(
    parts: Sequence[Media], charge: Charge, config: ServerConfig
) -> list[bytes | None]:
    """Return each part's download, or None for a data URI. They share the limits on a request."""
    addresses = {
        index: _allowed_address(part, part.source, config)
        for index, part in enumerate(parts)
        if not is_data_uri(part.source)
    }
    downloads: list[bytes | None] = [None] * len(parts)
    if not addresses:
        return downloads
    loop = asyncio.get_running_loop()
    deadline = loop.time() + config.media_seconds
    bytes_left = config.max_request_bytes

    def count_bytes(part: Media, size: int) -> None:
        nonlocal bytes_left
        bytes_left -= size
        if bytes_left < 0:
            limit = config.max_request_bytes
            raise bad_media(part, f"the downloads are over {limit:,} bytes together")
        charge(size)

    # A client for each request, so that no cookie passes from one to another.
    async with httpx.AsyncClient(
        headers=_HEADERS, verify=_certificates(), timeout=None, trust_env=False
    ) as client:
        for index, address in addresses.items():
            part = parts[index]
            download = _download(client, part, address, count_bytes, config)
            try:
                downloads[index] = await asyncio.wait_for(download, deadline - loop.time())
            except asyncio.TimeoutError:
                problem = f"the downloads did not arrive within {config.media_seconds:g} seconds"
                raise bad_media(part, problem) from None
            except (httpx.HTTPError, httpx.InvalidURL) as error:
                problem = f"the {part.kind} could not be fetched ({type(error).__name__}: {error})"
                raise bad_media(part, problem) from None
    return downloads


async def _download(
    client: httpx.AsyncClient,
    part: Media,
    address: httpx.URL,
    count_bytes: Callable[[Media, int], None],
    config: ServerConfig,
) -> bytes:
    for _ in range(_MAX_REDIRECTS + 1):
        async with client.stream("GET", address) as reply:
            if reply.next_request is not None:
                address = _allowed_address(part, str(reply.next_request.url), config)
                continue
            if reply.status_code != 200:
                raise bad_media(part, f"the {part.kind}'s host answered {reply.status_code}")
            pieces = []
            async for piece in reply.aiter_raw():
                count_bytes(part, len(piece))
                pieces.append(piece)
            return b"".join(pieces)
    raise bad_media(part, f"the address redirects more than {_MAX_REDIRECTS} times")


def _allowed_address(part: Media, url: object, config: ServerConfig) -> httpx.URL:
    """Return `url` as the library that will connect reads it, so that both see the same host."""
    example = "data:video/mp4" if part.kind == "video" else "data:image/png"
    problem = f"expected a data URI ({example};base64,...), or an http or https address"
    if not isinstance(url, str):
        raise bad_media(part, problem)
    try:
        address = httpx.URL(url)
        name = address.host
    except (httpx.InvalidURL, ValueError):
        raise bad_media(part, problem) from None
    if address.scheme not in _DEFAULT_PORTS:
        raise bad_media(part, problem)
    port = _DEFAULT_PORTS[address.scheme] if address.port is None else address.port
    is_allowed = any(host.name == name and host.port in (None, port) for host in config.media_hosts)
    if not is_allowed or port not in range(2**16):
        raise bad_media(
            part,
            f"this server does not fetch from {name[:100]!r} on port {port}: send a data URI, or "
            "name the host in --allow-media-host",
        )
    return address


@cache
def _certificates() -> ssl.SSLContext:
    return httpx.create_ssl_context()  # slow, so it is made once
