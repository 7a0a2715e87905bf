"""The one parser of chat messages: what it reads, what it notes and what it refuses."""

import threading
import warnings

import pytest

import lown
from lown.demo import PROMPT
from lown.engine.media import lift_media
from lown.engine.planning import make_quiet_plan
from lown.errors import PromptTooLongError, collect_notices, notify
from lown.text.messages import MAX_MESSAGES, MessageError, parse_messages
from support.helpers import scene

HELLO = {"role": "user", "content": "hello"}


def saying(*parts):
    return {"role": "user", "content": list(parts)}


def test_a_servers_log_gives_the_plain_messages_prompt(demo):
    picture = {"type": "image_url", "image_url": {"url": scene(0), "detail": "low"}}
    logged = [
        {"role": "developer", "content": "you can see", "name": "rules"},
        saying(picture, {"type": "text", "text": PROMPT, "cache_control": {"type": "ephemeral"}}),
        {"type": "reasoning", "summary": []},
        {"role": "assistant", "content": "a red", "tool_calls": None, "reasoning_content": "hm"},
        {"type": "message", "id": "m", **saying({"type": "input_text", "text": "and?"})},
    ]
    plain = [
        {"role": "system", "content": "you can see"},
        saying({"type": "image"}, PROMPT),
        {"role": "assistant", "content": "a red"},
        saying("and?"),
    ]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        plan = make_quiet_plan(demo.parts, lown.Request(logged))
    expected = make_quiet_plan(demo.parts, lown.Request(plain, [scene(0)]))
    assert plan.prompt_ids.tolist() == expected.prompt_ids.tolist()
    ignored = ("detail", "cache_control", "reasoning", "reasoning_content")
    assert all(word in notice for word, notice in zip(ignored, plan.notices, strict=True))
    with pytest.warns(UserWarning) as warned:
        demo.generate(logged, gen_length=1)
    assert tuple(str(each.message) for each in warned) == plan.notices


@pytest.mark.parametrize(
    ("message", "field", "cause"),
    [
        ("hello", "", "a role and a content"),
        ({"role": "tool", "content": "x"}, ".role", "unknown role"),
        ({"role": ["user"], "content": "x"}, ".role", "unknown role"),
        ({"role": "user"}, ".content", "not None"),
        ({"role": "assistant", "contnet": "x"}, ".contnet", "did you mean 'content'"),
        ({"role": "assistant", "tool_calls": [{}]}, ".tool_calls", "does not support"),
        ({**HELLO, "images": ["a.png"]}, ".images", "does not support"),
        ({"type": "item_reference", "id": "m"}, "", "store: false"),
        ({"type": "function_call_output"}, "", "only messages"),
        (saying({"type": "input_audio"}), ".content[0]", "input_audio"),
        (saying("a", {"type": "text", "text": 3}), ".content[1].text", "expected text"),
        (saying({"type": "image", "url": "a", "path": "b"}), ".content[0]", "has one of"),
        (saying({"type": "image", "file": "a.png"}), ".content[0].file", "does not support"),
        (saying({"type": "image", "imgae": "a.png"}), ".content[0].imgae", "did you mean 'image'"),
        (saying({"type": "video", "url": "a", "fps": 2}), ".content[0].fps", "does not support"),
        ({**HELLO, **{f"key{n}": 1 for n in range(65)}}, "", "over 64 unknown keys"),
    ],
)
def test_an_error_names_its_field(message, field, cause):
    with pytest.raises(MessageError, match=cause) as raised:
        parse_messages([HELLO, message])
    assert raised.value.field == f"messages[1]{field}"


def test_too_many_messages_are_refused_unread():
    assert len(parse_messages([HELLO] * MAX_MESSAGES).messages) == MAX_MESSAGES
    with pytest.raises(PromptTooLongError, match="at most 8,192 messages"):
        parse_messages([None] * (MAX_MESSAGES + 1))


def test_lifting_keeps_the_form_that_records_hash():
    picture = {"type": "image_url", "image_url": {"url": "a.png", "detail": "high"}}
    messages = [
        HELLO,
        {"content": picture, "role": "user"},
        saying("a", {"type": "text", "text": "b"}),
    ]
    expected = [HELLO, {"content": {"type": "image"}, "role": "user"}, messages[2]]
    assert repr(lift_media(lown.Request(messages)).prompt) == repr(expected)


def test_lifting_loses_no_notice():
    picture = {"type": "image", "url": "a.png", "detail": "low", "uuid": "1"}
    messages = [saying(picture) | {"weight": 1}]
    lifted = lift_media(lown.Request(messages)).prompt
    assert parse_messages(lifted).notices == parse_messages(messages).notices
    assert len(parse_messages(messages).notices) == 3


def test_notices_stay_with_their_thread():
    with pytest.warns(UserWarning, match="another's"), collect_notices() as notices:
        other = threading.Thread(target=notify, args=("another's",))
        other.start()
        other.join()
        notify("mine")
        notify("mine")
    assert notices == ["mine"]
