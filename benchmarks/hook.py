"""The duration of a hook, compared with a Python process that only imports."""

import asyncio
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import wake_daemon
from wake_daemon.services.connect import connect_agent

ROUNDS = 40
BASELINE = "import asyncio, sqlite3, json"
EVENTS = {"claude": ("UserPromptSubmit", "PostToolUse", "Stop"), "gemini": ("AfterAgent",)}
HOOK_FILES = {"claude": ".claude/settings.local.json", "gemini": ".gemini/settings.json"}


async def _connect_agents(directory: Path) -> None:
    (directory / "wake.toml").touch()
    paths = {"db": directory / "graph.sqlite", "state_dir": directory / "state"}
    async with wake_daemon.connect(directory / "wake.toml", **paths) as team:
        for harness in EVENTS:
            await connect_agent(
                team.stores,
                harness,
                harness,
                str(directory),
                settings_file=str(directory / "wake.toml"),
            )


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        asyncio.run(_connect_agents(directory))
        # As in a harness, a shell runs the command line that `connect` wrote.
        cases = {f'`python -c "{BASELINE}"`': (f"exec '{sys.executable}' -c '{BASELINE}'", "")}
        for harness, events in EVENTS.items():
            hooks = json.loads((directory / HOOK_FILES[harness]).read_text())["hooks"]
            for event in events:
                hook_input = {
                    "hook_event_name": event,
                    "session_id": "s",
                    "cwd": name,
                    "prompt": "Go",
                }
                command = hooks[event][0]["hooks"][0]["command"]
                cases[f"{harness} {event}"] = command, json.dumps(hook_input)
        env = {"PATH": os.environ["PATH"], "HOME": name}  # so bytecode is cached, as for a user
        times: dict[str, list[float]] = {case: [] for case in cases}
        for _ in range(ROUNDS + 1):  # interleaved, so that noise affects all cases equally
            for case, (command, stdin) in cases.items():
                start = time.perf_counter()
                result = subprocess.run(
                    command, shell=True, input=stdin, env=env, capture_output=True, text=True
                )
                times[case].append(time.perf_counter() - start)
                assert not (result.returncode or result.stderr), result.stderr
    medians = {case: statistics.median(each[1:]) for case, each in times.items()}
    floor = next(iter(medians.values()))
    print(f"| Process | Median of {ROUNDS} | Against the first |\n|---|--:|--:|")
    for case, median in medians.items():
        print(f"| {case} | {median * 1000:.0f} ms | {median / floor:.2f}x |")


if __name__ == "__main__":
    main()
