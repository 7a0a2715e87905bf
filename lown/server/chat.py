"""One chat request, from its place in the queue to the last byte of its reply."""

import asyncio
import json
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from lown.engine.engine import Engine
from lown.model import Model
from lown.paths import is_data_uri
from lown.server import media
from lown.server.config import ServerConfig
from lown.server.errors import ApiError, JsonReply, api_error
from lown.server.metrics import outcome_of
from lown.server.middleware import OUTCOME
from lown.server.prepare import Prepared, decoding_options, image_urls, prepare
from lown.server.replies import Completion, Json
from lown.server.schema import ChatRequest
from lown.server.worker import Submission, Worker, engine_stopped

_PREPARING_THREADS = 4
_RETRY_AFTER_SECONDS = 1
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the chunks back
]


class ChatService:
    """What all chat requests share: the engine, its queue, and the threads that read images."""

    def __init__(self, model: Model, config: ServerConfig) -> None:
        if model.tokenizer is None:
            raise ValueError(f"{model.name} has no tokenizer.json, which a chat server needs")
        self.model = model
        self.config = config
        self._engine = Engine(model, **vars(config.budget))
        self.worker = Worker(self._engine)
        self._preparers = ThreadPoolExecutor(_PREPARING_THREADS, "lown-prepare")
        self._places_taken = 0

    @contextmanager
    def places(self, count: int) -> Iterator[None]:
        """Hold a place for each choice, in the batch or in the queue behind it."""
        if not self.worker.is_alive:
            raise engine_stopped()
        capacity = self.config.budget.batch_size + self.config.max_waiting
        # An idle server takes any request, since trying again could not help.
        if self._places_taken and self._places_taken + count > capacity:
            raise ApiError(
                429,
                "the server's queue is full: try again shortly",
                code="queue_full",
                headers={"Retry-After": str(_RETRY_AFTER_SECONDS)},
            )
        self._places_taken += count
        try:
            yield
        finally:
            self._places_taken -= count

    async def prepare(self, body: ChatRequest) -> Prepared:
        config = self.config
        options = decoding_options(body, config, self.model.parts.gen_length)
        urls = image_urls(body.messages)
        addresses = {param: url for param, url in urls.items() if not is_data_uri(url)}
        fetched = await media.fetch_images(addresses, config)
        work = partial(prepare, self._engine, body, options, fetched, config.max_image_pixels)
        return await asyncio.get_running_loop().run_in_executor(self._preparers, work)

    def close(self) -> None:
        self._preparers.shutdown(cancel_futures=True)
        self.worker.stop()


class ChatResponse(Response):
    """Answers a request while it watches the client, so that one who leaves stops the work."""

    def __init__(self, service: ChatService, request: ChatRequest) -> None:
        super().__init__()
        self._service = service
        self._request = request

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = asyncio.ensure_future(self._answer(scope, receive, send))
        # The body has been read, so the only message that can still come is a disconnect.
        leaving = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            answering.cancel()
            leaving.cancel()
            await asyncio.wait([answering, leaving])
        if answering.cancelled():
            scope.setdefault(OUTCOME, "disconnected")
        else:
            answering.result()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = self._service
        request = self._request
        try:
            with service.places(request.n or 1):
                prepared = await service.prepare(request)
                with_trace = bool(request.trace)
                completion = Completion(
                    service.model, prepared.plans, prepared.warnings, with_trace
                )
                wants_steps = with_trace or bool(request.stream)
                submission = service.worker.submit(prepared.plans, prepared.tiles, wants_steps)
                with closing(submission):
                    if request.stream:
                        await self._stream(completion, submission, scope, send)
                        return
                    while not completion.is_done:
                        completion.record(*await submission.next_event())
            reply = JsonReply(completion.whole())
        except Exception as error:
            reply = api_error(error).reply()
        await reply(scope, receive, send)

    async def _stream(
        self, completion: Completion, submission: Submission, scope: Scope, send: Send
    ) -> None:
        async def send_events(data: Iterable[Json], is_last: bool = False) -> None:
            lines = [json.dumps(each) for each in data] + ["[DONE]"] * is_last
            body = "".join(f"data: {line}\n\n" for line in lines).encode()
            if body:
                message = {"type": "http.response.body", "body": body, "more_body": not is_last}
                await send(message)

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        options = self._request.stream_options
        try:
            await send_events(completion.first_chunks())
            while not completion.is_done:
                await send_events(completion.chunks(*await submission.next_event()))
            ending = [completion.usage_chunk()] if options and options.include_usage else []
        except Exception as error:  # the status has been sent, so the error is an event
            told = api_error(error)
            scope[OUTCOME] = outcome_of(told.status_code)
            ending = [told.body()]
        await send_events(ending, is_last=True)
