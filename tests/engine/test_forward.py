from contextlib import ExitStack

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import lown
from lown.engine.planning import make_plan
from support import cases
from support.first_demo import FIRST_DEMO
from support.helpers import answer, demo_request, steps_of


class Launches(TorchDispatchMode):
    """Records the ops that compute, and the shapes that they return."""

    def __init__(self):
        super().__init__()
        self.names, self.shapes = [], set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if not op.is_view and "view" not in op.name():
            self.names.append(op.name())
            self.shapes |= {
                t.shape for t in torch.utils._pytree.tree_leaves(result) if torch.is_tensor(t)
            }
        return result


class FusedNorm(TorchFunctionMode):
    """Counts rms_norm as one op: torch fuses it on CUDA, but spells it out on the CPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        return (
            args[0].clone()
            if function.__name__ == "rms_norm"
            else function(*args, **(kwargs or {}))
        )


@pytest.mark.parametrize("batch", [1, 8])
@pytest.mark.parametrize(("cache", "most"), [(None, 14), ("prefix", 16)])
def test_ops_a_layer_in_plain_pytorch(demo, cache, most, batch):
    transformer, launches = demo.parts.transformer, Launches()
    modes = ExitStack()

    def start(*_):
        launches.names.clear()
        modes.enter_context(FusedNorm())
        modes.enter_context(launches)

    with (
        transformer.register_forward_pre_hook(start),
        transformer.register_forward_hook(lambda *_: modes.close()),
    ):
        demo.generate_batch([demo_request(steps=2, cache=cache, policy="baseline")] * batch)
    # Each further request adds an attention call, and their outputs are joined.
    a_layer = most + (batch if batch > 1 else 0)
    # Once a forward: the rotary rows, the last layer's queries and states, and the final norm.
    assert len(launches.names) == a_layer * transformer.config.num_layers + 4, launches.names


@pytest.mark.parametrize("prune", [None, "redvtp:0.5"])
def test_no_dense_map_and_no_logits_for_every_position(tiny, prune):
    request = cases.request("llada-v", cases.named("llada-v", "downscaled"), prune=prune)
    with Launches() as launches:
        result = answer(tiny("llada-v"), request)
    # The long sides are the sequence, pruned or not, and the vocabulary. No tensor has two.
    assert (
        max(
            sum(side >= result.cost.kept_visual_tokens for side in shape)
            for shape in launches.shapes
        )
        == 1
    )


@pytest.mark.slow
def test_one_compiled_block_serves_every_layer_and_length(demo):
    requests = [
        demo_request(0),
        demo_request(1, cache="dual", block_length=16),
        lown.Request("What?", gen_length=7),
    ]
    torch.compiler.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()
    model = lown.load(FIRST_DEMO, device="cpu", compile=True)
    results = [answer(model, requests[0]), *model.generate_batch(requests)]
    assert [*map(steps_of, results)] == [
        steps_of(answer(demo, r)) for r in (requests[0], *requests)
    ]
    assert counters["stats"]["unique_graphs"] == 2  # the halves before and after attention
    assert not counters["graph_break"]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"policy": "baseline"},
        {"cache": "dual", "block_length": 16},
        {"prefix_lm": True},
        {"prune": "zoo:0.3"},
        {"prune": "redvtp:0.5"},
    ],
    ids=str,
)
def test_executed_flops_match_torchs_counter(demo, options):
    def attention_flops(query, key, *_, **__):
        return 4 * query.numel() * key[-2]

    def count(function):
        formulas = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: attention_flops}
        with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
            return function(), counter.get_total_flops()

    result, total = count(lambda: answer(demo, demo_request(**options)))
    _, tower = count(lambda: demo.parts.vision.tower(torch.zeros(1, 3, 128, 128)))
    assert result.cost.executed_flops == pytest.approx(total - tower, rel=0.001)


@pytest.mark.parametrize("prune", [None, "zoo:0.25"])
def test_relative_flops_are_the_papers_formula(demo, prune):
    request = demo_request(steps=24, prune=prune)
    cost, plan = answer(demo, request).cost, make_plan(demo.parts, request)
    vocab = demo.parts.transformer.config.vocab_size

    def flops(n):
        return 4 * (8 * n * 64**2 + 4 * n**2 * 64 + 6 * n * 64 * 128) + 2 * n * 64 * vocab

    full = flops(plan.full_length)
    pi, rho = (
        flops(plan.text_length + (64 if prune else 256)) / full,
        flops(plan.text_length) / full,
    )
    expected = (pi * cost.full_forwards + rho * cost.text_forwards + cost.scoring_flops / full) / 24
    assert cost.relative_flops == pytest.approx(expected)
    assert (cost.scoring_flops > 0) == bool(prune)
