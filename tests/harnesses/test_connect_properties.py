"""For seeded random files, `connect` keeps every value and `disconnect` restores every byte."""

import json
import random
import re
import tomllib

import pytest

from tests.harnesses.project import Project

SCALARS = ["1", "true", '"dünn"', '"a // b /* c"', '"}, ] # \\" ["', '""']
TOML_VALUES = [
    *SCALARS,
    *("[]", "{}", "{ a.b = 1, c = [2, 3] }", "'C:\\dir'", "1979-05-27 07:32:00Z"),
    "[\n\t1, # one ]\n\t2,\n]",
    '"""\n[mcp_servers.wake-daemon]\n# "text"\n"""',
    "'''\nit's = [\n''''",
]
TOML_ROOT_SERVERS = [
    'mcp_servers.other.command = "x"',
    "mcp_servers = {}",
    "mcp_servers = { }",
    'mcp_servers = { other = { command = "x" } }',
    '"mcp_servers" . other = {command="x"}',
]
TOML_SERVER_HEADERS = ["[mcp_servers]", "[mcp_servers.other]", '[ mcp_servers."a.b".env ]']
JSON_FILES = {
    "claude": {".mcp.json": ["mcpServers"], ".claude/settings.local.json": ["hooks"]},
    "codex": {".codex/hooks.json": ["hooks"]},
    "opencode": {"opencode.jsonc": ["mcp"]},
    "gemini": {".gemini/settings.json": ["mcpServers", "hooks"]},
}


def generate_toml(rng):
    def generate_pairs():
        keys = rng.sample(["model", "a.b", '"x = y"', "'[z]'"], rng.randrange(3))
        return [key + rng.choice(["=", " = ", "\t= "]) + rng.choice(TOML_VALUES) for key in keys]

    statements = generate_pairs()
    headers = rng.sample(["[tui]", "[[rules]]", '[projects."/a b"]'], rng.randrange(3))
    if rng.random() < 0.4:
        statements.insert(rng.randint(0, len(statements)), rng.choice(TOML_ROOT_SERVERS))
    else:
        headers += rng.sample(TOML_SERVER_HEADERS, rng.randrange(3))
    rng.shuffle(headers)
    for header in headers:
        statements += [header, *generate_pairs()]
    prefixes, suffixes = ["", "", "\t", "\n", "\n# it's [off]\n"], ["", "", " ", ' # "why', "\n#"]
    return "\n".join(rng.choice(prefixes) + each + rng.choice(suffixes) for each in statements)


def generate_json(rng, tables):
    has_comments = rng.random() < 0.6
    separators = ["", " ", "\n", "\n  ", "\n\t", "\n\n"]
    if has_comments:
        separators += [' // "note", } \n', " /* a,\n// ] */", "\n  // off\n  "]

    def format_container(brackets, members):
        body = ",".join(
            rng.choice(separators) + each + rng.choice(["", "", *separators]) for each in members
        )
        comma = "," if members and has_comments and rng.random() < 0.4 else ""
        return brackets[0] + body + comma + rng.choice(separators) + brackets[1]

    def generate_object(keys):
        chosen = rng.sample(keys, rng.randint(0, len(keys)))
        return format_container("{}", [f'"{key}": {generate_value(key)}' for key in chosen])

    def generate_value(key):
        if key == "hooks":
            return generate_object(["Stop", "SessionStart", "PreToolUse"])
        if key in tables:
            return generate_object(["other", "second"])
        if key[0].isupper():
            groups = ['{"hooks": [{"type": "command", "command": "echo \'"}]}', '{"hooks": []}']
            return format_container("[]", rng.sample(groups, rng.randrange(3)))
        return rng.choice([*SCALARS, "{}", "[ ]", "null"])

    return rng.choice(separators) + generate_object([*tables, "theme"]) + rng.choice(separators)


def vary_encoding(rng, text):
    text += rng.choice(["", "\n", "\n\n"])
    newlines = rng.choice([["\n"], ["\n"], ["\r\n"], ["\n", "\r\n"]])
    return rng.choice(["", "", "\ufeff"]) + re.sub("\n", lambda _: rng.choice(newlines), text)


def parse_values(name, text):
    """Independent of the product's JSONC parser."""
    text = text.removeprefix("\ufeff")
    if name.endswith(".toml"):
        return tomllib.loads(text)
    for extension in (r"//[^\n]*|/\*[\s\S]*?\*/", r",(?=\s*[\]}])"):
        text = re.sub(rf'("(?:\\.|[^"\\])*")|{extension}', lambda match: match[1] or "", text)
    return json.loads(text)


def assert_only_extended(original, actual):
    if isinstance(original, dict):
        added = [actual[key] for key in actual.keys() - original.keys()]
        for key, value in original.items():
            assert_only_extended(value, actual[key])
    elif isinstance(original, list):
        added = actual[len(original) :]
        assert actual[: len(original)] == original
    else:
        added = []
        assert actual == original
    assert all("wake_daemon" in str(value) for value in added)


@pytest.mark.parametrize(
    "seeds", [range(3), pytest.param(range(3, 60), marks=pytest.mark.slow)], ids=["few", "many"]
)
@pytest.mark.parametrize("harness", JSON_FILES)
def test_connect_keeps_values_and_disconnect_restores_bytes(tmp_path, harness, seeds):
    for seed in seeds:
        rng = random.Random(f"{harness} {seed}")
        files = {name: generate_json(rng, tables) for name, tables in JSON_FILES[harness].items()}
        if harness == "codex":
            files[".codex/config.toml"] = generate_toml(rng)
        files = {name: vary_encoding(rng, text) for name, text in files.items()}
        project = Project(tmp_path / f"seed{seed}", files)
        expected = project.take_snapshot()
        project.run_command(f"connect {harness} --as @bob")
        for name, text in files.items():
            connected = project.read_file(name)
            assert "wake_daemon" in connected
            assert_only_extended(parse_values(name, text), parse_values(name, connected))
        project.run_command("disconnect --as @bob")
        assert project.take_snapshot() == expected, f"seed {seed}"
