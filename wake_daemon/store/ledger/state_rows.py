"""Converts routes, digests and agents to and from their rows, for `delivery_state` alone."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeVar

import msgspec
from msgspec.structs import astuple

from wake_daemon.core.agent_state import AgentRecord
from wake_daemon.core.delivery import Handover
from wake_daemon.core.digest_state import Digest
from wake_daemon.core.json_models import encode_json
from wake_daemon.core.reasons import Reason
from wake_daemon.core.routes import Route
from wake_daemon.store.db import Transaction

Row = TypeVar("Row", Route, Digest, AgentRecord)
_TABLES = {Route: "routes r", Digest: "digests", AgentRecord: "agents"}
_DECODERS: dict[str, Callable[[str], object]] = {
    "reason": Reason.decode_column,
    "handover": msgspec.json.Decoder(Handover).decode,
}


async def load_rows(
    tx: Transaction, row_type: type[Row], condition: str, *params: object
) -> list[Row]:
    """The fields of `row_type` are the columns of its table."""
    rows = list(map(list, await tx.run_query(_build_query(row_type, condition), *params)))
    for index, decode_column in _list_decoders(row_type):
        for row in rows:
            if row[index]:
                row[index] = decode_column(row[index])
    return [msgspec.convert(row, row_type, strict=False) for row in rows]


@lru_cache
def _build_query(row_type: type[Row], condition: str) -> str:
    columns = ", ".join(row_type.__struct_fields__)
    return f"SELECT {columns} FROM {_TABLES[row_type]} WHERE {condition}"


@lru_cache
def _list_decoders(row_type: type[Row]) -> list[tuple[int, Callable[[str], object]]]:
    columns = enumerate(row_type.__struct_fields__)
    return [(index, _DECODERS[name]) for index, name in columns if name in _DECODERS]


async def save_rows(
    tx: Transaction, rows: Mapping[str, Row], stored: Mapping[str, Row] | None = None
) -> None:
    """Update `rows`, by key. Omitting the columns that equal `stored` spares their indexes."""
    if not rows:
        return
    columns = _get_columns(rows.values())
    key_name, *names = columns
    if stored is not None:
        stored_columns = _get_columns([stored[key] for key in rows])
        names = [name for name in names if columns[name] != stored_columns[name]]
    if names:
        table = _TABLES[type(next(iter(rows.values())))].split()[0]
        await tx.run_for_each(
            f"UPDATE {table} SET {' = ?, '.join(names)} = ? WHERE {key_name} = ?",
            _encode_rows({name: columns[name] for name in (*names, key_name)}),
        )


async def insert_digests(tx: Transaction, digests: Collection[Digest]) -> None:
    if digests:
        columns = _get_columns(digests)
        await tx.run_for_each(
            f"INSERT INTO digests ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})",
            _encode_rows(columns),
        )


def _get_columns(rows: Collection[Row]) -> dict[str, Sequence[Any]]:
    names = next(iter(rows)).__struct_fields__
    return dict(zip(names, zip(*map(astuple, rows), strict=True), strict=True))


def _encode_rows(columns: dict[str, Sequence[Any]]) -> list[tuple[Any, ...]]:
    if "reason" in columns:
        columns["reason"] = [each and each.encode_column() for each in columns["reason"]]
    if "handover" in columns:
        columns["handover"] = [each and encode_json(each) for each in columns["handover"]]
    return list(zip(*columns.values(), strict=True))
