"""The `doctor` command."""

from collections import Counter

import click

from wake_daemon.cli.options import get_shared_option, parse_duration_option, pass_team
from wake_daemon.cli.output import format_count, print_result
from wake_daemon.core import prompt
from wake_daemon.diagnostics import doctor
from wake_daemon.diagnostics.findings import Finding
from wake_daemon.team import Team

LEVEL_COLORS = {"ok": "green", "warning": "yellow", "problem": "red"}
MAX_LINES_PER_KIND = 20  # per area and level


@click.command("doctor")
@click.option("--wake", metavar="@NAME", help="Also send a test wake. It costs that agent a turn.")
@click.option(
    "--wait",
    default="15s",
    callback=parse_duration_option,
    metavar="DURATION",
    help="For the test wake. Default: 15s.",
)
@pass_team
async def run_doctor(team: Team, wake: str | None, wait: float) -> None:
    """Check the stores, the daemon and each route, and suggest fixes."""
    findings: list[Finding] = []
    kind_counts = Counter[tuple[str, str]]()
    async for finding in doctor.run_checks(team.stores, wake, wait):
        findings.append(finding)
        kind = finding.area, finding.level
        kind_counts[kind] += 1
        if not get_shared_option("json") and kind_counts[kind] <= MAX_LINES_PER_KIND:
            level = click.style(f"{finding.level:<8}", fg=LEVEL_COLORS[finding.level])
            click.echo(f"{level} {finding.area:<7} {prompt.sanitize_line(finding.text, 500)}")
            if finding.fix:
                click.echo(f"{'':<8} {'cure':<7} {prompt.sanitize_line(finding.fix, 500)}")
    level_counts = Counter(finding.level for finding in findings)
    summary = ", ".join(format_count(level_counts[each], each) for each in ("problem", "warning"))
    if hidden_count := sum(max(count - MAX_LINES_PER_KIND, 0) for count in kind_counts.values()):
        summary += f"; {hidden_count:,} more findings are listed by --json"
    print_result({"healthy": not level_counts["problem"], "findings": findings}, f"\n{summary}")
    raise click.exceptions.Exit(1 if level_counts["problem"] else 0)
