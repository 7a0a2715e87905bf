"""A record file that is appended to as results come, and that a rerun resumes."""

import glob
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import filelock

from lown.files import records
from lown.files.outputs import naming_failures, write_atomically
from lown.files.ranks import Ranks
from lown.files.records import Record

# Older records lack these settings, and are taken on trust.
_NEWER_SETTINGS = ("weights",)


class Journal:
    """The first process appends to the file; each other to `FILE.rankN`, until they are merged.

    `done` maps the id of each finished record, as text, to what `keep` takes from it.
    A pipe or a device, such as /dev/stdout, is written to but holds nothing to resume.
    """

    def __init__(
        self,
        path: Path,
        kind: str,
        settings: Mapping[str, Any],
        ranks: Ranks,
        keep: Callable[[Record], Any],
    ) -> None:
        self.done: dict[str, Any] = {}
        self._path = path
        self._ranks = ranks
        self._keep = keep
        self._stream: BinaryIO | None = None
        self._stamp = json.loads(
            json.dumps({"kind": kind, "settings": settings, "versions": records.versions()})
        )
        self._own = path if ranks.is_first else path.with_name(f"{path.name}.rank{ranks.rank}")

    @contextmanager
    def resumed(self, check: Callable[[dict[str, Any]], None] | None = None) -> Iterator["Journal"]:
        """Read what is there, dropping error records so that their requests are tried again.

        `check` sees `done` before the file is changed, and may refuse it.
        """
        is_stream = self._path.exists() and not self._path.is_file()
        with self._streaming() if is_stream else self._locked():
            self._merge(drop_errors=True, check=check)
            yield self
            self.merge()

    def append(self, record: Mapping[str, Any]) -> None:
        line = records.encode({**record, **self._stamp})
        if self._stream is None:
            with naming_failures(self._own), self._own.open("ab") as file:
                file.write(line)
            return
        with naming_failures(self._path):
            self._stream.write(line)
            self._stream.flush()
        if "error" not in record:
            self.done[str(record["id"])] = self._keep(json.loads(line))

    def merge(self) -> None:
        """Bring every process's records into the file, and `done` up to date. All must call it."""
        self._merge(drop_errors=False)

    def _merge(
        self, drop_errors: bool, check: Callable[[dict[str, Any]], None] | None = None
    ) -> None:
        if self._stream is not None:
            return
        ranks, path = self._ranks, self._path
        ranks.gather(None)  # wait until nobody is writing
        # Sent, not read from a shared disk: other machines may have none.
        candidates = path.parent.glob(f"{glob.escape(path.name)}.rank*")
        shares = [share for share in candidates if share.suffix.removeprefix(".rank").isdigit()]
        # Each sends its own, and one process on each machine any that earlier runs left.
        sent = [share for share in shares if ranks.is_first_on_machine or share == self._own]
        gathered = ranks.gather(
            [record for share in sent for record in records.read_records(share)]
        )
        outcome: Any = None
        if ranks.is_first:
            try:
                outcome = self._absorb(
                    [record for share in gathered for record in share], drop_errors, check
                )
            except (ValueError, OSError) as error:
                outcome = error
        outcome = ranks.broadcast(outcome)
        if isinstance(outcome, Exception):
            raise outcome
        self.done = outcome
        for share in shares:
            share.unlink(missing_ok=True)
        ranks.gather(None)
        ranks.broadcast(None)  # nobody starts a new share until the old ones are gone

    def _absorb(
        self,
        others: list[Record],
        drop_errors: bool,
        check: Callable[[dict[str, Any]], None] | None,
    ) -> dict[str, Any]:
        path = self._path

        def surviving() -> Iterator[Record]:
            seen = set()
            for source in (records.read_records(path) if path.is_file() else (), others):
                for record in source:
                    failed = "error" in record
                    key = (failed, str(record["id"]), record.get("line") if failed else None)
                    if not (failed and drop_errors) and key not in seen:
                        seen.add(key)
                        yield record

        done, size = {}, 0
        for record in surviving():
            self._refuse_other_settings(record)
            size += len(records.encode(record))
            if "error" not in record:
                done[str(record["id"])] = self._keep(record)
        if check:
            check(done)
        if others or (path.is_file() and size != path.stat().st_size):
            write_atomically(path.resolve(), map(records.encode, surviving()))
        return done

    def _refuse_other_settings(self, record: Record) -> None:
        theirs = {"kind": record["kind"], **record["settings"]}
        ours = {"kind": self._stamp["kind"], **self._stamp["settings"]}
        for name in {**ours, **theirs}:
            if name in _NEWER_SETTINGS and name not in theirs:
                continue
            if theirs.get(name) != ours.get(name):
                raise ValueError(
                    f"{self._path} was written with other settings ({name} was "
                    f"{theirs.get(name, 'unset')!r}, now {ours.get(name, 'unset')!r}): use those, "
                    "or another output file"
                )

    @contextmanager
    def _streaming(self) -> Iterator[None]:
        """Open it once: a named pipe's reader would take the first close for the end."""
        if self._ranks.size > 1:
            raise ValueError(f"{self._path}: several processes need a regular file to write to")
        with naming_failures(self._path):
            self._stream = self._path.open("ab")
        try:
            yield
        finally:
            with naming_failures(self._path):
                self._stream.close()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        path = self._path
        if not self._ranks.is_first:
            yield
            return
        # Beside the file itself, since `path` may be a link to it, as /dev/stdout is.
        lock = filelock.FileLock(f"{path.resolve()}.lock")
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
