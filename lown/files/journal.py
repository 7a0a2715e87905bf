"""A record file that is appended to as results come, and that survives a crash or a full disk."""

import glob
import itertools
import json
import mmap
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, Generic, TypeVar

import filelock

from lown.files import records
from lown.files.entry import fingerprint
from lown.files.outputs import naming_failures, write_atomically
from lown.files.ranks import Ranks, is_first_process
from lown.files.records import Record

Kept = TypeVar("Kept")


class Journal(Generic[Kept]):
    """The first process appends to the file. Each other appends to its shard, `FILE.rankN`.

    `done` holds the key and the value that `keep` makes of each finished record, and a later record
    replaces an earlier one. `keep` may refuse a record by raising.

    A pipe or a device is written to, but holds nothing to resume. The records of `earlier` count as
    done too, and that file is only read.
    """

    def __init__(
        self,
        path: Path,
        ranks: Ranks,
        keep: Callable[[Record], tuple[str, Kept]],
        earlier: Path | None = None,
    ) -> None:
        self.done: dict[str, Kept] = {}
        self._path = path
        self._ranks = ranks
        self._keep = keep
        self._earlier = earlier
        self._num_answer_records = 0  # when `done` was last read, on the first process
        self._stream: BinaryIO | None = None
        self._own = path if ranks.is_first else shard_of(path, ranks.rank)

    @contextmanager
    def opened(self, check: Callable[[], None]) -> Iterator[None]:
        """Fill `done`, and drop the records of errors, whose requests will be tried again.

        Every process calls `check` before the file is changed. If any raises, all do.
        """
        if self._path.exists() and not self._path.is_file():
            with self._streaming():
                check()
                yield
            return
        with locked(self._path):
            shards, others = self._read_all()
            self._ranks.run_on_all(check)
            self._absorb(shards, [record for record in others if "error" not in record])
            self._ranks.run_on_first(lambda: self._compact(keeps_errors=False))
            yield
            self.merge()
            self._ranks.run_on_first(self._drop_replaced)

    def append(self, record: Mapping[str, Any]) -> None:
        line = records.encode(record)
        if self._stream is None:
            with naming_failures(self._own), self._own.open("ab") as file:
                file.write(line)
            return
        with naming_failures(self._path):
            self._stream.write(line)
            self._stream.flush()
        if "error" not in record:
            self.done.update([self._keep(json.loads(line))])

    def merge(self) -> None:
        """Bring every process's records into the file, and `done` up to date. All must call it."""
        if self._stream is None:
            self._absorb(*self._read_all())

    def collect(self) -> None:
        """Take in the shards of processes that ran apart. Their errors replace the file's own."""
        with locked(self._path):
            shards, others = self._read_all()
            self._ranks.run_on_first(lambda: self._compact(keeps_errors=False))
            self._absorb(shards, others)
            self._ranks.run_on_first(self._drop_replaced)

    def _read_all(self) -> tuple[list[Path], list[Record]]:
        """Fill `done`. Return the local shards and, on the first process, all shards' records."""
        ranks, path = self._ranks, self._path
        ranks.wait_for_all()  # so that nobody is writing
        candidates = path.parent.glob(f"{glob.escape(path.name)}.rank*")
        shards = [shard for shard in candidates if shard.suffix.removeprefix(".rank").isdigit()]
        # Records are sent, since other machines may have no shared disk. Each process sends its
        # own, and one on each machine also those that earlier runs left.
        sent = [shard for shard in shards if ranks.is_first_on_machine or shard == self._own]
        gathered = ranks.gather(
            [record for shard in sent for record in records.read_records(shard)]
        )
        distinct = {_identity(record): record for of_one in gathered for record in of_one}
        others = list(distinct.values())

        def read_done() -> dict[str, Kept]:
            every_record = itertools.chain(_records_in(self._earlier), self._stored(), others)
            kept = [self._keep(record) for record in every_record if "error" not in record]
            self._num_answer_records = len(kept)
            return dict(kept)

        self.done = ranks.run_on_first(read_done)
        return shards, others

    def _absorb(self, shards: list[Path], others: list[Record]) -> None:
        """Append the shards' records to the file, and then delete the shards."""

        def append_others() -> None:
            with naming_failures(self._path):
                _mend_last_line(self._path)
                if others:
                    with self._path.open("ab") as file:
                        file.writelines(map(records.encode, others))
                        file.flush()
                        os.fsync(file.fileno())

        self._ranks.run_on_first(append_others)
        for shard in shards:
            shard.unlink(missing_ok=True)
        self._ranks.wait_for_all()  # nobody starts a new shard until the old ones are gone

    def _drop_replaced(self) -> None:
        if self._num_answer_records > len(self.done):
            self._compact(keeps_errors=True)

    def _compact(self, keeps_errors: bool) -> None:
        """Rewrite the file without damaged lines and replaced answers, if there is room."""
        if not self._path.is_file():
            return
        last_of_each = {
            _identity(record): (index, len(records.encode(record)))
            for index, record in enumerate(self._stored())
            if keeps_errors or "error" not in record
        }
        sizes = dict(last_of_each.values())  # of the records that stay, by their index
        if sum(sizes.values()) == self._path.stat().st_size:
            return
        staying = (record for index, record in enumerate(self._stored()) if index in sizes)
        try:
            write_atomically(self._path.resolve(), map(records.encode, staying))
        except OSError as error:
            warnings.warn(
                f"the earlier errors and damaged lines stay among the records for now: {error}",
                stacklevel=2,
            )

    def _stored(self) -> Iterable[Record]:
        return _records_in(self._path)

    @contextmanager
    def _streaming(self) -> Iterator[None]:
        """Open a pipe once: its reader would take the first close for the end."""
        if self._ranks.size > 1:
            raise _not_for_several(self._path)
        with naming_failures(self._path):
            self._stream = self._path.open("ab")
        try:
            yield
        finally:
            with naming_failures(self._path):
                self._stream.close()


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other runs from writing to a file of records. Only the first process holds the lock."""
    if not is_first_process():
        yield
        return
    # The lock is beside the file itself, since `path` may be a link to it, as /dev/stdout is.
    file = path.resolve()
    # The name is hashed, since it may already be as long as a name can be.
    lock = filelock.FileLock(file.with_name(f".{fingerprint(file.name)}.lown-lock"))
    with naming_failures(path):
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            raise OSError("another run is writing to it") from None
    try:
        yield
    finally:
        lock.release()
        Path(lock.lock_file).unlink(missing_ok=True)


def shard_of(path: Path, rank: int) -> Path:
    if path.exists() and not path.is_file():
        raise _not_for_several(path)
    return path.with_name(f"{path.name}.rank{rank}")


def _not_for_several(path: Path) -> ValueError:
    return ValueError(f"{path}: several processes need a regular file to write to")


def _records_in(path: Path | None) -> Iterable[Record]:
    return records.read_records(path) if path and path.is_file() else ()


def _identity(record: Record) -> tuple:
    """Return what a record is the outcome of. Two rows that fail may share an id."""
    has_failed = "error" in record
    return has_failed, str(record["id"]), record.get("line") if has_failed else None


def _mend_last_line(path: Path) -> None:
    """End a whole last record that lacks its newline, or cut off half of one. It takes no room."""
    if not path.is_file() or path.stat().st_size == 0:
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        last_newline = content.rfind(b"\n")
        start = max(last_newline, content.rfind(b"\r", last_newline + 1)) + 1
        last_line = content[start:]
    if not last_line:
        return
    try:
        json.loads(last_line)
    except (ValueError, RecursionError):
        os.truncate(path, start)
    else:
        with path.open("ab") as appended:
            appended.write(b"\n")
