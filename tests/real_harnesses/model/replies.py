"""The replies that a test can script."""

import threading
from dataclasses import dataclass, field
from enum import Enum


@dataclass(frozen=True)
class Text:
    text: str = "mock-reply"


@dataclass(frozen=True)
class ToolCall:
    """A call of one of the harness's own tools. See `HarnessDriver.build_shell_call`."""

    name: str
    arguments: dict


@dataclass(frozen=True)
class McpCall:
    name: str
    arguments: dict
    server: str = "wake-daemon"


@dataclass(frozen=True)
class Hold:
    """Keeps the request open until `release()`, and then completes `reply`.

    With `after_first_token`, the start of a `Text` reply is streamed before the pause.
    """

    reply: Text | ToolCall | McpCall = field(default_factory=Text)
    after_first_token: bool = False
    released: threading.Event = field(default_factory=threading.Event)

    def release(self):
        self.released.set()


class Failure(Enum):
    BAD_REQUEST = 400
    USAGE_LIMIT = 429
    UNAVAILABLE = 503
    CUT_STREAM = 200  # the connection closes after the first token
