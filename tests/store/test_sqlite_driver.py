"""The version check, and the values that apsw does not accept by itself."""

import os
import sys

import apsw
import pytest

from tests.support.sqlite import execute_script
from wake_daemon.core.errors import Broken
from wake_daemon.store.db import open_database
from wake_daemon.store.db.sqlite import Connection, ThreadedConnection
from wake_daemon.store.db.sqlite_driver import connect_file
from wake_daemon.store.graph.schema import GRAPH


@pytest.mark.parametrize("version", ["3.9.2", "3.40.1", "3.51.2"])
async def test_unsafe_sqlite_version_is_refused(tmp_path, monkeypatch, version):
    monkeypatch.setattr(apsw, "sqlite_lib_version", lambda: version)
    with pytest.raises(Broken, match=rf"^SQLite {version} .* 3\.51\.3 or later .*pip install .*$"):
        await open_database(str(tmp_path / "graph.sqlite"), GRAPH)


@pytest.mark.parametrize("version", ["3.51.3", "3.100.0"])
def test_safe_sqlite_version_is_accepted(monkeypatch, version):
    monkeypatch.setattr(apsw, "sqlite_lib_version", lambda: version)
    assert connect_file(":memory:").pragma("fullfsync") == 1


@pytest.mark.parametrize("connection_class", [Connection, ThreadedConnection])
@pytest.mark.parametrize("direction", ["ASC", "DESC"])
async def test_invalid_utf8_keeps_every_row_type_and_order(tmp_path, connection_class, direction):
    execute_script(
        tmp_path / "items.sqlite",
        """CREATE TABLE items (rank, value);
        INSERT INTO items VALUES (3, x'ff'), (1, CAST(x'61ff62' AS TEXT)), (2, 'é'), (4, NULL),
        (6, 1.5), (5, ''), (7, 'excluded')""",
    )
    connection = connection_class(str(tmp_path / "items.sqlite"))
    rows = await connection.run_query(
        f"""WITH chosen AS (SELECT * FROM items WHERE rank IN ?)
        SELECT rank, value FROM chosen ORDER BY rank {direction}""",
        [1, 2, 3, 4, 5, 6],
    )
    await connection.close()
    expected = [(1, "a\ufffdb"), (2, "é"), (3, b"\xff"), (4, None), (5, ""), (6, 1.5)]
    assert rows == (expected if direction == "ASC" else expected[::-1])


@pytest.mark.parametrize("name", ["a?mode=ro#b %41", os.fsdecode(b"\xff")])
def test_path_is_not_interpreted(tmp_path, name):
    if sys.platform == "darwin" and not name.isascii():
        pytest.skip("APFS rejects a file name that is not UTF-8")
    (directory := tmp_path / "stores").mkdir()
    connect_file(str(directory / name)).execute("CREATE TABLE items (value)")
    assert os.listdir(directory) == [name]
