"""Three injected bugs, one for each claim. `python -m tests.soak.breakages NAME` is the daemon."""

import sys

from wake_daemon.cli.main import main
from wake_daemon.core import stalls
from wake_daemon.core.delivery import AgentState
from wake_daemon.engine import model_events
from wake_daemon.store.ledger import stalls as stored_stalls


def break_operator_stage():
    """Record the last stage of a stall without the text of its alert."""
    save_escalations = stored_stalls.save_escalations

    async def save_without_alerts(tx, rows):
        await save_escalations(tx, [(task, escalation, None) for task, escalation, _ in rows])

    stored_stalls.save_escalations = save_without_alerts


def break_urgent_stop():
    """Keep the cancellation of a Task from its assignee until that agent's turn has ended."""
    classify_moves = model_events.classify_moves

    async def classify_without_urgency(tx, entries):
        await classify_moves(tx, entries)
        entries[:] = [entry._replace(is_urgent=False) for entry in entries]

    model_events.classify_moves = classify_without_urgency


def break_inactivity():
    """Count an agent at a dialog as idle."""
    find_inactivity = stalls._find_inactivity

    def find_inactivity_or_dialog(activity, now):
        record = activity.record
        if record.state is AgentState.BLOCKED:
            return stalls.Inactivity(record.agent, False, record.state_since, can_be_woken=False)
        return find_inactivity(activity, now)

    stalls._find_inactivity = find_inactivity_or_dialog


BREAKAGES = {
    "no-escalation": break_operator_stage,
    "late-stop": break_urgent_stop,
    "blocked-as-idle": break_inactivity,
}

if __name__ == "__main__":
    BREAKAGES[sys.argv[1]]()
    sys.argv[1] = "run"
    main()
