"""Decoding the samples under one setting after another, into a journal."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from lown.engine.planning import make_plan
from lown.errors import INPUT_ERRORS
from lown.evaluation import scoring
from lown.evaluation.samples import Sample
from lown.evaluation.variants import Variant
from lown.files.entries import fingerprint
from lown.files.journal import Journal
from lown.files.ranks import Ranks
from lown.files.records import Record
from lown.model import Model
from lown.request import OPTIONS, Request, changed_options


@dataclass(frozen=True)
class Answer:
    text: str | None
    tokens: list[int]
    full_positions: list[int]  # written by steps that looked at the image
    cost: dict[str, Any]
    fingerprint: str

    @classmethod
    def from_record(cls, record: Record) -> "Answer":
        full = [p for step in record["trace"] if step["route"] == "full" for p in step["positions"]]
        return cls(record["text"], record["tokens"], full, record["cost"], record["fingerprint"])


@dataclass
class Run:
    model: Model
    samples: Sequence[Sample]
    metric: str
    seed: int
    budget: Mapping[str, Any]
    journal: Journal
    ranks: Ranks
    progress: bool
    warm: bool = False

    def requests(self, variant: Variant) -> list[Request]:
        """Each sample gets a seed of its own, the same under every setting and on any process."""
        seeds = np.random.default_rng(self.seed).integers(2**31, size=len(self.samples)).tolist()
        requests = (
            variant.applied_to(sample.request, self.model.parts.gen_length)
            for sample in self.samples
        )
        return [
            replace(r, seed=seed) if r.seed is None else r
            for r, seed in zip(requests, seeds, strict=True)
        ]

    def check(self, variant: Variant) -> None:
        """Refuse a bad sample or option now, not hours in."""
        for sample, request in zip(self.samples, self.requests(variant), strict=True):
            try:
                make_plan(self.model.parts, request)
            except INPUT_ERRORS as error:
                raise _located(sample, variant, error) from error

    def refuse_changed_samples(self, done: Mapping[str, Answer], path: Path) -> None:
        now = {str(sample.id): _sample_fingerprint(sample) for sample in self.samples}
        for key, answer in done.items():
            sample_id = key.rpartition("/")[0]
            if now.get(sample_id, answer.fingerprint) != answer.fingerprint:
                raise ValueError(
                    f"{path} was written with other data or settings (sample {sample_id} differs): "
                    "use another output file"
                )

    def answers(self, variant: Variant) -> list[Answer]:
        """Settings that come to the same request share one record."""
        requests, journal = self.requests(variant), self.journal
        keys = [
            f"{s.id}/{fingerprint(_options(r))}"
            for s, r in zip(self.samples, requests, strict=True)
        ]
        todo = [index for index, key in enumerate(keys) if key not in journal.done]
        mine = todo[self.ranks.rank :: self.ranks.size]
        if mine and not self.warm:  # the first decode pays for compiling, and must not be timed
            list(self.model.generate_stream([requests[mine[0]]], **self.budget))
            self.warm = True
        # `check` has seen them all. From an iterator, only a few pictures are copied at a time.
        stream = self.model.generate_stream((requests[index] for index in mine), **self.budget)
        quiet = not (self.progress and self.ranks.is_first and mine)
        for place, outcome in tqdm(
            stream, variant.label, len(mine), leave=False, unit="sample", disable=quiet
        ):
            index = mine[place]
            sample = self.samples[index]
            if isinstance(outcome, Exception):
                raise _located(sample, variant, outcome) from outcome
            journal.append(
                {
                    "id": keys[index],
                    "sample": sample.id,
                    "policy": variant.label,
                    "metric": self.metric,
                    "score": None
                    if self.metric == "agreement"
                    else scoring.score(self.metric, sample, outcome.text or ""),
                    **outcome.to_dict(),
                    "options": _options(requests[index]),
                    "fingerprint": _sample_fingerprint(sample),
                }
            )
        if todo:
            journal.merge()
        return [journal.done[key] for key in keys]


def _options(request: Request) -> dict[str, Any]:
    return changed_options({name: getattr(request, name) for name in OPTIONS})


def _sample_fingerprint(sample: Sample) -> str:
    return fingerprint([sample.fingerprint, sample.request.prompt, _options(sample.request)])


def _located(sample: Sample, variant: Variant, error: Exception) -> ValueError:
    return ValueError(f"{sample.origin or f'sample {sample.id}'}, under {variant.label!r}: {error}")
