"""A server's settings. They can be checked without the web libraries, and without a model."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from lown.decoding.lengths import MAX_GEN_LENGTH
from lown.engine.budget import Budget
from lown.engine.planning import check_options
from lown.errors import check_integer
from lown.request import Request
from lown.vision.images import MAX_PIXELS

MAX_CHOICES = 16  # the largest `n`
MAX_STOPS = 32
MAX_OPTION_CHARACTERS = 2**16  # in any one decoding option, written as JSON
MAX_OPTION_DEPTH = 128  # of its lists and objects, far below Python's limit on recursion
MAX_JSON_VALUES = 2**17  # in one body
ANY_ORIGIN = "*"
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}
_MIN_HELD_BYTES = 256 * 2**20


def parse_origin(text: str) -> str:
    """Return a value of `--allow-origin` as a browser spells it in the `Origin` header."""
    origin = text.lower().removesuffix("/")
    match = re.fullmatch(r"([a-z][a-z0-9+.-]*)://([a-z0-9._-]+|\[[0-9a-f:]+\])(:[0-9]+)?", origin)
    if match is None and text != ANY_ORIGIN:
        raise ValueError(
            f"--allow-origin takes an origin such as https://example.com, or *, not {text!r}"
        )
    return origin.removesuffix(_DEFAULT_PORTS.get(match[1], "")) if match else text


@dataclass(frozen=True)
class MediaHost:
    """A host that images and video may be fetched from."""

    name: str
    port: int | None  # None allows any

    @classmethod
    def parse(cls, text: str) -> "MediaHost":
        problem = f"--allow-media-host takes a host such as example.com or [::1]:8080, not {text!r}"
        try:
            address = urlsplit(f"//{text}")
            port = address.port
        except ValueError:
            raise ValueError(problem) from None
        if not address.hostname or address.netloc != text or any(sign in text for sign in "*@, "):
            raise ValueError(problem)
        return cls(address.hostname, port)


@dataclass(frozen=True)
class ServerConfig:
    """The limits on clients, and what their requests leave unsaid."""

    defaults: Mapping[str, Any] = field(default_factory=dict)  # options of `Request`
    budget: Budget = field(default_factory=Budget)
    api_key: str | None = field(default=None, repr=False)
    max_gen_length: int = 1024
    max_waiting: int = 64
    max_request_bytes: int = 64 * 2**20
    max_image_pixels: int = 2**26
    media_hosts: tuple[MediaHost, ...] = ()
    media_seconds: float = 10  # to fetch all of one request's media
    stall_seconds: float = 60  # how long a client may pause in sending its body
    send_seconds: float = 20  # how long a client may leave its reply unread
    allowed_origins: tuple[str, ...] = ()
    is_loopback: bool = True  # whether the server listens only there

    @property
    def max_held_bytes(self) -> int:
        """The most bytes of bodies and downloads that the server holds at once."""
        # A large request may use three quarters, and may hold a body and as much in downloads.
        return max(4 * self.max_request_bytes, _MIN_HELD_BYTES)

    def __post_init__(self) -> None:
        check_integer("--max-gen-length", self.max_gen_length, 1, MAX_GEN_LENGTH)
        check_integer("--max-waiting", self.max_waiting, 0)
        check_integer("--max-request-bytes", self.max_request_bytes, 1)
        check_integer("--max-image-pixels", self.max_image_pixels, 1, MAX_PIXELS)
        check_options(Request("", **self.defaults))
        for name in ("max_tokens", "gen_length", "steps"):
            if (self.defaults.get(name) or 0) > self.max_gen_length:
                raise ValueError(
                    f"the default {name}, {self.defaults[name]}, is over --max-gen-length "
                    f"({self.max_gen_length})"
                )
        key = self.api_key
        if key is not None and not (key and all("!" <= character <= "~" for character in key)):
            raise ValueError("the API key must be one or more ASCII characters, with no spaces")
