"""What is evaluated: requests, with what a right answer would be."""

import numbers
import os
import random
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lown import demo
from lown.demo import questions
from lown.demo.scenes import Scene, make_scene
from lown.engine.media import as_list, is_list, lift_untrusted_media, media_paths
from lown.errors import INPUT_ERRORS, check_choice, check_integer, collect_notices
from lown.files.entries import Selection, read_entries
from lown.request import Request
from lown.vision import video
from lown.vision.sources import hold_pages

# What the demo model is asked about its scenes, and the title of each task's figures.
DEMO_TASKS = {"captions": "captions", "short": "short answers", "lists": "lists in JSON"}
MAX_DEMO_SCENES = 20_000  # each is drawn at once, and takes 64 kB


@dataclass(frozen=True)
class Sample:
    """A request under an id of its own, with any answers that count as right."""

    id: str | int
    request: Request
    answers: tuple[str, ...] = ()  # any one of them is right
    scene: Scene | None = None
    fingerprint: str = ""  # lets a resumed run tell that the sample changed
    origin: str | None = None  # for error messages
    choices: tuple[str, ...] = ()  # the texts of the choices A, B and so on, for `choice`

    def __post_init__(self) -> None:
        object.__setattr__(self, "answers", _as_texts(self.answers))
        if isinstance(self.choices, str):
            raise ValueError("choices must be a list of texts, with one for each letter")

    @property
    def location(self) -> str:
        """How a message names this sample."""
        return self.origin or f"sample {self.id}"


def _as_texts(answers: Any) -> tuple[str, ...]:
    """Return a sample's answers as a tuple. A bare "yes" is one answer, and not three."""
    if not isinstance(answers, tuple):
        is_single = isinstance(answers, (str, numbers.Number))
        answers = [answers] if is_single else () if answers is None else answers
    return tuple(filter(None, map(str, answers)))


def demo_samples(
    count: int = 100, seed: int = 0, *, task: str = "captions", **options: Any
) -> list[Sample]:
    """Return scenes from a stream that the demo model was not trained on.

    The `task` "short" asks for a word or a letter, and "lists" for the shapes as JSON.
    """
    count = check_integer("limit", count, 1, MAX_DEMO_SCENES)
    check_choice("task", task, DEMO_TASKS)
    return [_demo_sample(task, seed, index, options) for index in range(count)]


def _demo_sample(task: str, seed: int, index: int, options: Mapping[str, Any]) -> Sample:
    scene = make_scene("test", seed, index)
    name = f"scene {seed}/{index}"
    if task == "captions":
        request = Request(demo.PROMPT, [scene.draw()], **options)
        return Sample(index, request, scene=scene, fingerprint=name)

    if task == "lists":
        ask = questions.json_list
    else:
        ask = questions.lettered_choice if index % 2 else questions.short_answer
    question = ask(scene, random.Random(f"{task}/{seed}/{index}"))
    request = Request(question.prompt, [scene.draw()], **options)
    return Sample(
        f"{task}-{index}", request, question.answers, fingerprint=name, choices=question.choices
    )


def read_samples(
    path: str | os.PathLike,
    limit: int | None = None,
    *,
    split: str | None = None,
    subset: str | None = None,
    columns: Mapping[str, str] | None = None,
    answer_as: str | None = None,
    **options: Any,
) -> list[Sample]:
    """Return the first `limit` samples of a data file, a data set or a folder. A bad row raises.

    Args:
        split, subset: which part of a data set's folder or hub id to read.
        columns: the column that holds each of our fields, as in {"prompt": "query"}.
        answer_as: whether an answer is a choice's "letter", "text", "index" or "number" from 1.
        options: fields of `Request`, the prompt among them, for the rows that lack their own.
    """
    selection = Selection(limit, split, subset, columns or {}, answer_as)
    samples = []
    for entry in read_entries(path, options, is_scored=True, selection=selection):
        if isinstance(entry.request, ValueError):
            raise ValueError(f"{entry.origin}: {entry.request}")
        samples.append(
            Sample(
                entry.id,
                entry.request,
                entry.answers,
                fingerprint=entry.fingerprint,
                origin=entry.origin,
                choices=entry.choices,
            )
        )
    return samples


def media_problem(sample: Sample) -> str | None:
    """Return why a sample's images or video cannot be decoded, or None if they can."""
    try:
        request = lift_untrusted_media(sample.request)
    except ValueError as error:
        raise ValueError(f"{sample.location}: {error}") from error
    try:
        with collect_notices():  # its own request gives them again
            if isinstance(request.video, (str, os.PathLike)):
                clip = video.probe(request.video)
                video.read_frames(clip, [clip.frames - 1], shrink=lambda frame: frame)
            elif is_list(request.video):
                request = replace(request, images=request.video)
            for image in as_list(request.images):
                for page in hold_pages(image).pages:
                    page.read()
    except INPUT_ERRORS as error:
        return f"{sample.location}: {error}"
    return None


def report_left_out(problems: Sequence[str], num_samples: int) -> None:
    """Warn of the samples whose media cannot be decoded, or raise if that is all of them."""
    if len(problems) == num_samples:
        raise ValueError(f"no sample can be read. The first: {problems[0]}")
    if problems:
        warnings.warn(
            f"{len(problems)} of {num_samples} samples are left out, since their pictures or "
            f"videos cannot be read. The first: {problems[0]}",
            stacklevel=2,
        )


def files_of(samples: Iterable[Sample]) -> list[str | os.PathLike]:
    """Return the image and video files that the samples read."""
    files = []
    for sample in samples:
        try:
            files += media_paths(sample.request)
        except ValueError as error:
            raise ValueError(f"{sample.location}: {error}") from error
    return files
