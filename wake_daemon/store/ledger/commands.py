"""Command lines that the operator has registered. The graph stores only their names."""

import json
import os
import re
from hashlib import sha256
from typing import NamedTuple

from wake_daemon.store.db import Transaction


class Command(NamedTuple):
    argv: list[str]
    cwd: str


def derive_name(argv: list[str], cwd: str) -> str:
    program = re.sub(r"[^\w.-]", "_", os.path.basename(argv[0]), flags=re.ASCII)
    return f"{program[:40]}-{sha256(json.dumps([argv, cwd]).encode()).hexdigest()[:12]}"


async def register_command(tx: Transaction, argv: list[str], cwd: str) -> None:
    await tx.run_query(
        """INSERT INTO commands (name, argv, cwd) VALUES (?, ?, ?)
        ON CONFLICT (name) DO UPDATE SET unused_since = NULL""",
        derive_name(argv, cwd),
        json.dumps(argv),
        cwd,
    )


async def find_command(tx: Transaction, name: str) -> Command | None:
    if not (row := await tx.fetch_row("SELECT argv, cwd FROM commands WHERE name = ?", name)):
        return None
    argv_json, cwd = row
    return Command(json.loads(argv_json), cwd)
