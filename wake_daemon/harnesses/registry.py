"""Every supported harness. docs/architecture.md explains how to add one."""

from wake_daemon.harnesses import base, claude, codex, gemini, opencode
from wake_daemon.transports.tmux.screen import PLAIN_PROFILE

HARNESSES: dict[str, base.Harness] = {
    harness.name: harness
    for harness in (
        claude.ClaudeCode(),
        codex.Codex(),
        opencode.OpenCode(),
        gemini.GeminiCli(),
    )
}
SCREEN_PROFILES = {
    **{name: HARNESSES[name].screen_profile for name in sorted(HARNESSES)},
    "plain": PLAIN_PROFILE,
}
