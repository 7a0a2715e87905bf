"""Answering a file of requests, or a folder of pictures, into records, a CSV and sidecars."""

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from lown.decoding.result import Result
from lown.engine.media import media_paths
from lown.files.answer_table import Answer, is_table_of_answers, schema_fields, write_table
from lown.files.entries import NoPromptError, Selection, read_entries
from lown.files.entry import Entry
from lown.files.migrations import whole_file_entries
from lown.files.outputs import check_outputs
from lown.files.probabilities import field_probabilities, lowest_probability
from lown.files.ranks import Ranks
from lown.files.records import Record, as_stored
from lown.files.resuming import Query, ResumableRun, Stored
from lown.files.settings import deciding_options, model_settings
from lown.files.sidecars import Sidecars
from lown.model import Model
from lown.progress import Progress
from lown.request import Request, changed_options


class FileRun:
    """One run over many requests. Making it reads and checks them, before any model is loaded.

    Args:
        source: a file of requests, a data set, a folder or a glob.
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
        tables = [(csv, is_table_of_answers)]
        check_outputs(output, tables, [source])  # before a long read, and again after it
        self.entries = list(read_entries(source, defaults, selection=selection))
        if all(isinstance(entry.request, NoPromptError) for entry in self.entries):
            raise ValueError(f"{source}: {self.entries[0].request}")
        self.num_cut = 0  # of the answers, once `answer` has returned
        self._source = source
        self._output = output
        self._defaults = defaults
        self._csv = csv
        self._csv_fields = schema_fields(self.entries) if csv else []
        # Weeding a folder is harmless, and so is a lower limit.
        is_limited = selection is not None and selection.limit == len(self.entries)
        self._may_lack_answered = is_limited or self.entries[0].origin is None

        self._sidecars = Sidecars(self.entries) if sidecar else None
        if self._sidecars and not self._sidecars.paths and self._sidecars.errors:
            raise ValueError(next(iter(self._sidecars.errors.values())))
        files: list[str | os.PathLike] = [source]
        files += self._sidecars.paths.values() if self._sidecars else ()
        for entry in self.entries:
            files += media_paths(entry.request) if isinstance(entry.request, Request) else ()
        check_outputs(output, tables, files)
        if self._sidecars and output is None:
            self._skip_captioned(self._sidecars)

    def answer(self, model: Model, budget: Mapping[str, Any], ranks: Ranks) -> list[str]:
        """Return the errors in the requests' order, on the first process. All must call it."""
        if self._sidecars and model.tokenizer is None:
            raise ValueError(
                f"{model.name} has no tokenizer, so it has no text for sidecars: give --tokenizer"
            )
        run = ResumableRun(self._output, "answer", self._settings(model), Answer.from_record, ranks)
        readable = {
            str(entry.id): _query(entry)
            for entry in [*self.entries, *whole_file_entries(self.entries)]
            if isinstance(entry.request, Request)
        }
        todo: list[int] = []

        def check() -> None:
            self._check_gone(run.done, readable, ranks)
            todo.extend(self._unanswered(run, model))

        with run.resumed(readable.get, check):
            own_errors = self._answer_the_rest(run, todo, model, budget, ranks)
        errors = dict(pair for share in ranks.gather(own_errors) for pair in share)
        if not ranks.is_first:
            return []

        answers = [run.done.get(str(entry.id)) for entry in self.entries]
        self.num_cut = sum(answer.is_cut for answer in answers if answer)
        if self._sidecars:
            self._sidecars.complete({key: done.answer.text or "" for key, done in run.done.items()})
            for index, entry in enumerate(self.entries):
                if error := self._sidecars.errors.get(str(entry.id)):
                    errors.setdefault(index, _query(entry).error_text(error))
        if self._csv:
            write_table(self._csv, self._csv_fields, self._csv_rows(run.done, errors))
        return [errors[index] for index in sorted(errors)]

    def _skip_captioned(self, sidecars: Sidecars) -> None:
        rest = [entry for entry in self.entries if not sidecars.exists(str(entry.id))]
        if skipped := len(self.entries) - len(rest):
            warnings.warn(f"skipping {skipped} files that have a sidecar", stacklevel=2)
        self.entries = rest

    def _settings(self, model: Model) -> dict[str, Any]:
        options = dict(self._defaults)
        prompt = {"prompt": options.pop("prompt")} if "prompt" in options else {}
        return model_settings(model) | deciding_options(changed_options(options)) | prompt

    def _check_gone(
        self, done: Mapping[str, object], asked: Mapping[str, object], ranks: Ranks
    ) -> None:
        """Refuse answers to requests that are gone, since the records are this run's product."""
        gone = done.keys() - asked.keys()
        if not gone:
            return
        is_another_input = len(gone) == len(done)
        if is_another_input or not self._may_lack_answered:
            raise ValueError(
                f"{self._output} answers a request (id {min(gone)}) that {self._source} has "
                "changed or lacks: use another output file"
            )
        if ranks.is_first:
            warnings.warn(
                f"{self._output} keeps {len(gone)} answers to requests that are no longer in "
                f"{self._source}, or are past the limit, such as {min(gone)}",
                stacklevel=2,
            )

    def _unanswered(self, run: ResumableRun[Answer], model: Model) -> Iterator[int]:
        for index, entry in enumerate(self.entries):
            is_bad = isinstance(entry.request, ValueError)
            if is_bad or run.needs_answer(str(entry.id), _request_of(entry), lambda: model):
                yield index

    def _answer_the_rest(
        self,
        run: ResumableRun[Answer],
        todo: Sequence[int],
        model: Model,
        budget: Mapping[str, Any],
        ranks: Ranks,
    ) -> list[tuple[int, str]]:
        """Answer this process's share. Return each error with the index of its entry."""
        mine = run.own_share(todo)
        queries = [_query(self.entries[index]) for index in mine]
        skipped = (len(self.entries) - len(todo)) // ranks.size
        progress = Progress(skipped + len(mine), initial=skipped, enabled=ranks.is_first)

        def describe(place: int, result: Result) -> Record:
            doubts: Record = {"lowest_probability": lowest_probability(model.parts, result)}
            if _request_of(self.entries[mine[place]]).json_schema is not None:
                doubts["field_probabilities"] = field_probabilities(model.parts, result)
            return doubts

        errors = []
        for place, outcome in run.answer(queries, lambda: model, budget, progress, describe):
            if isinstance(outcome, Exception):
                errors.append((mine[place], queries[place].error_text(outcome)))
            elif self._sidecars:
                key = str(queries[place].id)
                earlier_text = run.done[key].answer.text if key in run.done else None
                self._sidecars.write(key, outcome.text or "", in_place_of=earlier_text)
        return errors

    def _csv_rows(
        self, done: Mapping[str, Stored[Answer]], errors: Mapping[int, str]
    ) -> Iterator[tuple[Entry, Answer, str | None]]:
        for index, entry in enumerate(self.entries):
            # A request whose sidecar failed has both an answer and an error.
            stored = done.get(str(entry.id)) if isinstance(entry.request, Request) else None
            yield entry, stored.answer if stored else Answer(), errors.get(index)


def answer_file(
    model: Model,
    source: str | os.PathLike,
    output: Path,
    defaults: Mapping[str, Any],
    budget: Mapping[str, Any],
    ranks: Ranks,
) -> tuple[int, list[str]]:
    """Return the number of requests and, on the first process, the errors of those that failed."""
    run = FileRun(source, output, defaults)
    return len(run.entries), run.answer(model, budget, ranks)


def _query(entry: Entry) -> Query:
    name = entry.origin or str(entry.id)
    labels = {**entry.labels, "line": entry.line}
    if "metadata" in labels:
        labels["metadata"] = as_stored(labels["metadata"])
    return Query(entry.id, name, entry.fingerprint, partial(_request_of, entry), labels)


def _request_of(entry: Entry) -> Request:
    if isinstance(entry.request, ValueError):
        raise entry.request
    return entry.request
