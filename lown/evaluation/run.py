"""Decoding the samples under one setting after another, into a file of records."""

import functools
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from lown.decoding.result import Result
from lown.engine.budget import Budget
from lown.engine.media import lift_media
from lown.engine.picture_cache import picture_cache
from lown.engine.planning import make_plan
from lown.errors import INPUT_ERRORS, check_integer
from lown.evaluation.conditions import Conditions, peak_memory_bytes, timing_conditions
from lown.evaluation.samples import Sample, media_problem, report_left_out
from lown.evaluation.scoring import Metric
from lown.evaluation.variants import REFERENCE, Variant
from lown.files.entry import fingerprint
from lown.files.ranks import Ranks
from lown.files.records import Record
from lown.files.resuming import Query, ResumableRun
from lown.files.settings import deciding_options, model_settings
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
    """What a comparison keeps of one record."""

    text: str | None
    tokens: list[int]
    full_positions: list[int]  # written by steps that looked at the image
    cost: dict[str, Any]
    fingerprint: str
    media: str | None = None  # a digest of the sample's images or video
    conditions: Conditions | None = None  # under which it was timed
    peak_memory_bytes: int | None = None  # its process's peak up to then
    sample_seed: int | None = None  # None if its setting names a seed of its own
    finish_reason: str | None = None

    @classmethod
    def from_record(cls, record: Record) -> "Answer":
        full_steps = [step for step in record["trace"] if step["route"] == "full"]
        names_a_seed = re.search(r",\s*seed\s*=", record["policy"])
        return cls(
            text=record["text"],
            tokens=record["tokens"],
            full_positions=[position for step in full_steps for position in step["positions"]],
            cost=record["cost"],
            fingerprint=record["fingerprint"],
            media=record["media"],
            conditions=record["conditions"],
            peak_memory_bytes=record["peak_memory_bytes"],
            sample_seed=None if names_a_seed else record["options"].get("seed"),
            finish_reason=record["finish_reason"],
        )


class Run:
    """A model and its samples. Inside `resumed`, it decodes whatever its records still lack.

    A sample whose pictures or video cannot be read is left out under every setting.
    """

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
        if not metric.compares_tokens and model.tokenizer is None:
            raise ValueError(
                f"{model.name} has no tokenizer, so its answers cannot be scored as text: give "
                "one with tokenizer= (--tokenizer)"
            )
        self.model = model
        self.samples = list(samples)
        self.metric = metric
        self.seed = check_integer("seed", seed, 0)
        self.settings = model_settings(model) | {"seed": self.seed}
        self.conditions = timing_conditions(model, budget)
        self.readable = list(range(len(samples)))  # the indices of those that are not left out
        self.left_out: dict[str | int, str] = {}  # why, by the sample's id
        # Each sample has a seed of its own, the same under every setting and on any process.
        self._seeds = np.random.default_rng(self.seed).integers(2**31, size=len(samples)).tolist()
        self._budget = budget
        self._progress = progress
        self._ranks = Ranks()
        self._is_warm = False

    @contextmanager
    def resumed(self, output: str | os.PathLike | None) -> Iterator[None]:
        """Open the records at `output`, or else in a temporary file, and check the samples."""
        index_of = {str(sample.id): index for index, sample in enumerate(self.samples)}
        query_of = functools.cache(lambda index: _query(self.samples[index]))

        def query_for(key: str) -> Query | None:
            index = index_of.get(_sample_id_in(key))
            return None if index is None else query_of(index)

        self._run = ResumableRun(
            output, "evaluation", self.settings, Answer.from_record, self._ranks
        )
        with self._run.resumed(query_for):
            answered = self._take_stored_seeds(index_of)
            self._leave_out_unreadable([index for index in self.readable if index not in answered])
            if not self.check(REFERENCE) and self._ranks.is_first:
                warnings.warn(NO_IMAGES, stacklevel=4)
            yield

    def check(self, variant: Variant) -> bool:
        """Refuse a bad sample or option now, not hours in. Return whether any has an image."""
        has_images = False
        for index in self.readable:
            try:
                plan = make_plan(self.model.parts, self._request(index, variant))
                self._budget.refuse_if_too_large(self.model.parts, plan)
            except INPUT_ERRORS as error:
                raise _located(self.samples[index], variant, error) from error
            has_images |= bool(plan.visuals)
        return has_images

    def answers(self, variant: Variant, indices: Sequence[int]) -> list[Answer]:
        """Return the answers to the samples at `indices`. Equal requests share one record."""
        requests = {index: self._request(index, variant) for index in indices}
        keys = {
            index: f"{self.samples[index].id}/{fingerprint(_key_options(request, variant))}"
            for index, request in requests.items()
        }
        needs_answer = functools.partial(self._run.needs_answer, load_model=lambda: self.model)
        if todo := [index for index in indices if needs_answer(keys[index], requests[index])]:
            mine = self._run.own_share(todo)
            self._decode(variant, [(self.samples[i], keys[i], requests[i]) for i in mine])
            self._run.merge()
        return [self._run.done[keys[index]].answer for index in indices]

    def _take_stored_seeds(self, index_of: Mapping[str, int]) -> set[int]:
        """Give each answered sample its earlier seed, wherever it is now. Return their indices."""
        seeds: dict[int, int] = {}
        for key, stored in self._run.done.items():
            index = index_of.get(_sample_id_in(key))
            if index is not None and stored.answer.sample_seed is not None:
                seeds.setdefault(index, stored.answer.sample_seed)
        for index, seed in seeds.items():
            self._seeds[index] = seed
        return set(seeds)

    def _leave_out_unreadable(self, indices: Sequence[int]) -> None:
        def own_problems() -> dict[int, str | None]:
            return {
                index: media_problem(self.samples[index]) for index in self._run.own_share(indices)
            }

        found = (pair for share in self._ranks.run_on_all(own_problems) for pair in share.items())
        problems = dict(sorted((index, problem) for index, problem in found if problem))
        self.readable = [index for index in self.readable if index not in problems]
        self.left_out = {self.samples[index].id: problem for index, problem in problems.items()}
        if self._ranks.is_first or not self.readable:
            report_left_out(list(problems.values()), len(self.samples))

    def _request(self, index: int, variant: Variant) -> Request:
        request = variant.applied_to(self.samples[index].request, self.model.parts.gen_length)
        return replace(request, seed=self._seeds[index]) if request.seed is None else request

    def _decode(self, variant: Variant, work: Sequence[tuple[Sample, str, Request]]) -> None:
        """Write a record for each sample, with its key and its request. A failure raises."""
        if not work:
            return
        samples, _, requests = zip(*work, strict=True)
        budget = asdict(self._budget)
        if not self._is_warm:  # the first decode pays for compiling, and must not be timed
            list(self.model.generate_stream(requests[:1], **budget))
            self._is_warm = True
        # No setting may be timed on pictures that an earlier one encoded.
        picture_cache(self.model.parts).clear()

        def describe(place: int, result: Result) -> Record:
            return {
                "metric": self.metric.name,
                "score": self.metric.score_for_record(samples[place], result.text or ""),
                "options": options_of(requests[place]) | _key_options(requests[place], variant),
                "conditions": self.conditions,
                "peak_memory_bytes": peak_memory_bytes(self.model.device),
            }

        queries = [
            _query(sample, key, request, {"sample": sample.id, "policy": variant.label})
            for sample, key, request in work
        ]
        is_shown = self._progress and self._ranks.is_first
        progress = Progress(len(work), variant.label, "sample", leave=False, enabled=is_shown)
        outcomes = self._run.answer(queries, lambda: self.model, budget, progress, describe)
        with closing(outcomes):
            for place, outcome in outcomes:
                if isinstance(outcome, Exception):
                    raise _located(samples[place], variant, outcome) from outcome


def options_of(request: Request) -> dict[str, Any]:
    """Return the request's options that are not at their defaults."""
    return changed_options({name: getattr(request, name) for name in OPTIONS})


def _key_options(request: Request, variant: Variant) -> dict[str, Any]:
    """Return the options that tell one of a sample's records from the others."""
    options = deciding_options(options_of(request))
    if request.policy != "lown":
        del options["accept"]
    if "max_tokens" in variant.options:  # two settings may differ in it alone
        options["max_tokens"] = request.max_tokens
    return options


def _query(
    sample: Sample,
    key: str | None = None,
    request: Request | None = None,
    labels: Mapping[str, Any] | None = None,
) -> Query:
    """Return a sample's query under one setting or, with no more arguments, as it was given."""
    asked = request or sample.request
    hashed = _what_it_asks(sample)
    return Query(
        id=key or sample.id,
        name=sample.location,
        fingerprint=fingerprint(hashed),
        make_request=lambda: asked,
        labels=labels or {},
        hashed=hashed,
    )


def _sample_id_in(key: str) -> str:
    """Return the sample's id from a record's, which ends with a hash of the options."""
    return key.rpartition("/")[0]


def _what_it_asks(sample: Sample) -> list[Any]:
    request = sample.request
    lifted = lift_media(request)
    # A picture inside a message has no stable text. The record's digest of its media covers it.
    holds_media = lifted.images is not request.images or lifted.video is not request.video
    prompt = lifted.prompt if holds_media else request.prompt
    return [sample.fingerprint, prompt, deciding_options(options_of(request))]


def _located(sample: Sample, variant: Variant, error: Exception) -> ValueError:
    return ValueError(f"{sample.location}, under {variant.label!r}: {error}")
