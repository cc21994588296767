"""`wake-daemon watch`: its start, its watcher process, and the reports of its state."""
