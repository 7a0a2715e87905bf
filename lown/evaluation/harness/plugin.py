"""`--model lown` for lmms-eval."""

import functools
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lmms_eval.api.model import lmms
from tqdm import tqdm

import lown
from lown.devices import choose_device
from lown.errors import check_choice, check_integer
from lown.evaluation.harness.presets import PRESETS, find_preset
from lown.evaluation.harness.questions import Question, read_options
from lown.files.entries import fingerprint
from lown.files.journal import Journal
from lown.files.ranks import Ranks
from lown.model import LOAD_OPTIONS, SPEED_OPTIONS
from lown.text.readers import read_flag

# The harness decodes a document's images when it is asked for them, so ask a few batches at a time.
_BATCHES_AT_ONCE = 8
_LOAD_FLAGS = ("compile", "pool_images", "cuda_graphs")


class LownModel(lmms):
    """Takes `lown.load`'s options and `Request`'s, a `preset`, and a `records` file.

    Answers already in `records` are not decoded again, and if all are there the model is never
    loaded: a second run only judges.
    """

    def __init__(
        self,
        pretrained: str = "GSAI-ML/LLaDA-V",
        preset: str | None = None,
        records: str | None = None,
        batch_size: int | str = 1,
        device: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self.device = choose_device(device)
        self._name, self._records = str(pretrained), records
        self._preset = None if str(preset) == "None" else check_choice("preset", preset, PRESETS)
        self._batch_size = check_integer(
            "batch_size", int(batch_size) if str(batch_size).isdigit() else batch_size, 1
        )
        given = {name: str(options.pop(name, None)) for name in LOAD_OPTIONS}
        self._load_options: dict[str, Any] = {
            name: read_flag(text) if name in _LOAD_FLAGS else text
            for name, text in given.items()
            if text != "None"
        }
        self._options = read_options(options)

    @functools.cached_property
    def _model(self) -> lown.Model:
        return lown.load(self._name, self.device, **self._load_options)

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        # Short ranks are padded with copies, which must be answered but are not counted.
        real = {
            _key(request): request
            for request in requests
            if not request.metadata.get("__padding_only__")
        }
        questions = {key: self._question(request) for key, request in real.items()}
        asked = {
            key: fingerprint([question.context, question.options])
            for key, question in questions.items()
        }
        loading = {
            name: value for name, value in self._load_options.items() if name not in SPEED_OPTIONS
        }
        settings = {"model": self._name, "preset": self._preset, **loading, **self._options}
        ranks = Ranks()
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(self._records or Path(scratch) / "records.jsonl")
            journal = Journal(
                path, "lmms-eval", settings, ranks, lambda r: (r["fingerprint"], r["text"])
            )
            with journal.resumed():
                for key in asked.keys() & journal.done.keys():
                    if journal.done[key][0] != asked[key]:
                        raise ValueError(
                            f"{path} answers {key} under another prompt or settings: use another "
                            "file"
                        )
                todo = [key for key in real if key not in journal.done]
                with tqdm(
                    total=len(todo), desc="lown", unit="request", disable=not ranks.is_first
                ) as bar:
                    for start in range(
                        0, len(todo), at_once := self._batch_size * _BATCHES_AT_ONCE
                    ):
                        keys = todo[start : start + at_once]
                        ours = [self._request(real[key], questions[key]) for key in keys]
                        for index, outcome in self._model.generate_stream(ours, self._batch_size):
                            key = keys[index]
                            if isinstance(outcome, Exception):
                                raise ValueError(f"{key}: {outcome}") from outcome
                            *_, doc_id, task, _ = real[key].args
                            about = {
                                "id": key,
                                "task": task,
                                "doc_id": doc_id,
                                "fingerprint": asked[key],
                            }
                            journal.append(
                                {
                                    **about,
                                    **outcome.to_dict(),
                                    "dtype": str(self._model.dtype),
                                    "options": questions[key].options,
                                }
                            )
                            bar.update()
        keys = [_key(request) for request in requests]
        return [
            questions[key].answer(journal.done[key][1] or "") if key in real else "" for key in keys
        ]

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        raise ValueError("lown decodes answers and gives no likelihoods: use a generate_until task")

    def generate_until_multi_round(self, requests: Sequence[Any]) -> list[str]:
        raise ValueError("lown does not run multi-round tasks: use a generate_until task")

    def _question(self, request: Any) -> Question:
        context, gen_kwargs, *_, task, _ = request.args
        preset = find_preset(self._preset, task) if self._preset else None
        if self._preset and not preset:
            raise ValueError(
                f"the preset {self._preset!r} has no settings for {task}: leave it out, and give "
                "gen_length and steps"
            )
        return Question.read(context, gen_kwargs, preset, self._options)

    def _request(self, request: Any, question: Question) -> lown.Request:
        *_, doc_to_visual, doc_id, task, split = request.args
        visuals = doc_to_visual(self.task_dict[task][split][doc_id]) if doc_to_visual else None
        return question.request(visuals or [], self._model.parts.family.think_switch)


def _key(request: Any) -> str:
    *_, doc_id, task, _ = request.args
    return f"{task}/{doc_id}"
