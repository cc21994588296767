"""The daemon, the lead and the workers in one sandbox, set up with a user's commands."""

import shlex
import sys
import time
from contextlib import suppress

import psutil

from tests.real_harnesses.drivers import DRIVERS
from tests.real_harnesses.installation import REPOSITORY_ROOT, require_program
from tests.real_harnesses.product import Product
from tests.real_harnesses.terminal import Terminal
from tests.real_harnesses.waiting import wait_until

from .plan import HELD_ALERT_SECONDS, LEAD, STALL_TIMEOUT_SECONDS
from .records import DAEMON, Period

OPERATOR = "@ops"
LEAD_HARNESS = "claude"
FIRST_START_TIMEOUT_SECONDS = 300
DRIVER_CLASSES = {driver_class.name: driver_class for driver_class in DRIVERS}
SETTINGS = f"""stall_timeout = {STALL_TIMEOUT_SECONDS}
held_alert = {HELD_ALERT_SECONDS}
agent_budget = 100000
"""


class Team:
    def __init__(self, sandbox, model, plan, records, breakage):
        self.sandbox, self.model, self.product = sandbox, model, Product(sandbox, SETTINGS)
        self.harnesses = {}
        self._plan, self._records, self._breakage = plan, records, breakage
        self._daemon, self._daemon_start_at = None, 0.0

    def connect_agents(self, alert_url):
        for name in ("git", "tmux"):
            self.sandbox.add_program(name, require_program(name))
        for agent in (LEAD, *self._plan.workers):
            name = LEAD_HARNESS if agent == LEAD else agent[1:]
            directory = self.sandbox.root_directory / f"project-{agent[1:]}"
            self.sandbox.run_command("git", "init", directory)
            harness = DRIVER_CLASSES[name](self.sandbox, self.model, directory)
            options = () if agent == self._plan.manual_worker else ("--autostart",)
            self.product.run_command("connect", name, "--as", agent, *options, directory=directory)
            harness.configure()
            self.harnesses[agent] = harness
            with (self.sandbox.home_directory / ".profile").open("a") as profile:
                for variable, value in harness.environment.items():
                    print(f"export {variable}={shlex.quote(value)}", file=profile)
            self._records.faults.append(Period("stopped", agent))
        options = ("--webhook", alert_url, "--format", "text", "--alerts")
        self.product.run_command("subscribe", OPERATOR, *options)

    def start_work(self):
        """Start one agent at a time, since a harness's first start takes a whole core."""
        self.supervise_daemon()
        self.harnesses[self._plan.manual_worker].start()
        for agent in (*self._plan.workers, LEAD):
            self.product.run_command("send", "--as", OPERATOR, "--to", agent, "--subject", "begin")
            wait_until(
                lambda agent=agent: not self._records.list_open_faults(agent, "stopped"),
                f"the first request of {agent}",
                FIRST_START_TIMEOUT_SECONDS,
            )

    def supervise_daemon(self):
        """Start the daemon if its outage is over. Fail if it has exited by itself."""
        if daemon := self._daemon:
            has_exited = daemon.poll() is not None and daemon is self._daemon
            assert not has_exited, f"the daemon exited with {daemon.returncode}"
        elif time.time() >= self._daemon_start_at:
            command = ["wake-daemon", "run"]
            if self._breakage:
                command = [sys.executable, "-m", "tests.soak.breakages", self._breakage]
            with self.product.log_path.open("a") as log_file:
                self._daemon = self.sandbox.start_process(
                    *command, directory=REPOSITORY_ROOT, stdout=log_file, stderr=log_file
                )
            self._records.end_faults(DAEMON, "daemon-kill")

    def kill_daemon(self, outage_seconds):
        self._daemon_start_at = time.time() + outage_seconds
        nsenter, self._daemon = self._daemon, None
        for process in psutil.Process(nsenter.pid).children():
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def kill_harness(self, agent):
        others = [each.project_directory for name, each in self.harnesses.items() if name != agent]
        self.harnesses[agent].kill_processes(spared_directories=others)

    def attach_harness(self, agent):
        """Return the driver of `agent`, on the pane that autostart has opened for it, if any."""
        harness = self.harnesses[agent]
        if agent != self._plan.manual_worker:
            panes = self.sandbox.run_command("tmux", "list-panes", "-a", "-F", "#S #D")
            prefix = f"wake-{agent[1:]}-"
            pane_ids = [line.split()[1] for line in panes.splitlines() if line.startswith(prefix)]
            assert len(pane_ids) == 1, f"{agent} has {len(pane_ids)} panes, not 1"
            harness.terminal = Terminal(self.sandbox, None, {}, pane_ids[0])
        return harness

    def format_diagnostics(self):
        lines = [
            self.product.log_path.read_text(),
            self.sandbox.run_command("wake-daemon", "status"),
        ]
        for agent in self.harnesses:
            with suppress(AssertionError, AttributeError):  # it has no pane
                screen = self.attach_harness(agent).read_screen()
                lines += [f"--- screen of {agent}", *filter(str.strip, screen.splitlines())]
        return "\n".join(lines)
