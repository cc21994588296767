"""Each documented limit accepts its maximum, and refuses larger values before any write."""

import asyncio
import resource
import subprocess
import sys

import pytest

import wake_daemon
from tests.support import ROOT, only_sqlite
from tests.support.program import COMMAND
from wake_daemon import Refused
from wake_daemon.core import limits

URL = "http://127.0.0.1:9/wake"  # stored, never called
EXCESS_SIZE = 10_000_000
MAX_MEMORY_BYTES = 400 * 2**20
MAX_CPU_SECONDS = 10


def build_nested_object(depth):
    value = 1
    for _ in range(depth):
        value = {"a": value}
    return value


def build_object_of_size(size):
    return {"a": "x" * (size - len('{"a":""}'))}


def build_limit_cases(team):
    """Return, by limit name, the maximum and a function that makes a call of a given size."""
    alice, subscriptions = team.mailbox("@alice"), team.subscriptions("@alice")

    def send_message(subject="Hello", **options):
        return alice.send("@bob", subject, **options)

    def subscribe_to_senders(senders):
        return team.subscribe("@bob", webhook=URL, filters={"senderFilter": senders})

    return {
        "subject": (limits.MAX_SUBJECT_LENGTH, lambda size: send_message("é" * size)),
        "body": (limits.MAX_BODY_LENGTH, lambda size: send_message(body="\0".ljust(size, "x"))),
        "tag": (limits.MAX_NAME_LENGTH, lambda size: send_message(tags=["a" * size])),
        "thread": (limits.MAX_NAME_LENGTH, lambda size: send_message(thread="a" * size)),
        "agent": (limits.MAX_NAME_LENGTH, lambda size: team.add_agents("@".ljust(size, "a"))),
        "tags": (limits.MAX_LIST_ITEMS, lambda size: send_message(tags=["a"] * size)),
        "tickets": (limits.MAX_LIST_ITEMS, lambda size: send_message(tickets=["a"] * size)),
        "sessions": (limits.MAX_LIST_ITEMS, lambda size: send_message(sessions=["a"] * size)),
        "filter": (limits.MAX_LIST_ITEMS, lambda size: subscribe_to_senders(["@alice"] * size)),
        "Task": (
            limits.MAX_OBJECT_BYTES,
            lambda size: send_message(task=build_object_of_size(size)),
        ),
        "metadata": (
            limits.MAX_OBJECT_BYTES,
            lambda size: subscriptions.add(build_object_of_size(size), target="none"),
        ),
        "nesting": (
            limits.MAX_NESTING_DEPTH,
            lambda size: send_message(task=build_nested_object(min(size, 100_000))),
        ),
        "page": (limits.MAX_PAGE_SIZE, lambda size: alice.inbox(limit=size)),
        "offset": (limits.MAX_OFFSET, lambda size: alice.inbox(offset=size)),
        "window": (
            limits.MAX_WINDOW_SECONDS,
            lambda size: team.subscribe("@bob", webhook=URL, window=size),
        ),
        "ttl": (limits.MAX_TTL_SECONDS, lambda size: send_message(task=True, ttl=size)),
    }


async def test_limit_accepts_maximum_and_refuses_larger_value(testbed):
    for name, (maximum, call) in build_limit_cases(testbed.team).items():
        await call(maximum)
        head = await testbed.run_sql("SELECT max(log_id) FROM GraphLog")
        with pytest.raises(Refused, match=f"{maximum:,}"):
            await call(maximum + 1)
        assert await testbed.run_sql("SELECT max(log_id) FROM GraphLog") == head, name


@only_sqlite
async def test_subscription_limit_allows_repeat_but_no_addition(testbed, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SUBSCRIPTIONS", 8)
    for index in (1, 2, 1):
        await testbed.subscribe_webhook("@bob", webhook=f"{URL}/{index}")
    with pytest.raises(Refused, match="limit of 8 subscriptions"):
        await testbed.subscribe_webhook("@bob", triggers=["SENT_TO_ME"])
    await testbed.subscribe_webhook("@carol")


async def assert_oversized_values_refused():
    # Both are small in memory. As JSON, one is infinite and the other has 3.6 GB.
    cyclic_list = []
    wide_list = ["x" * 60_000] * 60_000
    cyclic_list += [cyclic_list] * 60_000
    async with wake_daemon.connect() as team:
        await team.add_agents("@alice", "@bob")
        for maximum, call in build_limit_cases(team).values():
            with pytest.raises(Refused) as refusal:
                await call(maximum + EXCESS_SIZE)
            assert len(str(refusal.value)) < 200
        for value in (cyclic_list, wide_list, [[0] * 60_000] * 60_000):
            with pytest.raises(Refused):
                await team.mailbox("@alice").send("@bob", "Hello", task={"a": value})


def run_with_resource_limits(program, *argv, **options):
    def set_resource_limits():
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
        resource.setrlimit(resource.RLIMIT_CPU, (MAX_CPU_SECONDS, MAX_CPU_SECONDS))

    options |= {
        "env": program.build_environment(),
        "cwd": ROOT,
        "capture_output": True,
        "text": True,
    }
    return subprocess.run(argv, preexec_fn=set_resource_limits, **options)


@pytest.mark.slow
def test_oversized_values_are_refused_within_resource_limits(program):
    result = run_with_resource_limits(program, sys.executable, "-m", __name__)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_infinite_input_is_refused_within_resource_limits(program):
    program("agent", "add", "@alice")
    send = "send", "--as", "@alice", "--to", "@alice", "--subject", "Hello"
    for args in ((*send, "--body", "-"), ("status", "--config", "/dev/stdin")):
        with open("/dev/zero") as infinite_input:
            result = run_with_resource_limits(program, COMMAND, *args, stdin=infinite_input)
        assert (result.returncode, result.stderr.count("\n")) == (1, 1), result.stderr
        assert "limit" in result.stderr


if __name__ == "__main__":
    asyncio.run(assert_oversized_values_refused())
