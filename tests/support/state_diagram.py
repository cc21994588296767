"""Print the digest state diagram of docs/architecture.md, in Mermaid."""

from wake_daemon.core.digest_state import TRANSITIONS


def render_diagram():
    lines = ["```mermaid", "stateDiagram-v2", "    [*] --> coalescing"]
    for state, targets in TRANSITIONS.items():
        lines += [
            f"    {state} --> {target}: {trigger}"
            for trigger, target in targets.items()
            if target is not state
        ]
    return "\n".join([*lines, "```"])


if __name__ == "__main__":
    print(render_diagram())
