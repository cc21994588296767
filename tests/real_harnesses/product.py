"""The installed `wake-daemon` command, with its default stores under the sandbox's HOME."""

import json
import sys
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from .waiting import STARTUP_TIMEOUT_SECONDS, wait_until

AGENT = "@bob"
SENDER = "@boss"
SETTINGS = "gap = 0.2\nurgent_gap = 0.2\n"


@dataclass(frozen=True)
class Message:
    id: str
    subject: str


class Product:
    def __init__(self, sandbox, settings):
        self._sandbox = sandbox
        self._message_numbers = count(1)
        self.log_path = sandbox.root_directory / "daemon.log"
        self.log_path.touch()
        sandbox.add_program("wake-daemon", Path(sys.executable).with_name("wake-daemon"))
        settings_path = sandbox.home_directory / ".config" / "wake-daemon" / "config.toml"
        settings_path.parent.mkdir(parents=True)
        settings_path.write_text(SETTINGS + settings)

    def run_command(self, *arguments, directory=None):
        """Return the parsed `--json` output of a command that must succeed."""
        output = self._sandbox.run_command("wake-daemon", *arguments, "--json", directory=directory)
        return json.loads(output)

    def start_daemon(self):
        with self.log_path.open("a") as log_file:
            self._sandbox.start_process("wake-daemon", "run", stdout=log_file, stderr=log_file)
        wait_until(lambda: self.run_command("status")["pid"], "the daemon", STARTUP_TIMEOUT_SECONDS)

    def send_message(self, *options, recipient=AGENT, subject_suffix=""):
        """Send a message from `SENDER` with a unique subject."""
        subject = f"subject-{next(self._message_numbers):03}"
        result = self.run_command(
            "send",
            "--as",
            SENDER,
            "--to",
            recipient,
            "--subject",
            subject + subject_suffix,
            *options,
        )
        return Message(result["messageId"], subject)

    def mark_inbox_read(self, agent=AGENT):
        for message in self.run_command("inbox", "--as", agent, "--unread")["messages"]:
            self.run_command("read", message["messageId"], "--as", agent)

    def get_agent_status(self, agent=AGENT):
        agents = self.run_command("status")["agents"]
        return next(status for status in agents if status["id"] == agent)

    def wait_for_state(self, state, agent=AGENT):
        wait_until(lambda: self.get_agent_status(agent)["state"] == state, f"{agent} to be {state}")

    def get_step_kinds(self, message):
        """Return the kind of each step that `why` shows for `message`, in order."""
        chapters = self.run_command("why", message.id)["chapters"]
        return [step["kind"] for chapter in chapters for step in chapter["steps"]]
