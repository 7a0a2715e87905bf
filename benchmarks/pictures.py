"""A 12-megapixel photograph's way from its file to the tower. `python -m benchmarks.pictures`

The model is tiny, and has LLaDA-V's tiling. Its encoder is left out.
"""

import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
from PIL import Image, ImageFilter

import lown
from benchmarks.measuring import median_seconds, report_figure
from benchmarks.random_models import random_model
from lown.engine.picture_cache import DEFAULT_CAPACITY_BYTES, picture_cache
from lown.engine.planning import make_plan
from lown.engine.scheduler import Scheduler
from lown.text.chat import PLACEHOLDER
from lown.vision.encoder import EncodedVisual, Visual

_ROUNDS = 15


@contextmanager
def photograph() -> Iterator[Path]:
    """Yield a JPEG of 4000x3000 pixels. It is blurred noise, of about a photograph's file size."""
    channels = [Image.effect_noise((2000, 1500), 60) for _ in range(3)]
    image = Image.merge("RGB", channels).filter(ImageFilter.BoxBlur(1)).resize((4000, 3000))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "photograph.jpg")
        image.save(path, quality=92)
        yield path


def cpu_seconds(model: lown.Model, request: lown.Request) -> float:
    started = time.process_time()
    model.generate(**vars(request))
    return time.process_time() - started


def longest_hold(model: lown.Model, request: lown.Request) -> float:
    """Return the longest that admitting a request holds up a step of another one."""
    holds, admit_waiting = [], Scheduler._admit_waiting

    def timed(scheduler: Scheduler) -> None:
        started = time.perf_counter()
        admit_waiting(scheduler)
        holds.append(time.perf_counter() - started)

    picture_cache(model.parts).clear()
    engine = lown.Engine(model)
    engine.add(lown.Request([100], gen_length=1024, policy="baseline", stop=[]))
    engine.step()
    engine.add(request)
    with mock.patch.object(Scheduler, "_admit_waiting", timed):
        while engine.stats.waiting:
            engine.step()
    engine.close()
    return max(holds)


def main() -> None:
    model = random_model("tiny")
    cache = picture_cache(model.parts)
    cache.capacity_bytes = DEFAULT_CAPACITY_BYTES
    hidden_size = model.parts.transformer.config.hidden_size

    def no_tower(visual: Visual, *_: object) -> EncodedVisual:
        return EncodedVisual(torch.zeros(visual.layout.tokens, hidden_size), None, 0)

    with photograph() as path, mock.patch.object(model.parts.vision, "encode", no_tower):
        request = lown.Request([100, PLACEHOLDER], [path], gen_length=1, stop=[])
        (visual,) = make_plan(model.parts, request).visuals
        to_tiles = median_seconds(visual.read_tiles, _ROUNDS)
        report_figure("from its file to its tiles", 1000 * to_tiles, "ms")

        shares = []
        for _ in range(_ROUNDS):
            cache.clear()
            first = cpu_seconds(model, request)
            shares.append(cpu_seconds(model, request) / first)
        report_figure("a second question's CPU time", statistics.median(shares), "of the first's")
        holds = [longest_hold(model, request) for _ in range(_ROUNDS)]
        report_figure("the engine's thread is held", 1000 * statistics.median(holds), "ms")


if __name__ == "__main__":
    main()
