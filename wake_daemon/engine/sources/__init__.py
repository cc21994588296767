"""Where events come from. docs/architecture.md explains how to add a source."""
