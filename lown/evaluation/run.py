"""Decoding the samples under one setting after another, into a journal."""

import os
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from lown.decoding.result import Result
from lown.engine.media import lift_media
from lown.engine.picture_cache import picture_cache
from lown.engine.planning import Plan, make_plan
from lown.engine.scheduler import Budget
from lown.errors import INPUT_ERRORS, check_integer
from lown.evaluation.conditions import Conditions, peak_memory_bytes, timing_conditions
from lown.evaluation.samples import Sample
from lown.evaluation.scoring import Metric
from lown.evaluation.variants import REFERENCE, Variant
from lown.files.answering import run_settings
from lown.files.contents import media_digest, refuse_other_media
from lown.files.entries import fingerprint
from lown.files.journal import Journal
from lown.files.ranks import Ranks
from lown.files.records import Record
from lown.model import Model
from lown.progress import Progress
from lown.request import OPTIONS, Request, changed_options

NO_IMAGES = (
    "NO SAMPLE HAS AN IMAGE OR A VIDEO. Without one, every policy decodes as the baseline does, "
    "so these figures say nothing about LOWN. Name the data's column of pictures with "
    "--column image=NAME."
)


@dataclass(frozen=True)
class Answer:
    """What a comparison keeps of one record. Older records lack the fields that have defaults."""

    text: str | None
    tokens: list[int]
    full_positions: list[int]  # written by steps that looked at the image
    cost: dict[str, Any]
    fingerprint: str
    media: str | None = None  # a digest of the sample's images or video
    conditions: Conditions | None = None  # under which it was timed
    peak_memory_bytes: int | None = None  # of its process, up to then

    @classmethod
    def from_record(cls, record: Record) -> "Answer":
        full_steps = [step for step in record["trace"] if step["route"] == "full"]
        return cls(
            text=record["text"],
            tokens=record["tokens"],
            full_positions=[position for step in full_steps for position in step["positions"]],
            cost=record["cost"],
            fingerprint=record["fingerprint"],
            media=record.get("media"),
            conditions=record.get("conditions"),
            peak_memory_bytes=record.get("peak_memory_bytes"),
        )


class Run:
    """A model and its samples. Inside `resumed`, it decodes whatever its records still lack."""

    def __init__(
        self,
        model: Model,
        samples: Sequence[Sample],
        metric: Metric,
        seed: int,
        budget: Budget,
        progress: bool,
    ) -> None:
        if not samples or len({str(sample.id) for sample in samples}) < len(samples):
            raise ValueError(
                "there must be at least one sample, and each must have an id of its own"
            )
        if not metric.compares_tokens and model.parts.tokenizer is None:
            raise ValueError(
                f"{model.name} has no tokenizer, so its answers cannot be scored as text"
            )
        self.model = model
        self.samples = list(samples)
        self.metric = metric
        self.seed = check_integer("seed", seed, 0)
        self.settings = run_settings(model, {"seed": seed})
        self.conditions = timing_conditions(model, budget)
        self._budget = budget
        self._progress = progress
        self._ranks = Ranks()
        self._is_warm = False
        self._keeps_records = False
        if not self.check(REFERENCE) and self._ranks.is_first:
            warnings.warn(NO_IMAGES, stacklevel=3)

    def check(self, variant: Variant) -> bool:
        """Refuse a bad sample or option now, not hours in. Returns whether any has an image."""
        has_images = False
        for sample, request in zip(self.samples, self._requests(variant), strict=True):
            has_images |= bool(self._plan(sample, variant, request).visuals)
        return has_images

    @contextmanager
    def resumed(self, output: str | os.PathLike | None) -> Iterator[None]:
        """Records go to `output`, or else to a temporary file."""
        self._keeps_records = output is not None
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(output or Path(scratch) / "records.jsonl")
            self._journal = Journal(
                path, "evaluation", self.settings, self._ranks, Answer.from_record
            )
            with self._journal.resumed(lambda done: self._refuse_changed_samples(done, path)):
                yield

    def answers(self, variant: Variant, indices: Sequence[int]) -> list[Answer]:
        """For the samples at `indices`. Settings that come to the same request share a record."""
        requests = self._requests(variant)
        keys = {
            index: f"{self.samples[index].id}/{fingerprint(options_of(requests[index]))}"
            for index in indices
        }
        todo = [index for index in indices if keys[index] not in self._journal.done]
        mine = todo[self._ranks.rank :: self._ranks.size]
        for index, result in self._decode(variant, requests, mine):
            record = self._record(self.samples[index], variant, requests[index], result)
            self._journal.append({"id": keys[index], **record})
        if todo:
            self._journal.merge()
        return [self._journal.done[keys[index]] for index in indices]

    def _requests(self, variant: Variant) -> list[Request]:
        """Each sample gets a seed of its own, the same under every setting and on any process."""
        seeds = np.random.default_rng(self.seed).integers(2**31, size=len(self.samples)).tolist()
        requests = []
        for sample, seed in zip(self.samples, seeds, strict=True):
            request = variant.applied_to(sample.request, self.model.parts.gen_length)
            requests.append(replace(request, seed=seed) if request.seed is None else request)
        return requests

    def _plan(self, sample: Sample, variant: Variant, request: Request) -> Plan:
        try:
            plan = make_plan(self.model.parts, request)
            self._budget.refuse_if_too_large(self.model.parts, plan)
        except INPUT_ERRORS as error:
            raise _located(sample, variant, error) from error
        return plan

    def _decode(
        self, variant: Variant, requests: Sequence[Request], indices: Sequence[int]
    ) -> Iterator[tuple[int, Result]]:
        if not indices:
            return
        budget = asdict(self._budget)
        if not self._is_warm:  # the first decode pays for compiling, and must not be timed
            list(self.model.generate_stream([requests[indices[0]]], **budget))
            self._is_warm = True
        # No setting may be timed on pictures that an earlier one encoded.
        picture_cache(self.model.parts).clear()
        # `check` has seen them all. From an iterator, only a few pictures are copied at a time.
        stream = self.model.generate_stream((requests[index] for index in indices), **budget)
        is_shown = self._progress and self._ranks.is_first
        progress = Progress(len(indices), variant.label, "sample", leave=False, enabled=is_shown)
        with closing(stream), progress:
            for place, outcome in progress.track(stream):
                index = indices[place]
                if isinstance(outcome, Exception):
                    raise _located(self.samples[index], variant, outcome) from outcome
                yield index, outcome

    def _record(self, sample: Sample, variant: Variant, request: Request, result: Result) -> Record:
        return {
            "sample": sample.id,
            "policy": variant.label,
            "metric": self.metric.name,
            "score": self.metric.score_for_record(sample, result.text or ""),
            **result.to_dict(),
            "options": options_of(request),
            "fingerprint": _sample_fingerprint(sample),
            "media": media_digest(request) if self._keeps_records else None,
            "conditions": self.conditions,
            "peak_memory_bytes": peak_memory_bytes(self.model.device),
        }

    def _refuse_changed_samples(self, done: Mapping[str, Answer], path: Path) -> None:
        # Each sample has a record for every setting, and they nearly always agree.
        stored: dict[str, set[tuple[str, str | None]]] = defaultdict(set)
        for key, answer in done.items():
            stored[key.rpartition("/")[0]].add((answer.fingerprint, answer.media))
        for sample in self.samples:
            for stored_fingerprint, stored_media in stored[str(sample.id)]:
                if stored_fingerprint != _sample_fingerprint(sample):
                    raise ValueError(
                        f"{path} was written with other data or settings (sample {sample.id} "
                        "differs): use another output file"
                    )
                what = f"{path}: the answer to sample {sample.id}"
                refuse_other_media(stored_media, sample.request, what)


def options_of(request: Request) -> dict[str, Any]:
    """The request's options that are not at their defaults."""
    return changed_options({name: getattr(request, name) for name in OPTIONS})


def _sample_fingerprint(sample: Sample) -> str:
    request = sample.request
    lifted = lift_media(request)
    # A picture inside a message has no stable text. The record's digest of its media covers it.
    holds_media = lifted.images is not request.images or lifted.video is not request.video
    prompt = lifted.prompt if holds_media else request.prompt
    return fingerprint([sample.fingerprint, prompt, options_of(request)])


def _located(sample: Sample, variant: Variant, error: Exception) -> ValueError:
    return ValueError(f"{sample.location}, under {variant.label!r}: {error}")
