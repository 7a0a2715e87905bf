"""One request of either API, from the first byte of its body to the last byte of its reply."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from lown.engine.engine import Engine
from lown.model import Model
from lown.server.answers import Answers, Reply
from lown.server.config import ServerConfig
from lown.server.errors import JsonReply, api_error, logger, server_busy
from lown.server.metrics import outcome_of
from lown.server.middleware import OUTCOME, refuse
from lown.server.prepare import Lanes, Preparation
from lown.server.question import Question, plans_of_choices
from lown.server.schema import Body
from lown.server.uploads import ByteBudget, Charge, read_body
from lown.server.worker import Submission, Worker, engine_stopped

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the chunks back
]


class Service:
    """What all requests share: the engine, its queue, and the threads that read pictures."""

    def __init__(self, model: Model, config: ServerConfig) -> None:
        if model.tokenizer is None:
            raise ValueError(
                f"{model.name} has no tokenizer.json, which a chat server needs: give --tokenizer"
            )
        self.model = model
        self.config = config
        self.worker = Worker(Engine(model, **vars(config.budget), favour_short=True))
        self._capacity = config.budget.batch_size + config.max_waiting
        self.lanes = Lanes(self._capacity)
        self.uploads = ByteBudget(config.max_held_bytes)
        self._places_taken = 0
        self._has_logged_a_length = False

    @contextmanager
    def places(self, count: int) -> Iterator[None]:
        """Hold a place for each choice, in the batch or in the queue behind it."""
        if not self.worker.is_alive:
            raise engine_stopped()
        # An idle server takes any request, since trying again could not help.
        if self._places_taken and self._places_taken + count > self._capacity:
            raise server_busy("the server's queue is full")
        self._places_taken += count
        try:
            yield
        finally:
            self._places_taken -= count

    def log_long_response(self, notice: str) -> None:
        """Tell the operator too, once, since many clients never show a warning."""
        if not self._has_logged_a_length:
            self._has_logged_a_length = True
            logger.warning("lown: warning: %s", notice)

    def close(self) -> None:
        self.lanes.close()
        self.worker.stop()


class Exchange(Response):
    """Reads a request and answers it. A client that leaves stops the work."""

    def __init__(
        self, service: Service, schema: type[Body], make_reply: Callable[[Answers, Any], Reply]
    ) -> None:
        super().__init__()
        self._service = service
        self._schema = schema
        self._make_reply = make_reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = self._service
        with ExitStack() as held_bytes:
            charge = held_bytes.enter_context(service.uploads.account())
            try:
                data = await read_body(Headers(scope=scope), receive, charge, service.config)
            except ClientDisconnect:
                scope[OUTCOME] = "disconnected"
                return
            except Exception as error:
                refusal = api_error(error).reply()
            else:
                answering = self._answer(data, charge, held_bytes, scope, receive, send)
                await _until_client_leaves(answering, scope, receive)
                return
        await refuse(refusal, receive, send)

    async def _answer(
        self,
        data: bytearray,
        charge: Charge,
        held_bytes: ExitStack,
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        try:
            with ExitStack() as held_places:
                with held_bytes:
                    question, answers = await self._prepare(data, charge, held_places)
                reply = self._make_reply(answers, question.body)
                submission = self._service.worker.submit(answers.plans, reply.wants_steps)
                with closing(submission):
                    if question.body.stream:
                        await _stream(answers, reply, submission, scope, send)
                        return
                    while not answers.is_done:
                        reply.note(answers.record(*await submission.next_event()))
            response = JsonReply(reply.whole())
        except Exception as error:
            response = api_error(error).reply()
        await response(scope, receive, send)

    async def _prepare(
        self, data: bytearray, charge: Charge, held_places: ExitStack
    ) -> tuple[Question, Answers]:
        """Take the request's places, and return it ready for the engine."""
        service = self._service
        preparation = Preparation(service.lanes, service.model.parts, service.config, charge, [])
        question, media = await preparation.read(self._schema, data)
        num_choices = question.body.num_choices
        held_places.enter_context(service.places(num_choices))
        plan = await preparation.plan(question, media)

        notices = list(dict.fromkeys(preparation.notices))
        if notice := question.lengths.notice:
            notices.append(notice)
            service.log_long_response(notice)
        plans = plans_of_choices(plan, num_choices)
        return question, Answers(service.model, question, plans, notices)


async def _until_client_leaves(work: Coroutine, scope: Scope, receive: Receive) -> None:
    working = asyncio.ensure_future(work)
    # The body has been read, so the only message that can still come is a disconnect.
    leaving = asyncio.ensure_future(receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
    finally:
        working.cancel()
        leaving.cancel()
        await asyncio.wait([working, leaving])
    if working.cancelled():
        scope.setdefault(OUTCOME, "disconnected")
    else:
        working.result()


async def _stream(
    answers: Answers, reply: Reply, submission: Submission, scope: Scope, send: Send
) -> None:
    async def send_events(events: Iterable[str], is_last: bool = False) -> None:
        if body := "".join(events).encode():
            await send({"type": "http.response.body", "body": body, "more_body": not is_last})

    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    try:
        while not answers.is_done:
            await send_events(reply.stream_update(answers.record(*await submission.next_event())))
        ending = reply.stream_end()
    except Exception as error:  # the status has been sent, so the error is an event
        told = api_error(error)
        scope[OUTCOME] = outcome_of(told.status_code)
        ending = reply.stream_error(told)
    await send_events(ending, is_last=True)
