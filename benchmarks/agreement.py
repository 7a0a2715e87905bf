"""Whether the fast paths give the right values at full size. `python -m benchmarks.agreement`

Our 16-bit logits are compared with those of the plain layers on the same weights. Rounding alone
sets the two apart, so each is also compared with the plain layers in float32, and ours may be at
most twice as far from those.
"""

from dataclasses import replace
from unittest import mock

import torch

import lown
from benchmarks import plain
from benchmarks.decode import replayed
from benchmarks.measuring import model_parser, report_figure
from benchmarks.random_models import example_request, random_model, variant
from benchmarks.results import store
from lown.engine import graphs


@torch.inference_mode()
def logit_errors(model: lown.Model, request: lown.Request) -> dict[str, float]:
    """Return distances between the response's logits, as shares of their norm in float32."""
    transformer = model.parts.transformer
    response = torch.arange(300, 332, device=model.device)
    ours = model.prepare(request.prompt, request.images)(response, True).float()
    hidden = torch.cat([plain.embedded_prompt(model, request), transformer.embed(response)])[None]
    theirs, exact = (
        plain.logits(transformer, plain.layers(transformer, rows)[0, -len(response) :])
        for rows in (hidden, hidden.float())
    )
    pairs = {
        "ours from plain": ours - theirs,
        "ours from float32": ours - exact,
        "plain from float32": theirs - exact,
    }
    return {name: float(difference.norm() / exact.norm()) for name, difference in pairs.items()}


def equal_tokens(model: lown.Model, request: lown.Request) -> dict[str, float]:
    """Return the share of a decode's tokens that are the same without graphs."""
    with_graphs = variant(model)
    tokens = torch.tensor(replayed(with_graphs, request).tokens)
    if not with_graphs.graphs.captures:
        raise SystemExit(f"no graph was captured: {with_graphs.fast_paths}")
    with mock.patch.object(graphs, "_USES_BEFORE_CAPTURE", 10**9):
        padded = replayed(variant(model), request).tokens
    # Without its padding a matmul may round differently, and random weights are full of near ties.
    unpadded = replayed(variant(model, ("cuda_graphs",)), request).tokens
    others = {"same padding": padded, "no padding": unpadded}
    return {
        name: float((tokens == torch.tensor(its)).float().mean()) for name, its in others.items()
    }


def main() -> int:
    args = model_parser(__doc__, rounds=1).parse_args()
    with_image = example_request(args.shape)
    text_alone = lown.Request(list(range(100, 161)), stop=[])
    results, is_right = {}, True

    def record(name: str, figures: dict[str, float]) -> dict[str, float]:
        results[name] = figures
        for measure, value in figures.items():
            report_figure(f"{name}, {measure}", value, "")
        store(args.json, "agreement", results)
        return figures

    for dtype in (torch.float16, torch.bfloat16):
        model = random_model(args.shape, args.device, dtype)
        for name, request in (("long", with_image), ("short", text_alone)):
            errors = record(f"{name} logits in {dtype}", logit_errors(model, request))
            is_right &= errors["ours from float32"] <= 2 * errors["plain from float32"]
        if dtype == torch.float16:
            for cache in (None, "prefix"):
                request = replace(text_alone, gen_length=12, policy="baseline", cache=cache)
                shares = record(f"equal tokens, cache={cache}", equal_tokens(model, request))
                is_right &= shares["same padding"] == 1
        del model
    return int(not is_right)


if __name__ == "__main__":
    raise SystemExit(main())
