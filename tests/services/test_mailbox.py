"""Mailbox operations, their permissions, and subscription filters."""

import pytest

from wake_daemon import Refused, Unauthorized
from wake_daemon.core import names
from wake_daemon.store.graph import rows


async def list_subjects(mailbox, **query):
    return [mail.subject for mail in await mailbox.inbox(**query)]


@pytest.mark.parametrize("value", ["bob", "@bob", "@@bob", "AGENT:bob", "AGENT:@bob", " @bob\n"])
def test_normalize_address_accepts_every_spelling(value):
    assert names.normalize_address(value) == "@bob"


def test_normalize_tags_returns_kebab_case():
    value = ["CONCEPT:WakeDaemon", "HTTPServer", "R&D", "Café au_lait", "wake daemon", " "]
    assert names.normalize_tags(value) == ["wake-daemon", "http-server", "r-and-d", "cafe-au-lait"]
    with pytest.raises(Refused, match="'設計' needs"):  # an empty filter would match all mail
        names.normalize_tags(["設計"], neo_format=True)


async def test_broadcast_has_one_receipt_per_recipient(testbed):
    message = (await testbed.alice.send("AGENT:*", "Freeze", "Until noon")).message_id
    await testbed.team.add_agents("@late")
    await testbed.bob.mark_read(message)
    unread = [
        await list_subjects(mailbox, status="unread")
        for mailbox in (testbed.alice, testbed.bob, testbed.carol)
    ]
    assert unread == [[], [], ["Freeze"]]
    await testbed.carol.archive(message)
    assert await list_subjects(testbed.carol) == [] and await list_subjects(testbed.bob) == [
        "Freeze"
    ]
    assert await list_subjects(testbed.carol, archived=True) == ["Freeze"]
    with pytest.raises(Unauthorized):
        await testbed.team.mailbox("@late").get(message)


async def test_inbox_filters_and_pages_newest_first(testbed):
    first = (
        await testbed.alice.send("@bob", "1", tags=["BuildBreak", "ci"], thread="t")
    ).message_id
    await testbed.carol.send("@bob", "2", tags=["ci"])
    await testbed.bob.send("@alice", "3", reply_to=first)
    assert await list_subjects(testbed.bob) == ["2", "1"]
    assert await list_subjects(testbed.bob, box="all", limit=2, offset=1) == ["2", "1"]
    assert await list_subjects(testbed.bob, box="outbox") == ["3"]
    assert await list_subjects(testbed.bob, sender="carol") == ["2"]
    assert await list_subjects(testbed.bob, tags=["ci", "build break"]) == ["1"]
    assert await list_subjects(testbed.bob, thread="t") == ["1"]
    assert (await testbed.alice.inbox())[0].in_reply_to == first


async def test_retract_requires_sender_and_removes_text(testbed):
    message = (await testbed.alice.send("@bob", "secret subject", "secret body")).message_id
    with pytest.raises(Unauthorized):
        await testbed.bob.retract(message)
    await testbed.alice.retract(message)
    assert (await testbed.bob.get(message)).body == "[retracted by sender]"
    assert await testbed.run_sql("SELECT id FROM Nodes WHERE data LIKE '%secret%'") == []


async def test_reading_other_inbox_requires_permission(testbed):
    message = (await testbed.alice.send("@bob", "Private")).message_id
    read_calls = lambda: testbed.carol.get(message), lambda: testbed.carol.inbox(of="@bob")
    await testbed.bob.grant("CAN_READ_INBOX_OF", "@carol")
    assert (await read_calls[0]()).subject == (await read_calls[1]())[0].subject == "Private"
    with pytest.raises(Unauthorized):
        await testbed.carol.mark_read(message)
    assert "Nothing to revoke" in (await testbed.carol.revoke("CAN_READ_INBOX_OF", "@bob")).message
    await testbed.bob.revoke("CAN_READ_INBOX_OF", "@carol")
    for read in read_calls:
        with pytest.raises(Unauthorized):
            await read()


async def test_block_refuses_direct_mail_until_revoked(testbed):
    await testbed.bob.grant("BLOCKED_BY", "@alice")
    with pytest.raises(Unauthorized, match="@bob has blocked @alice"):
        await testbed.alice.send("@bob", "Hello")
    await testbed.bob.revoke("BLOCKED_BY", "@alice")
    await testbed.alice.send("@bob", "Again")
    assert await list_subjects(testbed.bob) == ["Again"]


def test_blocked_reply_policy_requires_grant_or_prior_message(program):
    program("agent", "add", "@alice", "@bob")
    send = "send", "--subject", "Hello", "--as"
    refusal = program.expect_refusal(*send, "@alice", "--to", "@bob", reply_policy="blocked")
    assert "CAN_REPLY_TO" in refusal
    program("grant", "CAN_REPLY_TO", "--as", "@bob", "--to", "@alice")
    program(*send, "@alice", "--to", "@bob", reply_policy="blocked")
    program(*send, "@bob", "--to", "@alice", reply_policy="blocked")


async def test_send_is_atomic(testbed, monkeypatch):
    log_row_count = await testbed.run_sql("SELECT count(*) FROM GraphLog")

    async def raise_refused(*_):
        raise Refused("injected")

    monkeypatch.setattr(rows, "add_edges", raise_refused)
    with pytest.raises(Refused, match="injected"):
        await testbed.alice.send("AGENT:*", "Half", tags=["new"])
    assert await testbed.run_sql("SELECT count(*) FROM GraphLog") == log_row_count


async def test_each_filter_selects_matching_mail(testbed):
    parent = (await testbed.bob.send("@alice", "Question")).message_id
    cases = {
        "priority": ("high", testbed.alice, {"priority": "high"}),
        "senderFilter": (["carol"], testbed.carol, {}),
        "inReplyToFilter": ([parent], testbed.alice, {"reply_to": parent}),
        "taggedConcepts": (["Build Break", "other"], testbed.alice, {"tags": ["buildBreak"]}),
    }
    expected = {}
    for key, (value, sender, options) in cases.items():
        await testbed.subscribe_webhook(
            "@bob", webhook=f"http://127.0.0.1:9/{key}", filters={key: value}
        )
        expected[key] = [(await sender.send("@bob", key, **options)).message_id]
    await testbed.advance_time(10)
    assert {
        wake.destination.address.rpartition("/")[2]: [
            queued.event.source_id for queued in wake.events
        ]
        for wake in testbed.list_wakes("@bob")
    } == expected


async def test_subscription_listing_redacts_secrets(testbed):
    await testbed.subscribe_webhook(
        "@bob", webhook="https://me:secret@example.org/wake?token=secret"
    )
    metadata = (await testbed.team.subscriptions("@bob").stored())[0]["harnessTargetMetadata"]
    assert metadata["url"] == "https://***@example.org/***" and "signingKey" not in metadata


async def test_subscription_listing_keeps_null_address(testbed):
    await testbed.team.subscriptions("@bob").add({"adapter": "stdout", "instanceAddress": None})
    metadata = (await testbed.team.subscriptions("@bob").stored())[0]["harnessTargetMetadata"]
    assert metadata["instanceAddress"] is None


async def test_update_refuses_webhook_without_signing_key(testbed):
    subscriptions = testbed.team.subscriptions("@bob")
    subscription_id = (await subscriptions.add({}, target="mcp-notifications")).subscription_ids[
        "SENT_TO_ME"
    ]
    with pytest.raises(Refused, match="needs a signing key"):
        await subscriptions.update(
            subscription_id, target="a2a-webhook", metadata={"url": "https://example.org/"}
        )
