"""JSON responses, and the mapping from exceptions to error responses."""

from collections.abc import Mapping

import msgspec
import structlog
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from wake_daemon.core.errors import IdempotencyConflict, NotFound, Refused, Unauthorized, WakeError
from wake_daemon.core.json_models import JsonModel
from wake_daemon.core.prompt import sanitize_line
from wake_daemon.engine.supervisor import get_descriptor_shortage

AUTH_CHALLENGE_HEADERS = {"WWW-Authenticate": "Bearer"}
_STATUS_BY_ERROR_TYPE = {
    IdempotencyConflict: 422,
    Unauthorized: 403,
    NotFound: 404,
    Refused: 400,
    WakeError: 503,
}


class ErrorBody(JsonModel):
    error: str


class HealthBody(JsonModel):
    ok: bool
    stuck: list[str] = []  # loop names, from /healthz
    troubled: list[str] = []  # loop names, from /readyz


class SuccessBody(JsonModel):
    success: bool


def create_json_response(
    body: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(msgspec.json.encode(body), status, headers, "application/json")


async def create_error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return create_json_response(ErrorBody(error.detail), error.status_code, error.headers)
    for error_type, status in _STATUS_BY_ERROR_TYPE.items():
        if isinstance(error, error_type):
            return create_json_response(ErrorBody(sanitize_line(error, 1000)), status)
    if shortage := get_descriptor_shortage(error):
        return create_json_response(ErrorBody(f"the daemon is {shortage}"), 503)
    if not isinstance(error, ClientDisconnect):
        structlog.get_logger().error(
            "a request failed", path=sanitize_line(request.scope["path"], 200), exc_info=error
        )
    return create_json_response(ErrorBody("internal server error; see the daemon's log"), 500)
