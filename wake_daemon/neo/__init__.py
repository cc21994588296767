"""Integration with Neo.mjs: its checkout, its daemon's state files, and its transports."""

NEO_DAEMON_NOTICE_KEY = ("neo", "daemon")  # of the alert that lasts while Neo's daemon runs
