"""Edits JSON with comments as text, preserving every character outside the edited value."""

import json
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from msgspec import Struct

KeyPath = tuple[str | int, ...]

_STRING = r'"(?:[^"\\\n]|\\.)*"'
_COMMENT = r"//[^\n]*|/\*[\s\S]*?\*/"
# Group 1 is the next token after any whitespace and comments. It is empty at the end of the text.
_TOKEN = re.compile(rf"(?:\s|{_COMMENT})*+({_STRING}|[\w.+-]+|[\s\S]|\Z)")


class _Node(Struct):
    """A value, with its offsets in the text."""

    start: int  # of its key, if it has one
    value_start: int
    end: int
    value: Any
    children: dict[str | int, "_Node"] = {}
    comma_end: int = 0  # 0 if no comma follows the value


def _read_token(text: str, offset: int) -> re.Match[str]:
    return next(_TOKEN.finditer(text, offset))


def _parse_value(text: str, offset: int) -> _Node:
    token = _read_token(text, offset)
    start, end = token.span(1)
    if token[1] not in ("{", "["):
        try:
            return _Node(start, start, end, json.loads(token[1]))
        except ValueError:
            raise json.JSONDecodeError("Expecting a value", text, start) from None
    is_object = token[1] == "{"
    closing_bracket = "}" if is_object else "]"
    children: dict[str | int, _Node] = {}
    child = None
    while (token := _read_token(text, end))[1] != closing_bracket:
        if child and not child.comma_end:
            raise json.JSONDecodeError(
                f"Expecting ',' or '{closing_bracket}'", text, token.start(1)
            )
        key: str | int = len(children)
        if is_object:
            colon = _read_token(text, token.end())
            if colon[1] != ":" or token[1][0] != '"' or (key := json.loads(token[1])) in children:
                raise json.JSONDecodeError("Expecting a new key in quotes", text, token.start(1))
            end = colon.end()
        child = children[key] = _parse_value(text, end)
        child.start, end = token.start(1), child.end
        if (comma := _read_token(text, end))[1] == ",":
            child.comma_end = end = comma.end()
    values = {key: child.value for key, child in children.items()}
    return _Node(start, start, token.end(), values if is_object else [*values.values()], children)


@lru_cache(maxsize=1)
def _parse_root(text: str) -> _Node:
    root = _parse_value(text, 0)
    if (token := _read_token(text, root.end))[1]:
        raise json.JSONDecodeError("Extra data", text, token.start(1))
    return root


def _format_pointer(path: KeyPath) -> str:
    return "".join(f"/{key}" for key in path)


class Document:
    """Raises ValueError for invalid JSON, and for a container of the wrong type on a `path`."""

    def __init__(self, text: str) -> None:
        self.text = text if text.strip() else "{}\n"
        self.get_value(("",))  # raises unless the root is an object

    def _find_nodes(self, path: KeyPath) -> list[_Node]:
        """Return the root and the nodes along `path`, as far as they exist."""
        nodes = [_parse_root(self.text)]
        for depth, key in enumerate(path):
            if not isinstance(nodes[-1].value, list if isinstance(key, int) else dict):
                name = ".".join(map(str, path[:depth])) or "the root value"
                expected = "a list" if isinstance(key, int) else "an object"
                raise ValueError(f"{name} is not {expected}")
            if key not in nodes[-1].children:
                break
            nodes.append(nodes[-1].children[key])
        return nodes

    def get_value(self, path: KeyPath) -> Any:
        nodes = self._find_nodes(path)
        return nodes[-1].value if len(nodes) > len(path) else None

    def describe_containers(self, paths: Iterable[KeyPath]) -> dict[str, str]:
        """Map the pointer of each container among `paths` to its text without members."""
        containers = {}
        for path in paths:
            if isinstance(self.get_value(path), dict | list):
                node = self._find_nodes(path)[-1]
                text = self.text[node.value_start : node.end]
                containers[_format_pointer(path)] = (
                    text[0] + text[-1] if text[1:-1].strip() else text
                )
        return containers

    def set_value(self, path: KeyPath, value: Any) -> None:
        """Create missing parents. An index past the end of a list appends."""
        text, nodes = self.text, self._find_nodes(path)
        node, missing_keys = nodes[-1], path[len(nodes) - 1 :]
        indent = (re.findall(r'(?m)^([ \t]+)"', text) or ["  "])[0]
        for key in reversed(missing_keys[1:]):
            value = [value] if isinstance(key, int) else {key: value}
        newline = ("\r\n" if "\r\n" in text else "\n") + indent * (len(nodes) - 1)
        inserted = json.dumps(value, indent=indent, ensure_ascii=False)
        if not missing_keys:
            if node.value != value:
                self.text = (
                    text[: node.value_start] + inserted.replace("\n", newline) + text[node.end :]
                )
            return
        if isinstance(missing_keys[0], str):
            inserted = f"{json.dumps(missing_keys[0])}: {inserted}"
        inserted = ("\n" + inserted).replace("\n", newline + indent)
        head = text[: node.end - 1].rstrip()
        tail = text[len(head) :]
        if len(head) == node.value_start + 1:
            tail = newline + tail.lstrip()
        elif node.children and (last_child := [*node.children.values()][-1]).comma_end:
            inserted += ","
        elif node.children:
            head = f"{head[: last_child.end]},{head[last_child.end :]}"
        self.text = head + inserted + tail

    def remove_value(self, path: KeyPath, retained: Mapping[str, str] = {}) -> None:
        """Remove `path` and each parent that becomes empty.

        The root stays, as do the containers in `retained`, a result of `describe_containers`.
        """
        if len(nodes := self._find_nodes(path)) <= len(path):
            return
        text, (parent, node) = self.text, nodes[-2:]
        head, tail = text[: node.start], text[node.end :]
        if node.comma_end:
            tail = text[node.end : node.comma_end - 1] + text[node.comma_end :]
        comma_ends = [
            each.comma_end for each in parent.children.values() if each.start < node.start
        ]
        previous_end = max([parent.value_start + 1, *comma_ends])
        comments = re.findall(_COMMENT, head[previous_end:])
        follows_line_comment = bool(comments) and comments[-1].startswith("//")
        # Without its line break, a line comment would extend over the start of `tail`.
        if not follows_line_comment or re.match(r"[ \t]*\r?\n", tail):
            head = re.sub(r"\r?\n[ \t]*\Z", "", head)
        if comma_ends and not node.comma_end:
            head = head[: previous_end - 1] + head[previous_end:]
        self.text = text = head + tail
        parent = self._find_nodes(path[:-1])[-1]
        if text[parent.value_start + 1 : parent.end - 1].strip():
            return
        empty_text = retained.get(_format_pointer(path[:-1]))
        if empty_text is None and path[:-1]:
            self.remove_value(path[:-1], retained)
        else:
            self.text = text[: parent.value_start] + (empty_text or "{}") + text[parent.end :]
