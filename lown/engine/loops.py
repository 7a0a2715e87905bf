"""The usual loops over an engine: one request to its end, and many as they finish."""

from collections.abc import Callable, Generator, Iterable, Iterator

from lown.decoding.result import Result
from lown.engine.engine import Engine, Event
from lown.errors import INPUT_ERRORS
from lown.request import Request

Outcome = tuple[int, Result | Exception]  # a request's index, with its result or its error
Stream = Generator[Outcome, None, None]


def run_alone(
    engine: Engine, request: Request, on_step: Callable[[Event], None] | None = None
) -> Result:
    """Return the result of one request on an empty engine, or raise its error."""
    try:
        engine.add(request)
        while True:
            for event in engine.step():
                if event.error:
                    raise event.error
                if event.step and on_step:
                    on_step(event)
                if event.result:
                    return event.result
    finally:
        engine.close()


def stream_list(engine: Engine, requests: Iterable[Request]) -> Stream:
    """Add every request now, and return a stream of the refusals and then the other outcomes."""
    indices: dict[int, int] = {}
    refusals: list[Outcome] = []
    for index, request in enumerate(requests):
        refusals += _add(engine, index, request, indices)

    def outcomes() -> Stream:
        try:
            yield from refusals
            while len(engine):
                yield from _step(engine, indices)
        finally:
            engine.close()

    return outcomes()


def stream_iterator(engine: Engine, requests: Iterable[Request], ahead: int) -> Stream:
    """Yield outcomes as they come. A request is taken only while the engine has under `ahead`."""
    indices: dict[int, int] = {}
    try:
        for index, request in enumerate(requests):
            yield from _add(engine, index, request, indices)
            while len(engine) >= ahead:
                yield from _step(engine, indices)
        while len(engine):
            yield from _step(engine, indices)
    finally:
        engine.close()


def _add(engine: Engine, index: int, request: Request, indices: dict[int, int]) -> list[Outcome]:
    """Add a request, and note its index under its id. Returns its refusal, if it has one."""
    try:
        indices[engine.add(request)] = index
    except INPUT_ERRORS as error:
        return [(index, error)]
    return []


def _step(engine: Engine, indices: dict[int, int]) -> Iterator[Outcome]:
    for event in engine.step():
        outcome = event.result or event.error
        if outcome is not None:
            yield indices.pop(event.request_id), outcome
