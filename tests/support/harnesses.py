"""The real Codex and the real OpenCode, with a mock model and no network beyond loopback.

@pytest.mark.slow
@sealed
def test_something(tmp_path):
    with Model() as model, Codex(model, tmp_path / "project") as codex:
        tmux_new_window(codex.tui(), cwd=codex.project)
"""

import asyncio
import fcntl
import functools
import inspect
import json
import os
import subprocess
import sys
import urllib.request
from base64 import b64encode
from contextlib import suppress
from pathlib import Path

import aiohttp

from tests.support import ROOT, require_program, wait_until
from tests.support.postgres import find_free_port

PACKAGES = {"@openai/codex": "0.177.4", "opencode-ai": "1.19.5"}
INSTALL_DIRECTORY = ROOT / ".cache" / "harnesses"
BIN_DIRECTORY = INSTALL_DIRECTORY / "node_modules" / ".bin"
REAL_ENV = dict(os.environ)  # npm needs the user's settings, and tests get a bare HOME
NAMESPACE_VARIABLE = "PYTEST_SEALED"


def install_harnesses():
    INSTALL_DIRECTORY.mkdir(parents=True, exist_ok=True)
    stamp, expected_packages = (
        INSTALL_DIRECTORY / "installed",
        [f"{name}@{v}" for name, v in PACKAGES.items()],
    )
    with (INSTALL_DIRECTORY / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stamp.exists() or stamp.read_text().split() != expected_packages:
            command = [
                require_program("npm"),
                "install",
                "--prefix",
                INSTALL_DIRECTORY,
                "--no-audit",
                "--no-fund",
            ]
            subprocess.run([*command, *expected_packages], env=REAL_ENV, check=True)
            stamp.write_text("\n".join(expected_packages))


def run_in_network_namespace(test):
    """Rerun `test` in network and PID namespaces: only loopback exists, and no process leaks."""

    def run_in_namespace():
        install_harnesses()
        unshare = [
            require_program("unshare"),
            "--net",
            "--pid",
            "--fork",
            "--kill-child",
            "--mount-proc",
        ]
        if os.geteuid() != 0:
            unshare.append("--map-root-user")
        # The shell stays as process 1, to reap what the harnesses orphan.
        shell = ["sh", "-c", f'{require_program("ip")} link set lo up && "$@"; exit $?', "sh"]
        test_id = os.environ["PYTEST_CURRENT_TEST"].rpartition(" ")[0]
        pytest = [sys.executable, "-m", "pytest", "-q", "-m", "", "-p", "no:cacheprovider", test_id]
        env = os.environ | {
            NAMESPACE_VARIABLE: "1",
            "CI": "true",
        }  # so that a skip in the namespace fails
        result = subprocess.run([*unshare, *shell, *pytest], cwd=ROOT, env=env)
        assert result.returncode == 0, "it failed in its namespace; see the captured output"

    @functools.wraps(test)
    def run_sync_test(**fixtures):
        return test(**fixtures) if NAMESPACE_VARIABLE in os.environ else run_in_namespace()

    @functools.wraps(test)
    async def run_async_test(**fixtures):
        return await test(**fixtures) if NAMESPACE_VARIABLE in os.environ else run_in_namespace()

    return run_async_test if inspect.iscoroutinefunction(test) else run_sync_test


class _Harness:
    """Writes the settings that point it at `model` into the test's HOME."""

    def __init__(self, model, project):
        assert NAMESPACE_VARIABLE in os.environ, "a real harness runs only in a @sealed test"
        self.model, self.project, self.server = model, Path(project), None
        self.project.mkdir(parents=True, exist_ok=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        if self.server:
            self.server.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.server.wait(5)
            self.server.kill()  # Codex would wait for a turn that the model blocks
            self.server.wait()
        self.server = None

    def _start_process(self, *command):
        with (Path.home() / f"{type(self).__name__}.log").open("a") as log:
            self.server = subprocess.Popen(
                command, cwd=self.project, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )


class Codex(_Harness):
    def __init__(self, model, project):
        super().__init__(model, project)
        self._loop, self._http = asyncio.Runner(), None
        # Beside the tmux socket, since a socket's path must be short.
        self.home = Path(os.environ["TMUX_TMPDIR"], "codex")
        os.environ["CODEX_HOME"] = str(self.home)
        self.socket = self.home / "app-server-control" / "app-server-control.sock"
        self.socket.parent.mkdir(parents=True, mode=0o700)
        self.config = self.home / "config.toml"
        self.config.write_text(
            f"""model = "fake"
model_provider = "fake"
check_for_update_on_startup = false

[features]
daemon_auto_start = false  # it would copy 400 MB into this directory

[model_providers.fake]
name = "fake"
base_url = "{model.url}"
wire_api = "responses"

[projects."{self.project}"]
trust_level = "trusted"
"""
        )

    def start_server(self):
        """Start an app-server where the shared one would listen."""
        self._start_process(
            BIN_DIRECTORY / "codex", "app-server", "--listen", f"unix://{self.socket}"
        )
        wait_until(self.socket.exists, 60)

    def build_tui_command(self, *arguments):
        """The command line of a TUI, joined to `serve`'s server if there is one."""
        server_flags = ["--remote", f"unix://{self.socket}"] if self.server else ["--no-daemon"]
        return [
            "env",
            f"CODEX_HOME={self.home}",
            str(BIN_DIRECTORY / "codex"),
            *server_flags,
            *arguments,
        ]

    def send_request(self, method, **params):
        """A request as its user's client makes it. That stays connected, or threads unload."""
        return self._loop.run(self._send_request(method, params))

    async def _send_request(self, method, params):
        if not self._http:
            self._http = aiohttp.ClientSession(connector=aiohttp.UnixConnector(str(self.socket)))
            self._websocket = await self._http.ws_connect("http://localhost/", max_msg_size=0)
            client_info = {"clientInfo": {"name": "test", "version": "1"}}
            await self._send_request(
                "initialize", client_info | {"capabilities": {"experimentalApi": True}}
            )
        await self._websocket.send_json({"id": method, "method": method, "params": params})
        while (response := await self._websocket.receive_json()).get("id") != method:
            pass
        assert "error" not in response, response
        return response["result"]

    def stop(self):
        if self._http:
            self._loop.run(self._http.close())
        self._http = None
        super().stop()

    def send_prompt(self, thread, text):
        return self.send_request(
            "turn/start", threadId=thread, input=[{"type": "text", "text": text}]
        )

    def get_thread_status(self, thread):
        return self.send_request("thread/read", threadId=thread)["thread"]["status"]["type"]

    def trust_hooks(self):
        """What a user does in the TUI's /hooks screen."""
        with self.config.open("a") as config:
            for hook in self.send_request("hooks/list", cwds=[str(self.project)])["data"][0][
                "hooks"
            ]:
                config.write(f'\n[hooks.state."{hook["key"]}"]\n')
                config.write(f'trusted_hash = "{hook["currentHash"]}"\n')


class OpenCode(_Harness):
    def __init__(self, model, project):
        super().__init__(model, project)
        os.environ["OPENCODE_DISABLE_MODELS_FETCH"] = "1"
        self.port, self.password = find_free_port(), ""
        self.url = f"http://127.0.0.1:{self.port}"
        provider = {"npm": "@ai-sdk/openai-compatible", "models": {"m": {}}}
        provider["options"] = {"baseURL": model.url, "apiKey": "x"}
        settings = {"model": "fake/m", "autoupdate": False, "share": "disabled"}
        self.config = Path.home() / ".config" / "opencode" / "opencode.json"
        self.config.parent.mkdir(parents=True, exist_ok=True)
        self.config.write_text(json.dumps(settings | {"provider": {"fake": provider}}))

    def start_server(self, password=""):
        self.password = password
        variables = [f"OPENCODE_SERVER_PASSWORD={password}"] if password else []
        self._start_process(
            "env", *variables, BIN_DIRECTORY / "opencode", "serve", "--port", str(self.port)
        )
        wait_until(self._get_health, 120)

    def build_tui_command(self, *arguments):
        return [
            "env",
            "OPENCODE_DISABLE_MODELS_FETCH=1",
            str(BIN_DIRECTORY / "opencode"),
            *arguments,
        ]

    def send_request(self, path, body=None, timeout=120):
        """GET, or POST if there is a body."""
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data)
        request.add_header("Content-Type", "application/json")
        login = b64encode(f"opencode:{self.password}".encode()).decode()
        request.add_header("Authorization", f"Basic {login}")
        with urllib.request.urlopen(request, timeout=timeout) as response:
            return json.loads(response.read() or "null")

    def send_prompt(self, session, text):
        self.send_request(
            f"/session/{session}/prompt_async", {"parts": [{"type": "text", "text": text}]}
        )

    def _get_health(self):
        try:
            return self.send_request("/global/health", timeout=2)
        except OSError:
            return None
