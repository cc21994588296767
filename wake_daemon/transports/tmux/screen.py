"""Determines a harness's state from its screen, by the regular expressions of a profile."""

import re
from itertools import accumulate
from typing import Self
from unicodedata import combining, east_asian_width

from msgspec import Struct, structs

from wake_daemon.core.delivery import AgentState

NEAR_ROW_COUNT = 8  # non-blank rows above the input box that `near_box` searches
_ESCAPE = re.compile(r"\x1b\[([\d;:]*)m|\x1b\].*?(?:\x1b\\|\x07)|[\x0e\x0f]")
_COLOR = re.compile(r"(?<![\d:])[345]8;(5;\d+|2;\d+;\d+;\d+)")  # its numbers are no attributes
_WAKE = re.compile(r"\[WAKE\]\[priority:.*?\(wake\W*[0-9A-Z]{26}\)", re.DOTALL)
_ID_SUFFIX_LENGTH = 27  # a wake's line ends with its id and a parenthesis


class ScreenRule(Struct, frozen=True):
    """It applies if any of its three patterns matches."""

    state: AgentState
    reason: str
    title: str = ""  # searched in the pane's title
    near_box: str = ""  # searched around the input box, for which it may contain `<box>`
    without_box: str = ""  # searched in the whole screen if that has no input box
    allows_input: bool = False  # the text stays on the screen after the state has ended


class ScreenProfile(Struct, frozen=True):
    name: str
    # The input box, with its content as the group `text`. Keep it narrow: a harness's shell mode
    # and its earlier prompts look almost the same.
    box: str
    requires_cursor: bool = False  # the box must contain the cursor
    right_edge: str = ""  # its match's width is that of the conversation, beside a sidebar
    decoration: str = ""  # removed from the content
    placeholder: str = ""  # content that means an empty box, without whitespace
    is_line_based: bool = False  # the program reads lines, and may not echo them
    expands_mentions: bool = False  # `@name` would attach a file
    failed_turn: str = ""  # like `ScreenRule.near_box`; it matches if the last turn has failed
    rules: tuple[ScreenRule, ...] = ()  # the first that applies decides


PLAIN_PROFILE = ScreenProfile(
    "plain",
    # The cursor's row, after a prompt such as `>`, `agent>` or `You:`.
    box=r"^(?:(?:\S*[>›❯»]|(?i:you|user|human|input):)(?: |$))?(?P<text>.*)",
    requires_cursor=True,
    is_line_based=True,
    rules=(
        ScreenRule(
            AgentState.BLOCKED,
            "it has asked a question",
            near_box=r"(?i)(^\W*\d[.)] (yes|no)\b.*|[\[(]y(es)?/no?[\])]\W*)\n<box>",
        ),
    ),
)


class Screen(Struct, frozen=True):
    text: str
    undimmed_text: str  # the same, with spaces in place of dim suggestions
    title: str
    cursor_row: int | None  # None while the cursor is hidden

    @classmethod
    def parse_capture(cls, capture: str, title: str, cursor_row: int | None) -> Self:
        """Parse the output of `capture-pane -e`."""
        text = undimmed_text = ""
        is_dim = is_inverse = follows_cursor = False
        for index, part in enumerate(_ESCAPE.split(capture)):
            if index % 2 and part is not None:
                for code in _COLOR.sub("39", part).split(";"):
                    is_dim = code == "2" or (is_dim and code not in ("", "0", "22"))
                    is_inverse = code == "7" or (is_inverse and code not in ("", "0", "27"))
            elif part:
                if is_dim and follows_cursor and part[0] != "\n":  # drawn on the suggestion
                    undimmed_text = undimmed_text[:-1] + " "
                text += part
                undimmed_text += re.sub(r".", " ", part) if is_dim else part
                follows_cursor = is_inverse and len(part) == 1 and part != "\n"
        return cls(text, undimmed_text, title, cursor_row)

    def crop_columns(self, column_count: int) -> Self:
        lengths = [_count_fitting_characters(row, column_count) for row in self.text.split("\n")]
        text, undimmed_text = (
            "\n".join(row[:length] for row, length in zip(each.split("\n"), lengths, strict=True))
            for each in (self.text, self.undimmed_text)
        )
        return structs.replace(self, text=text, undimmed_text=undimmed_text)


class ScreenReading(Struct, frozen=True):
    state: AgentState
    reason: str
    has_box: bool
    accepts_input: bool  # a key would reach the box, and no running turn
    # These two have no whitespace, so that line wrapping does not affect them.
    text_above: str  # before the box, or the whole screen if there is none
    input_text: str
    shows_failed_turn: bool

    def has_input(self, line: str) -> bool:
        """Return whether the box holds `line` and nothing else. Its start may have scrolled."""
        line = remove_whitespace(line)
        has_id = (self.text_above + self.input_text).endswith(line[-_ID_SUFFIX_LENGTH:])
        return bool(self.input_text) and line.endswith(self.input_text) and has_id

    @property
    def has_wake_input(self) -> bool:
        return bool(_WAKE.fullmatch(self.input_text))


def remove_whitespace(text: str) -> str:
    return "".join(text.split())


def read_screen(screen: Screen, profile: ScreenProfile) -> ScreenReading:
    def normalize_text(text: str) -> str:
        return remove_whitespace(re.sub(profile.decoration, "", text, flags=re.MULTILINE))

    if edge := _search_pattern(profile.right_edge, screen.text):
        screen = screen.crop_columns(len(edge[0]))
    text_above = near_text = screen.text
    input_text, state, reason = "", AgentState.UNKNOWN, f"the screen shows no {profile.name} prompt"
    if box := _find_box(screen, profile):
        text_above = screen.text[: box.start()]
        # The box and earlier wakes are excluded, because they can hold any sender's text.
        rows = [row for row in _WAKE.sub("", text_above).split("\n") if row.strip()]
        near_text = "\n".join([*rows[-NEAR_ROW_COUNT:], "\0" + screen.text[box.end() :]])
        input_text = normalize_text(screen.undimmed_text[slice(*box.span("text"))])
        if input_text and not re.fullmatch(profile.placeholder, input_text):
            state, reason = AgentState.DRAFTING, "there is a draft at the prompt"
        else:
            input_text, state, reason = "", AgentState.IDLE, "the prompt is empty"
    accepts_input = bool(box)
    for rule in profile.rules:
        if (
            _search_pattern(rule.title, screen.title)
            or _search_pattern(rule.near_box, near_text)
            or (not box and _search_pattern(rule.without_box, screen.text))
        ):
            state, reason, accepts_input = rule.state, rule.reason, bool(box) and rule.allows_input
            break
    return ScreenReading(
        state,
        reason,
        has_box=bool(box),
        accepts_input=accepts_input,
        text_above=normalize_text(text_above),
        input_text=input_text,
        shows_failed_turn=bool(_search_pattern(profile.failed_turn, near_text)),
    )


def _find_box(screen: Screen, profile: ScreenProfile) -> re.Match[str] | None:
    """Return the last input box. An earlier prompt can look like one, but has no cursor."""
    for box in reversed(list(re.finditer(profile.box, screen.text, re.MULTILINE))):
        first_row, last_row = (screen.text.count("\n", 0, index) for index in box.span("text"))
        if not profile.requires_cursor or screen.cursor_row in range(first_row, last_row + 1):
            return box
    return None


def _search_pattern(pattern: str, text: str) -> re.Match[str] | None:
    return re.search(pattern.replace("<box>", "\0"), text, re.MULTILINE) if pattern else None


def _count_fitting_characters(row: str, column_count: int) -> int:
    return len([end for end in accumulate(map(_get_character_width, row)) if end <= column_count])


def _get_character_width(character: str) -> int:
    if combining(character):
        return 0
    return 2 if east_asian_width(character) in "WF" else 1
