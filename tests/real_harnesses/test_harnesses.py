"""Runs every case of `cases.py` on every harness, each case as a subtest.

Starting a harness is the main cost, so the cases of a group share one. After a case fails, the
next one gets a new deployment, so that its result is independent.
"""

import os
import re
import time
from contextlib import ExitStack

import pytest

from . import cases, content_cases
from .deployment import Deployment
from .drivers import DRIVERS

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

CASE_PATTERN = os.environ.get("HARNESS_CASES", "")
TURN_STEP_KINDS = ("processing", "completed", "failed", "interrupted")
TRACE_RETRY_DELAY_SECONDS = 2

# The one-off and worktree cases need a deployment with no harness, so they come first. The
# resume case comes before any unread mail, of which a reopened session would be told.
CASE_GROUPS = {
    "delivery": (
        cases.check_idle_wake,
        cases.check_emoji_subject,
        cases.check_burst_during_turn,
        cases.check_dialog_untouched,
        cases.check_draft_untouched,
        cases.check_mcp_tool_call,
        cases.check_escape_in_turn,
        cases.check_escape_on_dialog,
    ),
    "failures": (
        cases.check_one_off_takes_no_name,
        cases.check_http_503,
        cases.check_cut_stream,
        cases.check_http_400,
        cases.check_http_429,
    ),
    "restarts": (
        cases.check_resumed_conversation,
        cases.check_restart_with_unread_mail,
        cases.check_kill_in_turn,
    ),
    "content": (
        content_cases.check_one_message,
        content_cases.check_five_messages,
        content_cases.check_longest_body,
        content_cases.check_urgent_mail_in_turn,
        content_cases.check_mail_joins_prompt,
        content_cases.check_task_group,
        content_cases.check_role_task,
        content_cases.check_hostile_body,
    ),
    "worktree": (cases.check_git_worktree,),
    "naming": (cases.check_naming,),
}


def assert_turn_steps(product, expected_steps):
    def get_turn_steps():
        return {
            message: [kind for kind in product.get_step_kinds(message) if kind in TURN_STEP_KINDS]
            for message in expected_steps
        }

    if get_turn_steps() != expected_steps:
        time.sleep(TRACE_RETRY_DELAY_SECONDS)  # the last turn's end may not be recorded yet
        assert get_turn_steps() == expected_steps


@pytest.mark.parametrize("group_name", CASE_GROUPS)
@pytest.mark.parametrize("driver_class", DRIVERS, ids=lambda driver_class: driver_class.name)
def test_harness(driver_class, group_name, subtests):
    deployment = None
    with ExitStack() as stack:
        for run_case in CASE_GROUPS[group_name]:
            case_name = run_case.__name__.removeprefix("check_")
            if not re.search(CASE_PATTERN, case_name):
                continue
            deployment = deployment or stack.enter_context(Deployment(driver_class))
            deployment.model.requests.clear()
            expected_steps = None
            with subtests.test(case_name):
                try:
                    expected_steps = run_case(deployment)
                except Exception as error:
                    error.add_note(deployment.format_diagnostics())
                    raise
            if expected_steps is None:
                stack.close()
                deployment = None
                continue
            with subtests.test(f"{case_name}: why"):
                assert_turn_steps(deployment.product, expected_steps)
