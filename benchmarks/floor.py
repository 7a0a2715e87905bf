"""The floor: the time of a forward's matmuls and attention alone, at the GPU's own rates."""

from collections.abc import Callable

import torch

import lown
from benchmarks.measuring import seconds
from lown.engine.planning import Plan


def measure_rates() -> dict[str, float]:
    """FLOPs and bytes a second, each held for about a second, as a forward holds them."""
    matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    source, target = torch.empty(2, 2**30, dtype=torch.uint8, device="cuda")

    def rate(work: Callable[[], object], amount: int) -> float:
        work()
        calls = int(1 / seconds(work)) + 1
        return calls * amount / seconds(lambda: [work() is None for _ in range(calls)])

    return {
        "flops": rate(lambda: matrix @ matrix.T, 2 * 8192**3),
        "bytes": rate(lambda: target.copy_(source), 2 * source.nbytes),
    }


def rows_and_keys(plan: Plan, kind: str) -> tuple[int, int]:
    if kind == "TEXT-ONLY":
        return plan.text_length, plan.text_length
    return plan.full_length if kind == "FULL" else plan.settings.gen_length, plan.full_length


def floor(model: lown.Model, plan: Plan, rates: dict[str, float], kind: str, batch: int) -> float:
    """The layers, the attention and the head each take their arithmetic's time or their bytes'."""
    flops = model.parts.transformer.config.flop_model
    rows, keys = rows_and_keys(plan, kind)
    size = model.dtype.itemsize
    layer_weights = flops.layer_flops(1, 0) // 2
    cached_values = 2 * flops.num_layers * keys * flops.kv_size
    work = [
        (flops.layer_flops(batch * rows, 0), layer_weights * size),
        (flops.layer_flops(0, batch * rows * keys), batch * cached_values * size),
        (
            flops.head_flops(batch * plan.settings.gen_length),
            flops.hidden_size * flops.vocab_size * size,
        ),
    ]
    return sum(max(count / rates["flops"], moved / rates["bytes"]) for count, moved in work)
