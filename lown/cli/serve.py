"""Serve a model with OpenAI's chat and Responses APIs, and a playground."""

import argparse
import importlib
import os
import sys
import warnings
from dataclasses import replace

from PIL import Image

import lown
from lown.cli import arguments
from lown.cli.terminal import note
from lown.engine.budget import Budget
from lown.errors import check_integer, install_advice
from lown.server.config import MediaHost, ServerConfig, parse_origin

_LIBRARIES = ("fastapi", "uvicorn", "prometheus_client", "httpx")
_LIMITS = {
    "max_gen_length": "a longer max_tokens is lowered to this",
    "max_waiting": "the most requests that may wait behind a full batch",
    "max_request_bytes": "the largest body, and the most that is fetched for one request",
    "max_image_pixels": "the most pixels in one image, or one frame of a video",
}
# The engine's thread needs Python's lock back after every op. By default it would wait 5 ms for a
# thread that is busy with another client's request.
_SWITCH_SECONDS = 0.00005


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("server")
    group.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    group.add_argument(
        "--port", type=int, default=8000, help="0 takes any free one (default: %(default)s)"
    )
    group.add_argument(
        "--api-key", help="require this key for /v1 and /metrics (default: $LOWN_API_KEY)"
    )
    group.add_argument(
        "--no-auth",
        action="store_true",
        help="start with no key beyond loopback, where anyone who can reach the server can use it",
    )
    group.add_argument(
        "--allow-media-host",
        action="append",
        metavar="HOST[:PORT]",
        help="fetch media from this host; repeat it for several (default: only data URIs)",
    )
    group.add_argument(
        "--allow-origin",
        action="append",
        metavar="ORIGIN",
        help="let pages of this origin, such as https://example.com, use the API from a browser; "
        "repeat it for several, or give * for all",
    )
    for name, meaning in _LIMITS.items():
        group.add_argument(
            f"--{name.replace('_', '-')}",
            type=int,
            default=getattr(ServerConfig, name),
            help=f"{meaning} (default: %(default)s)",
        )
    arguments.add_model_arguments(parser)
    arguments.add_decoding_arguments(parser)
    arguments.add_budget_arguments(parser)


def run(args: argparse.Namespace) -> int:
    """Return 0 after SIGTERM, 130 after Ctrl-C, and 1 if the engine's thread had died."""
    config = _config(args)
    port = check_integer("--port", args.port, 0, 65535)
    try:
        for library in _LIBRARIES:
            importlib.import_module(library)
    except ImportError as error:
        raise ValueError(f"the server cannot start ({error}): {install_advice('serve')}") from error
    from lown.server import heap, listening
    from lown.server.app import make_app

    heap.share_one_heap()
    # Pillow's own guard, for the few formats that take memory as soon as they are opened.
    Image.MAX_IMAGE_PIXELS = config.max_image_pixels
    warnings.filterwarnings("ignore", module="PIL")  # about clients' files, and so not for the log

    # Loading takes a while, so find out first whether the address is free.
    with listening.bind(args.host, port) as bound:
        url = listening.url_of(bound)
        config = replace(config, is_loopback=listening.is_loopback(bound))
        if config.api_key is None and not config.is_loopback and not args.no_auth:
            raise ValueError(
                f"anyone who can reach {args.host or 'this machine'} could use the server: set "
                "LOWN_API_KEY or --api-key, or give --no-auth to serve with no key"
            )
        app = make_app(lown.load(args.model, **arguments.load_options(args)), config)
        ready = f"Serving {args.model} at {url} (the playground) and {url}/v1 (the API)"
        server = listening.Server(app, lambda: note(ready), config.send_seconds)
        sys.setswitchinterval(_SWITCH_SECONDS)
        try:
            with heap.loaded_objects_frozen():
                server.run_until_signalled(bound)
        except KeyboardInterrupt:
            return 130
    return 1 if app.state.service.worker.has_failed else 0


def _config(args: argparse.Namespace) -> ServerConfig:
    api_key = args.api_key
    if api_key is None:
        api_key = os.environ.get("LOWN_API_KEY") or None
    if api_key is not None and args.no_auth:
        raise ValueError(
            "--no-auth contradicts the key in --api-key or LOWN_API_KEY: give only one"
        )
    return ServerConfig(
        defaults=arguments.request_options(args),
        budget=Budget(**arguments.budget_options(args)),
        api_key=api_key,
        media_hosts=tuple(MediaHost.parse(host) for host in args.allow_media_host or ()),
        allowed_origins=tuple(map(parse_origin, args.allow_origin or ())),
        **{name: getattr(args, name) for name in _LIMITS},
    )
