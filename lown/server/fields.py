"""What becomes of a field that lown does not act on.

It is refused if ignoring it would make the answer wrong. Otherwise it is ignored, with a notice.
"""

import reprlib
from collections.abc import Collection, Mapping
from typing import Any

from lown.errors import near_miss, notify
from lown.request import OTHER_NAMES
from lown.server.errors import ApiError
from lown.text.messages import is_empty

MAX_FIELDS = 256
INCLUDE_LOGPROBS = "message.output_text.logprobs"
# Other servers' words for an answer in a set format.
_OTHER_FORMATS = (
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    *("grammar", "structural_tag", "ebnf", "choice", "format"),
)

# Each of these is refused unless it is empty, or has one of these values, which ask for nothing.
_REFUSED: dict[str, tuple[Any, ...]] = {
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "web_search_options": (),
    "logprobs": (False,),  # in the Responses API
    "top_logprobs": (0,),
    "logit_bias": (),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "min_p": (0,),
    "modalities": (["text"],),
    "audio": (),
    "n": (1,),  # in the Responses API
    **dict.fromkeys(_OTHER_FORMATS, ()),
    # Other servers' limits on which tokens may be written, and on where an answer ends.
    **dict.fromkeys(("bad_words", "bad_words_ids", "bad_token_ids", "allowed_token_ids"), ()),
    **dict.fromkeys(("banned_strings", "banned_tokens", "custom_token_bans"), ()),
    **dict.fromkeys(("logits_processors", "custom_logit_processor"), ()),
    **dict.fromkeys(("stop_token_ids", "stop_regex"), ()),
    **dict.fromkeys(("include_stop_str_in_output", "no_stop_trim", "echo"), (False,)),
    **dict.fromkeys(("min_tokens", "min_new_tokens", "no_repeat_ngram_size"), (0,)),
    **dict.fromkeys(("repeat_penalty", "length_penalty", "typical_p", "best_of"), (1,)),
    "use_beam_search": (False,),
    # Other servers' ways to change the prompt or the weights.
    **dict.fromkeys(("chat_template", "documents", "lora_path"), ()),
}
# What to do in place of a refused field, where there is more to say than "leave it out".
_ADVICE = {
    "logprobs": f"in the Responses API, put {INCLUDE_LOGPROBS!r} in include",
    "top_logprobs": "it gives the logprob of each token that it wrote, and of no other. Give 0",
    **dict.fromkeys(("stop_token_ids", "stop_regex"), "use stop, which takes strings"),
    **dict.fromkeys(_OTHER_FORMATS, "give a format as json_schema, regex or one_of"),
}
# These need a server that stores things. They are refused unless they are empty or false.
_STATEFUL = ("previous_response_id", "conversation", "prompt", "background")
# Each of these is ignored. It draws a notice unless it is empty, or has one of these values.
_IGNORED: dict[str, tuple[Any, ...]] = {
    "tools": (),
    "functions": (),
    "parallel_tool_calls": (True, False),
    "prediction": (),
    "reasoning": ({"effort": "none"},),
    "reasoning_effort": ("none",),
    "verbosity": ("medium",),
    "text.verbosity": ("medium",),
    "service_tier": ("auto", "default"),
    "store": (False,),
    "include": (),  # in the Chat Completions API
    "truncation": ("disabled",),
    "stream_options.include_obfuscation": (False,),
    # Other servers' fields that would pass for typos of ours.
    **dict.fromkeys(("top_a", "mode", "models", "trace_id"), ()),
}
# These label a request for its sender, and never change an answer.
_LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key", "prompt_cache_retention")
# Many clients write -1 for "not set".
_UNSET_BY_MINUS_ONE = ("seed", "top_k", "max_tokens", "max_completion_tokens", "max_output_tokens")
# Some always send these, and leave them empty for no format.
_UNSET_BY_EMPTY = ("json_schema", "regex")
# Fields of `lown.Request` that HTTP gives in the messages. Ignoring one would lose the picture.
_MEDIA_FIELDS = ("images", "video")
# The keys of these objects are treated as fields of their own, such as `text.format`.
_OBJECTS = ("stream_options", "text")


def known_fields(body: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """Return the fields of a body that lown acts on. Each other is refused, or gets its notice."""
    given = _flattened(body)
    if len(given) > MAX_FIELDS:
        raise ApiError(400, f"the body has over {MAX_FIELDS} fields")
    kept = {}
    for name, value in given.items():
        if name in _UNSET_BY_MINUS_ONE and value == -1:
            notify(f"{name} is ignored, since -1 means that it is not set")
        elif name in _UNSET_BY_EMPTY and is_empty(value):
            notify(f"{name} is ignored, since it is empty")
        elif name in known:
            kept[name] = value
        elif name == "stream_options.include_usage":
            kept["stream_options"] = {"include_usage": value}
        elif name == "text.format":
            kept["text"] = {"format": value}
        elif name in ("min_tokens", "min_new_tokens") and given.get("ignore_eos") is True:
            continue  # load testers send both, and no answer is then short
        elif name not in _LABELS:
            _refuse_or_ignore(name[:100], value, known, given)
    return kept


def _flattened(body: Mapping[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in body.items():
        if name in _OBJECTS and isinstance(value, dict):
            fields |= {f"{name}.{key}": inner for key, inner in value.items()}
        else:
            fields[name] = value
    return {name: value for name, value in fields.items() if value is not None}


def _refuse_or_ignore(
    name: str, value: Any, known: Collection[str], given: Collection[str]
) -> None:
    if name in _REFUSED:
        # An empty `web_search_options` is how a client turns the search on.
        is_off = is_empty(value) and name != "web_search_options"
        if not is_off and value not in _REFUSED[name]:
            raise _unsupported(name, _ADVICE.get(name, "leave it out"))
    elif name in _STATEFUL:
        if value:
            raise _unsupported(name, "it stores nothing, so send the whole conversation each time")
    elif name in ("tools", "functions"):
        if value:
            notify(f"{name} is ignored: lown answers in text, and calls no tool")
    elif name in _IGNORED:
        if not is_empty(value) and value not in _IGNORED[name]:
            notify(f"{name} is ignored")
    else:
        _refuse_a_near_miss(name, known, given)
        notify(f"the unknown field {name!r} is ignored")


def _refuse_a_near_miss(name: str, known: Collection[str], given: Collection[str]) -> None:
    if name in OTHER_NAMES:
        meant: str | None = OTHER_NAMES[name]
        # Some clients send one value under every server's name for it.
        if any(OTHER_NAMES.get(each, each) == meant for each in given if each in known):
            return
    else:
        meant = near_miss(name, [*known, *_MEDIA_FIELDS])
    if meant is None:
        return
    advice = "put it in a message" if meant in _MEDIA_FIELDS else f"did you mean {meant!r}?"
    raise ApiError(400, f"unknown field {reprlib.repr(name)}: {advice}", name, "unknown_parameter")


def _unsupported(name: str, advice: str) -> ApiError:
    return ApiError(400, f"lown does not support {name}: {advice}", name, "unsupported_parameter")
