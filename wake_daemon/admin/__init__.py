"""Backup, restore, compaction, the move to PostgreSQL, and the daemon's service."""
