"""The one resumable run, behind `generate`, `evaluate`, `tune` and the lmms-eval plugin."""

import itertools
import json
import os
import tempfile
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

from lown.decoding.result import Result
from lown.engine.budget import DEFAULT_BATCH_SIZE
from lown.errors import INPUT_ERRORS
from lown.files import records
from lown.files.contents import media_digest
from lown.files.entry import fingerprint
from lown.files.journal import Journal, locked, shard_of
from lown.files.migrations import Format1, Upgrader
from lown.files.ranks import Ranks
from lown.files.records import Record
from lown.files.settings import refuse_other_settings
from lown.model import Model
from lown.progress import Progress
from lown.request import Request, changed_options, lengths_of

Kept = TypeVar("Kept")
Item = TypeVar("Item")
Outcome = Result | Exception


@dataclass(frozen=True)
class Query:
    """One answer that a run wants."""

    id: str | int  # the key of its record
    name: str  # how a message names it, such as "data.csv, line 3"
    fingerprint: str  # a hash of what it asks, apart from the content of its media
    make_request: Callable[[], Request]  # called only when needed; if it raises, the query fails
    labels: Mapping[str, Any] = field(default_factory=dict)  # further fields of its record
    # What `fingerprint` is a hash of, if that is a list that ends with the run's options.
    hashed: Sequence[Any] = ()

    @property
    def name_with_id(self) -> str:
        ends_with_id = f" {self.name}".endswith(f" {self.id}")
        return self.name if ends_with_id else f"{self.name}, with id {self.id}"

    def error_text(self, error: object) -> str:
        """Return an error with this query's name, unless the error starts with a path to it."""
        subject = str(error).partition(": ")[0]
        return str(error) if subject.endswith(self.name) else f"{self.name}: {error}"


@dataclass(frozen=True, slots=True)
class Stored(Generic[Kept]):
    """What stays in memory of a finished record."""

    fingerprint: str
    media: str | None  # a digest of its images or video
    metadata: str  # a hash of its row's `metadata`, which the fingerprint leaves out
    max_tokens: int | None  # as its request gave it
    length: int  # of the answer, in tokens
    is_cut: bool
    older: Format1 | None
    answer: Kept


class ResumableRun(Generic[Kept]):
    """Answers queries into a file of records, and refuses a file that would mix unlike answers.

    Under torchrun, every process must make the same calls.

    Args:
        path: the records. With None, they go to a temporary file.
        kind: the kind of record, which says which command wrote it.
        settings: what decides all of the answers, and so must not change when the run resumes.
        keep: takes from a record what the caller needs of its answer.
        shard: write only to the shard with this number, apart from the other processes. `ranks`
            is then this process alone, and `collect_shards` later brings the shards together.
    """

    def __init__(
        self,
        path: str | os.PathLike | None,
        kind: str,
        settings: Mapping[str, Any],
        keep: Callable[[Record], Kept],
        ranks: Ranks,
        shard: int | None = None,
    ) -> None:
        self._path = None if path is None else Path(path)
        self._keep = keep
        self._ranks = ranks
        self._shard = shard
        stamp = {"kind": kind, "settings": settings, "versions": records.versions()}
        self._stamp = json.loads(json.dumps(stamp))  # as it will be read back
        self._upgrader = Upgrader(self._path, settings)

    @property
    def done(self) -> Mapping[str, Stored[Kept]]:
        """The finished records by id, as of the start, the last `merge` or the end."""
        return self._journal.done

    @contextmanager
    def resumed(
        self,
        query_for: Callable[[str], Query | None],
        check: Callable[[], None] | None = None,
    ) -> Iterator[None]:
        """Open the records. A refusal leaves the file as it is.

        Args:
            query_for: gives what is asked now under a record's id, or None if nothing is.
            check: a further check of `done`, which may raise.
        """

        def check_all() -> None:
            if check:
                check()
            self._refuse_changed_queries(query_for)

        with ExitStack() as stack:
            path = self._path or Path(stack.enter_context(tempfile.TemporaryDirectory()), "records")
            if self._shard is None:
                self._journal = Journal(path, self._ranks, self._read_record)
            else:
                own = shard_of(path, self._shard)
                stack.enter_context(locked(path))
                self._journal = Journal(own, self._ranks, self._read_record, earlier=path)
            stack.enter_context(self._journal.opened(check_all))
            yield

    def needs_answer(self, key: str, request: Request, load_model: Callable[[], Model]) -> bool:
        """Return whether a request has no answer, or one that a higher `max_tokens` may change.

        `load_model` is called only if the answer depends on the model's own length.
        """
        stored = self.done.get(key)
        if stored is None:
            return True
        if stored.max_tokens == request.max_tokens:
            return False
        model_length = request.gen_length or load_model().parts.gen_length
        then = lengths_of(replace(request, max_tokens=stored.max_tokens), model_length)
        now = lengths_of(request, model_length)
        if now.gen_length < then.gen_length or now.max_tokens < stored.length:
            raise ValueError(
                f"{self._path} was written with a higher max_tokens than {now.max_tokens}: raise "
                "it, or use another output file"
            )
        # A model fits its answer to the response, so one that started shorter may have said less.
        started_shorter = then.gen_length < now.gen_length
        return started_shorter or (stored.is_cut and stored.length < now.max_tokens)

    def own_share(self, items: Sequence[Item]) -> Sequence[Item]:
        """Return the part of some work that falls to this process."""
        return items[self._ranks.rank :: self._ranks.size]

    def answer(
        self,
        queries: Sequence[Query],
        load_model: Callable[[], Model],
        budget: Mapping[str, Any],
        progress: Progress,
        describe: Callable[[int, Result], Mapping[str, Any]] | None = None,
    ) -> Generator[tuple[int, Outcome], None, None]:
        """Yield each query's index with its result or its error, once its record is written.

        Args:
            load_model: is not called if there is nothing to decode.
            describe: gives further fields for the record of an answer, from its index and result.
        """
        with progress, closing(self._outcomes(queries, load_model, budget)) as outcomes:
            for index, about_request, outcome in progress.track(outcomes):
                query = queries[index]
                record = {"id": query.id, **query.labels}
                if isinstance(outcome, Exception):
                    record["error"] = query.error_text(outcome)
                else:
                    record |= outcome.to_dict()
                    record |= describe(index, outcome) if describe else {}
                record |= {"fingerprint": query.fingerprint, **about_request}
                self._journal.append(record | self._stamp)
                yield index, outcome

    def merge(self) -> None:
        """Bring `done` up to date with what every process has answered."""
        self._journal.merge()

    def collect_shards(self) -> None:
        """Bring the records of the runs that had a `shard` into the one file."""
        assert self._path is not None
        Journal(self._path, self._ranks, self._read_record).collect()

    def _outcomes(
        self, queries: Sequence[Query], load_model: Callable[[], Model], budget: Mapping[str, Any]
    ) -> Generator[tuple[int, Record, Outcome], None, None]:
        """Yield each query's index, its record's fields about the request, and its outcome."""
        handed_over: list[tuple[int, Record]] = []
        failed: deque[tuple[int, Record, Exception]] = deque()

        def make_requests() -> Iterator[Request]:
            for index, query in enumerate(queries):
                try:
                    request = query.make_request()
                except INPUT_ERRORS as error:
                    failed.append((index, {"media": None}, error))
                    continue
                # The digest is taken as the request is handed over, so both see the same files.
                media = None
                if self._path is not None:
                    with suppress(*INPUT_ERRORS):  # the engine refuses it for the same cause
                        media = media_digest(request)
                max_tokens = changed_options({"max_tokens": request.max_tokens}).get("max_tokens")
                handed_over.append((index, {"media": media, "max_tokens": max_tokens}))
                yield request

        requests = make_requests()
        if first := next(requests, None):
            # An engine reserves cache for a whole batch, which a few requests would never use.
            batch_size = min(budget.get("batch_size", DEFAULT_BATCH_SIZE), len(queries))
            stream = load_model().generate_stream(
                itertools.chain([first], requests), **{**budget, "batch_size": batch_size}
            )
            with closing(stream):
                for place, outcome in stream:
                    yield *handed_over[place], outcome
                    while failed:
                        yield failed.popleft()
        yield from failed

    def _read_record(self, record: Record) -> tuple[str, Stored[Kept]]:
        record, older = self._upgrader.upgrade(record)
        if self._path is not None:
            stored = {"kind": record["kind"], **record["settings"]}
            now = {"kind": self._stamp["kind"], **self._stamp["settings"]}
            refuse_other_settings(self._path, stored, now)
        return str(record["id"]), Stored(
            fingerprint=record["fingerprint"],
            media=record["media"],
            metadata=_metadata_hash(record),
            max_tokens=record["max_tokens"],
            length=records.answer_length(record),
            is_cut=record["finish_reason"] == "length",
            older=older,
            answer=self._keep(record),
        )

    def _refuse_changed_queries(self, query_for: Callable[[str], Query | None]) -> None:
        media_now: dict[str | int, str | None] = {}  # several records may answer one query
        for key in self.own_share(list(self.done)):
            stored, query = self.done[key], query_for(key)
            if query is None:
                continue
            if stored.fingerprint != query.fingerprint:
                self._refuse_other_fingerprint(stored, query)
            self._refuse_other_metadata(stored, query)
            if stored.media is None:
                continue
            if query.id not in media_now:
                media_now[query.id] = self._media_now(query)
            if media_now[query.id] != stored.media:
                raise ValueError(
                    f"{self._path}: the answer to {query.name_with_id} is about another image or "
                    "video than the one given now: use another output file, or delete that record "
                    "to have it answered again"
                )

    def _refuse_other_fingerprint(self, stored: Stored[Kept], query: Query) -> None:
        advice = None
        if stored.older and query.hashed:
            if stored.older.has_fingerprint(stored.fingerprint, query.hashed):
                return
            advice = stored.older.advice(stored.fingerprint, query.hashed)
        raise ValueError(
            f"{self._path} was written with other data or settings ({query.name} has changed): "
            f"{advice or 'use another output file'}"
        )

    def _refuse_other_metadata(self, stored: Stored[Kept], query: Query) -> None:
        if stored.older and not stored.older.has_metadata:
            return
        if stored.metadata != _metadata_hash(query.labels):
            raise ValueError(
                f"{self._path} was written with other data (the metadata of {query.name} has "
                "changed): use another output file"
            )

    def _media_now(self, query: Query) -> str | None:
        try:
            return media_digest(query.make_request())
        except INPUT_ERRORS as error:
            raise ValueError(
                f"{self._path}: the answer to {query.name_with_id} is about an image or video that "
                f"cannot be read now ({error}): put it back, or use another output file"
            ) from error


def _metadata_hash(fields: Mapping[str, Any]) -> str:
    return fingerprint(records.as_stored(fields.get("metadata")))
