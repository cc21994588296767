"""Certificates, and servers that run as child processes on loopback."""

import socket
import ssl
import subprocess
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from tests.support import require_program, wait_until
from tests.support.receiver import Receiver


class Certificate(NamedTuple):
    path: Path
    key_path: Path


def create_certificate(directory, common_name, alternative_names):
    """Create a self-signed certificate, which is therefore its own authority."""
    certificate = Certificate(directory / f"{common_name}.crt", directory / f"{common_name}.key")
    command = [
        *(require_program("openssl"), "req", "-x509", "-nodes", "-subj", f"/CN={common_name}"),
        *("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"),
        *("-addext", f"subjectAltName={alternative_names}"),
        *("-out", certificate.path, "-keyout", certificate.key_path),
    ]
    subprocess.run(command, check=True, capture_output=True)
    return certificate


def create_tls_receiver(certificate):
    receiver, context = Receiver(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*certificate)
    receiver.socket = context.wrap_socket(receiver.socket, server_side=True)
    receiver.url = receiver.url.replace("http:", "https:")
    return receiver


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def run_server(argv, port, log_path, **options):
    with (
        log_path.open("w") as log,
        subprocess.Popen(argv, stdout=log, stderr=log, **options) as process,
    ):
        try:
            wait_until(lambda: is_listening(port) or process.poll() is not None)
            assert process.poll() is None, log_path.read_text()
            yield
        finally:
            process.kill()
