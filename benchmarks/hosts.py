"""Each host's step, from logits to the next canvas, with and without `lown.apply`.

`python -m benchmarks.hosts` needs a transformers with DiffusionGemma, and diffusers for LLaDA2.
No model runs. Times are medians, taken in turns: on a GPU by the clock, and on a CPU as the
processor time of one thread.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import Tensor

import lown
from benchmarks.measuring import seconds
from benchmarks.results import store
from lown.evaluation.table import markdown_table
from lown.integrations.diffusion_gemma import denoising_step

Step = Callable[[], object]
GEMMA_SHAPE = (256, 262144)
LLADA2_SHAPE = (32, 157184)


def random_logits(length: int, vocab: int, device: str, flat: bool) -> Tensor:
    """Return [1, length, vocab] logits, whose rows range from unsure to certain unless `flat`."""
    torch.manual_seed(0)
    logits = 2 * torch.randn(length, vocab, device=device)
    if not flat:
        best = torch.randint(vocab, (length, 1), device=device)
        logits.scatter_(1, best, torch.linspace(8, 28, length, device=device)[:, None])
    return logits[None]


def gemma_steps(logits: Tensor) -> tuple[Step, Step]:
    """Return the host's step and ours, halfway through a bfloat16 model's default schedule."""
    from transformers.models.diffusion_gemma import generation_diffusion_gemma as host

    _, length, vocab = logits.shape
    embeddings = SimpleNamespace(weight=torch.empty(0, dtype=torch.bfloat16))
    model = SimpleNamespace(
        config=SimpleNamespace(text_config=SimpleNamespace(vocab_size=vocab)),
        model=SimpleNamespace(decoder=SimpleNamespace(embed_tokens=embeddings)),
    )
    canvas = torch.randint(vocab, (1, length), device=logits.device)
    schedule = host.LinearTemperatureScheduleLogitsProcessor(0.4, 0.8, 48)
    sampler = host.EntropyBoundSampler(host.EntropyBoundSamplerConfig(0.1), length, vocab, 48)
    output = SimpleNamespace(logits=logits)
    arguments = {
        "decoder_forward": lambda **_: output,
        "current_canvas": canvas,
        "argmax_canvas": canvas,
        "finished_denoising": torch.zeros(1, dtype=torch.bool, device=logits.device),
        "cur_step": 24,
        "sampler": sampler,
        "logits_processor": host.LogitsProcessorList([schedule]),
        "diffusion_stopping_criteria": host.StableAndConfidentStoppingCriteria(1, 0.005),
    }
    for_the_forward = ("decoder_position_ids", "self_conditioning_logits", "mask_mapping", "cache")
    arguments |= dict.fromkeys(for_the_forward, None) | {"input_ids": canvas}
    own_step = host.DiffusionGemmaGenerationMixin._denoising_step
    return partial(own_step, model, **arguments), partial(denoising_step, model, None, **arguments)


def llada2_steps(logits: Tensor, **sampling: float) -> tuple[Step, Step]:
    """Return the host's step and ours, on a half-written block with the pipeline's defaults."""
    from diffusers import BlockRefinementScheduler

    _, length, _ = logits.shape
    block = torch.arange(length, device=logits.device)[None] % 2  # 0 is the mask
    options = {"mask_token_id": 0, "threshold": 0.7, "editing_threshold": 0.5}
    options["prompt_mask"] = torch.zeros(length, dtype=torch.bool, device=logits.device)

    def step_of(scheduler: BlockRefinementScheduler) -> Step:
        scheduler.set_timesteps(32, logits.device)
        return partial(scheduler.step, logits, 0, block, **options, **sampling)

    return step_of(BlockRefinementScheduler()), step_of(lown.apply(BlockRefinementScheduler()))


CASES = {
    "DiffusionGemma": (GEMMA_SHAPE, gemma_steps),
    "LLaDA2, greedy": (LLADA2_SHAPE, llada2_steps),
    "LLaDA2, top_k=50": (LLADA2_SHAPE, partial(llada2_steps, temperature=0.7, top_k=50)),
    "LLaDA2, top_p=0.9": (LLADA2_SHAPE, partial(llada2_steps, temperature=0.7, top_p=0.9)),
}


def processor_seconds(step: Step) -> float:
    started = time.process_time()
    step()
    return time.process_time() - started


def median_milliseconds(steps: dict[str, Step], device: str, rounds: int) -> dict[str, float]:
    clock = processor_seconds if device == "cpu" else seconds
    for step in steps.values():
        step()  # whatever compiles does so here
        step()  # and again, now that DiffusionGemma's stopping rule has a history
    turns = [{name: clock(step) for name, step in steps.items()} for _ in range(rounds)]
    return {name: 1e3 * statistics.median(turn[name] for turn in turns) for name in steps}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="the cases with this in their names")
    parser.add_argument("--flat", action="store_true", help="no row has a likely token")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--json", type=Path, help="add the results to this file")
    args = parser.parse_args()
    torch.set_num_threads(1)

    results = {}
    for name, (shape, make_steps) in CASES.items():
        if args.only not in name:
            continue
        logits = random_logits(*shape, args.device, args.flat)
        try:
            host, ours = make_steps(logits)
        except ImportError as error:
            print(f"{name}: left out ({error})")
            continue
        steps = {"lown": ours, "host": host, "a plain read of the logits": logits.sum}
        if not args.no_compile:
            torch.compiler.reset()
            steps["compiled host"] = partial(torch.compile(host.func), *host.args, **host.keywords)
        results[name] = times = median_milliseconds(steps, args.device, args.rounds)
        rows = [[who, f"{ms:.3f}", f"{ms / times['lown']:.1f}"] for who, ms in times.items()]
        print(markdown_table([[name, "ms", "times lown's"], *rows]), end="\n\n", flush=True)
        store(args.json, "hosts_milliseconds", results)


if __name__ == "__main__":
    main()
