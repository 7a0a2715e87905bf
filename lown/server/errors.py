"""Errors in OpenAI's shape, with its status codes."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from lown.errors import INPUT_ERRORS, OutOfMemoryError

logger = logging.getLogger("lown.server")
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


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


def api_error(error: Exception) -> ApiError:
    """What a client is told about a request's failure. An unexpected one is logged instead."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, OutOfMemoryError):
        return ApiError(503, str(error), code="out_of_memory")
    if isinstance(error, INPUT_ERRORS):
        return ApiError(400, str(error))
    logger.error("a request failed", exc_info=error)
    return ApiError(500, f"the request failed with {type(error).__name__}; see the server's log")
