"""Snapshots of every public name. `UPDATE_SNAPSHOTS=1 pytest -m '' tests/snapshots` rewrites them.

This package imports only `wake_daemon` and the console script, so a rename of internals needs no
edit here. A change in `expected/` is a change that users see.
"""
