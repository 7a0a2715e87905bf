"""`--model lown` for lmms-eval."""

import functools
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmms_eval.api.model import lmms

import lown
from lown.checkpoints.opening import adapter_digest
from lown.devices import choose_device
from lown.errors import INPUT_ERRORS, check_choice, check_integer
from lown.evaluation.harness.output import NOTE_OPENING
from lown.evaluation.harness.presets import PRESETS, find_preset
from lown.evaluation.harness.questions import Question, read_options
from lown.files.journal import Journal
from lown.files.ranks import Ranks
from lown.files.records import read_records
from lown.models.options import LOAD_OPTIONS, LoadOptions, read_load_option
from lown.progress import Progress
from lown.text.readers import read_flag

# The harness decodes a document's images when it is asked for them, so ask a few batches at a time.
_BATCHES_AT_ONCE = 8


@dataclass(frozen=True)
class _Sample:
    """One answer that the harness wants. Its images are read only when its turn comes."""

    key: str
    task: str
    split: str
    doc_id: int
    doc_to_visual: Callable[[Any], Any] | None
    question: Question


class LownModel(lmms):
    """Takes `lown.load`'s options and `Request`'s, a `preset`, and a `records` file.

    Answers already in `records` are not decoded again, and if all are there the model is never
    loaded: a second run only judges. A sample that fails gets an empty answer and an error record,
    and a later run tries it again unless `retry_errors` is false.
    """

    def __init__(
        self,
        pretrained: str = "GSAI-ML/LLaDA-V",
        preset: str | None = None,
        records: str | None = None,
        batch_size: int | str = 1,
        device: str | None = None,
        retry_errors: bool | str = True,
        **options: Any,
    ) -> None:
        super().__init__()
        self.device = choose_device(device)
        self._name = str(pretrained)
        self._records = records
        self._retry_errors = read_flag(str(retry_errors))
        self._preset = None if str(preset) == "None" else check_choice("preset", preset, PRESETS)
        self._batch_size = check_integer(
            "batch_size", int(batch_size) if str(batch_size).isdigit() else batch_size, 1
        )
        given = {name: str(options.pop(name, None)) for name in LOAD_OPTIONS}
        self._load_options: dict[str, Any] = {
            name: read_load_option(name, text) for name, text in given.items() if text != "None"
        }
        self._options = read_options(options)

    @functools.cached_property
    def _model(self) -> lown.Model:
        return lown.load(self._name, self.device, **self._load_options)

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        keys, samples = self._samples(requests)
        loading = LoadOptions(**self._load_options).settings()
        if digest := adapter_digest(self._name, loading.get("adapter")):
            loading["adapter"] = digest  # an adapter may be trained further in the same folder
        settings = {"model": self._name, "preset": self._preset, **loading, **self._options}
        ranks = Ranks()

        def refuse_other_questions(done: Mapping[str, tuple[str, str]]) -> None:
            for key in samples.keys() & done.keys():
                if not samples[key].question.was_asked_as(done[key][0]):
                    raise ValueError(
                        f"{path} answers {key} under another prompt or settings: use another file"
                    )

        with tempfile.TemporaryDirectory() as scratch:
            path = Path(self._records or Path(scratch) / "records.jsonl")
            kept_errors = {} if self._retry_errors else _stored_errors(path)
            journal = Journal(
                path, "lmms-eval", settings, ranks, lambda r: (r["fingerprint"], r["text"])
            )
            with journal.resumed():
                refuse_other_questions(journal.done)
                todo = [sample for key, sample in samples.items() if key not in journal.done]
                errors = self._answer(todo, journal, kept_errors, shows_progress=ranks.is_first)

        errors = [error for share in ranks.gather(errors) for error in share]
        if errors and ranks.is_first:
            failed = "1 sample" if len(errors) == 1 else f"{len(errors)} samples"
            _note(f"{failed} failed and got an empty answer, first {errors[0]}")
        answers = {}
        for key in samples.keys() & journal.done.keys():
            _, text = journal.done[key]
            answers[key] = samples[key].question.answer(text or "")
        return [answers.get(key, "") for key in keys]

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        raise ValueError("lown decodes answers and gives no likelihoods: use a generate_until task")

    def generate_until_multi_round(self, requests: Sequence[Any]) -> list[str]:
        raise ValueError("lown does not run multi-round tasks: use a generate_until task")

    def _samples(self, requests: Sequence[Any]) -> tuple[list[str], dict[str, _Sample]]:
        """Each request's key, and the samples by key. A task with `repeats` sends copies."""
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
        if ignored and Ranks().is_first:
            _note(f"these settings of the tasks do not apply here: {', '.join(sorted(ignored))}")
        return keys, samples

    def _question(self, request: Any) -> Question:
        context, gen_kwargs, *_, task, _ = request.args
        preset = find_preset(self._preset, task) if self._preset else None
        if self._preset and not preset:
            raise ValueError(
                f"the preset {self._preset!r} has no settings for {task}: leave it out, and give "
                "gen_length and steps"
            )
        try:
            return Question.read(context, gen_kwargs, preset, self._options)
        except ValueError as error:
            raise ValueError(f"{task}: {error}") from error

    def _answer(
        self,
        samples: Sequence[_Sample],
        journal: Journal,
        kept_errors: Mapping[str, str],
        shows_progress: bool,
    ) -> list[str]:
        """Record each sample's answer or error. Returns the errors."""
        errors = []
        with Progress(len(samples), "lown", enabled=shows_progress) as progress:
            for sample, outcome in self._outcomes(samples, kept_errors):
                if isinstance(outcome, Exception):
                    errors.append(f"{sample.key}: {outcome}")
                    content = {"error": str(outcome)}
                else:
                    content = {**outcome.to_dict(), "dtype": str(self._model.dtype)}
                record = {
                    "id": sample.key,
                    "task": sample.task,
                    "doc_id": sample.doc_id,
                    "fingerprint": sample.question.fingerprint,
                    **content,
                    "options": sample.question.options,
                }
                journal.append(record)
                progress.update()
        return errors

    def _outcomes(
        self, samples: Sequence[_Sample], kept_errors: Mapping[str, str]
    ) -> Iterator[tuple[_Sample, lown.Result | Exception]]:
        at_once = self._batch_size * _BATCHES_AT_ONCE
        for start in range(0, len(samples), at_once):
            asked, requests = [], []
            for sample in samples[start : start + at_once]:
                if sample.key in kept_errors:
                    yield sample, ValueError(kept_errors[sample.key])
                    continue
                think_switch = self._model.parts.family.think_switch  # a failure to load is fatal
                try:
                    requests.append(sample.question.request(self._visuals(sample), think_switch))
                    asked.append(sample)
                except INPUT_ERRORS as error:
                    yield sample, error
            if requests:
                for index, outcome in self._model.generate_stream(requests, self._batch_size):
                    yield asked[index], outcome

    def _visuals(self, sample: _Sample) -> Sequence[Any]:
        if sample.doc_to_visual is None:
            return []
        document = self.task_dict[sample.task][sample.split][sample.doc_id]
        return sample.doc_to_visual(document) or []


def _stored_errors(path: Path) -> dict[str, str]:
    stored = read_records(path) if path.is_file() else ()
    return {record["id"]: record["error"] for record in stored if "error" in record}


def _note(message: str) -> None:
    """Not a warning, since some of the harness's modules switch those off."""
    print(f"{NOTE_OPENING}{message}", file=sys.stderr, flush=True)
