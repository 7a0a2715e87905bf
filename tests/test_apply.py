"""`lown.apply`, on a stand-in that has the interface of LLaDA-V's own class."""

from types import SimpleNamespace

import pytest
import torch

import lown
from lown.engine.planning import make_plan
from support import cases
from support.helpers import encoded

TOKENIZER = SimpleNamespace(encode=lambda text, add_special_tokens: [int(i) for i in text.split()])


class StandIn:
    """Its `images` are visual tokens already."""

    generate_with_embeds = None
    limit = 16384

    def __init__(self, transformer):
        self.transformer, self.layers = transformer, [torch.nn.Identity()]
        self.embed_tokens, self.lm_head = transformer.embed, transformer.logits

    def get_model(self):
        return self

    def __call__(self, inputs_embeds, position_ids, use_cache):
        length = inputs_embeds.shape[1]
        return (
            self.transformer.run_sequences(
                inputs_embeds[0], [length], position_ids[0], torch.arange(length)
            )[None],
        )

    def prepare_inputs_labels_for_multimodal(
        self, ids, _, __, ___, labels, images, modalities, image_sizes
    ):
        visuals, rows, spliced = iter(images), [], []
        for index, label in zip(ids[0], labels[0].tolist(), strict=True):
            rows.append(next(visuals) if index < 0 else self.embed_tokens(index[None]))
            spliced += [-100 if index < 0 else label] * len(rows[-1])
        return (
            None,
            None,
            None,
            None,
            torch.cat(rows)[None, : self.limit],
            torch.tensor([spliced[: self.limit]]),
        )


def call(tiny, name):
    parts, case = tiny("llada-v").parts, cases.named("llada-v", name)
    given = case["generation"]
    visuals = make_plan(parts, cases.request("llada-v", case)).visuals
    arguments = {
        "inputs": torch.tensor([case["input_ids"]]),
        "images": [encoded(parts, visual) for visual in visuals] or None,
        "tokenizer": TOKENIZER,
        "stopping_criteria": [" ".join(map(str, stop)) for stop in given["stop_sequences"]],
        "generation_suffix": " ".join(map(str, given["suffix_ids"])),
        **{key: given[key] for key in ("gen_length", "block_length", "steps")},
    }
    return StandIn(parts.transformer), arguments, case["expected"]


@pytest.mark.parametrize(
    "name", ["two_images_pad", "stop_two_tokens_in_blocks", "suffix", "no_image"]
)
@pytest.mark.parametrize("policy", ["lown", "baseline"])
def test_gives_the_conformance_tokens(tiny, name, policy):
    model, arguments, expected = call(tiny, name)
    harmless = {
        "cfg": 0,
        "remasking": "low_confidence",
        "use_cache": False,
        "gen_steps": arguments["steps"],
    }
    assert lown.apply(model, policy=policy, accept="all").generate(
        **arguments, **harmless
    ).tolist() == [expected[policy]["tokens"]]


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"cfg_scale": 1.0}, "cannot honour cfg_scale"),
        ({"remasking": "random"}, "cannot honour remasking"),
        ({"position_ids": torch.arange(3)}, "cannot honour position_ids"),
        ({"attention_mask": torch.tensor([[0, 1]])}, "attention_mask"),
        ({"inputs": torch.zeros(2, 4, dtype=torch.long)}, r"\[1, length\]"),
        ({"images": None}, "1 placeholders for 0 images"),
        ({"tokenizer": None}, "need the tokenizer"),
        ({"stpes": 3}, "did you mean 'steps'"),
    ],
)
def test_refuses_what_it_cannot_honour(tiny, extra, message):
    model, arguments, _ = call(tiny, "suffix")
    with pytest.raises(ValueError, match=message):
        lown.apply(model).generate(**arguments | extra)


def test_refuses_a_cut_prompt_a_cache_hook_and_another_class(tiny):
    model, arguments, _ = call(tiny, "suffix")
    model.limit = 100
    with pytest.raises(ValueError, match="would be cut"):
        lown.apply(model).generate(**arguments)
    model.layers[0].forward = print
    with pytest.raises(ValueError, match="cache hook"):
        model.generate(**arguments)
    with pytest.raises(ValueError, match=r"lown\.decode"):
        lown.apply(torch.nn.Identity())


def test_accept_reaches_the_loop(tiny):
    model, arguments, _ = call(tiny, "two_images_pad")
    default, careful, papers = (
        lown.apply(model, accept=accept).generate(**arguments).tolist()
        for accept in (None, "factor:1", "all")
    )
    assert default == careful != papers
    model, arguments, _ = call(tiny, "suffix")
    with pytest.warns(UserWarning, match="accept has no effect"):
        lown.apply(model, policy="baseline", accept="factor:1").generate(**arguments)
    with pytest.raises(ValueError, match="accept"):
        lown.apply(model, accept="factor")
