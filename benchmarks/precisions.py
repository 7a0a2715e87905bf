"""What each precision does to the logits of trained weights. `python -m benchmarks.precisions`

It downloads and joins the models of `benchmarks.trained`, and first holds lown's float32 logits to
transformers'. There are two cases, since attention without a causal mask destroys the language
model's attention sink, and with it the largest activations:

- photographs: a question about each picture, with every token attending to every other;
- sink: one token that attends only to itself, and then English text.
"""

import argparse
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import torch
import transformers
from PIL import Image
from torch import Tensor

import lown
from benchmarks import trained
from benchmarks.results import store
from lown.evaluation.table import markdown_table
from lown.layers.precisions import QUANTIZED_LAYERS, device_problem
from lown.text.chat import PLACEHOLDER

_LARGEST_DIFFERENCE = 1e-3  # from transformers, as a share of the largest logit
_TEXTS = (
    "The old harbour lies at the mouth of a slow brown river. Fishing boats leave it before dawn, "
    "and come back at noon with whatever the tide has brought. Their crews sell the catch from "
    "wooden tables on the quay, where the cooks of the town argue about prices and the gulls wait "
    "for a careless moment. In winter the fog can last for a week, and then nobody sails at all. "
    "The men mend their nets in a long shed, and tell the same stories that their fathers told.",
    "To make a simple loaf, mix five hundred grams of flour with ten grams of salt, a spoon of dry "
    "yeast and enough warm water to form a soft dough. Knead it for ten minutes, cover the bowl, "
    "and leave it until it has doubled in size. Shape it gently, let it rise once more, and bake "
    "it in a very hot oven for about forty minutes. The bread is done when the crust is dark and "
    "the bottom sounds hollow. Wait for it to cool before you cut the first slice.",
    "A computer stores a number in a fixed count of bits, so most values must be rounded. The "
    "error of one step is tiny, but a long calculation can add up millions of them. Engineers "
    "therefore test a program on problems whose answers are already known, and compare the two. "
    "If the difference grows with the size of the input, they look for a subtraction of nearly "
    "equal terms, which is the most common way to lose accuracy without any warning.",
    "The picture shows a tall building with curved roofs on a wooded hill above a lake. Its walls "
    "are painted red, and its tiles are green and gold. Several small boats drift on the water "
    "below, and a pale city stretches along the far shore. The sky is hazy, so the light is soft "
    "and there are few shadows. It was probably taken on a summer morning, from a path that "
    "climbs through the trees on the other side of the garden.",
)


@dataclass(frozen=True)
class Case:
    """One forward. Its logits are those of the response's positions."""

    prompt: list[int]
    response: list[int]
    images: list[Image.Image] = field(default_factory=list)
    prefix_lm: bool = False


def make_cases(model: lown.Model, photographs: list[Image.Image]) -> dict[str, list[Case]]:
    encode = model.tokenizer.encode
    question = [*encode("Look at this."), PLACEHOLDER, *encode("\nDescribe the image.\n")]
    responses = [encode(text) for text in _TEXTS]
    return {
        "photographs": [
            Case(question, response, [photographs[index % len(photographs)]])
            for index, response in enumerate(responses)
        ],
        "sink": [Case(encode("\n"), response, prefix_lm=True) for response in responses],
    }


def our_logits(model: lown.Model, cases: list[Case]) -> Tensor:
    logits = []
    for case in cases:
        forward = model.prepare(case.prompt, case.images, prefix_lm=case.prefix_lm)
        logits.append(forward(case.response, True).cpu().float())
    return torch.cat(logits)


def their_logits(joined: torch.nn.Module, case: Case) -> Tensor:
    """Return transformers' logits, from its own preprocessing and a mask that is not causal."""
    ids, pictures = [*case.prompt, *case.response], {}
    if case.images:
        processor = transformers.LlavaOnevisionImageProcessorPil(
            size={"height": trained.TILE_SIZE, "width": trained.TILE_SIZE},
            image_grid_pinpoints=trained.PINPOINTS,
            image_mean=[0.5] * 3,
            image_std=[0.5] * 3,
        )
        pictures = processor(case.images, return_tensors="pt")
        (features,) = joined.model.get_image_features(**pictures).pooler_output
        place = ids.index(PLACEHOLDER)
        ids[place : place + 1] = [trained.IMAGE_ID] * len(features)
    mask = torch.zeros(1, 1, len(ids), len(ids))
    if case.prefix_lm:
        mask[..., : len(case.prompt), len(case.prompt) :] = -torch.inf
    logits = joined(torch.tensor([ids]), attention_mask=mask, **pictures).logits
    return logits[0, -len(case.response) :]


def compare(logits: Tensor, dense: Tensor) -> dict[str, float]:
    """Return the mean KL divergence from the dense logits, in nats, and the top-1 agreement."""
    ours, theirs = logits.double().log_softmax(1), dense.double().log_softmax(1)
    return {
        "KL": (theirs.exp() * (theirs - ours)).sum(1).mean().item(),
        "top-1": (ours.argmax(1) == theirs.argmax(1)).double().mean().item(),
    }


def load_at(folder: Path, device: str, precision: str) -> lown.Model:
    """Load at a dtype, or with a quantisation and everything else in float32."""
    if precision not in QUANTIZED_LAYERS:
        return lown.load(folder, device, precision)
    # A CPU computes float8 matmuls rightly, and lown refuses them there only for their speed.
    problem = (lambda *_: None) if device == "cpu" else device_problem
    with mock.patch("lown.layers.precisions.device_problem", problem):
        return lown.load(folder, device, "float32", quantize=precision)


def sample_photographs() -> list[Image.Image]:
    from sklearn.datasets import load_sample_images

    return [Image.fromarray(pixels) for pixels in load_sample_images().images]


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", nargs="*", help="up to four (default: scikit-learn's two)")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--json", type=Path, help="add the results to this file")
    args = parser.parse_args()
    if len(args.photos) > len(_TEXTS):
        parser.error(f"give at most {len(_TEXTS)} photographs")
    photographs = [Image.open(path).convert("RGB") for path in args.photos] or sample_photographs()

    transformers.logging.set_verbosity_error()  # which would list SigLIP's unused text tower
    results: dict[str, dict[str, float]] = {}
    with tempfile.TemporaryDirectory() as name:
        folder, joined = Path(name), trained.joined_model()
        trained.write_checkpoint(joined, folder)
        model = lown.load(folder, args.device, "float32")
        cases = make_cases(model, photographs)
        dense = {kind: our_logits(model, its_cases) for kind, its_cases in cases.items()}
        for kind, its_cases in cases.items():
            theirs = torch.cat([their_logits(joined, case) for case in its_cases])
            difference, largest = (dense[kind] - theirs).abs().max(), theirs.abs().max()
            print(
                f"{kind}, {len(theirs)} positions: float32 logits of up to {largest:.0f} are "
                f"within {difference:.1e} of transformers'"
            )
            if not difference <= _LARGEST_DIFFERENCE * largest:
                raise SystemExit("lown does not match transformers")

        # Most processors have no float16 matmul, and would take an hour.
        dtypes = ["bfloat16"] if args.device == "cpu" else ["bfloat16", "float16"]
        for precision in (*QUANTIZED_LAYERS, *dtypes):
            try:
                model = load_at(folder, args.device, precision)
            except ValueError as error:
                print(f"{precision} is left out: {error}")
                continue
            results[precision] = {
                f"{kind}, {measure}": value
                for kind, its_cases in cases.items()
                for measure, value in compare(our_logits(model, its_cases), dense[kind]).items()
            }
            store(args.json, "precisions", results)
    rows = [[name, *(f"{value:.4f}" for value in row.values())] for name, row in results.items()]
    print(markdown_table([["precision", *results["bfloat16"]], *rows]))


if __name__ == "__main__":
    main()
