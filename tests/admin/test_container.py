"""The container image, built with buildah on a local Debian, and the compose files."""

import os
import re
import signal
import subprocess

import psutil
import pytest

from tests.admin.images import run_command
from tests.support import ROOT, require_program, wait_until
from tests.support.postgres import find_free_port

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def test_image_runs_demo_as_unprivileged_user(image):
    assert "lost: 0, announced twice: 0" in image.run_in_container(
        *image.config["Entrypoint"], "demo"
    )
    assert image.run_in_container("id", "-u") == "10001" and "/data" in image.config["Volumes"]
    assert int(image.run_in_container("du", "-sm", "/opt/wake-daemon").split()[0]) < 150


@pytest.mark.parametrize("is_listening", [True, False])
def test_image_health_check_follows_daemon_and_stop_is_clean(image, tmp_path, is_listening):
    listen, log = f"127.0.0.1:{find_free_port()}" if is_listening else "off", tmp_path / "log"
    kind, script = image.config["Healthcheck"]["Test"]
    assert kind == "CMD-SHELL"

    def is_healthy():
        check = image.build_argv("sh", "-c", script, listen=listen)
        return subprocess.run(check, env=image.env, capture_output=True).returncode == 0

    start = image.build_argv(*image.config["Entrypoint"], *image.config["Cmd"], listen=listen)
    with log.open("w") as file, psutil.Popen(start, env=image.env, stderr=file) as container:
        try:
            wait_until(lambda: '"running"' in log.read_text() or container.poll() is not None, 120)
            assert is_healthy(), log.read_text()
            (daemon,) = [p for p in container.children(True) if p.name() == "wake-daemon"]
            daemon.send_signal(getattr(signal, image.config["StopSignal"]))
            assert container.wait(60) == 0 and '"stopped"' in log.read_text()
        finally:
            for process in container.children(True) if container.poll() is None else ():
                process.kill()
    assert "ledger.sqlite" in image.run_in_container("ls", "/data/state")
    if not is_listening:  # with a port, another process may have bound it by now
        assert not is_healthy()


@pytest.mark.parametrize(
    ("name", "daemon_count"), [("compose.yaml", 1), ("compose.postgres.yaml", 2)]
)
def test_compose_files_are_valid_and_publish_only_on_loopback(name, daemon_count):
    env = os.environ | {"POSTGRES_PASSWORD": "p@ss/word"}
    resolved = run_command(
        require_program("docker-compose"), "--file", ROOT / name, "config", env=env
    )
    ports = re.findall(r"ports:\n(.*\n.*\n)", resolved)
    assert len(ports) == daemon_count and all("127.0.0.1" in port_mapping for port_mapping in ports)
