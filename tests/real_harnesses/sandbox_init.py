"""Process 1 of a sandbox: `sandbox_init.py CONTROL_FD IP_PROGRAM SHARED_DIRECTORY...`."""

import os
import signal
import socket
import subprocess
import sys

# The machine's own harness settings, which apply whatever HOME is.
SYSTEM_CONFIG_DIRECTORIES = ("/etc/claude-code", "/etc/codex", "/etc/gemini-cli", "/etc/opencode")
MOUNT_COMMAND = ("mount", "--no-mtab", "--no-canonicalize")


def mount_empty_directory(directory):
    subprocess.run([*MOUNT_COMMAND, "-t", "tmpfs", "tmpfs", directory], check=True)


def mount_private_tmp(shared_directories):
    """Replace /tmp with an empty file system that has only `shared_directories` in it."""
    descriptors = {
        directory: os.open(directory, os.O_PATH)
        for directory in sorted(shared_directories)
        if directory.startswith("/tmp/")
    }
    mount_empty_directory("/tmp")
    for directory, descriptor in descriptors.items():
        os.makedirs(directory, exist_ok=True)
        command = [*MOUNT_COMMAND, "--bind", f"/proc/self/fd/{descriptor}", directory]
        subprocess.run(command, pass_fds=[descriptor], check=True)


def run_init(control_descriptor, ip_program, *shared_directories):
    if os.getpid() != 1:  # outside `unshare`, the mounts would replace the machine's directories
        sys.exit(f"sandbox_init.py must be process 1 of a new namespace, got pid {os.getpid()}")
    mount_private_tmp(shared_directories)
    for directory in filter(os.path.isdir, SYSTEM_CONFIG_DIRECTORIES):
        mount_empty_directory(directory)
    subprocess.run([ip_program, "link", "set", "lo", "up"], check=True)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel then reaps orphans
    control_socket = socket.socket(fileno=int(control_descriptor))
    # Each byte requests one listening socket. At end of file this process exits, and the
    # kernel kills every other process in the pid namespace.
    control_socket.sendall(b"\0")
    while control_socket.recv(1):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            socket.send_fds(control_socket, [b"\0"], [listener.fileno()])


if __name__ == "__main__":
    run_init(*sys.argv[1:])
