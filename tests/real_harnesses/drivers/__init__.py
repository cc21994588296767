"""One driver for each harness. `HarnessDriver` is their common interface."""

from .claude import ClaudeDriver
from .codex import CodexDriver
from .gemini import GeminiDriver
from .opencode import OpenCodeDriver

DRIVERS = (ClaudeDriver, CodexDriver, OpenCodeDriver, GeminiDriver)
