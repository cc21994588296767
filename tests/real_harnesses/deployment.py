"""A sandbox with the daemon, the mock model, a git repository and one harness."""

import time
from contextlib import ExitStack

from .installation import install_harnesses, require_program
from .model import MockModel
from .product import AGENT, SENDER, Product
from .sandbox import Sandbox

# How long a test observes that no request arrives.
OBSERVATION_SECONDS = 2
SKILL_CONTENT = "content-of-the-skill"


class Deployment:
    def __init__(self, driver_class, settings=""):
        self._driver_class, self._settings = driver_class, settings
        self.harness = None
        self.bodies = {}  # by message id, for a scripted model

    def __enter__(self):
        require_program("tmux")
        install_harnesses()
        with ExitStack() as stack:
            self.sandbox = stack.enter_context(Sandbox())
            self.model = stack.enter_context(MockModel(self.sandbox.create_listener()))
            self.project_directory = self.sandbox.root_directory / "project"
            self.project_directory.mkdir()
            self.sandbox.add_program("git", require_program("git"))
            self.run_git("init")
            skill_path = self.project_directory / ".agents" / "skills" / "probe-skill" / "SKILL.md"
            skill_path.parent.mkdir(parents=True)
            skill_path.write_text(f"---\nname: probe-skill\ndescription: A\n---\n{SKILL_CONTENT}")
            self.run_git("commit", "--allow-empty", "--message", "Initial commit")
            self.product = Product(self.sandbox, self._settings)
            self.product.run_command("agent", "add", SENDER)
            self.product.start_daemon()
            self._exit_stack = stack.pop_all()
        return self

    def __exit__(self, *exception_info):
        self._exit_stack.close()

    def run_git(self, *arguments):
        identity = ("-c", "user.name=Test", "-c", "user.email=test@example.invalid")
        self.sandbox.run_command("git", *identity, *arguments, directory=self.project_directory)

    def connect_agent(self, agent=AGENT, directory=None):
        """Run `connect` in `directory`, and set `harness` to a driver that is not started."""
        directory = directory or self.project_directory
        name = self._driver_class.name
        self.product.run_command("connect", name, "--as", agent, directory=directory)
        self.harness = self._driver_class(self.sandbox, self.model, directory)
        self.harness.configure()

    def start_agent(self):
        """Connect `AGENT` and start its TUI, unless that is already done."""
        if not self.harness:
            self.connect_agent()
            self.harness.start()

    def assert_request_count(self, expected_count, observation_seconds=OBSERVATION_SECONDS):
        """Assert the number of requests that did not fail, after `observation_seconds`."""
        __tracebackhide__ = True
        time.sleep(observation_seconds)
        request_count = sum(not request.failure for request in self.model.requests)
        assert request_count == expected_count, f"{request_count} requests, not {expected_count}"

    def format_diagnostics(self):
        """Return the screen, the requests, the agent's status and the end of the daemon's log."""
        lines = []
        if self.harness and self.harness.terminal:
            lines += ["--- screen", *filter(str.strip, self.harness.read_screen().splitlines())]
        lines.append("--- model requests")
        for request in self.model.requests:
            offset = request.received_at - self.model.requests[0].received_at
            entries = [(role, text[-300:]) for role, text in request.new_entries[-3:]]
            lines.append(f"+{offset:.1f} s {request.failure or 'success'} {entries}")
        lines += ["--- status", self.sandbox.run_command("wake-daemon", "status")]
        lines += ["--- daemon log", *self.product.log_path.read_text().splitlines()[-3:]]
        return "\n".join(lines)
