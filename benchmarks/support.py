"""Shared by the benchmarks: processes, a receiver, routes and tables."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import urlopen

import psutil

import wake_daemon

ROOT = Path(__file__).parents[1]
COMMAND = str(Path(sys.executable).with_name("wake-daemon"))


@contextmanager
def create_directory():
    """Create it in the checkout, since /tmp may be in memory, where a sync costs nothing."""
    (ROOT / ".cache").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ROOT / ".cache") as name:
        yield Path(name)


def build_environment(home, **settings):
    """Return a minimal environment, with `settings` as WAKE_DAEMON_* variables."""
    variables = {f"WAKE_DAEMON_{key.upper()}": str(value) for key, value in settings.items()}
    return {"PATH": os.environ["PATH"], "HOME": str(home), "PYTHONPATH": str(ROOT), **variables}


@contextmanager
def start_process(*argv, **options):
    """Start a process in its own group, and kill the group at the end of the block."""
    process = subprocess.Popen(list(map(str, argv)), start_new_session=True, **options)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextmanager
def suspend_process(process):
    """Suspend `process` while its backlog is written, so that no timing includes its start."""
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


class Receiver:
    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}"

    def wait_for_events(self, event_count, prefix="wake", timeout=600):
        """Wait for the events under /PREFIX. Return (monotonic time, event count) per POST."""
        with urlopen(f"{self.url}/{event_count}/{prefix}", timeout=timeout) as response:
            return json.load(response)


@contextmanager
def start_receiver():
    argv = sys.executable, "-m", "benchmarks.receiver"
    with start_process(*argv, stdout=subprocess.PIPE, cwd=ROOT) as process:
        yield Receiver(int(process.stdout.readline()))


def get_store_paths(home):
    return {"db": home / "graph.sqlite", "state_dir": home / "state"}


def connect_team(home, **settings):
    return wake_daemon.connect(os.devnull, **get_store_paths(home) | settings)


@contextmanager
def start_daemon(home, **settings):
    """Start `wake-daemon run` on a free port, and wait until it is running."""
    env = build_environment(home, **get_store_paths(home) | {"listen": "127.0.0.1:0"} | settings)
    log = home / "daemon.log"
    with log.open("w") as file, start_process(COMMAND, "run", env=env, stderr=file) as process:
        while '"running"' not in log.read_text():
            assert process.poll() is None, log.read_text()
            time.sleep(0.02)
        yield process


async def add_routes(team, count, url, name="agent", **options):
    """Add @sender and `count` agents with a webhook each. Return those agents."""
    names = [f"@{name}{index}" for index in range(count)]
    await team.add_agents("@sender", *names)
    await asyncio.gather(*(team.subscribe(each, webhook=url, **options) for each in names))
    return names


async def send_messages(team, names, count, **options):
    """Send `count` messages to `names` in rotation. Each adds three log rows."""
    sender = team.mailbox("@sender")
    for start in range(0, count, 2000):
        await asyncio.gather(
            *(
                sender.send(
                    names[index % len(names)], f"Review change {index}", "Please.", **options
                )
                for index in range(start, min(start + 2000, count))
            )
        )


def get_cpu_seconds(process):
    """Read the scheduler's nanoseconds: clock ticks are too coarse for an idle process."""
    pids = [process.pid, *(child.pid for child in psutil.Process(process.pid).children(True))]
    threads = (each for pid in pids for each in Path(f"/proc/{pid}/task").glob("*/schedstat"))
    return sum(int(each.read_text().split()[0]) for each in threads) / 1e9


def get_peak_megabytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def wait_until_idle(process):
    """Wait until `process` uses less than a tenth of a core."""
    while True:
        before = get_cpu_seconds(process)
        time.sleep(0.5)
        if get_cpu_seconds(process) - before < 0.05:
            return


def get_percentile(values, fraction):
    return sorted(values)[min(int(len(values) * fraction), len(values) - 1)]


def print_table(header, rows):
    def format_cell(value):
        if isinstance(value, float):
            return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
        return str(value)

    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(format_cell, row)), "|")
    print(flush=True)
