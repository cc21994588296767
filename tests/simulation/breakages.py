"""The audit's injected bugs, and those in the handling of turns, which the audit does not run."""

import uuid
from collections import Counter

from msgspec.structs import replace

from tests.audit import breakages
from tests.simulation.reports import ReportChecker
from tests.simulation.stall_breakages import STALL_BREAKAGES
from wake_daemon.core import model_prompt, timers
from wake_daemon.core.agent_state import SIGNAL_TURN_RESULTS, AgentSignal
from wake_daemon.core.delivery import TurnResult
from wake_daemon.core.digest_state import Digest
from wake_daemon.core.dispatch_plan import plan_dispatch
from wake_daemon.engine import attempts
from wake_daemon.engine.scheduler import Scheduler
from wake_daemon.store.ledger import delivery_state, digest_events


def treat_failed_turn_as_completed():
    SIGNAL_TURN_RESULTS[AgentSignal.TURN_FAILED] = TurnResult.COMPLETED


def treat_interrupted_turn_as_failed():
    SIGNAL_TURN_RESULTS[AgentSignal.TURN_INTERRUPTED] = TurnResult.FAILED


def drop_read_mail_from_repeats():
    Digest.may_have_failed_turn = False


def ignore_claims_of_other_routes():
    def plan_without_claims(routes, agents, team, now):
        return plan_dispatch(routes, agents, replace(team, agents_in_turn=frozenset()), now)

    delivery_state.plan_dispatch = plan_without_claims


def carry_part_of_long_texts():
    format_message_text = model_prompt.format_message_text
    model_prompt.format_message_text = lambda *args: format_message_text(*args)[:1_000]


def release_no_deferred_events():
    async def release_nothing(tx, route_ids):
        return Counter()

    digest_events.release_deferred_events = release_nothing


def give_runs_random_ids():
    timers.derive_run_id = lambda *_: f"MESSAGE:{uuid.uuid4()}"


def skip_runs_after_the_first():
    async def return_all_ids(self, message_ids):
        return set(message_ids)

    Scheduler._filter_pending_messages = return_all_ids


def record_no_attempt_with_drop():
    attempts.get_attempted_ids = lambda *_: set()


def count_every_drop_as_saved():
    attempts.count_saved_turns = lambda drop_reasons, _: len(drop_reasons)


def inject_without_report_checks(name):
    """The bug also falsifies a counter, which would be reported before the duplicate wake."""
    ReportChecker.check_reports = lambda *_: None
    breakages.BREAKAGES[name]()


BREAKAGES = breakages.BREAKAGES | {
    "dedup-key": lambda: inject_without_report_checks("dedup-key"),
    "late-event-id": lambda: inject_without_report_checks("late-event-id"),
    **STALL_BREAKAGES,
    "failed-as-completed": treat_failed_turn_as_completed,
    "drop-read-repeat": drop_read_mail_from_repeats,
    "repeat-interrupted": treat_interrupted_turn_as_failed,
    "concurrent-turns": ignore_claims_of_other_routes,
    "mark-cut-body": carry_part_of_long_texts,
    "keep-deferred": release_no_deferred_events,
    "random-run-id": give_runs_random_ids,
    "skip-runs": skip_runs_after_the_first,
    "deny-attempt": record_no_attempt_with_drop,
    "inflate-savings": count_every_drop_as_saved,
}
