from types import SimpleNamespace

import numpy as np
import pytest
import torch

import lown
from lown.engine.planning import make_plan
from lown.layers.attention import SpanAttention
from support import cases
from support.first_demo import FIRST_DEMO
from support.helpers import answer, demo_request, forwards_of, predict_view, steps_of


@pytest.mark.parametrize(
    ("family", "name", "policy", "cache"),
    [
        ("llada-v", "three_blocks", "lown", "prefix"),
        ("llada-v", "three_blocks", "baseline", "dual"),
        ("lavida", "no_ban_no_stop", "lown", "dual"),
        ("lavida", "no_ban_no_stop", "baseline", "prefix"),
        ("vidlada", "draft_suffix", "lown", "prefix"),
        ("vidlada", "draft_suffix", "baseline", "dual"),
    ],
)
def test_refreshing_at_every_step_gives_the_uncached_tokens(tiny, family, name, policy, cache):
    case = cases.named(family, name)
    request = cases.request(family, case, policy=policy, cache=cache, refresh_interval=1)
    assert answer(tiny(family), request).tokens == case["expected"][policy]["tokens"]


@pytest.mark.parametrize(("cache", "rows"), [("prefix", [26, 18, 10]), ("dual", [8, 8, 8])])
def test_what_each_forward_runs(demo, cache, rows):
    """Each view is refreshed by its own count, and again at each new block."""
    request = demo_request(
        gen_length=24, block_length=8, stop=[], suffix=[9, 9], cache=cache, refresh_interval=3
    )
    plan, batches = make_plan(demo.parts, request), []
    with demo.parts.transformer.register_forward_pre_hook(lambda _, args: batches.append(args[1])):
        result = answer(demo, request)
    expected, counts = [], {}
    for step in result.trace:
        for length in (plan.text_length, plan.full_length)[: 1 + (step.route == "full")]:
            count = counts[step.block, length] = counts.get((step.block, length), -1) + 1
            expected.append((rows[step.block] if count % 3 else length, length))
    assert [(len(batch.positions), int(batch.key_lengths)) for batch in batches] == expected
    assert max(counts.values()) >= 3


def scores_of(model, request, script):
    """Run each (view, response) in turn, and return the confidences."""
    forwards, scores = forwards_of(model.parts, request), []
    for view, written in script:
        forwards.sequence.state.response[: len(written)] = written
        scores.append(torch.from_numpy(predict_view(forwards, view)[1]))
    return scores


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"cache": "prefix"},
        {"cache": "dual"},
        {"prefix_lm": True},
        {"prefix_lm": True, "cache": "dual"},
    ],
)
def test_the_image_never_reaches_the_text_only_view(demo, options):
    script = [(view, [9] * count) for count in range(3) for view in ("full", "text")]
    logits = []
    transformer = demo.parts.transformer
    with transformer.register_forward_hook(
        lambda _, __, states: logits.append(transformer.logits(states))
    ):
        for image in (0, 1):
            scores_of(demo, demo_request(image, block_length=16, **options), script)
    for (view, _), one, other in zip(script, logits[:6], logits[6:], strict=True):
        assert torch.equal(one, other) == (view == "text")


@pytest.mark.parametrize("cache", ["prefix", "dual"])
@pytest.mark.parametrize("view", ["full", "text"])
def test_a_cached_step_is_exact_until_the_state_changes(demo, cache, view):
    script = [(view, []), (view, []), (view, [9, 10])]
    cached = scores_of(demo, demo_request(block_length=16, cache=cache), script)
    exact = scores_of(demo, demo_request(block_length=16), script)
    torch.testing.assert_close(cached[1], exact[1], atol=1e-4, rtol=1e-3)
    assert not torch.allclose(cached[2], exact[2], atol=1e-4, rtol=1e-3)


def test_grouped_heads_attend_within_their_spans():
    """Two spans of a prefix-LM request, then a cached step whose keys lie elsewhere."""
    torch.manual_seed(0)
    queries, (keys, values) = torch.randn(9, 6, 8), torch.randn(2, 14, 2, 8)
    spans = {"query_offsets": [0, 2, 5, 9], "key_starts": [0, 0, 7], "key_lengths": [2, 5, 7]}
    batch = SimpleNamespace(logit_offsets=np.array([0, 0, 1, 3]))
    vars(batch).update({name: np.array(span) for name, span in spans.items()})

    def dense(q, k, v):
        k, v = k.repeat_interleave(3, 1), v.repeat_interleave(3, 1)
        weights = (torch.einsum("qhd,khd->hqk", q, k) / 8**0.5).softmax(-1)
        return torch.einsum("hqk,khd->qhd", weights, v)

    expected = torch.cat(
        [
            dense(queries[:2], keys[:2], values[:2]),
            dense(queries[2:5], keys[:5], values[:5]),
            dense(queries[5:], keys[7:], values[7:]),
        ]
    )
    attention, logit_rows = SpanAttention(batch), [3, 5, 8]
    torch.testing.assert_close(attention(queries, keys, values, False), expected)
    narrowed = attention(queries[logit_rows], keys, values, True)
    torch.testing.assert_close(narrowed, expected[logit_rows])


def test_whole_decodes_on_interpreted_triton(demo):
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("with a GPU, tests/gpu runs this for real")
    sampled = {"parallel": "factor:1", "temperature": 0.3, "seed": 1}
    requests = [
        demo_request(2, gen_length=8, stop=[]),
        demo_request(1, gen_length=8, stop=[], cache="dual", block_length=4, **sampled),
    ]
    results = lown.load(FIRST_DEMO, backend="triton").generate_batch(requests)
    expected = demo.generate_batch(requests)
    assert [*map(steps_of, results)] == [*map(steps_of, expected)]
    for request, result in zip(requests, results, strict=True):
        assert {step.route for step in result.trace} == {"full", "text"}
        assert any(step.cached for step in result.trace) == bool(request.cache)


def test_a_cache_without_the_extension_says_how_to_build_it(demo, without_extension):
    with pytest.raises(ValueError, match="cache cannot be used: no compiler"):
        answer(demo, demo_request(cache="prefix"))
