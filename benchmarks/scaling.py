"""How time and memory grow with the job, and what batching gains. `python -m benchmarks.scaling`

Each size runs in a new process, so that its peak memory is its own.
"""

import json
import multiprocessing
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from PIL import Image

import lown
from benchmarks.measuring import extra_peak_bytes, resident_bytes, seconds
from benchmarks.random_models import example_request, random_model
from lown.engine.picture_cache import picture_cache
from lown.evaluation import demo_samples
from lown.evaluation.table import markdown_table
from lown.files.answering import answer_file
from lown.files.entries import read_entries
from lown.files.ranks import Ranks
from lown.vision.images import read_image
from lown.vision.sampling import FrameSampling
from lown.vision.sources import hold_video_file
from lown.vision.tiling import Tiling
from support.clips import write_clip
from support.first_demo import FIRST_DEMO

Work = Callable[[], object]


def load_demo() -> lown.Model:
    """Every picture is encoded, though these jobs repeat theirs."""
    model = lown.load(FIRST_DEMO, "cpu")
    picture_cache(model.parts).capacity_bytes = 0
    return model


def requests(folder: Path, count: int) -> Work:
    with (folder / "in.jsonl").open("w") as file:
        for index, sample in enumerate(demo_samples(100) * (count // 100)):
            sample.scene.draw().save(folder / f"{index}.png")
            print(json.dumps({"prompt": sample.request.prompt, "image": f"{index}.png"}), file=file)
    model = load_demo()
    return lambda: answer_file(
        model, folder / "in.jsonl", folder / "out.jsonl", {"cache": "prefix"}, {}, Ranks()
    )


def clip_frames(folder: Path, count: int) -> Work:
    path = write_clip(folder / "clip.mp4", count, rate=25, size=(640, 360))
    tiling = Tiling(384, 27, (), None, False)
    return lambda: hold_video_file(path, FrameSampling(32)).read(tiling.squash)


def decoded_frames(_: Path, count: int) -> Work:
    model, request = random_model("proportioned"), example_request("proportioned")
    return lambda: model.generate(request.prompt, video=request.images * count, steps=2, stop=[])


def megapixels(folder: Path, count: int) -> Work:
    Image.radial_gradient("L").resize((4000, 250 * count)).convert("RGB").save(folder / "a.jpg")
    tiling = random_model("tiny").parts.vision.tiling
    return lambda: tiling.anyres_tiles(read_image(folder / "a.jpg"))


def prompt_words(_: Path, count: int) -> Work:
    model = load_demo()
    return lambda: model.generate("red " * count, steps=4, stop=[])


def file_rows(folder: Path, count: int) -> Work:
    (folder / "a.csv").write_text("prompt,image,answer\n" + "What is it?,a.png,7\n" * count)
    return lambda: list(read_entries(folder / "a.csv", {}))


JOBS = {
    requests: (100, 1000),
    clip_frames: (300, 3000),
    decoded_frames: (8, 16, 32),
    megapixels: (12, 120),
    prompt_words: (1500, 15000),
    file_rows: (10_000, 100_000),
}


def measure(job: Callable[[Path, int], Work], size: int) -> tuple[float, int, int]:
    with tempfile.TemporaryDirectory() as folder:
        work, took = job(Path(folder), size), []
        extra = extra_peak_bytes(lambda: took.append(seconds(work)))
    return took[0], extra, resident_bytes("VmHWM")


def batching() -> None:
    model = load_demo()
    for options in ({}, {"cache": "prefix"}):
        asked = [sample.request for sample in demo_samples(96, **options)]
        rounds = [
            [seconds(partial(model.generate_batch, asked, size)) for size in (1, 16)]
            for _ in range(12)
        ]
        ratios = sorted(alone / batched for alone, batched in rounds[1:])  # the first warms up
        print(
            f"demo model, LOWN {options}: batch 16 gives {median(ratios):.2f} times the answers a "
            f"second of batch 1 (from {ratios[0]:.2f} to {ratios[-1]:.2f} over {len(ratios)} "
            "paired rounds)"
        )


def main() -> None:
    batching()
    cells = [["job", "size", "seconds", "MiB over the start", "process peak, MiB"]]
    for job, sizes in JOBS.items():
        for size in sizes:
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                took, extra, peak = pool.apply(measure, (job, size))
            cells.append(
                [
                    job.__name__.replace("_", " "),
                    f"{size:,}",
                    f"{took:.2f}",
                    f"{extra / 2**20:.0f}",
                    f"{peak / 2**20:.0f}",
                ]
            )
    print(markdown_table(cells))


if __name__ == "__main__":
    main()
