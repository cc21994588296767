"""Serves a service's method over HTTP: its parameters are the request's arguments."""

import inspect
import re
from collections.abc import Awaitable, Callable
from typing import Any, get_type_hints

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from wake_daemon.core.arguments import parse_arguments
from wake_daemon.core.errors import Refused
from wake_daemon.core.json_models import (
    OBJECT_DECODER,
    JsonModel,
    Malformed,
    decode_json,
)
from wake_daemon.core.mail import MailList, MailPage
from wake_daemon.http.responses import SuccessBody, create_json_response

IDEMPOTENCY_HEADER = "Idempotency-Key"
# The return types that are serialized as another type.
_RESPONSE_TYPES: dict[object, type] = {type(None): SuccessBody, MailList: MailPage}


class StrictArguments(JsonModel, forbid_unknown_fields=True):
    """Rejects unknown arguments: ignoring a misspelled `agent` would pause every agent."""


class UseCaseHandler:
    """Calls `function` with `get_service(request)` and the request's arguments.

    `result_key` wraps a list result, because every response body is a JSON object.
    """

    def __init__(
        self,
        get_service: Callable[[Request], object],
        function: Callable[..., Awaitable[Any]],
        result_key: str = "",
    ) -> None:
        self._get_service, self._function, self.result_key = get_service, function, result_key
        type_hints = get_type_hints(function, include_extras=True)
        self.accepts_idempotency_key = "idempotency_key" in type_hints
        fields = []
        for name, parameter in list(inspect.signature(function).parameters.items())[1:]:
            is_required = parameter.default is parameter.empty
            default = msgspec.NODEFAULT if is_required else parameter.default
            fields.append((name, type_hints[name], default))
        self.arguments_type = msgspec.defstruct(
            "Arguments", fields, bases=(StrictArguments,), kw_only=True
        )
        self.response_type: Any = _RESPONSE_TYPES.get(type_hints["return"], type_hints["return"])
        if result_key:
            self.response_type = msgspec.defstruct(
                f"{result_key.title()}List", [(result_key, self.response_type)]
            )

    async def __call__(self, request: Request) -> Response:
        raw_body = await request.body()
        try:
            body = decode_json(raw_body.decode("utf-8-sig").strip() or "{}", OBJECT_DECODER)
        except (Malformed, UnicodeDecodeError) as error:
            raise Refused(f"the body must be a JSON object in UTF-8: {error}") from None
        items = [*request.path_params.items(), *request.query_params.multi_items(), *body.items()]
        if self.accepts_idempotency_key:
            # The IETF draft quotes the value, and most clients do not.
            keys = request.headers.getlist(IDEMPOTENCY_HEADER)
            items += [("idempotencyKey", re.sub(r'^"(.*)"$', r"\1", key)) for key in keys]
        arguments = msgspec.structs.asdict(parse_arguments(self.arguments_type, items))
        result = await self._function(self._get_service(request), **arguments)
        if result is None:
            result = SuccessBody(True)
        elif isinstance(result, MailList):
            result = result.to_page()
        return create_json_response({self.result_key: result} if self.result_key else result)
