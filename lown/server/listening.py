"""The socket, and uvicorn on it."""

import asyncio
import ipaddress
import os
import signal
import socket
from collections.abc import Callable
from types import FrameType
from typing import Any

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.auto import AutoHTTPProtocol

# Longer than clients and proxies keep an idle connection, so that none is closed as it is reused.
_KEEP_ALIVE_SECONDS = 75


def bind(host: str, port: int) -> socket.socket:
    """Return a socket that does not listen yet, so clients are refused while the model loads."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )[0]
        bound = socket.socket(family, kind, protocol)
        try:
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            bound.bind(address)
        except OSError:
            bound.close()
            raise
    except OSError as error:
        raise OSError(
            f"cannot listen on {host}:{port} ({error.strerror}): choose another --host or --port"
        ) from error
    return bound


def is_loopback(bound: socket.socket) -> bool:
    return ipaddress.ip_address(bound.getsockname()[0]).is_loopback


def url_of(bound: socket.socket) -> str:
    host, port = bound.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class _Connection(AutoHTTPProtocol):  # type: ignore[misc,valid-type]
    """A connection that is dropped when its client stops reading.

    uvicorn would wait for ever, with the request in its place, and would never shut down.
    """

    send_seconds: float
    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        transport.set_write_buffer_limits(high=0)  # so that any unsent byte starts the timer

    def pause_writing(self) -> None:
        super().pause_writing()
        self._start_timer()

    def resume_writing(self) -> None:
        self._stop_timer()
        super().resume_writing()

    def connection_lost(self, error: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(error)

    def _start_timer(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        self._timer = self.loop.call_later(self.send_seconds, self._check_progress, unsent)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _check_progress(self, unsent_before: int) -> None:
        if self.transport.get_write_buffer_size() < unsent_before:
            self._start_timer()
        else:
            self.transport.abort()


class Server(uvicorn.Server):
    """Serves one application, and says when it is ready. It keeps no log of requests."""

    def __init__(self, app: FastAPI, on_ready: Callable[[], None], timeout: float) -> None:
        """A connection is dropped when its reply has gone unread for `timeout` seconds."""

        class Connection(_Connection):
            send_seconds = timeout

        config = uvicorn.Config(
            app,
            http=Connection,
            lifespan="on",
            ws="none",
            log_level="warning",
            access_log=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)
        self._on_ready = on_ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        if self.started:
            self._on_ready()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.should_exit:  # a second signal. Unwinding would wait for threads, and log a trace
            os._exit(128 + sig)
        super().handle_exit(sig, frame)

    def _ask_to_exit(self, *_: object) -> None:
        self.should_exit = True

    def run_until_signalled(self, bound: socket.socket) -> None:
        """Serve until SIGTERM or Ctrl-C. Then take no more requests, and finish those taken."""
        # uvicorn raises the signal again as it ends, which would make a clean stop look a kill.
        previous = signal.signal(signal.SIGTERM, self._ask_to_exit)
        try:
            self.run([bound])
        finally:
            signal.signal(signal.SIGTERM, previous)
