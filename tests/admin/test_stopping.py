"""`stop`, and the detection of the service manager that runs a daemon."""

import signal

import psutil
import pytest

from wake_daemon.admin.stopping import ProcessContext, detect_service_manager
from wake_daemon.system import locks

USER_GROUP = "0::/user.slice/user-1000.slice/user@1000.service/app.slice/wake-daemon.service\n"
MAIN_PROCESS = {"INVOCATION_ID": "1f", "SYSTEMD_EXEC_PID": "50"}


@pytest.mark.parametrize(
    ("context", "expected_command"),
    [
        (ProcessContext(50, 9, MAIN_PROCESS, USER_GROUP), "`systemctl --user stop wake-daemon`"),
        (
            ProcessContext(50, 1, {"NOTIFY_SOCKET": "@n"}, "0::/system.slice/team.service\n"),
            "`sudo systemctl stop team`",
        ),
        (ProcessContext(50, 1, {"XPC_SERVICE_NAME": "wake-daemon"}), "launchctl bootout gui/"),
        (ProcessContext(1, 0, {}), "docker stop"),
        (ProcessContext(7, 1, {}, is_run_by_init=True), "docker stop"),
    ],
)
def test_service_manager_is_named_with_its_command(context, expected_command):
    assert expected_command in detect_service_manager(context).stop_command


@pytest.mark.parametrize(
    "context",
    [
        ProcessContext(50, 1, {}),  # orphaned, as by nohup
        ProcessContext(51, 50, MAIN_PROCESS, USER_GROUP),
        ProcessContext(51, 50, {"INVOCATION_ID": "1f"}, USER_GROUP, has_terminal=True),
        ProcessContext(50, 1, {"XPC_SERVICE_NAME": "application.com.apple.Terminal.1"}),
    ],
)
def test_process_started_from_a_shell_has_no_service_manager(context):
    assert detect_service_manager(context) is None


@pytest.mark.slow
def test_stop_ends_only_the_daemon_of_its_store(program):
    assert program("stop") == {"stopped": False, "pid": None}
    daemon = program.start_daemon()
    program.expect_refusal("stop", db=program.directory / "other.sqlite")
    assert daemon.poll() is None
    daemon.send_signal(signal.SIGSTOP)
    assert program("stop") == {"stopped": True, "pid": daemon.pid}
    assert daemon.poll() == 0


@pytest.mark.slow
def test_stop_refuses_under_systemd(program, monkeypatch):
    monkeypatch.setenv("NOTIFY_SOCKET", str(program.directory / "absent.socket"))
    daemon = program.start_daemon()
    assert "systemctl" in program.expect_refusal("stop")
    assert daemon.poll() is None


@pytest.mark.slow
def test_stop_does_not_signal_a_pid_from_another_namespace(program):
    unrelated = psutil.Popen(["sleep", "60"])
    program.processes.append(unrelated)
    with locks.lock_state_directory(program.state_dir):
        locks.get_state_lock_path(program.state_dir).write_text(str(unrelated.pid))
        assert "runs in a container" in program.expect_refusal("stop")
    assert unrelated.poll() is None
