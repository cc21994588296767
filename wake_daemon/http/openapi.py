"""Generates the OpenAPI document from the endpoint table."""

import json
import re
from importlib.metadata import version
from typing import Any, get_args, is_typeddict

import msgspec

from wake_daemon.core import json_types
from wake_daemon.core.json_models import Json
from wake_daemon.http.endpoints import ENDPOINTS
from wake_daemon.http.endpoints.base import Endpoint
from wake_daemon.http.responses import ErrorBody
from wake_daemon.http.use_case import IDEMPOTENCY_HEADER, UseCaseHandler
from wake_daemon.store.graph.idempotency import KEY_TTL_SECONDS

# Generated clients use a schema's name, so it stays when its class is renamed.
_PUBLIC_NAMES = {
    "TaskBoard": "Board",
    "TaskCard": "Card",
    "TraceEntry": "Chapter",
    "PermissionResult": "Done",
    "TimelineEntry": "Entry",
    "MarkResult": "Marked",
    "MoveResult": "Moved",
    "ResyncResult": "Resync",
    "SendResult": "Sent",
    "TraceStep": "Step",
    "DeliveryTrace": "Story",
    "SubscribeResult": "Subscribed",
    "ErrorBody": "Error",
    "SuccessBody": "Success",
    "HealthBody": "Health",
}
_STREAM_DESCRIPTION = "Server-sent events. The data of each `message` event is an `Event`."
_STREAM_PARAMETERS = [
    {"name": "since", "in": "query", "schema": {"type": "integer"}},
    {"name": "Last-Event-ID", "in": "header", "schema": {"type": "string"}},
]


def build_openapi_document() -> Json:
    endpoints = [endpoint for endpoint in ENDPOINTS if endpoint.summary]
    # Most of these are referred to by name only, so no response type leads to them.
    dictionary_types = [
        value
        for name, value in vars(json_types).items()
        if is_typeddict(value) and not name.startswith("_") and value is not json_types.Gap
    ]
    response_types = list(map(_get_response_type, endpoints))
    type_schemas, schemas = _generate_schemas([*response_types, ErrorBody, *dictionary_types])
    response_schemas = type_schemas[: len(response_types)]
    paths: dict[str, Json] = {}
    for endpoint, response_schema in zip(endpoints, response_schemas, strict=True):
        operations = paths.setdefault(endpoint.route.path_format, {})
        operations[endpoint.method.lower()] = _build_operation(endpoint, response_schema, schemas)
    schemas["Event"] = {"oneOf": _create_member_refs(json_types.Event)}
    schemas["EventPayload"] = {"anyOf": _create_member_refs(json_types.EventPayload)}
    return {
        "openapi": "3.1.0",
        "info": {"title": "wake-daemon", "version": version("wake-daemon")},
        "security": [{"token": []}],
        "paths": paths,
        "webhooks": {"wake": {"post": _build_wake_operation()}},
        "components": {
            "schemas": {
                _get_public_name(name): _set_title(schema, _get_public_name(name))
                for name, schema in schemas.items()
            },
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _get_response_type(endpoint: Endpoint) -> Any:
    handler = endpoint.handler
    return handler.response_type if isinstance(handler, UseCaseHandler) else endpoint.response_type


def _generate_schemas(types: list[Any]) -> tuple[list[Json], dict[str, Json]]:
    """Return the schema of each of `types`, and by class name the schemas that they refer to."""
    generated = msgspec.json.schema_components(types, ref_template="{name}")
    schemas, components = json.loads(json.dumps(generated), object_hook=_normalize_schema)
    return schemas, components


def _normalize_schema(schema: Json) -> Json:
    """Rewrite msgspec's output to the forms from which client generators derive a type."""
    if "$ref" in schema:
        return _create_ref(schema["$ref"])
    if len(schema.get("enum", ())) == 1:
        return {"type": "string", "const": schema["enum"][0]}
    if schema.get("type") == "array":
        return {"items": {}} | schema
    return schema


def _get_public_name(class_name: str) -> str:
    return _PUBLIC_NAMES.get(class_name, class_name)


def _create_ref(class_name: str) -> Json:
    return {"$ref": f"#/components/schemas/{_get_public_name(class_name)}"}


def _create_member_refs(union: object) -> list[Json]:
    return [_create_ref(member.__name__) for member in get_args(union)]


def _set_title(schema: Json, title: str) -> Json:
    """Replace the class name, and omit the class docstring: both are internal."""
    return {key: value for key, value in schema.items() if key != "description"} | {"title": title}


def _build_wake_operation() -> Json:
    return {
        "summary": "A wake, signed as in Standard Webhooks",
        "security": [],
        "requestBody": {"required": True, **_build_content(_create_ref("Digest"))},
        "responses": {"2XX": {"description": "Received"}},
    }


def _build_operation(endpoint: Endpoint, response_schema: Json, schemas: dict[str, Json]) -> Json:
    """Add the request body to `schemas`, so that generators name its class after the operation."""
    path = endpoint.route.path_format.removeprefix("/v1")
    operation_id = "".join(re.findall(r"[A-Za-z]+", f"{endpoint.method} {path}".title()))
    operation: Json = {"operationId": operation_id, "summary": endpoint.summary}
    content = _build_content(response_schema, endpoint.media_type)
    error_content = _build_content(_create_ref(ErrorBody.__name__))
    responses = {
        "200": {"description": "Success", **content},
        "default": {"description": "Refused, with the cause", **error_content},
    }
    if isinstance(endpoint.handler, UseCaseHandler):
        operation["tags"] = endpoint.roles[:1]
        operation |= _describe_request(endpoint, endpoint.handler, operation_id, schemas)
    elif endpoint.is_stream:
        operation |= {"tags": endpoint.roles[:1], "parameters": _STREAM_PARAMETERS}
        responses["200"]["description"] = _STREAM_DESCRIPTION
    elif endpoint.is_public:
        operation["security"] = []
        responses["503"] = {"description": "The check failed", **content}
    if "requestBody" in operation:
        text_content = _build_content({"type": "string"}, "text/plain")
        responses["413"] = {"description": "The body is too large", **text_content}
    return operation | {"responses": responses}


def _describe_request(
    endpoint: Endpoint, handler: UseCaseHandler, operation_id: str, schemas: dict[str, Json]
) -> Json:
    _, components = _generate_schemas([handler.arguments_type])
    (body,) = components.values()
    properties, parameters = body["properties"], []
    for name in list(properties):
        is_in_path = name in endpoint.route.param_convertors
        if is_in_path or endpoint.method in ("GET", "DELETE"):
            parameters.append(
                {
                    "name": name,
                    "in": "path" if is_in_path else "query",
                    "required": is_in_path or name in body["required"],
                    "schema": properties.pop(name),
                }
            )
    if handler.accepts_idempotency_key:
        description = f"A repeat within {KEY_TTL_SECONDS // 86_400} days returns the first result."
        header = {"name": IDEMPOTENCY_HEADER, "in": "header", "description": description}
        parameters.append(header | {"schema": {"type": "string"}})
    if not properties:
        return {"parameters": parameters}
    body["required"] = [name for name in body["required"] if name in properties]
    schemas[operation_id] = body
    content = _build_content(_create_ref(operation_id))
    return {
        "parameters": parameters,
        "requestBody": {"required": bool(body["required"]), **content},
    }


def _build_content(schema: Json, media_type: str = "application/json") -> Json:
    return {"content": {media_type: {"schema": schema}}}
