"""Edits TOML as text, since tomlkit moves keys and comments when it adds or removes a table."""

import json
import re
import tomllib
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import Struct

from wake_daemon.harnesses.config_files.jsonc import KeyPath

_TOKEN = re.compile(
    r'"""(?:\\[\s\S]|[^\\])*?"{3,5}'
    r"|'''[\s\S]*?'{3,5}"
    r'|"(?:\\.|[^"\\])*"'
    r"|'[^']*'"
    r"|#.*|[\n=,\[\]{}]|[^ \t\r\n\"'#=,\[\]{}]+"
)


class _Statement(Struct):
    """A table header or a key/value pair, with its offsets in the text."""

    path: KeyPath
    start: int
    end: int
    value_start: int | None = None  # None for a header
    is_inline: bool = False  # a member of an inline table


def _parse_key(text: str) -> tuple[str, ...]:
    path, value = [], tomllib.loads(f"{text} = 0")
    while isinstance(value, dict):
        ((key, value),) = value.items()
        path.append(key)
    return tuple(path)


def _scan_statements(text: str, start: int, end: int, table: KeyPath = ()) -> list[_Statement]:
    """List the statements of valid TOML. With a `table`, the range is an inline table's body."""
    is_inline = bool(table)
    groups: list[list[re.Match[str]]] = [[]]
    depth = 0
    for token in _TOKEN.finditer(text, start, end):
        if token[0] in ("[", "{"):
            depth += 1
        elif token[0] in ("]", "}"):
            depth -= 1
        if depth == 0 and token[0] in ("\n", ","):
            groups.append([])
        elif not token[0].startswith("#"):
            groups[-1].append(token)
    statements = []
    for tokens in filter(None, groups):
        start, end = tokens[0].start(), tokens[-1].end()
        if tokens[0][0] == "[":
            table = _parse_key(text[start:end].strip("[]"))
            statements.append(_Statement(table, start, end))
            continue
        equals_index = [token[0] for token in tokens].index("=")
        path = table + _parse_key(text[start : tokens[equals_index].start()])
        value = tokens[equals_index + 1]
        statements.append(_Statement(path, start, end, value.start(), is_inline))
        if value[0] == "{":
            statements += _scan_statements(text, value.end(), end - 1, path)
    return statements


def _format_pair(path: KeyPath, value: Any) -> str:
    """`path` must consist of bare keys."""
    return f"{'.'.join(map(str, path))} = {_format_value(value)}"


def _format_value(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(_format_pair((key,), item) for key, item in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False)


class Document:
    """The TOML counterpart of `jsonc.Document`. Raises ValueError for invalid TOML."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.get_value(())  # raises for invalid TOML

    def get_value(self, path: KeyPath) -> Any:
        value: Any = tomllib.loads(self.text, parse_float=str)  # as floats, nan != nan
        for depth, key in enumerate(path):
            if not isinstance(value, dict):
                raise ValueError(f"{'.'.join(map(str, path[:depth]))} is not a table")
            if (value := value.get(key)) is None:
                break
        return value

    def describe_containers(self, paths: Iterable[KeyPath]) -> dict[str, str]:
        """`remove_value` never removes a parent's header or braces, so none is recorded."""
        return {}

    def set_value(self, path: KeyPath, value: Any) -> None:
        """Replace a value, add a key to an existing table, or append a table to the file."""
        if self.get_value(path) == value:
            return
        text, newline = self.text, "\r\n" if "\r\n" in self.text else "\n"
        ancestors = [
            each
            for each in _scan_statements(text, 0, len(text))
            if each.path == path[: len(each.path)]
        ]
        nearest = max(ancestors, key=lambda each: len(each.path), default=None)
        if nearest and nearest.value_start is not None:
            if nearest.path == path:
                start, end, inserted = nearest.value_start, nearest.end, _format_value(value)
            else:
                start = end = len(text[: nearest.end - 1].rstrip())
                separator = ", " if self.get_value(nearest.path) else ""
                inserted = separator + _format_pair(path[len(nearest.path) :], value)
        elif isinstance(value, dict):
            # Only at the end of the file can a header capture no key and displace no comment.
            lines = [
                f"[{'.'.join(map(str, path))}]",
                *(_format_pair((key,), item) for key, item in value.items()),
            ]
            start = end = len(text)
            inserted = (newline if text else "") + newline.join(lines) + newline
        else:
            start = end = nearest.end if nearest else 0
            pair = _format_pair(path[len(nearest.path) :] if nearest else path, value)
            inserted = newline + pair if nearest else pair + newline
        self.text = text[:start] + inserted + text[end:]

    def remove_value(self, path: KeyPath, retained: Mapping[str, str] = {}) -> None:
        """Remove the statements at and below `path`. Comments on their own lines stay."""
        while statements := [
            each
            for each in _scan_statements(self.text, 0, len(self.text))
            if each.path[: len(path)] == path
        ]:
            self._remove_statement(statements[-1])

    def _remove_statement(self, statement: _Statement) -> None:
        head, tail = self.text[: statement.start], self.text[statement.end :]
        if statement.is_inline:
            head, comma_count = re.subn(r",[ \t]*\Z", "", head)
            if not comma_count:
                tail = re.sub(r"\A[ \t]*,[ \t]*", "", tail)
        else:
            head, tail = head.rstrip(" \t"), tail.partition("\n")[2]
            if statement.value_start is None and (not tail or head.endswith(("\n\n", "\n\r\n"))):
                head = re.sub(r"\r?\n\Z", "", head)  # the separator that `set_value` wrote
        self.text = head + tail
