"""Rejection of requests: the body size limit, and responses with the body {"error": message}."""

from collections.abc import Mapping

import msgspec
from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from floorflow_common.errors import InputError
from floorflow_hub.core.errors import ServiceUnavailableError

REQUEST_ERROR_TYPES = InputError, HTTPException, RequestValidationError, ClientDisconnect


class ErrorResponse(msgspec.Struct):
    """The reason why a request was rejected."""

    error: str


async def read_body(request: Request, max_bytes: int) -> bytes:
    """Read the body of `request`, and raise a 413 error as soon as it exceeds `max_bytes`.

    FastAPI's `max_body_size` is not used, since its response is plain text and omits the limit.
    """
    error = HTTPException(413, f"that is over the limit of {max_bytes / (1 << 20):.3g} MB")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise error
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > max_bytes:
            raise error
    return bytes(body)


def build_error_response(
    status_code: int, message: str, headers: Mapping[str, str] | None = None
) -> Response:
    """Build a response whose body is an `ErrorResponse`."""
    return JSONResponse(msgspec.to_builtins(ErrorResponse(message)), status_code, headers)


async def handle_request_error(_: Request, error: Exception) -> Response:
    """Convert an exception of one of `REQUEST_ERROR_TYPES` to an error response."""
    if isinstance(error, HTTPException):
        return build_error_response(error.status_code, error.detail, error.headers)
    if isinstance(error, RequestValidationError):
        messages = (f"{detail['loc'][-1]}: {detail['msg']}" for detail in error.errors())
        return build_error_response(400, "; ".join(messages))
    status_code = 503 if isinstance(error, ServiceUnavailableError) else 400
    return build_error_response(status_code, str(error))
