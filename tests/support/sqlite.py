"""Direct access to SQLite files, through the product's library.

A second library, such as the standard `sqlite3`, would drop the locks that this process holds.
"""

from contextlib import closing

import apsw


def open_sqlite(path, timeout_seconds=5):
    """Return a context manager for a connection to `path` in autocommit mode."""
    connection = apsw.Connection(str(path))
    connection.set_busy_timeout(timeout_seconds * 1000)
    return closing(connection)


def execute_script(path, script):
    with open_sqlite(path) as connection:
        connection.execute(script).fetchall()  # apsw stops at the first unread row


def copy_database(source, target):
    """Overwrite the connection `target` with the contents of `source`, and return it."""
    with target.backup("main", source, "main") as backup:
        backup.step()
    return target


def trace_statements(connection, callback):
    """Call `callback` with each statement's SQL, parameters included, before it runs."""

    def report_statement(cursor, sql, params):
        callback(cursor.expanded_sql)
        return True

    connection.exec_trace = report_statement
