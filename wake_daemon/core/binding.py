"""The record that pairs one graph with one ledger. Both stores hold a copy of it."""

from msgspec import Struct


class StoreBinding(Struct, frozen=True):
    graph_id: str
    generation: int  # incremented by `rebind`, which supersedes every earlier ledger
    graph_path: str
    ledger_path: str
