"""Answering a file of requests, or a folder of pictures, into records, a CSV and sidecars."""

import json
import os
import tempfile
import warnings
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lown.decoding.result import Result
from lown.devices import dtype_name
from lown.engine.media import as_list, media_paths
from lown.engine.scheduler import DEFAULT_BATCH_SIZE
from lown.errors import INPUT_ERRORS
from lown.files.contents import checkpoint_digest, media_digest, refuse_other_media
from lown.files.entries import Entry, NoPromptError, Selection, read_entries
from lown.files.journal import Journal
from lown.files.outputs import check_outputs
from lown.files.ranks import Ranks
from lown.files.records import Record
from lown.files.sidecars import Sidecars
from lown.files.tables import write_csv
from lown.model import Model
from lown.paths import expanded
from lown.progress import Progress
from lown.request import Request, changed_options

_CSV_COSTS = ("full_forwards", "text_forwards", "relative_flops", "seconds")


def run_settings(model: Model, options: Mapping[str, Any]) -> dict[str, Any]:
    """What decides the answers, and so must not change when a run resumes."""
    folder = expanded(model.name)
    is_folder = model.name != "demo" and folder.is_dir()
    return {
        "model": str(folder.resolve()) if is_folder else model.name,
        "revision": model.revision,
        "family": model.family,
        "dtype": dtype_name(model.dtype),
        "pool_images": model.parts.vision.pool_images,
        "quantize": model.quantize,
        "adapter": model.adapter,
        "image_tokenizer": model.image_tokenizer,
        "weights": checkpoint_digest(folder) if is_folder else None,
        **changed_options(options),
    }


@dataclass(frozen=True, slots=True)
class _Answer:
    """What a run keeps in memory of a finished record."""

    fingerprint: str
    media: str | None
    text: str | None
    costs: list[float | None]

    @classmethod
    def from_record(cls, record: Record) -> "_Answer":
        costs = [record["cost"].get(name) for name in _CSV_COSTS]
        return cls(record["fingerprint"], record.get("media"), record["text"], costs)


class FileRun:
    """One run over many requests. Making it reads and checks them, before any model is loaded.

    Args:
        source: a file of requests, a folder or a glob.
        output: the records. A run that finds some there resumes. With None, the sidecars are the
            only output, and a picture that has one is skipped.
        defaults: fields of `Request` for the requests that do not give their own.
        csv: a table of the answers, in the order of the requests.
        sidecar: write `name.txt` beside each picture.
        selection: which of the source's rows and columns are read.
    """

    def __init__(
        self,
        source: str | os.PathLike,
        output: Path | None,
        defaults: Mapping[str, Any],
        csv: Path | None = None,
        sidecar: bool = False,
        selection: Selection | None = None,
    ) -> None:
        check_outputs(output, {".csv": csv}, [source])  # before a long read, and again after it
        self.entries = list(read_entries(source, defaults, selection=selection))
        if all(isinstance(entry.request, NoPromptError) for entry in self.entries):
            raise ValueError(f"{source}: {self.entries[0].request}")
        self._source = source
        self._is_folder = self.entries[0].origin is None
        self._is_limited = selection is not None and selection.limit == len(self.entries)
        self._output = output
        self._defaults = defaults
        self._csv = csv
        self._sidecars = Sidecars(self.entries) if sidecar else None
        if self._sidecars and not self._sidecars.paths and self._sidecars.errors:
            raise ValueError(next(iter(self._sidecars.errors.values())))
        if self._sidecars and output is None:
            self._skip_captioned(self._sidecars)
        self._requests: dict[str, tuple[Entry, Request]] = {}  # the readable ones, by id
        for entry in self.entries:
            if isinstance(entry.request, Request):
                self._requests[str(entry.id)] = (entry, entry.request)
        files = [path for _, request in self._requests.values() for path in media_paths(request)]
        if self._sidecars:
            files += self._sidecars.paths.values()
        check_outputs(output, {".csv": csv}, [source, *files])

    def answer(self, model: Model, budget: Mapping[str, Any], ranks: Ranks) -> list[str]:
        """Every process must call it. The first gets the errors, in the requests' order."""
        if self._sidecars and model.tokenizer is None:
            raise ValueError(f"{model.name} has no tokenizer, so it has no text for sidecars")
        with tempfile.TemporaryDirectory() as scratch:
            path = self._output or Path(scratch) / "records.jsonl"
            journal = Journal(path, "answer", self._settings(model), ranks, _Answer.from_record)
            with journal.resumed(self._refuse_other_requests):
                own_errors = self._answer_the_rest(model, budget, ranks, journal)
        errors = dict(pair for share in ranks.gather(own_errors) for pair in share)
        if not ranks.is_first:
            return []
        if self._sidecars:
            self._sidecars.complete({key: done.text or "" for key, done in journal.done.items()})
            for index, entry in enumerate(self.entries):
                if error := self._sidecars.errors.get(str(entry.id)):
                    errors.setdefault(index, self._located(entry, error))
        if self._csv:
            header = ["id", "text", "error", *_CSV_COSTS, "images", "video", "metadata"]
            write_csv(self._csv, header, self._csv_rows(journal.done, errors))
        return [errors[index] for index in sorted(errors)]

    def _skip_captioned(self, sidecars: Sidecars) -> None:
        rest = [entry for entry in self.entries if not sidecars.exists(str(entry.id))]
        if skipped := len(self.entries) - len(rest):
            warnings.warn(f"skipping {skipped} files that have a sidecar", stacklevel=2)
        self.entries = rest

    def _settings(self, model: Model) -> dict[str, Any]:
        options = dict(self._defaults)
        prompt = {"prompt": options.pop("prompt")} if "prompt" in options else {}
        return run_settings(model, options) | prompt

    def _refuse_other_requests(self, done: Mapping[str, _Answer]) -> None:
        gone = done.keys() - self._requests.keys()
        # Weeding a folder is harmless. If none of its pictures is left, it is another folder.
        was_weeded = (self._is_folder or self._is_limited) and 0 < len(gone) < len(done)
        for key, answer in done.items():
            if key in gone and was_weeded:
                continue
            if key in gone or self._requests[key][0].fingerprint != answer.fingerprint:
                raise ValueError(
                    f"{self._output} answers a request (id {key}) that {self._source} has changed "
                    "or lacks: use another output file"
                )
            request = self._requests[key][1]
            refuse_other_media(answer.media, request, f"{self._output}: the answer with id {key}")
        if was_weeded:
            warnings.warn(
                f"{self._output} keeps its answers about {len(gone)} files that are no longer in "
                f"{self._source}, such as {min(gone)}",
                stacklevel=2,
            )

    def _answer_the_rest(
        self, model: Model, budget: Mapping[str, Any], ranks: Ranks, journal: Journal
    ) -> list[tuple[int, str]]:
        """Write this process's share. Returns each error with the index of its entry."""
        todo = [
            index
            for index, entry in enumerate(self.entries)
            if isinstance(entry.request, ValueError) or str(entry.id) not in journal.done
        ]
        mine = todo[ranks.rank :: ranks.size]
        skipped = (len(self.entries) - len(todo)) // ranks.size
        errors = []
        with (
            Progress(skipped + len(mine), initial=skipped, enabled=ranks.is_first) as progress,
            closing(self._outcomes(model, budget, mine)) as outcomes,
        ):
            for index, media, outcome in progress.track(outcomes):
                entry = self.entries[index]
                record = {"id": entry.id, **entry.labels}
                if isinstance(outcome, Exception):
                    record["error"] = self._located(entry, outcome)
                    errors.append((index, record["error"]))
                else:
                    record |= outcome.to_dict()
                record |= {"line": entry.line, "fingerprint": entry.fingerprint, "media": media}
                journal.append(record)
                if self._sidecars and isinstance(outcome, Result):
                    self._sidecars.write(str(entry.id), outcome.text or "")
        return errors

    def _outcomes(
        self, model: Model, budget: Mapping[str, Any], indices: Sequence[int]
    ) -> Generator[tuple[int, str | None, Result | Exception], None, None]:
        """For each of these entries as it ends: its index, its media digest and its outcome."""
        readable = []
        for index in indices:
            request = self.entries[index].request
            if isinstance(request, ValueError):
                yield index, None, request
            else:
                readable.append((index, request))
        digests: dict[int, str | None] = {}

        def requests() -> Iterator[Request]:
            """A digest is taken as its request is handed over, so both see the same files."""
            for index, request in readable:
                with suppress(*INPUT_ERRORS):  # the engine refuses it for the same cause
                    digests[index] = media_digest(request)
                yield request

        # An engine reserves cache for a whole batch, which a few requests would never use.
        batch_size = min(budget.get("batch_size", DEFAULT_BATCH_SIZE), max(len(readable), 1))
        stream = model.generate_stream(requests(), **{**budget, "batch_size": batch_size})
        with closing(stream):
            for place, outcome in stream:
                index, _ = readable[place]
                yield index, digests.pop(index, None), outcome

    def _located(self, entry: Entry, error: object) -> str:
        if entry.origin is not None:
            return f"{entry.origin}: {error}"
        return str(error) if str(entry.id) in str(error) else f"{entry.id}: {error}"

    def _csv_rows(
        self, done: Mapping[str, _Answer], errors: Mapping[int, str]
    ) -> Iterator[list[object]]:
        for index, entry in enumerate(self.entries):
            # A request whose sidecar failed has both an answer and an error.
            answer = done.get(str(entry.id)) if isinstance(entry.request, Request) else None
            costs = answer.costs if answer else [None] * len(_CSV_COSTS)
            outcome = [answer.text if answer else None, errors.get(index), *costs]
            files = [_files_cell(entry.labels.get(name)) for name in ("images", "video")]
            yield [entry.id, *outcome, *files, _json_cell(entry.labels.get("metadata"))]


def answer_file(
    model: Model,
    source: str | os.PathLike,
    output: Path,
    defaults: Mapping[str, Any],
    budget: Mapping[str, Any],
    ranks: Ranks,
) -> tuple[int, list[str]]:
    """Returns the number of requests and, on the first process, the failed ones' errors."""
    run = FileRun(source, output, defaults)
    return len(run.entries), run.answer(model, budget, ranks)


def _files_cell(names: object) -> object:
    """As a request file has it: one name as it is, and several as a JSON list."""
    listed = as_list(names)
    return _json_cell(listed[0] if len(listed) == 1 else names)


def _json_cell(value: object) -> object:
    if value is None or isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, default=str)
