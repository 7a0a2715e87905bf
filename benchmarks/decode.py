"""A whole decode: a plain decoder, our baseline and LOWN. `python -m benchmarks.decode`

Random weights certify nothing, so LOWN replays the forward counts of the authors' example: 13 FULL
and 20 TEXT-ONLY in 32 steps. Every forward and kernel runs; only the choice of route is scripted.
"""

import argparse
import statistics
from collections.abc import Callable
from dataclasses import replace
from unittest import mock

import numpy as np
import torch

import lown
from benchmarks.baselines import softmax_in_float64
from benchmarks.measuring import extra_peak_bytes, seconds
from benchmarks.random_models import SHAPES, example_request, random_model
from lown.decoding.state import State
from lown.engine.planning import make_plan
from lown.engine.prompt import embed_prompt
from lown.evaluation.table import markdown_table
from lown.layers.attention import Segment

# Tokens that each step certifies; at 0 it runs FULL and writes one.
CERTIFIED = (0, 0, 3, 0, 0, 3, 0, 0, 3, 0, 0, 3, 0, 0, 3, 0, 0, 2, 0, 2)


def replayed(model: lown.Model, request: lown.Request) -> lown.Result:
    advance = State.advance

    def scripted(state: State, tokens: np.ndarray, scores: np.ndarray, unmask: np.ndarray) -> None:
        if state.view == "text":
            unmask = np.arange(len(unmask)) < CERTIFIED[len(state.trace)]
        advance(state, tokens, scores, unmask)

    with mock.patch.object(State, "advance", scripted):
        return model.generate(**vars(request))


@torch.inference_mode()
def plain_decode(model: lown.Model, request: lown.Request) -> list[int]:
    """What the published decoders do: the head and a float64 softmax on every position."""
    parts, transformer = model.parts, model.parts.transformer
    prompt = embed_prompt(parts, make_plan(parts, request))[0].embeddings
    response = torch.full((parts.gen_length,), model.mask_id, device=model.device)
    everything = torch.arange(len(prompt) + len(response), device=model.device)
    for _ in range(parts.gen_length):
        hidden = torch.cat([prompt, transformer.embed(response)])
        logits = transformer.logits(
            transformer(hidden, everything, [Segment(len(hidden))], everything)
        ).float()
        logits[:, [model.mask_id, *parts.ids_of(parts.family.banned)]] = -torch.inf
        tokens, confidence = (column[len(prompt) :] for column in softmax_in_float64(logits))
        best = confidence.masked_fill(response != model.mask_id, -torch.inf).argmax()
        response[best] = tokens[best]
    return response.tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=list(SHAPES), default="proportioned")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    model, request = random_model(args.shape, args.device), example_request(args.shape)
    decoders: dict[str, Callable[[], object]] = {
        "plain PyTorch": lambda: plain_decode(model, request),
        "baseline": lambda: model.generate(**vars(replace(request, policy="baseline"))),
        "LOWN, replayed": lambda: replayed(model, request),
    }
    cost = replayed(model, request).cost  # also the warm-up
    times: dict[str, list[float]] = {name: [] for name in decoders}
    peaks = {}
    for _ in range(args.rounds):
        for name, decoder in decoders.items():
            peaks[name] = extra_peak_bytes(
                lambda n=name, d=decoder: times[n].append(seconds(d)), args.device
            )
    median = {name: statistics.median(each) for name, each in times.items()}

    widths, length = (
        model.parts.transformer.config.widths,
        make_plan(model.parts, request).full_length,
    )
    print(
        f"{args.shape} on {args.device}, random weights: {widths.layers} layers, head "
        f"{widths.head_flops(length) / widths.paper_flops(length):.1%} of the FLOPs, visual tokens "
        f"{cost.visual_tokens / length:.1%} of {length}\n"
    )
    rows = [
        [name, f"{time:.2f}", f"{time / median['baseline']:.3f}", f"{peaks[name] / 2**20:.0f}"]
        for name, time in median.items()
    ]
    print(
        markdown_table(
            [["decoder", "seconds", "of our baseline", "peak MiB over the weights"], *rows]
        )
    )
    print(
        f"\nLOWN replayed {cost.full_forwards} FULL + {cost.text_forwards} TEXT-ONLY forwards: "
        f"{cost.relative_flops:.3f} relative FLOPs. Its share of the time is "
        f"{median['LOWN, replayed'] / median['baseline'] / cost.relative_flops:.2f} times that."
    )


if __name__ == "__main__":
    main()
