"""A request's images, as bytes. A client's string is never opened as a path."""

import asyncio
import ssl
from collections.abc import Mapping
from functools import cache

import httpx
from PIL import Image

from lown import __version__
from lown.errors import INPUT_ERRORS
from lown.server.config import ServerConfig
from lown.server.errors import ApiError
from lown.vision.images import opened_image
from lown.vision.payloads import decode_data_uri

_MOST_REDIRECTS = 5
_DEFAULT_PORTS = {"http": 80, "https": 443}
# With no compression, the bytes that are counted are the bytes that are held.
_HEADERS = {"Accept-Encoding": "identity", "User-Agent": f"lown/{__version__}"}


def image_bytes(param: str, source: str | bytes, most_pixels: int) -> bytes:
    """From a data URI or a download. An image is refused by its header, before it is decoded."""
    try:
        data = decode_data_uri(source) if isinstance(source, str) else source
        with opened_image(data) as (image, _):
            is_too_large = image.width * image.height > most_pixels
    except INPUT_ERRORS as error:
        is_too_large = isinstance(error.__cause__, Image.DecompressionBombError)
        if not is_too_large:
            raise _refusal(param, str(error)) from None
    if is_too_large:
        problem = f"the image is over this server's limit of {most_pixels:,} pixels; resize it"
        raise _refusal(param, problem)
    return data


async def fetch_images(urls: Mapping[str, str], config: ServerConfig) -> dict[str, bytes]:
    """Download each field's address. Together they get one limit on time, and one on size."""
    if not urls:
        return {}
    addresses = {param: _allowed_address(param, url, config) for param, url in urls.items()}
    loop = asyncio.get_running_loop()
    deadline = loop.time() + config.media_seconds
    bytes_left = config.max_request_bytes
    images = {}
    # A client for each request, so that no cookie passes from one to another.
    async with httpx.AsyncClient(
        headers=_HEADERS, verify=_certificates(), timeout=None, trust_env=False
    ) as client:
        for param, address in addresses.items():
            download = _download(client, param, address, bytes_left, config)
            try:
                images[param] = await asyncio.wait_for(download, deadline - loop.time())
            except asyncio.TimeoutError:
                problem = f"the images did not arrive within {config.media_seconds:g} seconds"
                raise _refusal(param, problem) from None
            except (httpx.HTTPError, httpx.InvalidURL) as error:
                problem = f"the image could not be fetched ({type(error).__name__}: {error})"
                raise _refusal(param, problem) from None
            bytes_left -= len(images[param])
    return images


async def _download(
    client: httpx.AsyncClient, param: str, address: httpx.URL, most_bytes: int, config: ServerConfig
) -> bytes:
    for _ in range(_MOST_REDIRECTS + 1):
        async with client.stream("GET", address) as reply:
            if reply.next_request is not None:
                address = _allowed_address(param, str(reply.next_request.url), config)
                continue
            if reply.status_code != 200:
                raise _refusal(param, f"the image's host answered {reply.status_code}")
            data = bytearray()
            async for chunk in reply.aiter_raw():
                data += chunk
                if len(data) > most_bytes:
                    limit = config.max_request_bytes
                    raise _refusal(param, f"the fetched images are over {limit:,} bytes together")
            return bytes(data)
    raise _refusal(param, f"the address redirects more than {_MOST_REDIRECTS} times")


def _allowed_address(param: str, url: str, config: ServerConfig) -> httpx.URL:
    """Parsed by the library that will connect, so that the two cannot disagree about the host."""
    problem = "an image must be a data URI (data:image/png;base64,...), or an http or https address"
    try:
        address = httpx.URL(url)
        name = address.host
    except (httpx.InvalidURL, ValueError):
        raise _refusal(param, problem) from None
    if address.scheme not in _DEFAULT_PORTS:
        raise _refusal(param, problem)
    port = _DEFAULT_PORTS[address.scheme] if address.port is None else address.port
    is_allowed = any(host.name == name and host.port in (None, port) for host in config.media_hosts)
    if not is_allowed or port not in range(2**16):
        raise _refusal(
            param,
            f"this server does not fetch from {name[:100]!r} on port {port}: send a data URI, or "
            "name the host in --allow-media-host",
        )
    return address


@cache
def _certificates() -> ssl.SSLContext:
    return httpx.create_ssl_context()  # slow, so it is made once


def _refusal(param: str, problem: str) -> ApiError:
    return ApiError(400, f"{param}: {problem}", param, "invalid_image")
