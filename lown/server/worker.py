"""The engine's thread, and how requests reach it from the event loop and events return."""

import asyncio
import queue
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from lown.engine.engine import Engine, Event
from lown.engine.planning import Plan
from lown.server.errors import ApiError, logger
from lown.server.heap import return_freed_memory

IDLE_SECONDS = 1  # after this long with no request, freed memory goes back to the system
Command = Callable[[], None] | None  # None stops the thread


def engine_stopped() -> ApiError:
    return ApiError(503, "the engine has stopped; see the server's log", code="engine_stopped")


@dataclass(eq=False)
class Submission:
    """One client's requests in the engine: one for each of its choices."""

    worker: "Worker"
    wants_steps: bool  # or else only each choice's last event
    # A choice's index with its event, or None once the engine's thread has ended.
    events: asyncio.Queue[tuple[int, Event] | None] = field(default_factory=asyncio.Queue)
    request_ids: list[int] = field(default_factory=list)  # only the engine's thread uses these

    async def next_event(self) -> tuple[int, Event]:
        """Return a choice's index and its next event. A failure is raised."""
        await asyncio.sleep(0)  # or a backlog of events would keep the loop from other clients
        item = await self.events.get()
        if item is None:
            raise engine_stopped()
        if item[1].error:
            raise item[1].error
        return item

    def close(self) -> None:
        """Abort the requests of this submission that have not ended."""
        self.worker.withdraw(self)


class Worker:
    """Steps an engine on a thread of its own. Its methods belong to the event loop.

    Only that thread changes the engine, between steps, so the event loop never waits for a step.
    """

    def __init__(self, engine: Engine) -> None:
        self.stats = engine.stats  # as of the last step
        self.has_failed = False
        self._engine = engine
        self._commands: queue.SimpleQueue[Command] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="lown-engine", daemon=True)
        self._open: set[Submission] = set()  # only the event loop uses it
        self._owners: dict[int, tuple[Submission, int]] = {}  # only the engine's thread uses it

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive() and not self.has_failed

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread.start()

    def stop(self) -> None:
        """Abort whatever is left, after the step that is running. Any thread may call it."""
        self._commands.put(None)
        if self._thread.is_alive():
            self._thread.join()

    def submit(self, plans: Sequence[Plan], wants_steps: bool) -> Submission:
        """Queue plans whose pixels have been read. The caller must `close` the submission."""
        if not self.is_alive:
            raise engine_stopped()
        submission = Submission(self, wants_steps)
        self._open.add(submission)
        self._commands.put(partial(self._add, submission, plans))
        return submission

    def withdraw(self, submission: Submission) -> None:
        self._open.discard(submission)
        self._commands.put(partial(self._abort, submission))

    def _deliver(self, deliveries: Sequence[tuple[Submission, int, Event]]) -> None:
        for submission, choice, event in deliveries:
            submission.events.put_nowait((choice, event))

    def _fail_all(self) -> None:
        for submission in self._open:
            submission.events.put_nowait(None)

    # The methods below run on the engine's thread.

    def _run(self) -> None:
        try:
            while self._run_commands():
                events = self._engine.step()
                self.stats = self._engine.stats
                self._send(events)
            self._engine.close()
        except BaseException:  # whatever ends the thread, no client may be left waiting
            self.has_failed = True
            logger.exception("the engine's thread has died")
            self._call_in_loop(self._fail_all)

    def _run_commands(self) -> bool:
        """Run the queued commands, or wait for one if the engine is idle. Return False to stop."""
        commands = [] if len(self._engine) else [self._wait_for_command()]
        while not self._commands.empty():
            commands.append(self._commands.get())
        for command in commands:
            if command is None:
                return False
            command()
        return True

    def _wait_for_command(self) -> Command:
        try:
            return self._commands.get(timeout=IDLE_SECONDS)
        except queue.Empty:
            return_freed_memory()
            return self._commands.get()

    def _add(self, submission: Submission, plans: Sequence[Plan]) -> None:
        for choice, plan in enumerate(plans):
            request_id = self._engine.add_plan(plan, plan.read_tiles())
            submission.request_ids.append(request_id)
            self._owners[request_id] = (submission, choice)

    def _abort(self, submission: Submission) -> None:
        for request_id in submission.request_ids:
            if self._owners.pop(request_id, None):
                self._engine.abort(request_id)

    def _send(self, events: Sequence[Event]) -> None:
        deliveries = []
        for event in events:
            submission, choice = self._owners[event.request_id]
            is_last = event.result is not None or event.error is not None
            if is_last:
                del self._owners[event.request_id]
            if is_last or submission.wants_steps:
                deliveries.append((submission, choice, event))
        if deliveries:
            self._call_in_loop(partial(self._deliver, deliveries))

    def _call_in_loop(self, function: Callable[[], None]) -> None:
        if not self._loop.is_closed():  # as it is after a forced exit
            self._loop.call_soon_threadsafe(function)
