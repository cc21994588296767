"""Types a wake when that is safe: paste it, verify the screen, press Enter, and verify again."""

import asyncio
import os
import re
from collections.abc import Callable

import msgspec

from wake_daemon.core.delivery import AgentState, Destination, Outcome, OutcomeKind, Wake
from wake_daemon.core.errors import Refused, parse_choice
from wake_daemon.core.prompt import quote_text, render_single_line
from wake_daemon.store.ledger import delivery_state
from wake_daemon.store.stores import Stores
from wake_daemon.transports import Transport
from wake_daemon.transports.tmux.binding import PaneBinding, Profiles, bind_pane
from wake_daemon.transports.tmux.screen import (
    ScreenProfile,
    ScreenReading,
    read_screen,
    remove_whitespace,
)
from wake_daemon.transports.tmux.server import NotReady, Pane

MAX_LINE_BYTES = 800  # with the backslashes that are added
HOLD_SECONDS = 2.0
BLOCKED_PANE_ADVICE = "answer the dialog, or submit or clear the draft, in its pane"
LIMIT_RETRY_SECONDS = 3600.0  # a limit's notice stays on the screen after the limit has ended
ENTER, BACKSPACE = "\r", "\x7f"
MAX_ENTER_COUNT = 3
INPUT_DELAY_SECONDS = 0.2  # an Enter that follows other input sooner can be read as a newline
POLL_INTERVAL_SECONDS = 0.05
MAX_POLL_COUNT = 40  # not a duration, so that a loaded machine gives the program more time too
# tmux and the harness can disagree on the width of these, so the screen would not show the line.
_GRAPHEME_PARTS = re.compile("[\U0001f3fb-\U0001f3ff\U0001f1e6-\U0001f1ff\ufe00-\ufe0f\u20e3]")
_locked_panes: set[tuple[str, str]] = set()  # two routes can lead to one pane


class Terminal(msgspec.Struct):
    """A pane, for as long as the process `pid` is its agent."""

    binding: PaneBinding
    profile: ScreenProfile
    pane: Pane
    pid: int
    has_sent_enter: bool = False

    async def read_screen(self) -> ScreenReading:
        return read_screen(await self.pane.capture_screen(), self.profile)

    async def poll_screen(
        self, condition: Callable[[ScreenReading], bool], timeout_factor: int = 1
    ) -> ScreenReading:
        """Return the first reading that meets `condition`, or the last before the timeout."""
        for _ in range(timeout_factor * MAX_POLL_COUNT):
            if condition(reading := await self.read_screen()):
                break
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
        return reading

    async def submit_line(self, line: str, reading: ScreenReading) -> None:
        """Submit `line` in a box that is empty or holds only a wake, or raise `NotReady`."""
        if reading.input_text and not reading.has_input(line):
            # Twice the length, for the spaces that `input_text` omits.
            await self.pane.send_input(keys=BACKSPACE * 2 * len(reading.input_text))
            await self.poll_screen(lambda current: not current.input_text)
            reading = await self._verify_screen()
            if reading.input_text or not reading.accepts_input:
                raise NotReady("an older wake could not be taken out of the prompt")
        if not reading.input_text and self.profile.is_line_based:
            # Such a program may not echo its input, or may print in the middle of it.
            if await self._press_enter(line, text=line):
                return
        elif not reading.input_text:
            await self.pane.send_input(line)
            await self.poll_screen(lambda each: each.has_input(line) or not each.accepts_input)
        for _ in range(MAX_ENTER_COUNT):
            reading = await self._verify_screen()
            if self.has_sent_enter and not reading.has_input(line):
                return
            if not reading.accepts_input or (reading.input_text and not reading.has_input(line)):
                raise NotReady(reading.reason, reading.state)
            if not reading.input_text:
                raise NotReady("the text did not show at the prompt")
            if await self._press_enter(line):
                return
        raise NotReady("the text stays at the prompt")

    async def _press_enter(self, line: str, text: str = "") -> bool:
        """Paste `text` and press Enter. Return whether `line` then leaves the box."""
        self.has_sent_enter = True
        await self.pane.send_input(text, ENTER)
        await asyncio.sleep(POLL_INTERVAL_SECONDS)
        return not (await self.poll_screen(lambda each: not each.has_input(line))).has_input(line)

    async def _verify_screen(self) -> ScreenReading:
        """The screen is read last, so that the next key follows it as closely as possible."""
        await asyncio.sleep(INPUT_DELAY_SECONDS)
        if await self.binding.get_agent_pid(self.pane, self.profile) != self.pid:
            raise NotReady("the program was restarted", AgentState.GONE)
        return await self.read_screen()


class TmuxTransport(Transport):
    def __init__(self, stores: Stores, profiles: Profiles) -> None:
        self._stores, self._clock, self._profiles = stores, stores.clock, profiles
        self._session_bindings: dict[str, PaneBinding] = {}  # by route, if it names only a session
        # When each wake met a limit or an exit. Its text on the screen proves no delivery.
        self._failure_times: dict[str, float] = {}

    async def send_wake(self, wake: Wake) -> Outcome:
        try:
            terminal = await self._open_terminal(wake.agent, wake.destination)
            if (pane_key := (terminal.pane.server, terminal.pane.pane_id)) in _locked_panes:
                raise NotReady("another wake is being typed into the pane")
            _locked_panes.add(pane_key)
            try:
                return await self._type_wake(terminal, wake)
            finally:
                _locked_panes.remove(pane_key)
        except Refused as error:
            return Outcome(
                OutcomeKind.HELD, str(error), HOLD_SECONDS, getattr(error, "state", None)
            )

    async def check_route(self, agent: str, destination: Destination) -> str | None:
        reading = await (await self._open_terminal(agent, destination)).read_screen()
        if reading.state is AgentState.UNKNOWN:
            return f"{reading.reason}; close what covers the prompt, or check the route's profile"
        # Nothing but its user ends these states.
        if reading.state in (AgentState.BLOCKED, AgentState.DRAFTING):
            return (
                reading.reason
                if "; " in reading.reason
                else f"{reading.reason}; {BLOCKED_PANE_ADVICE}"
            )
        return None

    async def read_screen(self, destination: Destination) -> ScreenReading:
        return await (await self._open_terminal("", destination)).read_screen()

    async def _type_wake(self, terminal: Terminal, wake: Wake) -> Outcome:
        line, marker = _format_line(wake, terminal.profile), f"{wake.id})"
        history = await terminal.pane.capture_history() if wake.may_have_arrived else ""
        reading, now = await terminal.read_screen(), self._clock.get_monotonic_time()
        # Even after a held attempt, a person may have submitted the text that it left in the box.
        is_shown = (
            marker in remove_whitespace(history) or remove_whitespace(line) in reading.text_above
        )
        if reading.state is AgentState.LIMITED:
            # Each hold records LIMITED, so another stored state means `resume` or a report.
            records = await self._stores.ledger.run_short_read(
                delivery_state.load_agents, [wake.agent]
            )
            is_resumed = records[wake.agent].state is not AgentState.LIMITED
            # A repeat has already waited for the limit's end.
            is_lifted = wake.repeat_count or (wake.id in self._failure_times and is_resumed)
            if (
                not is_lifted
                and now < self._failure_times.setdefault(wake.id, now) + LIMIT_RETRY_SECONDS
            ):
                return _create_held_outcome(reading)
            self._failure_times[wake.id] = now
        elif (
            is_shown
            and reading.has_box
            and marker not in reading.input_text
            and wake.id not in self._failure_times
        ):
            return _create_sent_outcome(reading, marker, "it is on the screen already")
        has_draft = reading.input_text and not (reading.has_input(line) or reading.has_wake_input)
        if has_draft or not reading.accepts_input:
            return _create_held_outcome(reading)
        try:
            outcome = await _submit_wake(terminal, line, marker, reading)
        except NotReady as error:
            if error.state is AgentState.GONE and not terminal.has_sent_enter:
                self._failure_times[wake.id] = now
            # Not HELD, since a wake whose text may be in the box must not gain events.
            kind = OutcomeKind.UNKNOWN if terminal.has_sent_enter else OutcomeKind.RETRY
            label = "after Enter" if terminal.has_sent_enter else "before Enter"
            return Outcome(kind, f"{label}, {error}", state=error.state, label=label)
        if outcome.kind is OutcomeKind.SENT:
            self._failure_times.pop(wake.id, None)
        else:
            self._failure_times[wake.id] = self._clock.get_monotonic_time()
        return outcome

    async def _open_terminal(self, agent: str, destination: Destination) -> Terminal:
        binding = await self._get_binding(destination.get_route_id(agent), destination)
        if not (pane := await binding.find_pane()):
            raise NotReady("its pane has been closed; subscribe again", AgentState.GONE)
        profile = self._profiles[parse_choice("profile", binding.tmux_profile, self._profiles)]
        return Terminal(binding, profile, pane, await binding.get_agent_pid(pane, profile))

    async def _get_binding(self, route_id: str, destination: Destination) -> PaneBinding:
        options = destination.options
        if "tmuxPane" in options:
            try:
                return msgspec.convert(options, PaneBinding)
            except msgspec.ValidationError as error:
                raise NotReady(
                    f"bad tmux metadata: {quote_text(error, 200)}; subscribe again"
                ) from None
        # Neo names only a session. The pane first found there is used for as long as it exists.
        if not ((binding := self._session_bindings.get(route_id)) and await binding.find_pane()):
            metadata = await bind_pane(
                destination.address or os.environ.get("TMUX_SESSION") or "neo-agent",
                self._profiles,
                profile_name=str(options.get("tmuxProfile") or ""),
                socket=str(options.get("tmuxSocket") or ""),
            )
            self._session_bindings[route_id] = msgspec.convert(metadata, PaneBinding)
        return self._session_bindings[route_id]


async def _submit_wake(
    terminal: Terminal, line: str, marker: str, before: ScreenReading
) -> Outcome:
    await terminal.submit_line(line, before)
    # A turn that meets a usage limit ends within seconds. Wait longer if that is expected.
    reading = await terminal.poll_screen(
        lambda each: each.state is not AgentState.BUSY and _has_turn_started(each, marker),
        timeout_factor=8 if before.state is AgentState.LIMITED else 1,
    )
    if reading.state is AgentState.LIMITED:
        return _create_held_outcome(reading)
    if marker not in reading.input_text and (reading.has_box or _has_turn_started(reading, marker)):
        return _create_sent_outcome(reading, marker, "typed and submitted")
    raise NotReady(reading.reason, reading.state)  # a dialog may hide the box, with the text in it


def _format_line(wake: Wake, profile: ScreenProfile) -> str:
    """Escape what a shell would expand, and what a harness would replace by a file or a skill."""
    special = r"([$@])[$@]*" if profile.expands_mentions else r"(\$)+"
    line = _GRAPHEME_PARTS.sub("", render_single_line(wake).replace("`", "'"))
    line = re.sub(r"\$(?=[\w-])|(?<=\])(?=\()", r"\g<0> ", line)  # Codex ignores a backslash
    escaped = re.sub(special, r"\\\1", line)
    return escaped if len(escaped.encode()) < MAX_LINE_BYTES else re.sub(special, " ", line)


def _has_turn_started(reading: ScreenReading, marker: str) -> bool:
    """Return whether a turn is running, or any output follows the wake's `marker`."""
    output = reading.text_above.rpartition(marker)[2] if marker in reading.text_above else ""
    return reading.state is AgentState.BUSY or any(map(str.isalnum, output))


def _create_held_outcome(reading: ScreenReading) -> Outcome:
    return Outcome(OutcomeKind.HELD, reading.reason, HOLD_SECONDS, reading.state)


def _create_sent_outcome(reading: ScreenReading, marker: str, reason: str) -> Outcome:
    return Outcome(
        OutcomeKind.SENT,
        reason,
        state=AgentState.BUSY if _has_turn_started(reading, marker) else None,
        label=reason,
    )
