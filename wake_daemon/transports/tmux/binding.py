"""Binds a route to one pane, and to the program in it."""

from collections.abc import Mapping
from hashlib import sha256

import msgspec

from wake_daemon.core.delivery import AgentState
from wake_daemon.core.errors import build_unknown_name_error, parse_choice
from wake_daemon.core.json_models import Json, JsonModel
from wake_daemon.core.prompt import quote_text, sanitize_line
from wake_daemon.transports.tmux.screen import ScreenProfile
from wake_daemon.transports.tmux.server import NotReady, Pane, Process, list_panes

Profiles = Mapping[str, ScreenProfile]


class PaneBinding(JsonModel):
    """A subscription's metadata. Every key is written, since subscribing again merges."""

    tmux_session: str  # the target as it was given, which names the route
    tmux_socket: str
    tmux_server: str
    tmux_pane: str
    tmux_profile: str
    tmux_program: str
    tmux_pid: int  # 0 if the program had not started yet
    tmux_origin: str  # a hash that identifies a restart of the same program

    async def find_pane(self) -> Pane | None:
        panes = {(pane.server, pane.pane_id): pane for pane in await list_panes(self.tmux_socket)}
        return panes.get((self.tmux_server, self.tmux_pane))

    async def get_agent_pid(self, pane: Pane, profile: ScreenProfile) -> int:
        """Return the pid of the bound program, or of the same one after a restart."""
        running, expected = await pane.list_foreground(), quote_text(self.tmux_program, 40)
        if not running or running[0].is_shell:
            raise NotReady(f"the pane is at a shell: {expected} is not running", AgentState.GONE)
        if not (agent := _find_process(running, self.tmux_program, self.tmux_profile)):
            raise NotReady(
                f"the pane runs another program: {quote_text(running[0].name, 40)}, not {expected}",
                AgentState.GONE,
            )
        if self.tmux_pid not in (0, agent.pid) and _hash_origin(agent, profile) != self.tmux_origin:
            alternative = " or with other arguments" if profile.is_line_based else ""
            raise NotReady(
                f"the pane's program was started in another directory{alternative}:"
                " if it is the same agent, subscribe again",
                AgentState.GONE,
            )
        return agent.pid


async def bind_pane(
    target: str, profiles: Profiles, profile_name: str | None = None, socket: str | None = None
) -> Json:
    """Return the metadata of a route to the agent in `target`. Refuse an ambiguous target."""
    target = target.strip()
    profile_name = profile_name and parse_choice("profile", profile_name.strip(), profiles)
    harness_names = [name for name, profile in profiles.items() if not profile.is_line_based]
    pane, running = await _select_pane(target, await list_panes(socket), harness_names)
    leader = running[0] if running and not running[0].is_shell else None
    if not profile_name and (harness := _find_process(running, *harness_names)):
        profile_name = harness.name
    if not leader and profile_name not in harness_names:
        raise NotReady(
            f"the pane is at a shell: start the agent in {pane.name} first", AgentState.GONE
        )
    if not profile_name:
        raise NotReady(
            f"the pane's program has no profile: {pane.name} runs"
            f" {quote_text(running[0].name, 40)}; pass --profile plain if it just reads lines,"
            f" or one of {', '.join(harness_names)}"
        )
    if leader and leader.name in harness_names and leader.name != profile_name:
        raise NotReady(
            f"wrong profile: {pane.name} runs {leader.name}, so leave out --profile {profile_name}"
        )
    # A harness that starts later is recognized by its name. A wrapper or plain program is not.
    agent = _find_process(running, profile_name) or leader
    binding = PaneBinding(
        tmux_session=target,
        tmux_socket=pane.socket_path,
        tmux_server=pane.server,
        tmux_pane=pane.pane_id,
        tmux_profile=profile_name,
        tmux_program=agent.name if agent else profile_name,
        tmux_pid=agent.pid if agent else 0,
        tmux_origin=_hash_origin(agent, profiles[profile_name]) if agent else "",
    )
    return dict(msgspec.to_builtins(binding))


async def _select_pane(
    target: str, panes: list[Pane], harness_names: list[str]
) -> tuple[Pane, list[Process]]:
    """Return the pane that `target` names or, among several, the only one with a harness."""
    named = {pane.pane_id: pane for pane in panes if pane.matches_target(target)}.values()
    if not named:
        names = sorted({name for pane in panes for name in (pane.session_name, pane.name)})
        error = build_unknown_name_error("tmux target", target, names, "see `tmux list-panes -a`")
        raise NotReady(f"no such pane: {error}", AgentState.GONE)
    matches = [(pane, await pane.list_foreground()) for pane in named]
    if len(matches) > 1:
        matches = [(pane, each) for pane, each in matches if _find_process(each, *harness_names)]
    if len(matches) != 1:
        choices = sanitize_line(", ".join(pane.name for pane in named), 200)
        raise NotReady(
            f"ambiguous target: {quote_text(target)} has several panes; name one of {choices}"
        )
    return matches[0]


def _find_process(running: list[Process], *names: str) -> Process | None:
    return next((process for process in running if process.name in names), None)


def _hash_origin(agent: Process, profile: ScreenProfile) -> str:
    """A plain screen identifies no program, so its arguments count too. They may hold a key."""
    arguments = agent.argv if profile.is_line_based else []
    return sha256(ascii([agent.directory, *arguments]).encode()).hexdigest()[:12]
