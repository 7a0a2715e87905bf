"""The body of a chat request. Its decoding options are those that `lown.Request` declares."""

import json
import reprlib
import typing
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    WithJsonSchema,
    create_model,
    model_validator,
)

from lown.errors import suggestion
from lown.request import OPTIONS, Request
from lown.server.config import MAX_CHOICES, MAX_OPTION_CHARACTERS
from lown.server.errors import ApiError

# Fields of OpenAI's API, and of other servers', that lown cannot honour. Each is accepted when it
# is null, or has one of these values, which ask for nothing.
NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (True, False),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "logit_bias": ({},),
    "response_format": ({"type": "text"},),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "min_p": (0,),
    "modalities": (["text"],),
    "audio": (),
    "prediction": (),
    "reasoning_effort": ("none",),
    "verbosity": ("medium",),
    "web_search_options": (),
    "service_tier": ("auto", "default"),
    "store": (False,),
}
# These label a request for its sender, and never change an answer.
_LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key", "prompt_cache_retention")


class _Strict(BaseModel):
    """Converts no type to another, and ignores no field."""

    model_config = ConfigDict(strict=True, extra="forbid")


def _or_string(expand: typing.Callable[[str], Any], full_form: Any) -> BeforeValidator:
    """Lets a string stand for the longer form that `expand` makes of it."""

    def read(value: Any) -> Any:
        return expand(value) if isinstance(value, str) else value

    return BeforeValidator(read, json_schema_input_type=str | full_form)


class ImageUrl(_Strict):
    """A data URI, or an address on an allowed host. `detail` is a hint that has no effect."""

    url: str
    detail: Literal["auto", "low", "high", "original"] | None = None


class ImagePart(_Strict):
    """An image, at its place in a message."""

    type: Literal["image_url"]
    image_url: Annotated[ImageUrl, _or_string(lambda url: {"url": url}, ImageUrl)]


class TextPart(_Strict):
    """A run of text in a message."""

    type: Literal["text"]
    text: str


Parts = list[Annotated[TextPart | ImagePart, Field(discriminator="type")]]


class Message(_Strict):
    """One turn of the chat. `name` is a label that the model does not see."""

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[Parts, _or_string(lambda text: [{"type": "text", "text": text}], Parts)]
    name: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_fields(cls, given: Any) -> Any:
        """Clients hand an answer back with all of OpenAI's fields, such as `tool_calls: null`."""
        if not isinstance(given, dict):
            return given
        kept = {name: value for name, value in given.items() if value not in (None, [])}
        if given.get("role") == "assistant":
            kept.setdefault("content", "")
        return kept


class StreamOptions(_Strict):
    """`include_usage` adds a last chunk that holds the usage."""

    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class ChatFields(_Strict):
    """The fields that are not options of `lown.Request`. Null means the same as absent."""

    messages: list[Message] = Field(min_length=1)
    model: str | None = Field(None, description="any name: the server has one model")
    max_tokens: int | None = Field(None, ge=1, description="the same as gen_length")
    max_completion_tokens: int | None = Field(None, ge=1, description="the same as gen_length")
    # Declared here, since a length over the limit is lowered, and not refused.
    gen_length: int | None = Field(None, ge=1, description=OPTIONS["gen_length"].help)
    n: int | None = Field(None, ge=1, le=MAX_CHOICES, description="the number of answers")
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    trace: bool | None = Field(None, description="also send each step of the decode")

    @model_validator(mode="before")
    @classmethod
    def _drop_neutral_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for name, value in given.items():
            if name in cls.model_fields or name in _LABELS or value is None:
                continue
            if name not in NEUTRAL_VALUES:
                advice = suggestion(name, cls.model_fields)
                message = f"unknown field {reprlib.repr(name)}: {advice}"
                raise ApiError(400, message, name[:100], "unknown_parameter")
            if value not in NEUTRAL_VALUES[name]:
                message = f"lown does not support {name}: leave it out"
                raise ApiError(400, message, name, "unsupported_parameter")
        return {name: value for name, value in given.items() if name in cls.model_fields}

    def options(self) -> dict[str, Any]:
        """The options of `lown.Request` that the client gave."""
        return {name: value for name in OPTIONS if (value := getattr(self, name)) is not None}


def _checked_option(name: str, value: Any) -> Any:
    if value is not None:
        if len(json.dumps(value)) > MAX_OPTION_CHARACTERS:
            raise ValueError(f"{name} must take at most {MAX_OPTION_CHARACTERS} characters")
        OPTIONS[name].check(name, value)
    return value


def _option_fields() -> dict[str, Any]:
    """An option's own check judges its value. Its annotation only describes it, for OpenAPI."""
    annotations = typing.get_type_hints(Request)
    fields = {}
    for name, option in OPTIONS.items():
        if name in ChatFields.model_fields:
            continue
        check = AfterValidator(partial(_checked_option, name))
        described = WithJsonSchema(TypeAdapter(annotations[name] | None).json_schema())
        fields[name] = (Annotated[Any, check, described], Field(None, description=option.help))
    return fields


if TYPE_CHECKING:
    ChatRequest = ChatFields
else:
    ChatRequest = create_model(
        "ChatRequest",
        __base__=ChatFields,
        __doc__="OpenAI's chat request, with lown's decoding options as further fields.",
        **_option_fields(),
    )


def validation_error(problems: Sequence[Mapping[str, Any]]) -> ApiError:
    """The first of pydantic's findings, as an error that names the field."""
    problem = problems[0]
    if problem["type"] == "json_invalid":
        return ApiError(400, f"the body is not valid JSON: {problem['ctx']['error']}")
    path = problem["loc"][1:]  # less "body"
    if not path:
        return ApiError(400, "the body must be a JSON object, sent as application/json")

    param = str(path[0])
    for index, key in enumerate(path[1:]):
        if isinstance(key, int):
            param += f"[{key}]"
        elif not (index == 3 and path[2] == "content"):  # there, pydantic names the part's type
            param += f".{key[:100]}"
    if problem["type"] == "value_error":  # from an option's own check, which names it
        return ApiError(400, str(problem["ctx"]["error"]), param)
    if problem["type"] == "extra_forbidden":
        return ApiError(400, f"lown does not support {param}: leave it out", param)
    return ApiError(400, f"{param}: {problem['msg'][:200]}", param)
