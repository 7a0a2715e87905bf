import os
import random
import shutil
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import lown
import lown_kernels
from lown.engine.planning import check_options, make_plan
from lown.models import llada
from lown.request import FIELDS, OPTIONS, read_option
from lown.text.chat import PLACEHOLDER, make_turns
from support.byte_tokenizer import load_byte_tokenizer
from support.helpers import answer, demo_request, python, scene, steps_of

IMAGE = {"type": "image"}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return load_byte_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.mark.parametrize(
    "typed", ["<image>", llada.MASK, llada.END_OF_TURN, "\ue0000\ue001", "{{ 1 }}"]
)
def test_typed_text_stays_text(tokenizer, typed):
    def controls(question):
        ids = tokenizer.encode_chat(make_turns(question, 1, llada.CHAT))
        return ids, [i for i in ids if i < 0 or i in tokenizer.control_ids.values()]

    ids, found = controls(f"What is {typed} here?")
    assert found == controls("What is this?")[1]
    assert f"What is {typed} here?" in tokenizer.decode([i for i in ids if i >= 0])


def test_a_word_level_tokenizer_keeps_typed_controls_out_too(demo):
    ids = make_plan(demo.parts, lown.Request(f"a {llada.MASK} <image>")).prompt_ids.tolist()
    assert demo.mask_id not in ids and PLACEHOLDER not in ids


def test_images_placed_by_hand():
    content = ["Is ", IMAGE, {"type": "text", "text": " like "}, IMAGE, "? "]
    system, user = make_turns(
        [{"role": "system", "content": "Be brief."}, {"role": "user", "content": content}],
        2,
        llada.CHAT,
    )
    assert (system.parts, user.parts) == (["Be brief."], ["Is ", None, " like ", None, "?"])
    opening = [{"role": "user", "content": [IMAGE, "Why?"]}]
    assert make_turns(opening, 1, llada.CHAT) == make_turns("Why?", 1, llada.CHAT)


@pytest.mark.parametrize(
    ("content", "spelled"),
    [
        ([IMAGE, "Hi"], "#Hi"),
        ([IMAGE, IMAGE, "Hi"], "##Hi"),
        ([IMAGE, "\nHi"], "#Hi"),  # two newlines are one token
        ([IMAGE, "A ", IMAGE, " B"], "#A # B"),
        (["A", IMAGE, "\nB"], "A#\nB"),
        (["A", IMAGE], "A#"),
        ([IMAGE], "#"),
    ],
)
def test_only_opening_placeholders_lose_the_next_token(tokenizer, content, spelled):
    turns = make_turns([{"role": "user", "content": content}], spelled.count("#"), llada.CHAT)
    ids = tokenizer.encode_chat(turns[1:])
    first, *others = map(tokenizer.encode, f"\n\n{spelled}".split("#"))
    expected = first + [token for piece in others for token in (PLACEHOLDER, *piece)]
    start = ids.index(tokenizer.token_id(llada.END_HEADER)) + 1
    assert ids[start : ids.index(tokenizer.token_id(llada.END_OF_TURN))] == expected


def test_a_tokenizer_with_no_newline_token_keeps_the_first_word(demo):
    ids = make_plan(demo.parts, demo_request()).prompt_ids.tolist()
    assert ids[ids.index(PLACEHOLDER) + 1] == demo.tokenizer.token_id("describe")


def test_the_models_tokenizer(demo, tiny):
    ids = demo.tokenizer.encode("A red square.")
    assert len(ids) == 4 and demo.tokenizer.decode([*ids, demo.mask_id]) == "a red square."
    assert demo.tokenizer.decode(torch.tensor(ids)) == "a red square."
    with pytest.raises(ValueError, match="each id in ids must be at least 0"):
        demo.tokenizer.decode([PLACEHOLDER])
    assert tiny("llada-v").tokenizer is None


def test_pieces_keep_split_characters_whole(tokenizer):
    assert tokenizer.pieces(tokenizer.encode("a猫b")) == ["a", "", "", "猫", "b"]


@pytest.mark.parametrize(
    "option",
    [
        {"image_mode": "anyres"},
        {"gen_length": 8},
        {"max_tokens": 8},
        {"steps": 4},
        {"block_length": 8},
        {"temperature": 2.0},
        {"stop": ["corner"]},
        {"stop": []},
        {"suffix": "red"},
        {"draft": [9]},
        {"prefix_lm": True},
        {"policy": "routing"},
        {"cache": "prefix"},
        {"parallel": "threshold:0.5"},
        {"prune": "zoo:0.5"},
        {"accept": "all"},
        {"confidence": "entropy"},
        {"top_k": 1},
        {"schedule": [40, 8]},
    ],
    ids=str,
)
def test_each_option_acts(demo, option):
    assert outcome(demo, **option) != outcome(demo)


@pytest.mark.parametrize(
    ("base", "option"),
    [
        ({"steps": 8}, {"schedule": "shift:0.33"}),
        ({"cache": "dual"}, {"refresh_interval": 2}),
        ({"temperature": 2.0}, {"seed": 1}),
        ({"temperature": 2.0}, {"top_p": 0.5}),
    ],
    ids=str,
)
def test_each_dependent_option_acts(demo, base, option):
    assert outcome(demo, **base, **option) != outcome(demo, **base)


@pytest.mark.parametrize("given", [{}, {"cache": "dual"}, {"parallel": "threshold:0.5"}], ids=str)
def test_fast_adds_the_cache_and_the_parallel_rule_unless_they_are_given(demo, given):
    spelled_out = {"cache": "prefix", "parallel": "factor:1", "block_length": 8} | given
    fast = outcome(demo, fast=True, block_length=8, **given)
    assert fast == outcome(demo, **spelled_out) != outcome(demo, block_length=8, **given)


def test_a_refusal_names_fast_if_that_brought_the_option():
    with pytest.raises(ValueError, match="which fast turns on"):
        check_options(lown.Request("", fast=True, confidence="entropy"))


def test_requests_with_different_samplers_share_a_batch(demo):
    samplers = [
        {},
        {"confidence": "margin", "top_k": 3},
        {"confidence": "entropy", "temperature": 1.5, "top_p": 0.8},
        {"temperature": 1.5, "top_p": 0.9, "top_k": 9, "accept": "threshold:0.9"},
        {"temperature": 1.5, "accept": "factor:1", "schedule": "dream", "steps": 9},
    ]
    requests = [demo_request(seed=3, **sampler) for sampler in samplers]
    for request, batched in zip(requests, demo.generate_batch(requests), strict=True):
        alone = answer(demo, request)
        assert steps_of(batched) == steps_of(alone)
        assert batched.trace[0].confidences == pytest.approx(alone.trace[0].confidences, rel=1e-3)


def outcome(model, **options):
    result = answer(model, demo_request(**{"seed": 0, **options}))
    return result.tokens, result.cost.executed_flops, [step.positions for step in result.trace]


def test_lengths_are_checked_without_a_model_even_with_a_draft():
    with pytest.raises(ValueError, match="must divide"):
        check_options(lown.Request("", gen_length=8, block_length=3, draft=[1]))
    check_options(lown.Request("", gen_length=8, schedule=[4, 3], draft=[1]))


def test_an_idle_refresh_interval_is_pointed_out(demo):
    with pytest.warns(UserWarning, match="no effect without a cache"):
        make_plan(demo.parts, demo_request(refresh_interval=4))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gen_lenght": 4}, "did you mean 'gen_length'"),
        ({"max_new_tokens": 4}, "here it is called 'max_tokens'"),
        ({"min_pixels": 9, "max_pixels": 8}, "must not exceed"),
        ({"gen_length": 10**9}, "gen_length must be at most 8192"),
        ({"steps": 0}, "steps must be at least 1"),
        ({"steps": 2.5}, "whole number"),
        ({"temperature": float("nan")}, "temperature"),
        ({"cache": "duel"}, "did you mean 'dual'"),
        ({"parallel": "threshold:2"}, r"\(0, 1\]"),
        ({"policy": "period:1.5"}, "whole period"),
        ({"prune": "zoo:0"}, r"\(0, 1\]"),
        ({"prune": "redvtp:1.01"}, r"\(0, 1\]"),
        ({"stop": [5]}, "each stop must be a list"),
        ({"stop": [""]}, "stop must not be empty"),
        ({"stop": ["\n"]}, r"this model has none for '\\n'"),
        ({"suffix": " "}, "suffix needs a token"),
        ({"draft": [1] * 49}, "more than gen_length"),
        ({"suffix": [10**6]}, "outside the model's"),
        ({"max_frames": 4}, "only to a video file"),
        ({"video": [scene(0)]}, "neither images"),
        ({"prompt": [7, 8]}, "0 placeholders for 1 images"),
        ({"prompt": "a " * 17000}, "limit of 16384"),
        ({"prompt": "a" * 10**7}, "far over"),
        ({"prompt": "\ud800"}, "not valid Unicode"),
        ({"prompt": [{"role": "assistant", "content": "a"}]}, "must be the user's"),
        ({"images": [scene(0)] * 70}, "fewer images"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_requests(demo, options, message):
    with pytest.raises(ValueError, match=message):
        demo.generate(**{"prompt": "What?", "images": [scene(0)], **options})


def test_text_needs_a_tokenizer(tiny):
    with pytest.raises(ValueError, match=r"no tokenizer\.json"):
        tiny("llada-v").generate("Hello")


def test_running_out_of_memory_says_what_to_lower(demo):
    def allocate(*_):
        torch.empty(2**60, dtype=torch.uint8)

    with (
        demo.parts.transformer.register_forward_pre_hook(allocate),
        pytest.raises(OSError, match="out of memory: lower batch_size"),
    ):
        answer(demo, demo_request())


ODD_VALUES = [
    None, True, -1, 0, 1, 3, 2**63, 10**400, 0.5, float("nan"), float("inf"), "", " ", "3", "a:b",
    ":", "\0", "\udc80", "period:", "period:1e400", "random:nan", "zoo:1e-300", "shift:1e-300",
    "factor:inf", "threshold:1", "dual", "pad", [], [[]], [None], [-200], [1, 2], [[1], "x"], ["x"],
    [1.5], [{}], [{"role": [], "content": 1}], [{"role": "user", "content": []}],
    [{"role": "user", "content": [{"type": []}]}], {}, {"a": 1}, "x" * 5000,
]  # fmt: skip


def test_fuzzed_requests_run_or_are_refused(demo):
    rng, ran = random.Random(0), 0
    singles = [{name: value} for name in FIELDS for value in ODD_VALUES]
    mixed = [{name: rng.choice(ODD_VALUES) for name in rng.sample(FIELDS, 3)} for _ in range(500)]
    for changes in singles + mixed:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                answer(demo, replace(demo_request(gen_length=3), **changes))
                ran += 1
            except (ValueError, OSError) as error:
                assert str(error), changes
    assert ran > 50


def test_fuzzed_option_text_is_read_or_named():
    rng = random.Random(0)
    for _ in range(3000):
        name, text = (
            rng.choice(list(OPTIONS)),
            "".join(rng.choices('[]{}",.-+e0123 tru\\', k=rng.randint(0, 6))),
        )
        try:
            read_option(name, text)
        except ValueError as error:
            assert str(error).startswith(f"{name} must be")


def test_a_new_option_needs_only_its_field(tmp_path):
    """In a copy of the package, it gets a flag, a column, its check and a place in the baseline."""
    source = shutil.copytree(Path(lown.__file__).parent, tmp_path / "lown") / "request.py"
    field = (
        "    shortcut: int = option(0, 'cuts corners', readers.WHOLE_NUMBER, "
        "partial(check_integer, lowest=0), speed_up=True)\n"
    )
    source.write_text(source.read_text().replace("    def __new__", f"{field}    def __new__"))
    (tmp_path / "a.csv").write_text("prompt,shortcut\nWhat?,3.0\n")
    program = (
        "from lown.cli import main; from lown.evaluation import read_samples\n"
        "from lown.evaluation.variants import REFERENCE\n"
        "request = read_samples('a.csv')[0].request\n"
        "print(request.shortcut, REFERENCE.applied_to(request, 8).shortcut)\n"
        "main(['generate', 'What?', '--model', 'absent', '--shortcut=-1'])"
    )
    kernels = Path(lown_kernels.__file__).parent.parent
    done = python("-c", program, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(kernels)})
    assert done.stdout == "3 0\n" and "shortcut must be at least 0" in done.stderr, done.stderr


@pytest.mark.parametrize(
    "flag", ["temperature=-1", "seed=-1", "steps=0", "block-length=0", "max-frames=0", "fps=-1"]
)
def test_a_bad_option_is_refused_before_the_model_loads(cli, flag):
    status, _, err = cli("generate", "What?", "--model", "absent", f"--{flag}")
    assert status == 2 and f"{flag.partition('=')[0].replace('-', '_')} must be" in err
