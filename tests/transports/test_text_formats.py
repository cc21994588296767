"""Messages for a person, posted to loopback receivers and checked against each service's rules."""

import re
import shlex

import pytest

from tests.support import only_sqlite, wait_until
from wake_daemon.transports.webhook import WebhookTransport

pytestmark = only_sqlite
each_format = pytest.mark.parametrize("text_format", ["text", "slack", "discord"])
MARKUP = "<!channel> <@U1> @everyone & **b** [a](http://b) `c`\nALERT\n# d \x1b[2J"


@pytest.fixture
async def testbed(testbed):
    transport = WebhookTransport(testbed.team.stores)
    testbed.transport.response = transport.send_wake
    yield testbed
    await transport.close()


def read_message(post, text_format):
    """Assert that `post` follows the service's rules, and return the text that it displays."""
    if text_format == "text":
        assert post.headers["Content-Type"].startswith("text/plain") and len(post.body) < 4096
        return post.body.decode()
    if text_format == "slack":
        (block,) = post.json["blocks"]
        text = block["text"]["text"]
        assert block["text"]["type"] == "plain_text" and len(text) <= 3000
        assert not re.search("[<>]|&(?!amp;|lt;|gt;)", text + post.json["text"])
        assert "link_names" not in post.json and post.json["unfurl_links"] is False
        return text.replace("&lt;", "<").replace("&gt;", ">").replace("&amp;", "&")
    text = post.json["content"]
    assert len(text.encode("utf-16-le")) <= 4000 and post.path.endswith("wait=true")
    assert (post.json["allowed_mentions"], post.json["flags"]) == ({"parse": []}, 4)
    assert not re.search(r"[*_`<\[]", re.sub(r"\\.", "", text))
    return re.sub(r"\\(.)", r"\1", text)


@each_format
async def test_mail_is_quoted_and_stays_unread(testbed, receiver, text_format):
    await testbed.team.subscribe("@bob", webhook=receiver.url, format=text_format)
    sent = await testbed.alice.send("@bob", "Deploy?", body=MARKUP + "&😀*" * 30_000)
    await testbed.run_until_idle()
    text = read_message(*receiver.posts, text_format)
    assert f"│ {MARKUP.splitlines()[0]}\n│ ALERT\n" in text and "\x1b" not in text
    assert f"read {sent.message_id}" in text and f"--reply-to {sent.message_id}" in text
    assert len(await testbed.bob.inbox(status="unread")) == 1


@pytest.mark.slow
@each_format
async def test_burst_is_one_message_with_alerts_first(testbed, receiver, text_format):
    await testbed.team.subscribe(
        "@ops", webhook=receiver.url, format=text_format, alerts=True, window=30
    )
    await testbed.team.report("@bob", "blocked", lease=3600)
    for _ in range(60):
        await testbed.alice.send("@ops", "😀&" * 50, body="<_" * 500)
    testbed.clock.advance(300)
    await testbed.advance_time(30)
    text = read_message(*receiver.posts, text_format)
    assert text.startswith("ALERT") and f"{60 - text.count('Reply:')} more" in text


@pytest.mark.slow
async def test_discord_gets_no_request_after_a_404(testbed, receiver):
    await testbed.team.subscribe("@bob", webhook=f"{receiver.url}?thread_id=1", format="discord")
    receiver.responses = [404]
    for _ in range(2):
        await testbed.alice.send("@bob", "Hello")
        await testbed.advance_time(10)
        await testbed.restart_daemon()
    assert [post.path for post in receiver.posts] == ["/wake?thread_id=1&wait=true"]
    await testbed.team.resume("@bob")
    await testbed.advance_time(60)
    assert len(receiver.posts) == 3


@pytest.mark.slow
async def test_unknown_outcome_is_repeated_once_and_says_so(testbed, receiver):
    await testbed.team.subscribe("@bob", webhook=receiver.url, format="text")
    receiver.responses = [504] * 3
    await testbed.alice.send("@bob", "Hello")
    await testbed.advance_time(120)
    assert [b"may be a repeat" in post.body for post in receiver.posts] == [False, True]
    assert len(await testbed.team.dead()) == 1


@pytest.mark.slow
def test_one_command_sends_questions_and_alerts_to_a_running_daemon(db, program, receiver):
    def wait_for_text(text):
        posts = wait_until(lambda: [each for each in receiver.posts if text in each.body.decode()])
        return posts[0].body.decode()

    program("agent", "add", "@bob")
    program.start_daemon(held_alert=1, gap=0)
    url = f"{receiver.url}/secret-topic"
    results = [
        program.run_command("subscribe", "@ops", "--webhook", url, "--format", "text", "--alerts"),
        program.run_command("doctor", "--wake", "@ops"),
    ]
    assert wait_for_text("TEST") and "Signing key" not in results[0].stdout
    arguments = ("send", "--as", "@ops", "--to", "@bob", "--subject", "Migrate", "--task")
    task_id = program(*arguments)["messageId"]
    program("task", "move", task_id, "Working", "--as", "@bob")
    program("task", "move", task_id, "InputRequired", "--as", "@bob", "--note", "Which table?")
    command = re.search("Answer: wake-daemon (.*)", wait_for_text("│ Which table?"))[1]
    assert program(*shlex.split(command))["task"]["state"] == "Working"
    program("agent", "report", "@bob", "blocked")
    assert "@bob has been waiting at a dialog" in wait_for_text("ALERT")
    program("agent", "report", "@bob", "idle")
    wait_for_text("CLEARED")
    assert len(receiver.posts) == 4
    for arguments in (["status"], ["why", "@ops"], ["agent", "show", "@ops"]):
        results.append(program.run_command(*arguments))
    assert not any("secret-topic" in each.stdout + each.stderr for each in results)
