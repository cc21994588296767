"""Wakes AI agents when there is work for them: once per event, and none lost.

async with wake_daemon.connect() as team:
    await team.add_agents("@alice", "@bob")
    await team.mailbox("@alice").send("@bob", "Review the fix", task=True)
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from wake_daemon.api import *  # noqa: F403
    from wake_daemon.team import Team as Team
else:

    def __getattr__(name: str) -> object:
        """Import the exported types at their first use, since every hook imports this module."""
        if name == "__all__":
            return [*import_module("wake_daemon.api").__all__, "connect"]
        if name[:1].isupper() and name in (api := import_module("wake_daemon.api")).__all__:
            return getattr(api, name)
        raise AttributeError(f"module 'wake_daemon' has no attribute {name!r}")


def connect(config: str | os.PathLike[str] | None = None, **settings: Any) -> "Team":
    """Return a `Team` on the CLI's stores. `settings`, such as `db`, correspond to its flags."""
    # Imported here so that a hook, which runs on every turn, does not load these modules.
    from wake_daemon.config.loader import load_settings
    from wake_daemon.store.stores import Stores
    from wake_daemon.team import Team

    return Team(Stores(load_settings(config, **settings)))
