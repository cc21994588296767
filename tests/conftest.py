"""Every test gets a temporary HOME, a private tmux directory and a minimal environment."""

import asyncio
import gc
import os
import shutil
import signal
import tempfile

import hypothesis
import pytest

from tests.support import postgres
from tests.support.program import Program
from tests.support.receiver import Receiver
from tests.support.testbed import DaemonFixture
from wake_daemon.store.db import open_database
from wake_daemon.store.graph.schema import GRAPH
from wake_daemon.store.ledger.schema import LEDGER

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=100
)
hypothesis.settings.load_profile("seeded")

# A background job ignores SIGINT, and the programs that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

INHERITED_VARIABLE_PREFIXES = ("PATH", "CI", "PYTEST_", "PIP_", "SSL_", "NODE_EXTRA_CA")

INTEGRATION_FIXTURES = {"program", "tmux", "postgres_server"}


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        if INTEGRATION_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.integration)
    gc.freeze()  # or each full collection would traverse every test module


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"CI may not skip: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name in [name for name in os.environ if not name.startswith(INHERITED_VARIABLE_PREFIXES)]:
        monkeypatch.delenv(name)
    home = tmp_path / "home"
    home.mkdir()
    socket_directory = tempfile.mkdtemp(prefix="wake")  # a socket's path must be short
    for name, value in {"HOME": home, "TMUX_TMPDIR": socket_directory, "LANG": "C.UTF-8"}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("WAKE_DAEMON_LISTEN", "off")
    yield home
    shutil.rmtree(socket_directory, ignore_errors=True)


@pytest.fixture(scope="session")
def postgres_server():
    with postgres.PostgresServer() as server:
        yield server


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def db(request, tmp_path):
    """An empty database of each kind. Mark a test `only_sqlite` if it needs the file."""
    if request.param == "sqlite":
        return str(tmp_path / "graph.sqlite")
    return request.getfixturevalue("postgres_server").create_database()


@pytest.fixture(scope="session")
def empty_stores(tmp_path_factory):
    """An unbound graph and ledger. Copying them is much faster than running the migrations."""
    directory = tmp_path_factory.mktemp("stores")

    async def create_stores():
        for path, schema in (("graph.sqlite", GRAPH), ("state/ledger.sqlite", LEDGER)):
            database = await open_database(str(directory / path), schema)
            await database.migrate_schema()
            await database.close()

    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        runner.run(create_stores())
    return directory


@pytest.fixture
async def testbed(db, tmp_path, empty_stores):
    if "://" not in db:
        shutil.copytree(empty_stores, tmp_path, dirs_exist_ok=True)
    async with DaemonFixture(db, tmp_path / "state") as testbed:
        await testbed.team.add_agents("@alice", "@bob", "@carol")
        yield testbed


@pytest.fixture
def program(tmp_path):
    with Program(tmp_path) as program:
        yield program


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver
