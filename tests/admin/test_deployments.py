"""The units under a real systemd, and the compose files under a real Docker."""

import json
import shlex
import shutil

import pytest

from tests.admin.machine import RECEIVER_PORT, boot_machine
from tests.support import ROOT, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
PROGRAM = "/opt/wake-daemon/bin/wake-daemon"
TIMEOUT_SECONDS = 120
# No registry is reachable, so Debian's server stands in for the postgres image.
POSTGRES_OVERRIDE = {
    "image": "localhost/wake-daemon",
    "volumes": ["/usr:/usr:ro", "/etc/passwd:/etc/passwd:ro"],
    "user": "root",
    "entrypoint": [
        "sh",
        "-ec",
        """export PATH=/usr/lib/postgresql/15/bin:/usr/bin PGDATA=/var/lib/postgresql/data
        chown postgres "$$PGDATA"
        echo "$$POSTGRES_PASSWORD" >/tmp/password
        run="setpriv --reuid=postgres --regid=0 --clear-groups"
        $$run initdb -U "$$POSTGRES_USER" -E UTF8 -A scram-sha-256 --pwfile=/tmp/password --no-sync
        echo 'host all all all scram-sha-256' >>"$$PGDATA/pg_hba.conf"
        echo "CREATE DATABASE $$POSTGRES_USER" | $$run postgres --single postgres
        exec $$run postgres -h '*' -k /tmp""",
    ],
    "working_dir": "/",
    "environment": {"PATH": "/usr/lib/postgresql/15/bin:/usr/bin"},
}


@pytest.fixture(scope="module")
def machine(image):
    """It has the image's installation in /opt, and the deployment files in /srv/wake."""
    with boot_machine() as machine:
        installation = f"{image('mount', image.container)}/opt/wake-daemon"
        shutil.copytree(installation, machine.root / "opt/wake-daemon", symlinks=True)
        for name in ("systemd", "config"):
            shutil.copytree(ROOT / name, machine.root / "srv/wake" / name)
        for path in ROOT.glob("compose*.yaml"):
            shutil.copy(path, machine.root / "srv/wake")
        machine.start_receiver()
        yield machine


@pytest.fixture(scope="module")
def docker(machine, image, tmp_path_factory):
    """Start Docker, and give it the image under the names that compose would build."""
    archive = tmp_path_factory.mktemp("image") / "image.tar"
    image("push", "localhost/wake-daemon", f"docker-archive:{archive}:localhost/wake-daemon")
    shutil.move(archive, machine.root / "srv/image.tar")
    machine.run_script(
        """systemctl start docker
        docker load --input /srv/image.tar
        for name in daemon one two; do docker tag localhost/wake-daemon wake_$name; done"""
    )


class Deployment:
    """Runs `command`, which starts wake-daemon's command line, on `machine`."""

    def __init__(self, machine, command):
        self.machine, self.command = machine, command

    def subscribe_bob(self, host):
        self.machine.run_script(
            f"""{self.command} agent add @alice @bob
            {self.command} subscribe @bob --webhook http://{host}:{RECEIVER_PORT} --window 0"""
        )

    def send_message(self):
        script = f"{self.command} send --as @alice --to @bob --subject Hello --json"
        return json.loads(self.machine.run_script(script))["messageId"]

    def assert_announced_once(self, message_id):
        event_ids = wait_until(lambda: self.machine.list_event_ids(message_id), TIMEOUT_SECONDS)
        assert len(event_ids) == 1

    def assert_wake_arrives(self):
        self.assert_announced_once(self.send_message())


def check_service(deployment, systemctl, stop_command):
    """Check a wake after the start, a kill, a reload and a stop."""
    machine = deployment.machine

    def get_property(name):
        return machine.run_script(f"{systemctl} show wake-daemon --value --property={name}")

    deployment.subscribe_bob("127.0.0.1")
    deployment.assert_wake_arrives()
    machine.run_script(f"kill -KILL {get_property('MainPID')}")
    deployment.assert_wake_arrives()
    wait_until(lambda: get_property("StatusText") == "running")
    pid = get_property("MainPID")
    machine.run_script(f"{systemctl} reload wake-daemon; {deployment.command} doctor")
    refusal = machine.try_script(f"{deployment.command} stop")
    assert refusal.returncode != 0 and stop_command in refusal.stderr, refusal
    assert (get_property("MainPID"), get_property("NRestarts")) == (pid, "1")

    machine.run_script(f"{systemctl} stop wake-daemon")
    assert get_property("Result") == "success"
    message_id = deployment.send_message()
    machine.run_script(f"{systemctl} start wake-daemon")
    deployment.assert_announced_once(message_id)
    machine.run_script(f"{systemctl} disable --now wake-daemon")


def test_system_unit_survives_kill_and_restart(machine):
    machine.run_script(  # the steps in docs/service.md
        """cd /srv/wake
        install -D -m 644 systemd/system/sysusers.conf /etc/sysusers.d/wake-daemon.conf
        systemd-sysusers
        install -m 640 -g wake-daemon config/wake-daemon.toml /etc/wake-daemon.toml
        install -m 644 systemd/system/wake-daemon.service /etc/systemd/system/
        systemctl daemon-reload && systemctl enable --now wake-daemon"""
    )
    command = f"runuser -u wake-daemon -- {PROGRAM} --config /etc/wake-daemon.toml"
    check_service(Deployment(machine, command), "systemctl", "sudo systemctl stop wake-daemon")


def test_installed_user_unit_survives_kill_and_restart(machine):
    machine.run_script(
        """useradd --create-home --uid 1500 dana
        loginctl enable-linger dana
        systemctl start user@1500"""
    )
    db = shlex.quote('WAKE_DAEMON_DB=/home/dana/a "$b" 100%.sqlite')
    as_user = f"runuser -u dana -- env XDG_RUNTIME_DIR=/run/user/1500 {db}"
    machine.run_script(
        f"""{as_user} touch '/home/dana/a "$b" 100%.sqlite'
        {as_user} {PROGRAM} service install
        {as_user} systemctl --user daemon-reload
        {as_user} systemctl --user enable --now wake-daemon"""
    )
    deployment = Deployment(machine, f"{as_user} {PROGRAM}")
    check_service(deployment, f"{as_user} systemctl --user", "systemctl --user stop wake-daemon")


def kill_daemon(machine, container):
    """Kill the process, because Docker does not restart a container after `docker kill`."""
    init_pid = machine.run_script(f"docker inspect --format '{{{{.State.Pid}}}}' {container}")
    machine.run_script(f"kill -KILL $(pgrep --parent {init_pid})")


def wait_for_state(machine, container, template, expected):
    script = f"docker inspect --format '{template}' {container}"
    wait_until(lambda: machine.run_script(script) == expected, TIMEOUT_SECONDS)


def wait_for_published_port(machine, port):
    source = f"import urllib.request as r; r.urlopen('http://127.0.0.1:{port}/readyz')"
    script = f"python3 -c {shlex.quote(source)}"
    wait_until(lambda: machine.try_script(script).returncode == 0, TIMEOUT_SECONDS)


@pytest.mark.usefixtures("docker")
def test_compose_daemon_survives_kill_and_recreation(machine):
    compose = "docker-compose --file /srv/wake/compose.yaml"
    deployment = Deployment(machine, "docker exec wake_daemon_1 wake-daemon")
    machine.run_script(f"{compose} up -d --no-build")
    wait_for_published_port(machine, 8377)
    deployment.subscribe_bob("host.docker.internal")
    deployment.assert_wake_arrives()
    kill_daemon(machine, "wake_daemon_1")
    wait_for_state(machine, "wake_daemon_1", "{{.RestartCount}} {{.State.Running}}", "1 true")
    deployment.assert_wake_arrives()
    machine.run_script(f"{compose} stop")
    wait_for_state(machine, "wake_daemon_1", "{{.State.ExitCode}}", "0")
    machine.run_script(f"{compose} down; {compose} up -d --no-build")
    deployment.assert_wake_arrives()  # the volume kept the agents and the route
    machine.run_script(f"{compose} down --volumes")


@pytest.mark.usefixtures("docker")
def test_compose_cluster_survives_kill_and_stop_of_one_daemon(machine):
    override = {"services": {"postgres": POSTGRES_OVERRIDE}}
    (machine.root / "srv/wake/override.json").write_text(json.dumps(override))
    compose = (
        "POSTGRES_PASSWORD='p@ss/word' docker-compose"
        " --file /srv/wake/compose.postgres.yaml --file /srv/wake/override.json"
    )
    deployment = Deployment(machine, "docker exec wake_one_1 wake-daemon")
    machine.run_script(f"{compose} up -d --no-build")
    for port in (8377, 8378):
        wait_for_published_port(machine, port)
    deployment.subscribe_bob("host.docker.internal")
    deployment.assert_wake_arrives()
    machine.run_script(f"{compose} stop two")
    kill_daemon(machine, "wake_one_1")
    wait_for_state(machine, "wake_one_1", "{{.RestartCount}} {{.State.Running}}", "1 true")
    deployment.assert_wake_arrives()
    machine.run_script(f"{compose} start two; {compose} stop one")
    Deployment(machine, "docker exec wake_two_1 wake-daemon").assert_wake_arrives()
    machine.run_script(f"{compose} down --volumes")
