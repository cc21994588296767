"""`connect_agent`, `disconnect_agent` and the JSONC editor."""

import json
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

import wake_daemon
from tests.harnesses.project import Project
from wake_daemon import Refused
from wake_daemon.harnesses.config_files.jsonc import Document
from wake_daemon.services.connect import connect_agent, disconnect_agent

HOOKS = """{
\t// Mine, with a "quote" and a }
\t"hooks": {
\t\t"SessionStart": [{"hooks": [{"type": "command", "command": "echo http://x"}]}] /* keep */
\t},
\t"theme": "dünn" // last
}
"""
SERVERS = '{"mcpServers": {"other": {"command": "x", "env": {"KEY": "s3cret"}}}}'
USER_FILES = {
    "claude": {".mcp.json": SERVERS, ".claude/settings.local.json": HOOKS},
    "codex": {
        ".codex/config.toml": '# Mine\nmodel = "x"  # why\n\n[mcp_servers.other]\ncommand = "y"\n',
        ".codex/hooks.json": HOOKS,
    },
    "opencode": {"opencode.jsonc": '{\n  "mcp": {\n    "other": {}, // mine\n  },\n}\n'},
    "gemini": {".gemini/settings.json": HOOKS},
}


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "my project")


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes().decode() for path in paths}


@pytest.fixture
async def team(tmp_path):
    async with wake_daemon.connect(
        db=tmp_path / "graph.sqlite", state_dir=tmp_path / "state"
    ) as team:
        await team.add_agents("@alice")
        yield team


async def connect_in_project(team, project, harness, agent="@bob"):
    return await connect_agent(team.stores, harness, agent, str(project.directory))


@pytest.mark.parametrize("variant", ["plain", "windows", "absent"])
@pytest.mark.parametrize("harness", USER_FILES)
async def test_connect_is_idempotent_and_disconnect_restores_bytes(
    team, project, receiver, harness, variant
):
    original = {} if variant == "absent" else USER_FILES[harness]
    if variant == "windows":
        original = {name: "\ufeff" + text.replace("\n", "\r\n") for name, text in original.items()}
    for name, text in original.items():
        project.write_file(name, text)
    report = await connect_in_project(team, project, harness, "bob")
    connected = read_files(project.directory)
    assert len(report.files) == len(USER_FILES[harness]) and "s3cret" not in repr(report)
    assert all("wake_daemon" in text for text in connected.values())
    assert not any(keyword in str(connected) for keyword in ("trust", "approve", "allow"))
    assert not (await connect_in_project(team, project, harness)).files
    assert read_files(project.directory) == connected
    assert len(await team.subscriptions("@bob").stored()) == 4

    await team.subscribe("@bob", webhook=receiver.url, triggers=["SENT_TO_ME"])
    await disconnect_agent(team.stores, "@bob", harness)
    assert read_files(project.directory) == original
    assert len(await team.subscriptions("@bob").stored()) == 1


async def test_connect_with_new_stores_keeps_user_options(team, project, tmp_path):
    await connect_in_project(team, project, "codex")
    config = project.directory / ".codex" / "config.toml"
    config.write_text(config.read_text() + 'default_tools_approval_mode = "approve"  # me\n')
    async with wake_daemon.connect(
        db=tmp_path / "new.sqlite", state_dir=tmp_path / "new"
    ) as new_team:
        await connect_in_project(new_team, project, "codex")
    server = tomllib.loads(config.read_text())["mcp_servers"]["wake-daemon"]
    assert server["default_tools_approval_mode"] == "approve" and "# me" in config.read_text()
    (stop,) = json.loads(config.with_name("hooks.json").read_text())["hooks"]["Stop"]
    assert "new.sqlite" in stop["hooks"][0]["command"] and str(tmp_path / "new") in server["args"]


async def test_disconnect_keeps_entries_of_other_agents(team, project):
    await connect_in_project(team, project, "gemini")
    await connect_in_project(team, project, "gemini", "@carol")
    assert not (await disconnect_agent(team.stores, "@bob")).files
    assert (await disconnect_agent(team.stores, "@carol", dry_run=True)).files and read_files(
        project.directory
    )
    await disconnect_agent(team.stores, "@carol")
    assert not read_files(project.directory)


async def test_connect_preserves_symlink_and_mode(team, project, tmp_path):
    target = tmp_path / "dotfile.json"
    target.write_text(SERVERS)
    target.chmod(0o600)
    (project.directory / ".mcp.json").symlink_to(target)
    await connect_in_project(team, project, "claude")
    assert "wake-daemon" in target.read_text() and target.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"a": 1\n"b": 2}', "line 2"),
        ('{"a": "b', "line 1"),
        ('{"a": 1} x', "Extra data"),
        ('{"hooks": {}, "hooks": {}}', "new key"),
        ("[]", "not an object"),
        ('{"hooks": {"Stop": {}}}', "hooks.Stop is not a list"),
        ("[" * 5000, "recursion"),
    ],
    ids=lambda value: value[:20],
)
async def test_connect_refuses_invalid_json_without_changes(team, project, text, cause):
    project.write_file(".claude/settings.local.json", text)
    with pytest.raises(Refused, match=f"settings.local.json: .*{cause}"):
        await connect_in_project(team, project, "claude")
    assert (
        read_files(project.directory) == {".claude/settings.local.json": text}
        and len(await team.agents()) == 1
    )


async def test_connect_never_writes_database_password(tmp_path, monkeypatch):
    async def list_no_bindings(*_):
        return []

    monkeypatch.setattr("wake_daemon.store.db.lazy.LazyDatabase.run_read", list_no_bindings)
    url, settings = "postgresql://wake:s3cret@127.0.0.1/wake", tmp_path / "wake.toml"
    settings.write_text(f'db = "{url}"')
    async with wake_daemon.connect(db=url) as team:
        with pytest.raises(Refused, match="password in --db would be written"):
            await connect_agent(team.stores, "claude", "@bob", str(tmp_path), dry_run=True)
        report = await connect_agent(
            team.stores, "claude", "@bob", str(tmp_path), settings_file=str(settings), dry_run=True
        )
    assert "wake.toml" in repr(report) and "s3cret" not in repr(report)


def test_commands_report_file_changes(program):
    before = read_files(program.directory)
    output = program.run_command("connect", "gemini", "--as", "@bob", "--dry-run").stdout
    assert "create .gemini/settings.json" in output and "wake-daemon run" in output
    assert read_files(program.directory) == before
    assert program("connect", "gemini", "--as", "@bob")["files"][0]["change"] == "create"
    assert "disconnect --as @bob" in program.expect_refusal("connect", "claude", "--as", "@bob")
    assert program("disconnect", "gemini", "--as", "@bob")["files"][0]["change"] == "delete"


VALUES = st.recursive(
    st.none() | st.integers() | st.text('a/*"\\,}é\n', max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ab", max_size=2), inner),
    max_leaves=6,
)


@given(st.dictionaries(st.text("ab", max_size=2), VALUES), VALUES, st.sampled_from([None, 2, "\t"]))
def test_jsonc_edit_changes_only_its_path(original, added, indent):
    text = json.dumps(original, indent=indent)
    document = Document(text)
    document.set_value(("x", "y", 0), added)
    assert json.loads(document.text) == original | {"x": {"y": [added]}}
    for key in original:
        reduced = Document(document.text)
        reduced.remove_value((key,))
        assert json.loads(reduced.text).keys() == original.keys() - {key} | {"x"}
    document.remove_value(("x", "y", 0))
    assert document.text == text
