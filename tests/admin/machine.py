"""A Debian with systemd as pid 1, in namespaces and a cgroup of its own. It has no route out."""

import json
import os
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from tests.admin.images import build_debian_root
from tests.support import wait_until

PACKAGES = (
    *("systemd", "dbus", "libpam-systemd", "procps", "iproute2"),
    *("docker.io", "docker-compose", "postgresql-15"),
)
NAMESPACE_FLAGS = ("--pid", "--mount", "--net", "--uts", "--ipc", "--cgroup")
RECEIVER_PORT = 8080
# It listens on each interface of the machine's network namespace, which includes Docker's bridges.
RECEIVER_SOURCE = f"""
from http.server import BaseHTTPRequestHandler, HTTPServer

class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        with open("/srv/posts", "ab") as file:
            file.write(self.rfile.read(int(self.headers["Content-Length"])) + b"\\n")
        self.send_response(204)
        self.end_headers()

HTTPServer(("", {RECEIVER_PORT}), Handler).serve_forever()
"""


class Machine:
    def __init__(self, init_pid):
        self.root = Path(f"/proc/{init_pid}/root")
        self._prefix = ["nsenter", f"--target={init_pid}", *NAMESPACE_FLAGS, "env", "-i"]
        self._prefix += ["PATH=/usr/sbin:/usr/bin", "LANG=C.UTF-8", "HOME=/root"]

    def try_script(self, script):
        argv = [*self._prefix, "sh", "-ec", script]
        return subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True)

    def run_script(self, script):
        result = self.try_script(script)
        assert result.returncode == 0, "\n".join(
            [result.stdout, result.stderr, self.try_script("journalctl --lines=40").stdout]
        )
        return result.stdout.strip()

    def start_receiver(self):
        (self.root / "srv/receiver.py").write_text(RECEIVER_SOURCE)
        self.run_script("touch /srv/posts; systemd-run python3 /srv/receiver.py")

    def list_event_ids(self, source_id):
        """Return the distinct eventIds under which the receiver got `source_id`."""
        *lines, _ = (self.root / "srv/posts").read_text().split("\n")
        posts = [json.loads(line) for line in lines]
        return list({p["eventId"] for p in posts if source_id in p["payload"]["sourceEventIds"]})


@contextmanager
def create_cgroup():
    """Create a child of this process's cgroup, and remove it with all that is in it."""
    mounts = [each for each in psutil.disk_partitions(all=True) if each.fstype == "cgroup2"]
    if not mounts:
        pytest.skip("cgroup2 is not mounted")
    own_path = Path("/proc/self/cgroup").read_text().partition("0::")[2].strip()
    cgroup = Path(tempfile.mkdtemp(prefix="wake-test", dir=mounts[0].mountpoint + own_path))
    cgroup.chmod(0o755)
    try:
        yield cgroup
    finally:
        wait_until(lambda: "populated 0" in (cgroup / "cgroup.events").read_text())
        for directory, _, _ in os.walk(cgroup, topdown=False):
            os.rmdir(directory)


@contextmanager
def boot_machine():
    root = build_debian_root("debian-machine", PACKAGES)
    with tempfile.TemporaryDirectory(prefix="wake-machine") as directory, create_cgroup() as cgroup:
        argv = [
            *("sh", "-c", 'echo $$ >"$0" && exec "$@"', cgroup / "cgroup.procs"),
            *("unshare", *NAMESPACE_FLAGS, "--kill-child"),
            *("sh", Path(__file__).with_name("boot_machine.sh"), root.resolve()),
        ]
        with psutil.Popen(argv, cwd=directory, stdin=subprocess.DEVNULL) as process:

            def find_init():
                assert process.poll() is None, "the machine did not boot; see the captured output"
                return [each for each in process.children() if each.name() == "systemd"]

            try:
                machine = Machine(wait_until(find_init)[0].pid)
                wait_until(lambda: machine.try_script("loginctl list-users").returncode == 0, 120)
                yield machine
            finally:
                process.kill()  # its child is pid 1, whose end ends the whole namespace
