"""Converts the arguments of an MCP tool call or an HTTP request to their declared types."""

import re
from collections.abc import Iterable
from functools import cache
from typing import TypeVar

import msgspec
from msgspec import inspect

from wake_daemon.core.errors import Refused, parse_choice
from wake_daemon.core.json_models import Json

StructT = TypeVar("StructT", bound=msgspec.Struct)

# Harnesses add these to every tool call, for their own use.
HARNESS_ARGUMENTS = frozenset({"wait_for_previous"})


def parse_arguments(struct_type: type[StructT], arguments: Iterable[tuple[str, object]]) -> StructT:
    """Build `struct_type` from (name, value) pairs. Only a list argument may be repeated."""
    fields = _get_fields(struct_type)
    values: Json = {}
    for raw_name, raw_value in arguments:
        if raw_name in HARNESS_ARGUMENTS:
            continue
        if not fields:
            raise Refused(f"unknown argument {raw_name[:100]!r}; this call takes none")
        name = parse_choice("argument", raw_name, fields)
        if _is_absent(fields[name], raw_value):
            continue
        value = _convert_value(name, fields[name].type, raw_value)
        if isinstance(value, list) and isinstance(values.get(name), list):
            values[name] += value
        elif values.setdefault(name, value) != value:
            raise Refused(
                f"the argument {name!r} takes one value,"
                f" got {values[name]!r:.100} and {value!r:.100}"
            )
    try:
        return msgspec.convert(values, struct_type, strict=False)
    except (msgspec.ValidationError, UnicodeEncodeError) as error:
        raise Refused(f"bad arguments: {error}") from None


def split_list(text: str, *, on_whitespace: bool = False) -> list[str]:
    """Return the non-empty items of `text`, split at commas and optionally at whitespace."""
    items = re.split(r"[,\s]" if on_whitespace else ",", text)
    return [item.strip() for item in items if item.strip()]


@cache
def _get_fields(struct_type: type) -> dict[str, inspect.Field]:
    type_info = inspect.type_info(struct_type)
    assert isinstance(type_info, inspect.StructType)
    return {field.encode_name: field for field in type_info.fields}


def _get_alternatives(type_info: inspect.Type) -> list[inspect.Type]:
    if isinstance(type_info, inspect.Metadata):
        return _get_alternatives(type_info.type)
    if isinstance(type_info, inspect.UnionType):
        return [
            alternative for member in type_info.types for alternative in _get_alternatives(member)
        ]
    return [type_info]


def _is_absent(field: inspect.Field, value: object) -> bool:
    if value != "" or field.required:
        return value is None
    # For `str | None` the use case decides: an empty `agent` must not pause the whole team.
    kinds = {type(alternative) for alternative in _get_alternatives(field.type)}
    return kinds != {inspect.StrType, inspect.NoneType}


def _convert_value(name: str, type_info: inspect.Type, value: object) -> object:
    """Undo the encodings that callers apply. `msgspec.convert` validates the result."""
    alternatives = _get_alternatives(type_info)
    kinds = {type(alternative) for alternative in alternatives} - {inspect.NoneType}
    if kinds == {inspect.StrType}:
        return str(value) if type(value) is int else value
    if inspect.DictType in kinds and isinstance(value, str) and value.lstrip().startswith("{"):
        return _decode_json(name, value)
    for alternative in alternatives:
        if isinstance(alternative, inspect.CollectionType):
            return [
                _convert_value(name, alternative.item_type, item)
                for item in _convert_to_list(name, value)
            ]
    return value


def _convert_to_list(name: str, value: object) -> list[object]:
    if isinstance(value, str):
        value = _decode_json(name, value) if value.lstrip().startswith("[") else split_list(value)
    return value if isinstance(value, list) else [value]


def _decode_json(name: str, text: str) -> object:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError, UnicodeEncodeError) as error:
        raise Refused(f"the argument {name!r} is not valid JSON ({error}): {text!r:.100}") from None
