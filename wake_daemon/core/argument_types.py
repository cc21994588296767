"""Refuses a Python caller's argument of the wrong type, before it can fail deep in a use case."""

import inspect
from collections.abc import Callable, Sequence
from functools import cache, wraps
from types import NoneType, UnionType
from typing import Annotated, Any, NamedTuple, TypeVar, Union, get_args, get_origin

from wake_daemon.core.errors import Refused

ClassT = TypeVar("ClassT", bound=type)


class _Parameter(NamedTuple):
    declared: inspect.Parameter
    has_type: Callable[[object], bool]

    def check_value(self, value: object) -> object:
        """Return `value`, or the default in place of None, as for `null` over HTTP."""
        if value is None and self.declared.default is not self.declared.empty:
            return self.declared.default
        if self.has_type(value):
            return value
        raise Refused(
            f"{self.declared.name} must be {_describe_type(self.declared.annotation)},"
            f" got a value of the type {type(value).__name__}"
        )


class _Parameters(NamedTuple):
    positional: list[_Parameter]
    variadic: _Parameter | None
    by_name: dict[str, _Parameter]


def check_argument_types(cls: ClassT) -> ClassT:
    """Make each public method of `cls` check its arguments against their annotations."""
    for name, member in list(vars(cls).items()):
        if inspect.isfunction(member) and not name.startswith("_"):
            setattr(cls, name, _wrap_method(member))
    return cls


def _wrap_method(method: Callable[..., Any]) -> Callable[..., Any]:
    def call_method(self: object, /, *args: Any, **kwargs: Any) -> Any:
        """An argument without a parameter is passed on, so that Python raises its TypeError."""
        positional, variadic, by_name = _parse_parameters(method)
        values = list(args)
        for index, value in enumerate(args):
            if parameter := positional[index] if index < len(positional) else variadic:
                values[index] = parameter.check_value(value)
        for name, value in kwargs.items():
            if name in by_name:
                kwargs[name] = by_name[name].check_value(value)
        return method(self, *values, **kwargs)

    async def await_method(*args: Any, **kwargs: Any) -> Any:
        return await call_method(*args, **kwargs)

    return wraps(method)(await_method if inspect.iscoroutinefunction(method) else call_method)


@cache
def _parse_parameters(method: Callable[..., Any]) -> _Parameters:
    """Cached, because `Signature.bind` at each call costs as much as a short query."""
    positional, variadic, by_name = [], None, {}
    for declared in list(inspect.signature(method).parameters.values())[1:]:
        parameter = _Parameter(declared, _build_type_check(declared.annotation))
        if declared.kind is declared.VAR_POSITIONAL:
            variadic = parameter
        else:
            by_name[declared.name] = parameter
        if declared.kind is declared.POSITIONAL_OR_KEYWORD:
            positional.append(parameter)
    return _Parameters(positional, variadic, by_name)


def _build_type_check(annotation: Any) -> Callable[[object], bool]:
    origin, members = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _build_type_check(members[0])
    if origin in (Union, UnionType):
        checks = list(map(_build_type_check, members))
        return lambda value: any(has_type(value) for has_type in checks)
    if origin is Sequence:
        has_item_type = _build_type_check(members[0])
        # One item of each type, because the list's length has not been checked yet.
        return lambda value: (
            isinstance(value, list | tuple | set | frozenset)
            and all(map(has_item_type, {type(item): item for item in value}.values()))
        )
    classes = (int, float) if annotation is float else origin or annotation
    return lambda value: isinstance(value, classes)


def _describe_type(annotation: Any) -> str:
    origin, members = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _describe_type(members[0])
    if origin in (Union, UnionType):
        return " or ".join(_describe_type(member) for member in members if member is not NoneType)
    if origin is Sequence:
        return f"a list of {_describe_type(members[0])}"
    return str((origin or annotation).__name__)
