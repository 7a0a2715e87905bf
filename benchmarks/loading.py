"""Load a checkpoint with a family's real widths and ask about a photograph.

`python -m benchmarks.loading [PHOTO] [--family NAME]` writes 3 to 5 GB of random weights (2
language layers and the whole vision side, in shards) to a temporary folder, and loads them at each
precision, each time in a new process.
"""

import argparse
import multiprocessing
import tempfile
from pathlib import Path

import lown
from benchmarks.measuring import extra_peak_bytes
from benchmarks.real_widths import WRITERS

PRECISIONS = [("float32", None), ("bfloat16", None), ("bfloat16", "int8"), ("bfloat16", "int4")]


def load_and_answer(
    folder: Path, device: str, dtype: str, quantize: str | None, photo: Path | None, options: dict
) -> None:
    lown.load("demo", device, quantize=quantize)  # so that imports do not count as loading
    loaded = []
    peak = extra_peak_bytes(
        lambda: loaded.append(lown.load(folder, device, dtype, quantize=quantize, **options)),
        device,
    )
    (model,) = loaded
    weights = [*model.parts.transformer.parameters(), *model.parts.vision.parameters()]
    size = sum(weight.nbytes for weight in weights)
    print(
        f"{quantize or dtype}: {size / 1e9:.2f} GB of weights; loading peaked at "
        f"{peak / size:.2f} times that",
        flush=True,
    )
    if photo:
        result = model.generate("Describe the image.", [photo], gen_length=4, steps=2)
        print(f"answered {result.text!r} (the weights are random): {result.cost}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", type=Path, nargs="?")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--family", choices=WRITERS, default="llada-v")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        options = WRITERS[args.family](Path(name))
        for dtype, quantize in PRECISIONS:
            photo = args.photo if (dtype, quantize) == ("bfloat16", None) else None
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                pool.apply(
                    load_and_answer, (Path(name), args.device, dtype, quantize, photo, options)
                )


if __name__ == "__main__":
    main()
