"""Errors in OpenAI's shape, with its status codes."""

import json
import logging
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from lown.errors import INPUT_ERRORS, OutOfMemoryError, PromptTooLongError
from lown.text.messages import Media, MessageError

logger = logging.getLogger("lown.server")
CONTEXT_TOO_LONG = "context_length_exceeded"  # the code on which clients shorten their history
_RETRY_AFTER_SECONDS = 1
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ErrorDetail(BaseModel):
    """What went wrong. `param` is the field at fault, where there is one."""

    message: str
    type: str
    param: str | None
    code: str | None


class ErrorReply(BaseModel):
    """The body of every error."""

    error: ErrorDetail


class JsonReply(JSONResponse):
    """JSON in ASCII. A client's text may hold half a surrogate pair, which UTF-8 cannot."""

    def render(self, content: Any) -> bytes:
        return json.dumps(content).encode()


class ApiError(HTTPException):
    """An error that the client is told."""

    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(status, message, headers)
        self.param = param
        self.code = code

    def body(self) -> dict[str, Any]:
        usual_type = "server_error" if self.status_code >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status_code, usual_type)
        return {
            "error": {"message": self.detail, "type": kind, "param": self.param, "code": self.code}
        }

    def reply(self) -> JsonReply:
        return JsonReply(self.body(), self.status_code, self.headers)


def server_busy(problem: str) -> ApiError:
    """Return the error for a request that may succeed if it is sent again."""
    retry = {"Retry-After": str(_RETRY_AFTER_SECONDS)}
    return ApiError(429, f"{problem}: try again shortly", code="queue_full", headers=retry)


def bad_media(part: Media, problem: str) -> ApiError:
    """Return the error for an image or a video that cannot be used."""
    return ApiError(400, f"{part.field}: {problem}", part.field, f"invalid_{part.kind}")


def api_error(error: Exception) -> ApiError:
    """Return what a client is told about a failure. An unexpected one is logged instead."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, (OutOfMemoryError, MemoryError)):
        return ApiError(503, str(error) or "out of memory", code="out_of_memory")
    if isinstance(error, PromptTooLongError):
        return ApiError(400, str(error), code=CONTEXT_TOO_LONG)
    if isinstance(error, MessageError):
        return ApiError(400, str(error), error.field)
    if isinstance(error, INPUT_ERRORS):
        return ApiError(400, str(error))
    logger.error("a request failed", exc_info=error)
    return ApiError(500, f"the request failed with {type(error).__name__}; see the server's log")


def reworded(error: Exception, reword: Callable[[str], str]) -> ApiError:
    """Return `api_error(error)` with another message.

    Raise it without naming it. An error in a variable of its own traceback is a reference cycle,
    which keeps the request's body in memory until the next full garbage collection.
    """
    told = api_error(error)
    told.detail = reword(told.detail)
    return told
