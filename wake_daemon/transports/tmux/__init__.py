"""Types a wake into a tmux pane, only when that is safe. See docs/terminals.md."""
