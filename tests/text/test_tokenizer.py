"""Tokenizer files as each version saves them, and each family's prompt."""

import json
import re

import pytest
import tokenizers

from lown.models import dream_vl, llada
from lown.models.dream_vl import DREAM_VL
from lown.models.llada_v import LLADA_V
from lown.models.mmada import FIRST_IMAGE_ID, MMADA
from lown.text.chat import PLACEHOLDER, make_turns
from support.byte_tokenizer import write_bare_vocabulary, write_byte_tokenizer

IMAGE = {"type": "image"}


def change_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def prompt_ids(family, folder, prompt, images=0):
    return family.load_tokenizer(folder).encode_chat(make_turns(prompt, images, family.chat))


def spelled_ids(family, folder, text):
    """The ids of a prompt that is written out, with # for each image."""
    first, *others = map(family.load_tokenizer(folder).encode_with_controls, text.split("#"))
    return first + [token for piece in others for token in (PLACEHOLDER, *piece)]


def user(*content):
    return {"role": "user", "content": list(content)}


def test_a_fine_tunes_special_tags_stay_in_the_text(tmp_path):
    path = str(write_byte_tokenizer(tmp_path) / "tokenizer.json")
    tuned = tokenizers.Tokenizer.from_file(path)
    tuned.add_special_tokens(["<think>", "</think>"])
    tuned.save(path)
    tokenizer = LLADA_V.load_tokenizer(tmp_path)
    ids = tokenizer.encode_with_controls(f"<think>a</think>b{llada.END_OF_TURN}{llada.MASK}")
    assert len(ids) == 6 and tokenizer.decode(ids) == "<think>a</think>b"
    assert tokenizer.pieces(ids) == ["<think>", "a", "</think>", "b", "", ""]


def test_merges_as_pairs_reach_the_library_as_strings(tmp_path, monkeypatch):
    """tokenizers reads pairs only from 0.20."""
    path = write_byte_tokenizer(tmp_path) / "tokenizer.json"
    change_json(path, model=json.loads(path.read_text())["model"] | {"merges": [["Ċ", "Ċ"]]})
    given, from_str = [], tokenizers.Tokenizer.from_str
    monkeypatch.setattr(
        tokenizers.Tokenizer, "from_str", lambda text: given.append(text) or from_str(text)
    )
    assert len(LLADA_V.load_tokenizer(tmp_path).encode("\n\n")) == 1
    assert json.loads(given[0])["model"]["merges"] == ["Ċ Ċ"]


TEMPLATE = (
    "{{ bos_token }}{% for turn in messages[1:] %}\n"
    "  {% generation %}{{ turn.content }}{% endgeneration %}{% break %}{% endfor %}"
    "{% if add_generation_prompt %}{{ eos_token }}{% endif %}"
)


@pytest.mark.parametrize(
    ("config", "files"),
    [
        ({"chat_template": TEMPLATE, "additional_special_tokens": ["ĊĊ"]}, {}),
        ({"chat_template": [{"name": "default", "template": TEMPLATE}]}, {}),
        (
            {"tokenizer_class": "TokenizersBackend", "extra_special_tokens": ["ĊĊ"]},
            {"chat_template.jinja": TEMPLATE},
        ),
    ],
    ids=["transformers 4", "named templates", "transformers 5"],
)
def test_the_checkpoints_own_template(tmp_path, config, files):
    named = {"bos_token": llada.START_OF_TEXT, "eos_token": {"content": llada.END_OF_TEXT}}
    change_json(write_byte_tokenizer(tmp_path) / "tokenizer_config.json", **named, **config)
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    expected = spelled_ids(LLADA_V, tmp_path, "<|startoftext|>Hi<|endoftext|>")
    assert prompt_ids(LLADA_V, tmp_path, "Hi") == expected


def test_a_template_that_raises_is_quoted(tmp_path):
    config = write_byte_tokenizer(tmp_path) / "tokenizer_config.json"
    change_json(config, chat_template="{{ raise_exception('roles must alternate') }}")
    with pytest.raises(ValueError, match=r"chat template failed \(roles must alternate"):
        prompt_ids(LLADA_V, tmp_path, "Hi")


def test_another_familys_tokenizer_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"needs <\|im_start\|>, which the tokenizer lacks"):
        prompt_ids(DREAM_VL, write_byte_tokenizer(tmp_path), "Hi")


@pytest.mark.parametrize(
    ("family", "prompt"),
    [
        (LLADA_V, "<image>\nWhat is this?"),
        (MMADA, [user("What is this?\n<image>")]),
        (DREAM_VL, "<|image_pad|>What is this?"),
    ],
)
def test_a_typed_placeholder_stays_text_with_a_warning(family, prompt):
    with pytest.warns(UserWarning, match="read as plain text") as caught:
        turns = make_turns(prompt, 1, family.chat)
    typed = str(caught[0].message).split()[0]
    assert typed in turns[-1].parts[-1] and sum(turn.parts.count(None) for turn in turns) == 1


@pytest.mark.parametrize(
    "absent",
    [
        [],
        ["added_tokens.json"],
        ["tokenizer_config.json"],
        ["added_tokens.json", "tokenizer_config.json"],
    ],
)
def test_a_bare_vocabulary(tmp_path, absent):
    write_bare_vocabulary(tmp_path, added={"<think>": 151700})
    for name in absent:
        (tmp_path / name).unlink()
    tokenizer = DREAM_VL.load_tokenizer(tmp_path)
    assert tokenizer.token_id("<think>") == (None if len(absent) == 2 else 151700)
    assert tokenizer.encode_with_controls("<|im_end|><|mask|>") == [151645, 151666]
    assert max(tokenizer.encode("<|im_end|><|mask|>")) < 300
    # Merges apply within a word, each digit is a word, and accents are composed first.
    assert tokenizer.pieces(tokenizer.encode("use a 12")) == ["u", "se", " a", " ", "1", "2"]
    assert tokenizer.decode([151644, *tokenizer.encode("e\u0301 猫"), 151645]) == "é 猫"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("merges.txt", None, "merges.txt"),
        ("vocab.json", None, "vocab.json"),
        ("merges.txt", b"#version: 0.2\ns e\nq z\n", "merges.txt: line 3 is not a merge"),
        ("merges.txt", b"\xff\xfe", "merges.txt: not UTF-8"),
        ("vocab.json", b"[]", "vocab.json: expected a JSON object"),
        ("added_tokens.json", b'{"<a>": "one"}', "added_tokens.json: the id of <a>"),
        ("tokenizer_config.json", b'{"added_tokens_decoder": 5}', "tokenizer_config.json cannot"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, name, content, message):
    path = write_bare_vocabulary(tmp_path) / name
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises((ValueError, OSError), match=re.escape(message)):
        DREAM_VL.load_tokenizer(tmp_path)


SYSTEM = "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"


@pytest.mark.parametrize(
    ("prompt", "spelled"),
    [
        ("What?", SYSTEM + "<|im_start|>user\n#What?"),
        (" What?\n", SYSTEM + "<|im_start|>user\n## What?\n"),
        ("\nWhat?", SYSTEM + "<|im_start|>user\n\nWhat?"),
        ([user("Is ", IMAGE, " like ", IMAGE)], SYSTEM + "<|im_start|>user\nIs # like #"),
        (
            [{"role": "system", "content": "Be brief."}, user("Hi")],
            "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n#Hi",
        ),
    ],
)
def test_dream_vl_prompts(tmp_path, prompt, spelled):
    folder, spelled = (
        write_bare_vocabulary(tmp_path),
        spelled + "<|im_end|>\n<|im_start|>assistant\n",
    )
    ids = prompt_ids(DREAM_VL, folder, prompt, spelled.count("#"))
    assert ids == spelled_ids(DREAM_VL, folder, spelled)
    assert ids[0] == dream_vl.RELEASED_IDS[dream_vl.START_OF_TURN]


@pytest.mark.parametrize(
    ("prompt", "images"),
    [(" What is it?\n", 1), ("What is it?", 0), ([user("What ", IMAGE, "is it? ")], 1)],
)
def test_mmada_prompts(tmp_path, prompt, images):
    """The image precedes the conversation, and the checkpoint's template is not used."""
    config = write_byte_tokenizer(tmp_path) / "tokenizer_config.json"
    change_json(config, chat_template=llada.CHAT.template)
    text = (
        "<|startoftext|><|start_header_id|>user<|end_header_id|>\nWhat is it?<|eot_id|>"
        "<|start_header_id|>assistant<|end_header_id|>\n"
    )
    expected = [126089, 126084, PLACEHOLDER, 126085] * images + spelled_ids(MMADA, tmp_path, text)
    assert prompt_ids(MMADA, tmp_path, prompt, images) == expected


def test_mmadas_text_has_no_markers_and_no_image_codes(tmp_path):
    tokenizer = MMADA.load_tokenizer(
        write_byte_tokenizer(
            tmp_path, FIRST_IMAGE_ID + 2, [300, 301, 126084, 126089, FIRST_IMAGE_ID]
        )
    )
    ids = [300, 126089, 126084, FIRST_IMAGE_ID, 134655, 126085, 301]
    assert tokenizer.decode(ids) == " w300 w301"


def with_template(folder, template):
    change_json(write_byte_tokenizer(folder) / "tokenizer_config.json", chat_template=template)
    return folder


@pytest.mark.parametrize(
    "content",
    [
        "{% for part in m.content if part.type == 'text' %}{{ part.text }}{% endfor %}",
        "{% for part in m.content | selectattr('type', 'eq', 'text') %}{{ part.text }}{% endfor %}",
        "{{ m.content[0]['text'] + '' }}",
        "{% if m.content is string %}{{ m.content }}{% else %}?{% endif %}",
    ],
)
def test_a_template_may_loop_over_a_messages_parts(tmp_path, content):
    folder = with_template(tmp_path, "{% for m in messages %}" + content + "|{% endfor %}")
    messages = [{"role": "system", "content": "Be brief."}, user("Is ", IMAGE, " red?")]
    expected = spelled_ids(LLADA_V, folder, "Be brief.|Is # red?|")
    assert prompt_ids(LLADA_V, folder, messages, 1) == expected


def test_no_message_is_left_out_in_silence(tmp_path):
    folder = with_template(tmp_path, "{{ messages[-1].content }}")
    with pytest.raises(ValueError, match="leaves out the assistant's message"):
        prompt_ids(LLADA_V, folder, [{"role": "assistant", "content": "Hello"}, user("Hi")])


@pytest.mark.parametrize(
    ("system_texts", "opening"),
    [([], ""), ([""], ""), (["Be brief."], "Be brief.\n\n"), (["A", "B"], "A\n\nB\n\n")],
)
def test_a_system_message_that_the_template_leaves_out_opens_the_first_question(
    tmp_path, system_texts, opening
):
    template = "{% for m in messages if m.role != 'system' %}{{ m.content }}|{% endfor %}"
    folder = with_template(tmp_path, template)
    messages = [{"role": "system", "content": text} for text in system_texts]
    messages += [user(IMAGE, "Hi"), {"role": "assistant", "content": "Yes"}, user("Why?")]
    expected = spelled_ids(LLADA_V, folder, f"{opening}#Hi|Yes|Why?|")
    assert prompt_ids(LLADA_V, folder, messages, 1) == expected


def test_a_template_may_trim_a_message_but_not_change_it(tmp_path):
    config = write_bare_vocabulary(tmp_path) / "tokenizer_config.json"
    change_json(config, chat_template="[{{ messages[-1].content | trim }}]")
    assert prompt_ids(DREAM_VL, tmp_path, " Hi\n") == spelled_ids(DREAM_VL, tmp_path, "[Hi]")
    change_json(config, chat_template="{{ messages[-1].content | upper }}")
    with pytest.raises(ValueError, match="changes a message's text"):
        DREAM_VL.load_tokenizer(tmp_path).chat_encoder.check()


def test_a_template_that_marks_images_in_another_way_is_refused(tmp_path):
    config = write_bare_vocabulary(tmp_path) / "tokenizer_config.json"
    template = "{% for p in messages[0].content %}{{ p.text or '<|image_pad|>' }}{% endfor %}?"
    change_json(config, chat_template=template)
    DREAM_VL.load_tokenizer(tmp_path).chat_encoder.check()
    change_json(config, chat_template=template.replace("<|", "<|vision_start|><|"))
    with pytest.raises(ValueError, match=r"writes an image as '<\|vision_start"):
        DREAM_VL.load_tokenizer(tmp_path).chat_encoder.check()
