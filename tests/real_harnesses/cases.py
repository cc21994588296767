"""The behaviour that every harness must show.

A case starts with an empty request log, and either no harness or an idle one. It leaves the
harness idle, and returns the turn steps that `why` must show for each of its messages.
"""

import json
import re

from .model import Failure, Hold, McpCall
from .product import AGENT, SENDER
from .waiting import EVENT_TIMEOUT_SECONDS, STARTUP_TIMEOUT_SECONDS, wait_until

RETRY_DELAY_SECONDS = 5  # the daemon's delay before it repeats a failed turn
RETRY_OBSERVATION_SECONDS = RETRY_DELAY_SECONDS + 2
RETRY_TIMEOUT_SECONDS = RETRY_DELAY_SECONDS + EVENT_TIMEOUT_SECONDS
OUTAGE_SECONDS = 2  # for a failure that the harness retries by itself
# A wake cannot carry this body, so the message is still unread when its turn has completed.
OVERSIZED_BODY = "x" * 65_536

COMPLETED = ["processing", "completed"]
INTERRUPTED = ["processing", "interrupted"]
RETRIED = ["processing", "failed", "processing", "completed"]


def wake_agent(deployment, *send_options):
    """Send a message, and return it once the model has received it."""
    message = deployment.product.send_message(*send_options)
    deployment.model.wait_for_text(message.subject)
    return message


def assert_wake_is_no_error(deployment, request):
    for text in (request.new_text, deployment.harness.read_screen()):
        assert not re.search(r"(?i)stop hook|hook (blocking )?error|execution blocked", text), text


def check_idle_wake(deployment):
    deployment.start_agent()
    message = wake_agent(deployment)
    deployment.assert_request_count(1)
    deployment.product.wait_for_state("idle")
    assert_wake_is_no_error(deployment, deployment.model.requests[0])
    return {message: COMPLETED}


def check_burst_during_turn(deployment):
    deployment.start_agent()
    hold = deployment.model.queue_reply(Hold())
    deployment.harness.submit_prompt("long turn")
    deployment.model.wait_for_text("long turn")
    messages = [deployment.product.send_message() for _ in range(3)]
    deployment.assert_request_count(1)
    deployment.product.wait_for_state("busy")
    hold.release()
    request = deployment.model.wait_for_text(messages[0].subject)
    expected_count = 2 if deployment.harness.is_woken_by_typing else 1  # its prompt hook repeats it
    for message in messages:
        assert request.new_text.count(message.subject) == expected_count
    deployment.assert_request_count(2)
    assert_wake_is_no_error(deployment, request)
    return dict.fromkeys(messages, COMPLETED)


def check_dialog_untouched(deployment):
    deployment.start_agent()
    harness = deployment.harness
    marker_path = harness.project_directory / "approved"
    harness.raise_dialog(f"touch {marker_path.name}")
    message = deployment.product.send_message()
    deployment.product.wait_for_state("blocked")
    deployment.assert_request_count(1)
    assert harness.is_dialog_open()
    assert not marker_path.exists()
    harness.approve_dialog()
    deployment.model.wait_for_text(message.subject)
    assert marker_path.exists()
    deployment.assert_request_count(3)  # the prompt, the tool's result and the wake
    return {message: COMPLETED}


def check_draft_untouched(deployment):
    deployment.start_agent()
    harness, draft = deployment.harness, "unsent draft"
    harness.type_draft(draft)
    message = deployment.product.send_message()
    if harness.is_woken_by_typing:
        deployment.assert_request_count(0)
    else:
        deployment.model.wait_for_text(message.subject)
        harness.wait_for_turn_end()
    assert draft in harness.read_screen()
    harness.clear_draft()
    request = deployment.model.wait_for_text(message.subject)
    assert draft not in request.conversation_text
    deployment.assert_request_count(1)
    return {message: COMPLETED}


def check_mcp_tool_call(deployment):
    deployment.start_agent()
    arguments = {"to": SENDER, "subject": "reply-subject", "body": "reply-body"}
    deployment.model.queue_reply(McpCall("add_message", arguments))
    message = wake_agent(deployment)
    wait_until(lambda: len(deployment.model.requests) > 1, "the tool's result")
    deployment.assert_request_count(2)
    inbox = deployment.product.run_command("inbox", "--as", SENDER)["messages"]
    assert [reply["from"] for reply in inbox] == [AGENT]
    is_tool_loaded = "add_message" in json.dumps(deployment.model.requests[0].body["tools"])
    assert is_tool_loaded, "add_message is not among the tools of the first request"
    return {message: COMPLETED}


def check_escape_in_turn(deployment):
    deployment.start_agent()
    deployment.model.queue_reply(Hold())
    message = wake_agent(deployment)
    deployment.harness.interrupt_turn()
    return verify_wake_after_interrupt(deployment, message)


def check_escape_on_dialog(deployment):
    deployment.start_agent()
    harness = deployment.harness
    marker_path = harness.project_directory / "rejected"
    deployment.model.queue_reply(harness.build_shell_call(f"touch {marker_path.name}"))
    message = wake_agent(deployment)
    harness.wait_for_dialog()
    harness.dismiss_dialog()
    expected_steps = verify_wake_after_interrupt(deployment, message)
    assert not marker_path.exists()
    return expected_steps


def verify_wake_after_interrupt(deployment, interrupted_message):
    deployment.product.wait_for_state("idle")
    deployment.assert_request_count(1, RETRY_OBSERVATION_SECONDS)
    next_message = wake_agent(deployment)
    deployment.assert_request_count(2)
    return {interrupted_message: INTERRUPTED, next_message: COMPLETED}


def check_http_400(deployment):
    return verify_recovery(deployment, Failure.BAD_REQUEST)


def check_http_503(deployment):
    return verify_recovery(deployment, Failure.UNAVAILABLE)


def check_cut_stream(deployment):
    return verify_recovery(deployment, Failure.CUT_STREAM)


def verify_recovery(deployment, failure):
    deployment.start_agent()
    model, product = deployment.model, deployment.product
    if failure in deployment.harness.self_retried_failures:
        model.start_failing(failure, OUTAGE_SECONDS)
        message = product.send_message()
        expected_steps = COMPLETED
    else:
        # A harness may repeat the request at once, so the outage lasts until the turn has failed.
        model.start_failing(failure)
        message = product.send_message()
        wait_until(lambda: model.requests, "the request that fails")
        wait_until(lambda: "failed" in product.get_step_kinds(message), "a failed step in `why`")
        model.stop_failing()
        expected_steps = RETRIED
    model.wait_for_text(message.subject, timeout=RETRY_TIMEOUT_SECONDS)
    assert model.requests[0].failure is failure
    deployment.assert_request_count(1)
    product.wait_for_state("idle")
    return {message: expected_steps}


def check_http_429(deployment):
    deployment.start_agent()
    model, product = deployment.model, deployment.product
    model.start_failing(Failure.USAGE_LIMIT)
    message = product.send_message()
    wait_until(lambda: model.requests, "the request that fails")
    product.wait_for_state("limited")
    deployment.harness.dismiss_usage_limit_dialog()
    model.stop_failing()
    deployment.assert_request_count(0, RETRY_OBSERVATION_SECONDS)
    assert product.get_agent_status()["state"] == "limited"
    product.run_command("resume", AGENT)
    model.wait_for_text(message.subject)
    deployment.assert_request_count(1)
    product.wait_for_state("idle")
    return {message: RETRIED}


def check_kill_in_turn(deployment):
    deployment.start_agent()
    deployment.product.mark_inbox_read()  # the new session would be told of earlier cases' mail
    deployment.model.queue_reply(Hold())
    message = wake_agent(deployment)
    wait_until(
        lambda: "processing" in deployment.product.get_step_kinds(message), "the turn in `why`"
    )
    deployment.harness.kill()
    deployment.product.wait_for_state("gone")
    deployment.harness.start()
    deployment.model.wait_for_text(message.subject, start_index=1, timeout=RETRY_TIMEOUT_SECONDS)
    deployment.assert_request_count(2)
    return {message: RETRIED}


def check_restart_with_unread_mail(deployment):
    deployment.start_agent()
    deployment.product.mark_inbox_read()
    harness, model = deployment.harness, deployment.model
    message = wake_agent(deployment, "--body", OVERSIZED_BODY)
    deployment.assert_request_count(1)
    assert deployment.product.get_agent_status()["unread"] == 1
    harness.restart()
    harness.submit_prompt("first prompt")
    request = model.wait_for_text("first prompt")
    is_told = message.id in json.dumps(request.body)
    assert is_told, f"the new session was not told of {message.id}"
    deployment.assert_request_count(2)
    next_message = wake_agent(deployment)
    deployment.assert_request_count(3)
    return {next_message: COMPLETED}


def check_resumed_conversation(deployment):
    deployment.start_agent()
    harness, model = deployment.harness, deployment.model
    harness.submit_prompt("earlier prompt")
    model.wait_for_text("earlier prompt")
    deployment.assert_request_count(1)
    harness.quit()
    harness.resume()
    message = wake_agent(deployment)
    is_same_conversation = "earlier prompt" in model.requests[-1].conversation_text
    assert is_same_conversation, "the wake did not reach the resumed conversation"
    deployment.assert_request_count(2)
    return {message: COMPLETED}


def check_one_off_takes_no_name(deployment):
    deployment.connect_agent()
    harness, model = deployment.harness, deployment.model
    hold = model.queue_reply(Hold())
    one_off = harness.start_one_off("one-off-prompt")
    model.wait_for_text("one-off-prompt", timeout=STARTUP_TIMEOUT_SECONDS)
    state = deployment.product.get_agent_status()["state"]
    assert state in ("unknown", "gone"), f"the one-off run made {AGENT} {state}"
    harness.start()
    message = wake_agent(deployment)
    is_in_one_off = "one-off-prompt" in model.requests[-1].conversation_text
    assert not is_in_one_off, "the wake reached the conversation of the one-off run"
    hold.release()
    output, _ = one_off.communicate(timeout=STARTUP_TIMEOUT_SECONDS)
    assert one_off.returncode == 0, output
    deployment.assert_request_count(2)
    deployment.product.wait_for_state("idle")
    return {message: COMPLETED}


def check_emoji_subject(deployment):
    deployment.start_agent()
    message = deployment.product.send_message(subject_suffix=" 👍🏽 👨‍👩‍👧")
    deployment.model.wait_for_text(message.subject)
    deployment.assert_request_count(1)
    return {message: COMPLETED}


def check_naming(deployment):
    deployment.connect_agent("@alice")
    deployment.connect_agent(AGENT)
    deployment.harness.start_as(AGENT)
    deployment.harness.submit_prompt("You are bob")
    deployment.model.wait_for_text("You are bob")
    deployment.product.wait_for_state("idle")
    other_message = deployment.product.send_message(recipient="@alice")
    message = wake_agent(deployment)
    deployment.assert_request_count(2)
    return {message: COMPLETED, other_message: []}


def check_git_worktree(deployment):
    worktree_directory = deployment.sandbox.root_directory / "worktree"
    deployment.run_git("worktree", "add", worktree_directory)
    deployment.connect_agent("@alice")
    deployment.connect_agent(AGENT, worktree_directory)
    deployment.harness.start()
    product = deployment.product
    other_message = product.send_message(recipient="@alice")
    hold = deployment.model.queue_reply(Hold())
    deployment.harness.submit_prompt("worktree prompt")
    deployment.model.wait_for_text("worktree prompt")
    product.wait_for_state("busy")
    assert product.get_agent_status("@alice")["state"] in ("unknown", "gone")
    hold.release()
    product.wait_for_state("idle")
    message = wake_agent(deployment)
    deployment.assert_request_count(2)
    has_other_mail = other_message.subject in deployment.model.requests[-1].conversation_text
    assert not has_other_mail, f"{AGENT} received the wake of @alice"
    return {message: COMPLETED, other_message: []}
