"""The `service` commands."""

import shlex

import click

from wake_daemon.admin import service_files
from wake_daemon.cli.options import (
    LOCATION_OPTIONS,
    add_shared_options,
    get_shared_option,
    load_cli_settings,
)
from wake_daemon.cli.output import print_result
from wake_daemon.system import macos


@click.group("service")
def service_group() -> None:
    """Run the daemon under systemd, or under launchd on macOS."""


@service_group.command("install")
@click.option("--listen", metavar="HOST:PORT|off", help="Where the HTTP server listens.")
@add_shared_options
def install_service(listen: str | None) -> None:
    """Write a user service that runs the daemon as `run` would here."""
    flag_names = [name for name in LOCATION_OPTIONS if get_shared_option(name)]
    if listen:
        flag_names.append("listen")
    environment = service_files.collect_variables(
        load_cli_settings(listen=listen), flag_names, get_shared_option("config")
    )
    if macos.is_macos():
        service = service_files.install_launch_agent(environment)
        print_result(service, _format_launchd_steps(service))
    else:
        service = service_files.install_systemd_unit(environment)
        print_result(service, _format_systemd_steps(service))


def _format_launchd_steps(service: service_files.InstalledService) -> list[str]:
    domain = macos.get_launchd_domain()
    target = f"{domain}/{macos.LAUNCHD_LABEL}"
    return [
        f"Wrote {service.unit}, with {', '.join(service.variables)}",
        "\nIf an earlier one is loaded, stop it first:",
        f"  launchctl bootout {target}",
        "Start it, now and at each login:",
        f"  launchctl enable {target}",
        f"  launchctl bootstrap {domain} {shlex.quote(service.unit)}",
        f"Its log is {macos.get_launchd_log_path()}",
    ]


def _format_systemd_steps(service: service_files.InstalledService) -> list[str]:
    return [
        f"Wrote {service.unit}",
        f"Wrote {service.environment_file}, with {', '.join(service.variables)}",
        "\nStart it, now and at each login:",
        "  systemctl --user daemon-reload && systemctl --user enable --now wake-daemon",
        "Keep it running while you are logged out:",
        "  loginctl enable-linger",
    ]
