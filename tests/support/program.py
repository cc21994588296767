"""The installed command, run as a user would run it."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.support import wait_until

COMMAND = str(Path(sys.executable).with_name("wake-daemon"))


class Program:
    def __init__(self, directory):
        self.directory = directory
        self.db, self.state_dir = str(directory / "graph.sqlite"), str(directory / "state")
        self.command, self.processes = [COMMAND], []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.wait()

    def build_environment(self, **settings):
        settings = {"db": self.db, "state_dir": self.state_dir, **settings}
        return os.environ | {f"WAKE_DAEMON_{k.upper()}": str(v) for k, v in settings.items()}

    def run_command(self, *args, stdin=None, **settings):
        return subprocess.run(
            [*self.command, *map(str, args)],
            input=stdin or "",
            env=self.build_environment(**settings),
            cwd=self.directory,
            capture_output=True,
            text=True,
        )

    def __call__(self, *args, **settings):
        """Run a command that must succeed, and return its JSON."""
        result = self.run_command(*args, "--json", **settings)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    def expect_refusal(self, *args, **settings):
        """Run a command that must fail with one line, and return that line."""
        result = self.run_command(*args, **settings)
        assert result.returncode != 0, result.stdout
        assert result.stderr.count("\n") == 1, result.stderr
        return result.stderr

    def start_daemon(self, *args, **settings):
        """Start `run` and wait until it is ready. `.log` and `.out` are its output paths."""
        log, out = (
            self.directory / f"daemon{len(self.processes)}.{suffix}" for suffix in ("log", "out")
        )
        with log.open("w") as stderr, out.open("w") as stdout:
            process = subprocess.Popen(
                [*self.command, "run", *map(str, args)],
                env=self.build_environment(**settings),
                stdout=stdout,
                stderr=stderr,
            )
        process.log, process.out = log, out
        self.processes.append(process)
        wait_until(lambda: '"running"' in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        return process
