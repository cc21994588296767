"""A watch: the record of a running command, and the message that reports its end."""

import re
import uuid
from typing import Annotated

from msgspec import Meta, Struct

from wake_daemon.core.drafts import Draft
from wake_daemon.core.prompt import sanitize_line
from wake_daemon.core.schedules import SCHEDULE_PREFIX
from wake_daemon.core.times import format_duration, format_iso

MAX_TIMEOUT_SECONDS = 7 * 86_400
MAX_LINE_LENGTH = 1_000
MAX_TAIL_BYTES = 4_000  # so that the whole message fits in a hook's output
MAX_TAIL_LINES = 60
_ID_NAMESPACE = uuid.UUID("0b7c6e1a-52d9-4f38-a6c4-91e3d07f5b2e")
_ESCAPE_SEQUENCE = re.compile(
    r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\a\x1b\n]*(?:\a|\x1b\\)|[ -/]*[0-~])"
)
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

# The daemon decodes records that a sandboxed agent can write, so each field is bounded.
Line = Annotated[str, Meta(max_length=MAX_LINE_LENGTH)]
Seconds = Annotated[float, Meta(ge=0, le=1e10)]


class CommandResult(Struct):
    status: Line  # such as "Exit status 1"
    duration: Seconds


class Watch(Struct):
    agent: Line
    nonce: Line
    command: Line  # for display only
    working_directory: Line
    started_at: Seconds
    timeout: Annotated[float, Meta(gt=0, le=MAX_TIMEOUT_SECONDS)]
    result: CommandResult | None = None

    @property
    def name(self) -> str:
        """Derived from `agent`, so that no record can name another agent's schedule or message."""
        return str(uuid.uuid5(_ID_NAMESPACE, f"{self.agent} {self.nonce}"))

    @property
    def schedule_id(self) -> str:
        return SCHEDULE_PREFIX + self.name


def build_final_draft(watch: Watch, output_path: str, output_end: bytes) -> Draft:
    """Return the message for a watcher that has ended. Without a result, it was killed."""
    if watch.result:
        status = watch.result.status
        summary = f"{status}, after {format_duration(watch.result.duration)}."
    else:
        status = "Watcher killed"
        summary = "The watcher was killed, so there is no result. The command may still be running."
    tail = format_tail(output_end)
    output = f"{output_path}, which ends with:\n{tail}" if tail else "none"
    return _build_draft(watch, status, summary, output)


def build_overdue_draft(watch: Watch, output_path: str) -> Draft:
    """Return the message for a watch whose files no daemon can read by its due time."""
    summary = (
        f"The watcher did not report within the timeout of {format_duration(watch.timeout)}."
        " It was killed, or its machine is off or suspended."
    )
    return _build_draft(watch, "No result", summary, output_path)


def _build_draft(watch: Watch, status: str, summary: str, output: str) -> Draft:
    body = (
        f"{summary}\nCommand: {watch.command}\nDirectory: {watch.working_directory}\n"
        f"Started: {format_iso(watch.started_at)}\nOutput: {output}"
    )
    subject = sanitize_line(f"{status}: {watch.command}", 80)
    return Draft(watch.agent, subject, body.encode(errors="replace").decode())


def format_tail(output: bytes) -> str:
    """Return the last lines of `output` as plain text, without what a terminal would overwrite."""
    text = _ESCAPE_SEQUENCE.sub("", output.decode(errors="replace"))
    lines = [line.rstrip().rpartition("\r")[2] for line in text.rstrip().split("\n")]
    tail = _CONTROL_CHARACTER.sub("", "\n".join(lines[-MAX_TAIL_LINES:])).encode()
    if len(tail) > MAX_TAIL_BYTES:
        return "…" + tail[-MAX_TAIL_BYTES:].decode(errors="ignore")
    return tail.decode()
