"""The bodies of the two APIs. Their decoding options are those that `lown.Request` declares."""

import json
import typing
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    WithJsonSchema,
    create_model,
    field_validator,
)

from lown.errors import notify, one_line
from lown.request import OPTIONS, Request
from lown.server.config import MAX_CHOICES, MAX_OPTION_CHARACTERS, MAX_OPTION_DEPTH
from lown.server.errors import ApiError
from lown.server.fields import INCLUDE_LOGPROBS, known_fields
from lown.text.messages import ROLES, Conversation, parse_messages

SEEDS = 2**63  # a seed is below this
_TEXT = {"type": "string"}


def _object(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _messages_schema(parts: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Return OpenAPI's description of messages. It is `parse_messages` that checks them."""
    typed_parts = [_object(type={"const": kind}, **keys) for kind, keys in parts.items()]
    content = {"anyOf": [_TEXT, {"type": "array", "items": {"anyOf": typed_parts}}]}
    message = _object(role={"enum": list(ROLES)}, content=content)
    return {"type": "array", "items": message, "minItems": 1}


_CHAT_MESSAGES = _messages_schema(
    {
        "text": {"text": _TEXT},
        "image_url": {"image_url": _object(url=_TEXT)},
        "video_url": {"video_url": _object(url=_TEXT)},
    }
)
_INPUT_MESSAGES = _messages_schema(
    {
        "input_text": {"text": _TEXT},
        "output_text": {"text": _TEXT},
        "input_image": {"image_url": _TEXT},
        "input_video": {"video_url": _TEXT},
    }
)
_MAX_TOKENS = Field(None, ge=1, description=OPTIONS["max_tokens"].help)
# These are OpenAI's limits.
_Metadata = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]],
    Field(max_length=16),
]


def _nests_deeper(value: Any, depth: int) -> bool:
    if not isinstance(value, (list, dict)):
        return False
    members = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(_nests_deeper(member, depth - 1) for member in members)


def _checked_size(name: str, value: Any) -> Any:
    if _nests_deeper(value, MAX_OPTION_DEPTH):
        raise ValueError(f"{name} must nest at most {MAX_OPTION_DEPTH} deep")
    if len(json.dumps(value)) > MAX_OPTION_CHARACTERS:
        raise ValueError(f"{name} must take at most {MAX_OPTION_CHARACTERS} characters")
    return value


class StreamOptions(BaseModel):
    """`include_usage` adds a last chunk that holds the usage."""

    model_config = ConfigDict(strict=True)

    include_usage: bool | None = None


class Body(BaseModel):
    """The fields of both APIs that are not options of `lown.Request`. Null means absent."""

    model_config = ConfigDict(strict=True)

    # The name is not kept, since a body that waits in the queue is outside the limit on bytes.
    model: Annotated[str | None, AfterValidator(lambda _: None)] = Field(
        None, description="any name: the server has one model"
    )
    # The lengths are declared here, since one over the limit is lowered, and not refused.
    max_tokens: int | None = _MAX_TOKENS
    max_completion_tokens: int | None = _MAX_TOKENS
    max_output_tokens: int | None = _MAX_TOKENS
    gen_length: int | None = Field(None, ge=1, description=OPTIONS["gen_length"].help)
    ignore_eos: bool | None = Field(None, description="decode past the model's own end of turn")
    speed_ups: bool | None = Field(None, description="false drops the server's speed-up flags")
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    # It is `read_format` that checks what these three hold.
    response_format: dict[str, Any] | None = Field(None, description="a format, as Chat gives it")
    text: dict[str, Any] | None = Field(None, description="holds a `format`, as Responses gives it")
    structured_outputs: dict[str, Any] | None = Field(None, description="vLLM's words for one")

    @field_validator("response_format", "text", "structured_outputs")
    @classmethod
    def _limit_size(cls, value: Any, info: ValidationInfo) -> Any:
        return _checked_size(str(info.field_name), value)

    @property
    def text_format(self) -> Any:
        return (self.text or {}).get("format")

    def options(self) -> dict[str, Any]:
        """Return the options of `lown.Request` that the client gave."""
        return {name: value for name in OPTIONS if (value := getattr(self, name)) is not None}

    def take_conversation(self) -> Conversation:
        """Return the parsed messages. The body lets go of them, since they may be large."""
        raise NotImplementedError

    @property
    def num_choices(self) -> int:
        return 1

    @property
    def wants_logprobs(self) -> bool:
        raise NotImplementedError


class ChatFields(Body):
    """The fields of the Chat Completions API."""

    messages: Annotated[list[Any], WithJsonSchema(_CHAT_MESSAGES)]
    n: int | None = Field(None, ge=1, le=MAX_CHOICES, description="the number of answers")
    trace: bool | None = Field(None, description="also send each step of the decode")
    logprobs: bool | None = Field(None, description="also send each token's log-probability")

    def take_conversation(self) -> Conversation:
        messages, self.messages = self.messages, []
        return parse_messages(messages)

    @property
    def num_choices(self) -> int:
        return self.n or 1

    @property
    def wants_logprobs(self) -> bool:
        return bool(self.logprobs)


def _served_includes(names: list[str]) -> list[str]:
    if INCLUDE_LOGPROBS not in names:
        if names:
            notify("include is ignored")
        return []
    if set(names) != {INCLUDE_LOGPROBS}:
        notify(f"include is ignored, except for {INCLUDE_LOGPROBS}")
    return [INCLUDE_LOGPROBS]


class ResponsesFields(Body):
    """The fields of the Responses API."""

    input: Annotated[str | list[Any], WithJsonSchema({"anyOf": [_TEXT, _INPUT_MESSAGES]})]
    instructions: str | None = Field(None, description="a system message, before the input")
    metadata: _Metadata | None = Field(None, description="labels, which the reply repeats")
    include: Annotated[list[str], AfterValidator(_served_includes)] | None = Field(
        None, description=f"{INCLUDE_LOGPROBS} also sends each token's log-probability"
    )

    def take_conversation(self) -> Conversation:
        items, self.input = self.input, []
        if isinstance(items, str):
            items = [{"role": "user", "content": items}]
        conversation = parse_messages(items, "input")
        if not self.instructions:
            return conversation
        system = parse_messages([{"role": "system", "content": self.instructions}])
        return Conversation(system.messages + conversation.messages, conversation.notices)

    @property
    def wants_logprobs(self) -> bool:
        return INCLUDE_LOGPROBS in (self.include or ())


def _checked_option(name: str, value: Any) -> Any:
    OPTIONS[name].check(name, _checked_size(name, value))
    return value


def _with_options(name: str, base: type[Body], description: str) -> Any:
    """Return `base` with a field for each decoding option."""
    annotations = typing.get_type_hints(Request)
    fields: dict[str, Any] = {}
    for option_name, option in OPTIONS.items():
        if option_name in base.model_fields:
            continue
        # The option's own check judges its value. Its annotation only describes it, for OpenAPI.
        check = AfterValidator(partial(_checked_option, option_name))
        described = WithJsonSchema(TypeAdapter(annotations[option_name] | None).json_schema())
        fields[option_name] = (
            Annotated[Any, check, described],
            Field(None, description=option.help),
        )
    return create_model(name, __base__=base, __doc__=description, **fields)


if TYPE_CHECKING:
    ChatRequest = ChatFields
    ResponsesRequest = ResponsesFields
else:
    ChatRequest = _with_options(
        "ChatRequest", ChatFields, "OpenAI's chat request, with lown's decoding options."
    )
    ResponsesRequest = _with_options(
        "ResponsesRequest", ResponsesFields, "OpenAI's Responses request, with lown's options."
    )

AnyBody = TypeVar("AnyBody", bound=Body)


def parse_body(schema: type[AnyBody], data: bytes | bytearray) -> AnyBody:
    """Return a request's checked fields. An error names the first field at fault."""
    try:
        given = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"the body is not valid JSON: {one_line(error)}") from None
    if not isinstance(given, dict):
        raise ApiError(400, "the body must be a JSON object")
    fields = known_fields(given, schema.model_fields)
    _translate_values(fields)
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        raise _first_problem(error) from None


def _first_problem(error: ValidationError) -> ApiError:
    problem = error.errors(include_input=False)[0]
    name = str(problem["loc"][0])
    if problem["type"] == "value_error":  # from an option's own check, which names it
        return ApiError(400, str(problem["ctx"]["error"]), name)
    return ApiError(400, f"{name}: {problem['msg'][:200]}", name)


def _translate_values(fields: dict[str, Any]) -> None:
    """Rewrite values that OpenAI's API allows, and `lown.Request` does not."""
    seed = fields.get("seed")
    if isinstance(seed, int) and -SEEDS <= seed < 0:
        fields["seed"] = seed + SEEDS
    if fields.get("top_p") == 0 and not isinstance(fields["top_p"], bool):
        notify("top_p 0 leaves only the likeliest token, so it is read as temperature 0")
        fields |= {"top_p": 1, "temperature": 0}
