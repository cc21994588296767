"""libpq's connection options, resolved without a server."""

import pytest

from wake_daemon.core.errors import Broken
from wake_daemon.store.db.postgres.options import list_addresses, resolve_options
from wake_daemon.store.db.postgres.tls import build_tls_arguments


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("", [(None, 5432)]),
        ("a,[::1]:2,c:3/wake", [("a", 5432), ("::1", 2), ("c", 3)]),
        ("%2Frun%2Fpg:7/wake", [("/run/pg", 7)]),
        (":7/wake?host=/run/pg", [("/run/pg", 7)]),
        ("a:1/wake?host=b,c&port=2", [("b", 2), ("c", 2)]),
        ("?hostaddr=127.0.0.1", [("127.0.0.1", 5432)]),
    ],
)
def test_addresses_follow_libpq(url, expected):
    assert list_addresses(resolve_options(f"postgresql://{url}")) == expected


@pytest.mark.parametrize("url", ["u:a+b?c#%2F@h/d", "u@h/d?password=a+b?c#/"])
def test_password_keeps_special_characters(url):
    assert resolve_options(f"postgres://{url}")["password"] == "a+b?c#/"


def test_url_overrides_service_which_overrides_variables(home, monkeypatch):
    (home / ".pg_service.conf").write_text("[team]\nhost=service\nuser=service\npassword=100%\n")
    for name in ("PGHOST", "PGUSER", "PGDATABASE"):
        monkeypatch.setenv(name, "variable")
    monkeypatch.setenv("PGSERVICE", "team")
    options = resolve_options("postgresql://url")
    values = [options[name] for name in ("host", "user", "password", "dbname")]
    assert values == ["url", "service", "100%", "variable"]


@pytest.mark.parametrize(
    ("query", "variables", "expected"),
    [
        ("ssl=true", {}, "require"),
        ("requiressl=1", {"PGSSLMODE": "disable"}, "require"),
        ("", {"PGREQUIRESSL": "1"}, "require"),
        ("", {"PGSSLROOTCERT": "system"}, "verify-full"),
    ],
)
def test_sslmode_is_implied(monkeypatch, query, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert resolve_options(f"postgresql://h/d?{query}")["sslmode"] == expected


@pytest.mark.parametrize(
    "query",
    [
        *("channel_binding=require", "gssencmode=require", "require_auth=scram-sha-256"),
        *(
            "requirepeer=postgres",
            "sslcertmode=require",
            "sslsni=0",
            "sslmode=",
            "sslmode=verify-ca",
        ),
        *("connect_timeout=soon", "target_session_attrs=standby", "replication=database"),
        *("search_path=public", "service=absent", "hostaddr=127.0.0.1", "host=@a", "port=1,2"),
        *("sslrootcert=system&sslmode=require", "sslnegotiation=direct", "sslcert=absent"),
        *("sslrootcert=absent&sslmode=require", "sslcrl=absent&sslmode=verify-full"),
        "oauth_client_secret=hunter2",
    ],
)
def test_unusable_option_is_refused_by_name(query):
    def prepare_connection():
        options = resolve_options(f"postgresql://u:hunter2@h/d?{query}")
        return list_addresses(options), build_tls_arguments(options)

    with pytest.raises(Broken, match=query.partition("=")[0]) as refusal:
        prepare_connection()
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("name", ["PGCHANNELBINDING", "PGGSSENCMODE", "PGREQUIREAUTH"])
def test_variable_that_requires_protection_is_refused_by_name(monkeypatch, name):
    monkeypatch.setenv(name, "require")
    with pytest.raises(Broken, match=name):
        resolve_options("postgresql://h/d")
