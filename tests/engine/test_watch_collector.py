"""The daemon's part of a watch. The tests write the files that a watcher would."""

import os
import uuid
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support import only_sqlite
from wake_daemon.core.watches import CommandResult, Watch
from wake_daemon.engine.watch_collector import IDLE_POLL_SECONDS
from wake_daemon.services.watches import reporting
from wake_daemon.store.graph import schedules
from wake_daemon.store.ledger import sessions
from wake_daemon.system.watch_files import MAX_FINISHED_LOGS, WatchDirectory


class WatchFiles:
    def __init__(self, directory, agent, now):
        self.directory = directory
        self.watch = Watch(agent, uuid.uuid4().hex, "make test", "/project", now, 60)
        self.log_path = Path(directory.get_log_path(self.watch.name))
        self.record_path = self.log_path.with_suffix(".json")
        self.log = os.fdopen(directory.create_log(self.watch.name), "wb", buffering=0)
        self.log.write(b"last line\n")
        directory.write_record(self.watch)

    def write_result(self):
        self.watch.result = CommandResult("Exit status 3", 61)
        self.directory.write_record(self.watch)
        self.log.close()


@pytest.fixture
def project(tmp_path):
    return tmp_path / "project"


@pytest.fixture
async def start_watch(testbed, project):
    """Connect @bob to Codex in `project`, and return a function that starts a watch there."""
    path = reporting.get_project_path(await connect_codex(testbed, "@bob", project))
    with ExitStack() as stack:
        directory = stack.enter_context(WatchDirectory(path, create=True))

        def create_files(agent="@bob"):
            files = WatchFiles(directory, agent, testbed.clock.get_time())
            stack.enter_context(files.log)
            return files

        yield create_files


async def connect_codex(testbed, agent, directory):
    stores = testbed.team.stores
    binding = sessions.HarnessBinding(agent, "codex", str(directory), stores.settings.hostname)
    await stores.ledger.run_write(sessions.save_binding, binding)
    return binding


async def collect_bodies(testbed, agent="@bob"):
    """Run the daemon's next poll, and return the bodies in the inbox of `agent`."""
    if not testbed.daemon:
        await testbed.restart_daemon()
    testbed.clock.advance(IDLE_POLL_SECONDS)
    await testbed.daemon.sources["expiry"].run_step()
    return [each.body for each in await testbed.team.mailbox(agent).inbox(include_bodies=True)]


async def test_result_is_sent_once_after_a_suspend_and_downtime(testbed, start_watch):
    files = start_watch()
    assert await collect_bodies(testbed) == []
    testbed.clock.wall_time += 86_400  # a suspend
    assert await collect_bodies(testbed) == []
    files.write_result()
    testbed.clock.advance(86_400)
    await testbed.restart_daemon()
    (body,) = await collect_bodies(testbed)
    assert body.startswith("Exit status 3, after 61 s.")
    assert body.endswith(f"{files.log_path}, which ends with:\nlast line")
    files.write_result()  # as if the daemon was killed before it deleted the record
    assert await collect_bodies(testbed) == [body]
    assert not files.record_path.exists()


async def test_killed_watcher_gives_one_message(testbed, start_watch):
    start_watch().log.close()
    (body,) = await collect_bodies(testbed)
    assert body.startswith("The watcher was killed") and body.endswith("last line")
    testbed.clock.advance(86_400)
    assert await collect_bodies(testbed) == [body]


async def test_canceled_watch_loses_its_record_and_sends_nothing(testbed, start_watch):
    files = start_watch()
    await collect_bodies(testbed)
    assert await testbed.team.stores.graph.run_write(
        schedules.delete_schedule, files.watch.schedule_id
    )
    await collect_bodies(testbed)
    assert not files.record_path.exists()
    files.write_result()
    assert await collect_bodies(testbed) == []


@pytest.mark.slow
async def test_watch_without_files_is_reported_after_its_timeout(testbed, start_watch):
    files = start_watch()
    await collect_bodies(testbed)
    files.record_path.unlink()
    testbed.clock.advance(files.watch.timeout + reporting.GRACE_SECONDS)
    (body,) = await collect_bodies(testbed)
    assert "did not report within the timeout of 60 s" in body
    files.write_result()
    assert await collect_bodies(testbed) == [body]


@only_sqlite
async def test_directory_is_read_only_for_its_only_agent(testbed, start_watch, project):
    start_watch("@alice").write_result()
    assert await collect_bodies(testbed, "@alice") == []
    await connect_codex(testbed, "@carol", project.parent)
    start_watch().write_result()
    assert await collect_bodies(testbed) == []


@only_sqlite
@pytest.mark.slow
async def test_links_and_malformed_records_are_ignored(testbed, start_watch, tmp_path):
    private_path = tmp_path / "private"
    private_path.write_text("private text")
    for create_file in (Path.symlink_to, Path.hardlink_to, lambda path, _: os.mkfifo(path)):
        files = start_watch()
        files.write_result()
        files.log_path.unlink()
        create_file(files.log_path, private_path)
    for content in (b"", b"\xff", b'{"x":' + b"[" * 60_000, files.record_path.read_bytes()):
        start_watch().record_path.write_bytes(content)
    assert await collect_bodies(testbed) == []
    assert private_path.read_text() == "private text"


@only_sqlite
@pytest.mark.slow
async def test_directory_that_is_a_link_is_ignored(testbed, start_watch, tmp_path):
    files = start_watch()
    files.write_result()
    files.log_path.parent.symlink_to(files.log_path.parent.rename(tmp_path / "other"))
    assert await collect_bodies(testbed) == []
    assert files.record_path.exists()


@only_sqlite
@pytest.mark.slow
async def test_only_old_and_surplus_logs_are_pruned(testbed, start_watch):
    files, now = start_watch(), testbed.clock.get_time()
    directory_path = files.log_path.parent
    (directory_path / "other.log").touch()
    log_paths = [directory_path / f"{uuid.uuid4()}.log" for _ in range(MAX_FINISHED_LOGS + 1)]
    for age, path in enumerate(log_paths):
        path.touch()
        os.utime(path, (now - age, now - age))
    await collect_bodies(testbed)
    assert [path for path in log_paths if not path.exists()] == log_paths[-1:]
    testbed.clock.advance(testbed.team.stores.settings.keep_history + 1)
    await collect_bodies(testbed)
    assert {*directory_path.glob("*.log")} == {files.log_path, directory_path / "other.log"}
