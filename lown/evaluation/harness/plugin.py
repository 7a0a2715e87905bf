"""`--model lown` for lmms-eval."""

import functools
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from lmms_eval.api.model import lmms

import lown
from lown.checkpoints.opening import adapter_digest
from lown.devices import choose_device
from lown.errors import INPUT_ERRORS, check_choice, check_integer, one_line
from lown.evaluation.harness.output import ERROR_OPENING, NOTE_OPENING
from lown.evaluation.harness.presets import PRESETS, find_preset
from lown.evaluation.harness.questions import TaskQuestion, read_options
from lown.files.entry import fingerprint
from lown.files.ranks import Ranks, is_first_process, rank_and_size
from lown.files.records import Record, read_records
from lown.files.resuming import Query, ResumableRun, Stored
from lown.files.settings import deciding_options
from lown.models.identity import model_digest
from lown.models.options import LOAD_OPTIONS, LoadOptions, read_load_option
from lown.progress import Progress
from lown.text.readers import read_flag

_KIND = "lmms-eval"  # of its records
_HARNESS_COMMAND = "lmms_eval.__main__"


@dataclass(frozen=True)
class _Sample:
    """One answer that the harness wants. Its images are read only when its turn comes."""

    key: str
    task: str
    split: str
    doc_id: int
    doc_to_visual: Callable[[Any], Any] | None
    question: TaskQuestion


@dataclass(frozen=True, slots=True)
class _StoredText:
    """What is needed of a finished record."""

    text: str | None
    dtype: str


class LownModel(lmms):
    """Takes `lown.load`'s options and `Request`'s, a `preset`, and a `records` file.

    Answers already in `records` are not decoded again, and if all are there the model is never
    loaded: a second run only judges. A sample that fails gets an error record. The others finish,
    and then the run fails, unless `allow_errors` lets it score as an empty answer. A later run
    tries it again unless `retry_errors` is false.
    """

    def __init__(
        self,
        pretrained: str = "GSAI-ML/LLaDA-V",
        preset: str | None = None,
        records: str | None = None,
        batch_size: int | str = 1,
        device: str | None = None,
        retry_errors: bool | str = True,
        allow_errors: bool | str = False,
        **options: Any,
    ) -> None:
        super().__init__()
        self.device = choose_device(device)
        self._name = str(pretrained)
        self._records = None if str(records) in ("None", "") else str(records)
        self._retry_errors = read_flag(str(retry_errors))
        self._allow_errors = read_flag(str(allow_errors))
        self._preset = None if str(preset) == "None" else check_choice("preset", preset, PRESETS)
        self._batch_size = check_integer(
            "batch_size", int(batch_size) if str(batch_size).isdigit() else batch_size, 1
        )
        given = {name: str(options.pop(name, None)) for name in LOAD_OPTIONS}
        self._load_options: dict[str, Any] = {
            name: read_load_option(name, text) for name, text in given.items() if text != "None"
        }
        self._options = read_options(options)
        self._errors: list[str] = []  # this process's, until `_finish` reports them

    @functools.cached_property
    def _model(self) -> lown.Model:
        return lown.load(self._name, self.device, **self._load_options)

    @functools.cached_property
    def _path(self) -> Path:
        """The records. With no file of the user's, they must still outlive a run that fails."""
        if self._records:
            return Path(self._records)
        return Path(tempfile.mkdtemp(prefix="lown-"), "records.jsonl")

    def generate_until(self, requests: Sequence[Any]) -> list[str | None]:
        keys, samples = self._samples(requests)
        rank, num_processes = rank_and_size()
        if num_processes == 1:
            answers = self._answer_all(samples, shard=None)
            self._finish(Ranks())
        else:
            # The harness does not call this on a process whose answers are all in its own cache.
            # So nothing here may wait for another process, and they meet only in `clean`.
            with _ending_every_process():
                answers = self._answer_all(samples, shard=rank)
        # The harness caches these before `clean` fails the run, and would later score a cached "".
        will_fail = self._errors and not self._allow_errors
        return [answers.get(key, None if will_fail else "") for key in keys]

    def clean(self) -> None:
        """Free the model. The harness calls this on every process, before it starts to judge."""
        with suppress(AttributeError):  # it was never loaded
            del self._model
        super().clean()
        ranks = Ranks()
        if ranks.size > 1:
            with _ending_every_process():
                ResumableRun(self._path, _KIND, self._settings, _keep, ranks).collect_shards()
            self._finish(ranks)

    def _answer_all(self, samples: Mapping[str, _Sample], shard: int | None) -> dict[str, str]:
        """Return this process's answers by their keys, and note its errors."""
        kept_errors = {} if self._retry_errors else _stored_errors(self._records)
        run = ResumableRun(self._path, _KIND, self._settings, _keep, Ranks(is_alone=True), shard)
        # The think switch changes no picture, so stored answers are checked with no model.
        with run.resumed(lambda key: self._query(samples[key]) if key in samples else None):
            todo = [sample for sample in samples.values() if self._needs_answer(run, sample)]
            think_switch = None
            if any(sample.key not in kept_errors for sample in todo):
                self._refuse_other_model(self._settings["digest"], run.done)
                think_switch = self._model.parts.family.think_switch
            queries = [self._query(each, think_switch, kept_errors.get(each.key)) for each in todo]
            self._errors += self._answer(run, queries)
        return {
            key: samples[key].question.answer(run.done[key].answer.text or "")
            for key in samples.keys() & run.done.keys()
        }

    def _finish(self, ranks: Ranks) -> None:
        """Fail if a sample failed on any process. All must call it."""
        shares = ranks.broadcast(ranks.gather(self._errors))
        errors = [error for share in shares for error in share]
        path = self._path
        self._errors = []
        del self._path  # so that a later call gets a new spare folder
        if errors and not self._allow_errors:
            _fail(
                f"{_count(errors)} failed, first {errors[0]}. The other answers are kept: with "
                f"records={ranks.broadcast(path)} in --model_args, the next run tries only these "
                "again. To score them as empty answers, add allow_errors=true"
            )
        if errors and ranks.is_first:
            _note(f"{_count(errors)} failed and got an empty answer, first {errors[0]}")
        if not self._records:
            shutil.rmtree(path.parent)

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        raise ValueError("lown decodes answers and gives no likelihoods: use a generate_until task")

    def generate_until_multi_round(self, requests: Sequence[Any]) -> list[str]:
        raise ValueError("lown does not run multi-round tasks: use a generate_until task")

    def _samples(self, requests: Sequence[Any]) -> tuple[list[str], dict[str, _Sample]]:
        """Return each request's key, and the samples by key. A task with `repeats` sends copies."""
        keys, samples = [], {}
        copies: Counter[str] = Counter()
        for request in requests:
            # Short ranks are padded with copies, which must be answered but are not counted.
            if request.metadata.get("__padding_only__"):
                keys.append("")
                continue
            *_, doc_to_visual, doc_id, task, split = request.args
            document = f"{task}/{doc_id}"
            copy = copies[document]
            copies[document] += 1
            key = f"{document}#{copy}" if copy else document
            keys.append(key)
            question = self._question(request).repeated(copy)
            samples[key] = _Sample(key, task, split, doc_id, doc_to_visual, question)
        ignored = {setting for sample in samples.values() for setting in sample.question.ignored}
        if ignored and is_first_process():
            _note(f"these settings of the tasks do not apply here: {', '.join(sorted(ignored))}")
        return keys, samples

    def _question(self, request: Any) -> TaskQuestion:
        context, gen_kwargs, *_, task, _ = request.args
        preset = find_preset(self._preset, task) if self._preset else None
        if self._preset and not preset:
            raise ValueError(
                f"the preset {self._preset!r} has no settings for {task}: leave it out, and give "
                "gen_length and steps"
            )
        try:
            return TaskQuestion.read(context, gen_kwargs, preset, self._options)
        except ValueError as error:
            raise ValueError(f"{task}: {error}") from error

    @functools.cached_property
    def _settings(self) -> dict[str, Any]:
        """What decides the answers. It is told without loading the model."""
        options = LoadOptions(**self._load_options)
        loading = options.settings()
        if adapter := adapter_digest(self._name, loading.get("adapter")):
            loading["adapter"] = adapter  # an adapter may be trained further in the same folder
        digest = None
        if self._records is not None:
            try:
                digest = model_digest(self._name, options)
            except INPUT_ERRORS as error:  # judging may run on a machine that lacks the model
                _note(f"stored answers cannot be checked against the model: {one_line(error)}")
        model = {"model": self._name, "digest": digest}
        shared = deciding_options(self._options)
        del shared["accept"]  # a preset may set it, so each fingerprint holds it
        return {**model, "preset": self._preset, **loading, **shared}

    def _needs_answer(self, run: ResumableRun[_StoredText], sample: _Sample) -> bool:
        request = lown.Request("", **sample.question.options)
        return run.needs_answer(sample.key, request, lambda: self._model)

    def _refuse_other_model(
        self, digest: str | None, done: Mapping[str, Stored[_StoredText]]
    ) -> None:
        """Load the model, and check what could not be told before."""
        if self._records is not None and self._model.parts.digest != digest:
            raise ValueError(f"{self._name} changed while it was being loaded: run this again")
        dtype = str(self._model.dtype)
        if other := {stored.answer.dtype for stored in done.values()} - {dtype}:
            raise ValueError(
                f"{self._records} was written with other settings (dtype was {min(other)}, now "
                f"{dtype}): use the same kind of device, or another file"
            )

    def _query(
        self, sample: _Sample, think_switch: str | None = None, kept_error: str | None = None
    ) -> Query:
        question = sample.question

        def make_request() -> lown.Request:
            if kept_error is not None:
                raise ValueError(kept_error)
            return question.request(self._visuals(sample), think_switch)

        hashed = [question.context, deciding_options(question.options)]
        return Query(
            id=sample.key,
            name=sample.key,
            fingerprint=fingerprint(hashed),
            make_request=make_request,
            labels={"task": sample.task, "doc_id": sample.doc_id, "options": question.options},
            hashed=hashed,
        )

    def _answer(self, run: ResumableRun[_StoredText], queries: Sequence[Query]) -> list[str]:
        """Record each query's answer or error. Return the errors."""
        outcomes = run.answer(
            queries,
            lambda: self._model,
            {"batch_size": self._batch_size},
            Progress(len(queries), "lown", enabled=is_first_process()),
            describe=lambda *_: {"dtype": str(self._model.dtype)},
        )
        return [
            queries[index].error_text(outcome)
            for index, outcome in outcomes
            if isinstance(outcome, Exception)
        ]

    def _visuals(self, sample: _Sample) -> Sequence[Any]:
        if sample.doc_to_visual is None:
            return []
        document = self.task_dict[sample.task][sample.split][sample.doc_id]
        return sample.doc_to_visual(document) or []


def _keep(record: Record) -> _StoredText:
    return _StoredText(record["text"], record["dtype"])


def _stored_errors(path: str | None) -> dict[str, str]:
    stored = read_records(Path(path)) if path and Path(path).is_file() else ()
    return {record["id"]: record["error"] for record in stored if "error" in record}


def _count(errors: Sequence[str]) -> str:
    return "1 sample" if len(errors) == 1 else f"{len(errors)} samples"


def _fail(message: str) -> NoReturn:
    """End the run. The harness's command would log an ordinary error, and then exit with 0."""
    main_module = getattr(sys.modules["__main__"].__spec__, "name", None)
    if main_module == _HARNESS_COMMAND or _HARNESS_COMMAND in sys.modules:
        raise SystemExit(f"{ERROR_OPENING}{message}")
    raise ValueError(message)


@contextmanager
def _ending_every_process() -> Iterator[None]:
    """Exit on bad input. The launcher then stops the other processes, which would wait for ever."""
    try:
        yield
    except INPUT_ERRORS as error:
        _fail(str(error))


def _note(message: str) -> None:
    """Print a note. It is not a warning, since some of the harness's modules switch those off."""
    print(f"{NOTE_OPENING}{message}", file=sys.stderr, flush=True)
