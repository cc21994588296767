"""`connect` and `disconnect` preserve the user's files, and `doctor` reports damaged entries."""

import json
import os
import resource
import subprocess
import sys
import tomllib
from contextlib import suppress

import pytest

from tests.harnesses.project import Project
from tests.support import require_program
from tests.support.program import COMMAND
from tests.support.sqlite import open_sqlite

CODEX = ".codex/config.toml"
CODEX_HOOKS = ".codex/hooks.json"
CLAUDE_HOOKS = ".claude/settings.local.json"
GEMINI = ".gemini/settings.json"
URL = "http://127.0.0.1:9/mcp"
COMMENTED_TABLE = "# Keep this off\n[sandbox_workspace_write]\nnetwork_access = false\n"
RELEASED_ARGS = '["-P", "-m", "wake_daemon", "mcp", "--harness", "codex", "--db", "/old/graph"]'
RELEASED_KEYS = f'command = "/old/python"\nargs = {RELEASED_ARGS}\n'
RELEASED_TABLE = f"[mcp_servers.wake-daemon]\n{RELEASED_KEYS}"


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project")


def run_git(project, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    command = [require_program("git"), *identity, *arguments]
    return subprocess.check_output(command, cwd=project.directory, text=True)


@pytest.mark.parametrize(
    "text",
    [
        'mcp_servers.other.command = "x"\nsandbox_mode = "read-only"\n',
        f'[mcp_servers.other]\ncommand = "x"\n\n{COMMENTED_TABLE}',
        'model = "small"',
        'mcp_servers = { other = { command = "x" } }\n',
    ],
)
def test_connect_keeps_toml_values_and_disconnect_restores_bytes(project, text):
    project.write_file(CODEX, text)
    project.run_command("connect codex --as @bob")
    connected = project.read_file(CODEX)
    actual = tomllib.loads(connected)
    assert actual["mcp_servers"].pop("wake-daemon").keys() == {"command", "args"}
    assert actual == {"mcp_servers": {}} | tomllib.loads(text)
    assert (COMMENTED_TABLE in connected) == (COMMENTED_TABLE in text)
    project.run_command("disconnect --as @bob")
    assert project.read_file(CODEX) == text


@pytest.mark.parametrize(
    ("harness", "name", "text"),
    [
        ("claude", ".mcp.json", '{"mcpServers": {}}'),
        ("claude", CLAUDE_HOOKS, '{"hooks": {"Stop": [ ]}}'),
        ("opencode", "opencode.json", "{}\n"),
        ("gemini", GEMINI, ""),
    ],
)
def test_disconnect_restores_empty_json_containers(project, harness, name, text):
    project.write_file(name, text)
    expected = project.take_snapshot()
    project.run_command(f"connect {harness} --as @bob")
    project.run_command(f"connect {harness} --as @carol")
    project.run_command("disconnect --as @bob")
    project.run_command("disconnect --as @carol")
    assert project.take_snapshot() == expected


def test_disconnect_keeps_appended_settings(project):
    addition = "# Too noisy at night\n[tui]\nnotifications = false\n"
    project.write_file(CODEX, 'model = "small"\n')
    project.run_command("connect codex --as @bob")
    project.write_file(CODEX, project.read_file(CODEX) + addition)
    project.run_command("disconnect --as @bob")
    assert project.read_file(CODEX) == f'model = "small"\n{addition}'


def test_disconnect_refuses_to_delete_a_setting_in_the_server_table(project):
    project.run_command("connect codex --as @bob")
    project.write_file(CODEX, project.read_file(CODEX) + 'sandbox_mode = "read-only"\n')
    expected = project.take_snapshot()
    assert "sandbox_mode" in project.run_command("disconnect --as @bob", expect_success=False)
    assert project.take_snapshot() == expected


def test_disconnect_finds_the_entry_after_an_alternative_file_appears(project):
    project.run_command("connect opencode --as @bob")
    project.write_file("opencode.jsonc", "{}")
    project.run_command("disconnect --as @bob")
    assert project.take_snapshot() == {"opencode.jsonc": b"{}"}


@pytest.mark.parametrize(
    ("harness", "name", "text", "cause"),
    [
        ("codex", CODEX, f'[mcp_servers.wake-daemon]\nurl = "{URL}"\n', "mcp_servers.wake-daemon"),
        ("claude", ".mcp.json", '{"mcpServers": {"wake-daemon": {"command": "./x"}}}', "entry"),
        ("gemini", GEMINI, json.dumps({"mcpServers": {"wake-daemon": {"url": URL}}}), "entry"),
        ("opencode", "opencode.json", '{"mcp": {"wake-daemon": {"enabled": false}}}', "entry"),
        ("codex", ".codex", "", ".codex is a file"),
        ("claude", ".claude", "", ".claude is a file"),
    ],
)
def test_refused_connect_changes_no_file_and_no_store(project, harness, name, text, cause):
    project.write_file(name, text)
    expected = project.take_snapshot()
    assert cause in project.run_command(f"connect {harness} --as @bob", expect_success=False)
    assert project.take_snapshot() == expected
    assert not (project.directory.parent / "graph.sqlite").exists()


def test_failed_store_write_reverts_files_and_stores(project):
    project.write_file(".mcp.json", "{}")
    project.run_command("agent add @alice")
    with open_sqlite(project.directory.parent / "graph.sqlite") as graph:
        graph.execute(
            """CREATE TRIGGER fail BEFORE INSERT ON Nodes WHEN new.id NOT LIKE '@%'
            BEGIN SELECT RAISE(ABORT, 'injected failure'); END"""
        )
    with suppress(RuntimeError):  # a constraint violation is not a user-facing error
        project.run_command("connect claude --as @bob", expect_success=False)
    assert project.take_snapshot() == {".mcp.json": b"{}"}
    assert "@bob" not in project.run_command("agent list")
    assert "not connected" in project.run_command("disconnect --as @bob", expect_success=False)


def test_letter_case_selects_the_harness_and_creates_no_second_agent(project):
    project.run_command("connect Claude --as @bob")
    expected = project.take_snapshot()
    assert "@bob" in project.run_command("connect gemini --as @Bob", expect_success=False)
    assert project.take_snapshot() == expected
    project.run_command("disconnect CLAUDE --as @BOB")
    assert project.take_snapshot() == {}


@pytest.mark.slow
def test_failed_file_write_leaves_no_temporary_file(project, program):
    size_limit = 2**20
    project.write_file(CLAUDE_HOOKS, json.dumps({"padding": "x" * size_limit}))
    expected = project.take_snapshot()
    result = subprocess.run(
        [COMMAND, "connect", "claude", "--as", "@bob"],
        cwd=project.directory,
        env=program.build_environment(),
        capture_output=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit, size_limit)),
    )
    assert result.returncode and project.take_snapshot() == expected
    assert b"settings.local.json: File too large" in result.stderr


def test_symlinked_file_keeps_the_entry_while_an_agent_needs_it(project, tmp_path):
    project.write_file(".mcp.json", '{"mcpServers": {}}')
    second = Project(tmp_path / "second")
    (second.directory / ".mcp.json").symlink_to(project.directory / ".mcp.json")
    project.run_command("connect claude --as @alice")
    second.run_command("connect claude --as @bob")
    second.run_command("disconnect --as @bob")
    assert "wake-daemon" in project.read_file(".mcp.json")
    project.run_command("disconnect --as @alice")
    assert project.take_snapshot() == second.take_snapshot() == {".mcp.json": b'{"mcpServers": {}}'}


def test_edited_file_keeps_its_owner_and_hard_links(project, tmp_path):
    project.write_file(".mcp.json", "{}")
    project.write_file(CLAUDE_HOOKS, "{}")
    path, link = project.directory / ".mcp.json", tmp_path / "link.json"
    link.hardlink_to(project.directory / CLAUDE_HOOKS)
    owner = os.geteuid() or 1234  # only root can edit another user's private file
    os.chown(path, owner, -1)
    path.chmod(0o600)
    project.run_command("connect claude --as @bob")
    assert (path.stat().st_uid, path.stat().st_mode & 0o777) == (owner, 0o600)
    assert "wake_daemon" in link.read_text()


@pytest.mark.parametrize(
    ("released", "expected"),
    [
        (f'model = "x"\n\n{RELEASED_TABLE}', 'model = "x"\n'),
        (f"[mcp_servers.a]\n\n{RELEASED_TABLE}\n[tui]\n", "[mcp_servers.a]\n\n[tui]\n"),
    ],
)
def test_released_entries_are_updated_and_removed(project, released, expected):
    command = "exec /old/python -P -m wake_daemon hook codex --db /old/graph"
    hooks = {"Stop": [{"hooks": [{"type": "command", "command": command, "timeout": 15}]}]}
    project.write_file(CODEX, released)
    project.write_file(".codex/hooks.json", json.dumps({"hooks": hooks}, indent=2))
    project.run_command("connect codex --as @bob")
    assert "/old/" not in str(project.take_snapshot())
    project.run_command("disconnect --as @bob")
    assert project.take_snapshot() == {".codex": None, CODEX: expected.encode()}


def test_disconnect_separates_a_released_entry_from_the_users_url(project):
    original = f'[mcp_servers.wake-daemon]\nurl = "{URL}"\n'
    project.run_command("connect codex --as @bob")
    project.write_file(CODEX, original + RELEASED_KEYS)
    project.run_command("disconnect --as @bob")
    assert project.read_file(CODEX) == original


@pytest.mark.parametrize("init_options", [[], ["--template="]])
def test_created_files_are_excluded_from_git_status(project, init_options):
    run_git(project, "init", "--quiet", *init_options)
    project.write_file("a [b]/notes.txt", "")
    expected = project.take_snapshot()
    project.run_command("connect codex --as @alice")
    project.run_command("connect gemini --as @carol")
    os.symlink("a [b]", project.directory / "link")
    project.run_command("connect claude --as @bob --folder link")
    os.unlink(project.directory / "link")
    project.run_command("disconnect --as @alice")
    assert run_git(project, "status", "--short", "-uall") == '?? "a [b]/notes.txt"\n'
    project.run_command("disconnect --as @bob")
    project.run_command("disconnect --as @carol")
    assert project.take_snapshot() == expected


def test_tracked_file_is_named_and_worktrees_keep_their_own_rules(project, tmp_path):
    project.write_file(".mcp.json", "{}\n")
    run_git(project, "init", "--quiet")
    run_git(project, "add", ".")
    run_git(project, "commit", "--quiet", "--message", "Add servers")
    worktree = Project(tmp_path / "worktree")
    run_git(project, "worktree", "add", "--quiet", str(worktree.directory))
    project.run_command("connect claude --as @alice")
    output = worktree.run_command("connect claude --as @bob")
    assert "Do not commit the wake-daemon entries in .mcp.json:" in output
    project.run_command("disconnect --as @alice")
    assert run_git(project, "status", "--short") == ""
    assert run_git(worktree, "status", "--short") == " M .mcp.json\n"


@pytest.mark.parametrize(
    ("old", "new", "expected_phrases"),
    [
        (sys.executable, "/gone/python", ["is gone, /gone/python", "connect claude --as @bob"]),
        (None, None, ["hooks are missing", "connect claude --as @bob"]),
        ("{", '{"disableAllHooks": true,', ["no hook will run", "disableAllHooks"]),
    ],
    ids=["deleted_installation", "deleted_file", "disabled_hooks"],
)
def test_doctor_reports_hooks_that_cannot_run(project, old, new, expected_phrases):
    project.run_command("connect claude --as @bob")
    if old:
        project.write_file(CLAUDE_HOOKS, project.read_file(CLAUDE_HOOKS).replace(old, new, 1))
    else:
        (project.directory / CLAUDE_HOOKS).unlink()
    output = project.run_command("doctor", expect_success=False)
    assert all(phrase in output for phrase in expected_phrases), output


@pytest.mark.parametrize("disconnect_order", [("@bob", "@carol"), ("@carol", "@bob")])
@pytest.mark.parametrize("user_hooks", [None, '{"hooks": {}}\n'])
def test_codex_hooks_of_worktrees_are_in_the_main_checkout(
    project, tmp_path, disconnect_order, user_hooks
):
    run_git(project, "init", "--quiet")
    run_git(project, "commit", "--quiet", "--allow-empty", "--message", "Start")
    if user_hooks:
        project.write_file(CODEX_HOOKS, user_hooks)
    worktrees = {agent: Project(tmp_path / agent[1:]) for agent in ("@bob", "@carol")}
    for worktree in worktrees.values():
        run_git(project, "worktree", "add", "--quiet", str(worktree.directory))
    checkouts = [project, *worktrees.values()]
    expected = [checkout.take_snapshot() for checkout in checkouts]
    for agent, worktree in worktrees.items():
        worktree.run_command(f"connect codex --as {agent}")
        assert "wake-daemon" in worktree.read_file(CODEX)
        assert not (worktree.directory / CODEX_HOOKS).exists()
    hooks = project.read_file(CODEX_HOOKS)
    assert len(json.loads(hooks)["hooks"]["Stop"]) == 1
    assert not (project.directory / CODEX).exists()

    first_agent, last_agent = disconnect_order
    project.run_command(f"disconnect --as {first_agent}")
    assert project.read_file(CODEX_HOOKS) == hooks
    project.run_command(f"disconnect --as {last_agent}")
    assert [checkout.take_snapshot() for checkout in checkouts] == expected
