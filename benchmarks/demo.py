"""What the demo model gets right beyond `lown evaluate`'s tables: other shapes and lengths."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import lown
from lown.evaluation import Sample, demo_samples
from lown.evaluation.scoring import score

SIZES = {"4:3": (400, 300), "3:4": (300, 400), "16:9": (480, 270)}
LENGTHS = {
    "a response of 96 tokens": {"gen_length": 96},
    "a response that grows from 16": {"gen_length": 16, "max_tokens": 192},
}


def mean_score(model: lown.Model, metric: str, samples: Sequence[Sample]) -> float:
    results = model.generate_batch([sample.request for sample in samples])
    pairs = zip(samples, results, strict=True)
    return fmean(score(metric, sample, result.text) for sample, result in pairs)


def stretched(sample: Sample, size: tuple[int, int]) -> Sample:
    (picture,) = sample.request.images
    return replace(sample, request=replace(sample.request, images=[picture.resize(size)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="demo")
    parser.add_argument("--limit", type=int, default=300)
    args = parser.parse_args()
    model = lown.load(args.model, "cpu")

    for name, size in SIZES.items():
        samples = [stretched(sample, size) for sample in demo_samples(args.limit)]
        print(f"facts, stretched to {name}: {mean_score(model, 'facts', samples):.3f}")
    for name, options in LENGTHS.items():
        samples = demo_samples(args.limit, **options)
        print(f"facts, in {name}: {mean_score(model, 'facts', samples):.3f}")
    short = demo_samples(args.limit, task="short")
    for name, samples in {"open questions": short[::2], "lettered choices": short[1::2]}.items():
        print(f"{name}: {mean_score(model, 'choice', samples):.3f}")


if __name__ == "__main__":
    main()
