"""Debian root file systems, and the container image that buildah builds on one."""

import fcntl
import json
import os
import shutil
import subprocess
import sys

from tests.support import ROOT, require_program

CA_BUNDLE_PATH = "/etc/ssl/certs/ca-certificates.crt"
REAL_ENVIRONMENT = dict(os.environ)  # before the tests clear it; it configures the mirrors


def run_command(*argv, **options):
    result = subprocess.run(list(map(str, argv)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout.strip()


def build_debian_root(name="debian-bookworm", packages=()):
    """Return a root file system with Python and `packages`, from this machine's mirror."""
    root = ROOT / ".cache" / name
    root.parent.mkdir(exist_ok=True)
    with root.with_suffix(".lock").open("w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        if not root.exists():
            mirrors = run_command(
                "apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian"
            )
            shutil.rmtree(partial := root.with_suffix(".partial"), ignore_errors=True)
            included = ",".join(("python3", "python3-venv", "ca-certificates", *packages))
            options = "--variant=minbase", f"--include={included}"
            command = (
                require_program("debootstrap"),
                *options,
                "bookworm",
                partial,
                *mirrors.split()[:1],
            )
            run_command(*command, env=REAL_ENVIRONMENT)
            partial.rename(root)
    return root


class Image:
    def __init__(self, directory):
        storage_options = "--root", directory / "store", "--runroot", directory / "run"
        self.command = [
            require_program("buildah"),
            "--storage-driver",
            "vfs",
            *map(str, storage_options),
        ]
        self.env = {"PATH": os.environ["PATH"], "HOME": directory, "BUILDAH_ISOLATION": "chroot"}
        base = self("from", "scratch")
        self("add", "--quiet", base, build_debian_root(), "/")
        self("config", "--env", "PATH=/usr/sbin:/usr/bin:/sbin:/bin", base)
        self("commit", "--quiet", "--rm", base, "localhost/base")
        # Mounted only for the build: the machine's certificates and package index, if any.
        settings = run_command(sys.executable, "-m", "pip", "config", "list", env=REAL_ENVIRONMENT)
        index_urls = [
            line.partition("=")[2] for line in settings.splitlines() if ".index-url=" in line
        ]
        lines = [
            "[global]",
            "cert = /run/pip/ca.crt",
            *(f"index-url = {url[1:-1]}" for url in index_urls[:1]),
        ]
        (pip_directory := directory / "pip").mkdir()
        (pip_directory / "pip.conf").write_text("\n".join(lines))
        shutil.copy(REAL_ENVIRONMENT.get("PIP_CERT", CA_BUNDLE_PATH), pip_directory / "ca.crt")
        self(
            *("build", "--format", "docker", "--pull-never", "--tag", "localhost/wake-daemon"),
            *("--build-arg", "BASE=localhost/base", "--volume", f"{pip_directory}:/run/pip:ro"),
            *("--volume", f"{pip_directory}/pip.conf:/etc/pip.conf:ro", ROOT),
        )
        inspected = self("inspect", "--type", "image", "localhost/wake-daemon")
        self.config = json.loads(inspected)["Docker"]["config"]
        self.container = self("from", "--pull-never", "localhost/wake-daemon")

    def __call__(self, *args):
        return run_command(*self.command, *args, env=self.env)

    def build_argv(self, *args, listen="off"):
        options = "--env", f"WAKE_DAEMON_LISTEN={listen}"
        return [*self.command, "run", *options, self.container, "--", *args]

    def run_in_container(self, *args):
        return run_command(*self.build_argv(*args), env=self.env)
