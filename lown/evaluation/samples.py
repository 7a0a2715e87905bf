"""What is evaluated: requests, with what a right answer would be."""

import itertools
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from lown import demo
from lown.demo.scenes import Scene, make_scene
from lown.engine.media import media_paths
from lown.errors import check_integer
from lown.files.entries import read_entries
from lown.request import Request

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

    @property
    def location(self) -> str:
        """How a message names this sample."""
        return self.origin or f"sample {self.id}"


def demo_samples(count: int = 100, seed: int = 0, **options: Any) -> list[Sample]:
    """Scenes from a stream that the demo model was not trained on."""
    scenes = [
        make_scene("test", seed, i)
        for i in range(check_integer("limit", count, 1, MAX_DEMO_SCENES))
    ]
    return [
        Sample(
            index,
            Request(demo.PROMPT, [scene.draw()], **options),
            scene=scene,
            fingerprint=f"scene {seed}/{index}",
        )
        for index, scene in enumerate(scenes)
    ]


def read_samples(path: str | os.PathLike, limit: int | None = None, **options: Any) -> list[Sample]:
    """The first `limit` rows of a JSON Lines or CSV file. A bad row raises."""
    samples = []
    stop = None if limit is None else check_integer("limit", limit, 1)
    for entry in itertools.islice(read_entries(path, options, is_data_set=True), stop):
        origin = f"{path}, line {entry.line}"
        if isinstance(entry.request, ValueError):
            raise ValueError(f"{origin}: {entry.request}")
        samples.append(
            Sample(entry.id, entry.request, entry.answers, None, entry.fingerprint, origin)
        )
    return samples


def files_of(samples: Iterable[Sample]) -> list[str | os.PathLike]:
    """The image and video files that the samples read."""
    files = []
    for sample in samples:
        try:
            files += media_paths(sample.request)
        except ValueError as error:
            raise ValueError(f"{sample.location}: {error}") from error
    return files
