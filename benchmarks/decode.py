"""A whole decode: a plain decoder, our baseline and LOWN. `python -m benchmarks.decode`

Random weights certify nothing, so LOWN replays the forward counts of the authors' example: 13 FULL
and 20 TEXT-ONLY in 32 steps. Every forward and kernel runs; only the choice of route is scripted.
"""

import statistics
from collections.abc import Callable
from dataclasses import replace

import torch

import lown
from benchmarks import plain
from benchmarks.baselines import softmax_in_float64
from benchmarks.measuring import extra_peak_bytes, model_arguments, seconds, store
from benchmarks.random_models import example_request, random_model
from benchmarks.scripted import the_authors_routes
from lown.engine.job import standalone_job
from lown.engine.planning import make_plan
from lown.evaluation.table import markdown_table


def replayed(model: lown.Model, request: lown.Request) -> lown.Result:
    with the_authors_routes():
        return model.generate(**vars(request))


@torch.inference_mode()
def plain_decode(model: lown.Model, request: lown.Request) -> list[int]:
    """What the published decoders do: the head and a float64 softmax on every position."""
    parts, transformer = model.parts, model.parts.transformer
    encoded = standalone_job(parts, make_plan(parts, request)).prompt
    text = transformer.embed(torch.from_numpy(encoded.text_ids).to(model.device))
    first_visual = int(encoded.visual_positions[0])
    prompt = torch.cat([text[:first_visual], encoded.visual_embeddings, text[first_visual:]])
    response = torch.full((parts.gen_length,), model.mask_id, device=model.device)
    for _ in range(parts.gen_length):
        hidden = torch.cat([prompt, transformer.embed(response)])
        logits = plain.logits(transformer, plain.layers(transformer, hidden[None])[0])
        logits[:, parts.banned_ids] = -torch.inf
        tokens, confidence = (column[len(prompt) :] for column in softmax_in_float64(logits))
        best = confidence.masked_fill(response != model.mask_id, -torch.inf).argmax()
        response[best] = tokens[best]
    return response.tolist()


def main() -> None:
    args = model_arguments(__doc__, rounds=3)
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

    flops = model.parts.transformer.config.flop_model
    length = make_plan(model.parts, request).full_length
    print(
        f"{args.shape} on {args.device}, random weights: {flops.layers} layers, head "
        f"{flops.head_flops(length) / flops.paper_flops(length):.1%} of the FLOPs, visual tokens "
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
    store(args.json, "decode", {"seconds": median, "peak_bytes": peaks})


if __name__ == "__main__":
    main()
