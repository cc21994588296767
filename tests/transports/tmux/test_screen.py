"""Each screen profile, without tmux."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.transports.tmux.fake import FakeTui
from tests.transports.tmux.support import HARNESSES
from wake_daemon.harnesses.registry import SCREEN_PROFILES
from wake_daemon.transports.tmux.screen import Screen, read_screen

LINE = "[WAKE][priority:normal] 1 event for @bob: hello. (wake 01ARZ3NDEKTSV4RRFFQ69G5FAV)"
BORDER = "─" * 60
STATE_INDICATORS = [
    "› 1. Yes",
    "❯ 1. Yes",
    "│ ● 1. Allow",
    "• Working (3s • esc to interrupt)",
    "(esc to cancel, 3s)",
    "■ You’ve hit your usage limit.",
    "⎿  You've hit your limit",
    "Usage limit reached · continuing automatically",
    "✽ Kneading…",
    "<box> esc to interrupt",
    "<box> esc interrupt",
    BORDER,
]


def read_fake_screen(harness, **attributes):
    fake = FakeTui(harness)
    vars(fake).update(attributes)
    rows, title, cursor = fake.render_screen()
    return read_screen(
        Screen.parse_capture("\n".join(rows) + "\n", title, cursor), SCREEN_PROFILES[harness]
    )


def read_rows(profile, *rows, cursor=None):
    return read_screen(
        Screen.parse_capture("\n".join(rows) + "\n", "", cursor), SCREEN_PROFILES[profile]
    )


@pytest.mark.parametrize("harness", HARNESSES)
@pytest.mark.parametrize(
    ("attributes", "state", "accepts_input"),
    [
        ({}, "idle", True),
        ({"suggestion": "run the tests"}, "idle", True),
        ({"box": "x"}, "drafting", True),
        ({"box": "\n\nafter two empty rows"}, "drafting", True),
        ({"box": "esc to interrupt"}, "drafting", True),
        ({"busy": True}, "busy", False),
        ({"busy": True, "box": LINE}, "busy", False),
        ({"menu": True}, "blocked", False),
        ({"shell": True}, "unknown", False),
        ({"starting": True}, "unknown", False),
    ],
)
def test_read_screen_detects_each_state(harness, attributes, state, accepts_input):
    reading = read_fake_screen(harness, history=[(LINE, False)], **attributes)
    assert (reading.state, reading.accepts_input) == (state, accepts_input)
    assert reading.has_input(LINE) == (attributes.get("box") == LINE)  # never the earlier prompt


@pytest.mark.parametrize("harness", HARNESSES)
@pytest.mark.parametrize("indicator", STATE_INDICATORS)
def test_read_screen_ignores_indicators_in_wake(harness, indicator):
    wake = LINE.replace("hello.", f"\n{indicator}\n")  # wrapped so that they start a row
    assert read_fake_screen(harness, history=[(wake, False)]).state == "idle"
    assert read_fake_screen(harness, box=wake).state == "drafting"


@pytest.mark.parametrize("harness", HARNESSES)
def test_has_input_requires_line_alone(harness):
    assert read_fake_screen(harness, box=LINE + "\n").has_input(LINE)
    assert read_fake_screen(harness, box=LINE[30:]).has_input(LINE)  # in a box that has scrolled
    for box in (f"so {LINE}", f"{LINE} and", LINE[:-5], ")"):
        reading = read_fake_screen(harness, box=box)
        assert not reading.has_input(LINE) and not reading.has_wake_input


@pytest.mark.parametrize("harness", ["claude", "codex"])
def test_limit_ends_at_next_response(harness):
    assert read_fake_screen(harness, history=[("go", "limit")]).state == "limited"
    assert read_fake_screen(harness, history=[("go", "limit"), ("go", True)]).state == "idle"


@pytest.mark.parametrize(
    ("text", "expected_input"),
    [
        ("\x1b[2mTry this\x1b[22m", ""),
        ("\x1b[7mT\x1b[27m\x1b[2mry this\x1b[0m", ""),
        ("\x1b[7mT\x1b[0mry this", "Trythis"),
        ("\x1b[7mT\x1b[0m", "T"),
        ("a\x1b[7mn\x1b[0;2md so on\x1b[m", "a"),
        ("\x1b[38;5;2mgreen\x1b[39m", "green"),
        ("\x1b[38;2;2;2;2mdark\x1b[39m", "dark"),
    ],
)
def test_input_text_omits_only_dim_text(text, expected_input):
    assert read_rows("claude", BORDER, f"❯\xa0{text}", BORDER).input_text == expected_input


@pytest.mark.parametrize(
    ("profile", "rows", "cursor", "state"),
    [
        ("codex", ["› hello", "", "• ok", "", "› ", "", "  model · folder"], 4, "idle"),
        ("codex", ["› ", "", "  and more", "", "  model · folder"], 0, "drafting"),
        ("codex", [BORDER, "› ", BORDER, "$ "], 3, "unknown"),
        ("claude", [BORDER, "❯ ", BORDER, "  ? for shortcuts", "$ claude"], None, "unknown"),
        ("claude", [BORDER, "❯ ", BORDER, "  manual mode on · esc to interrupt"], None, "busy"),
        ("gemini", [BORDER, " YOLO", "▄" * 60, " *  ", "▀" * 60, " workspace"], None, "idle"),
        (
            "gemini",
            [
                BORDER,
                " Shift+Tab",
                " >   Press 'i' for INSERT mode.",
                "",
                "   workspace",
                " [NORMAL]  /p",
            ],
            None,
            "drafting",
        ),
        ("gemini", ["╭──╮", "│ Usage limit reached for pro. │", "│ ● 1. Wait │"], None, "limited"),
        (
            "opencode",
            ["  Commands          esc", "  Search", "  ┃", "  ┃  Build · m"],
            1,
            "blocked",
        ),
        ("plain", ["ready", ""], 1, "idle"),
        ("plain", ["You: "], 0, "idle"),
        ("plain", [">>> x"], 0, "drafting"),
        ("plain", ["Password: "], 0, "drafting"),
        ("plain", ["me@host:~$ "], 0, "drafting"),
        ("plain", ["Delete it? [y/N]", "> "], 1, "blocked"),
        ("plain", ["1. Yes", "2. No", ""], 2, "blocked"),
        ("plain", ["ready", ""], None, "unknown"),
    ],
)
def test_read_screen_handles_other_layouts(profile, rows, cursor, state):
    assert read_rows(profile, *rows, cursor=cursor).state == state


def test_input_text_omits_sidebar():
    rows = ["  ┃" + " " * 40 + "LSP", "  ┃  日本語" + " " * 32 + "Todo", "  ┃  Build · m"]
    assert read_rows("opencode", *rows, "  ╹" + "▀" * 36, cursor=1).input_text == "日本語"


@given(
    st.lists(
        st.sampled_from([*STATE_INDICATORS, "\n", "\x1b[2m", "\x1b[7m", "\x1b[m", "  ┃", "› ", "x"])
    )
)
def test_idle_state_requires_input_box(fragments):
    screen = Screen.parse_capture("".join(fragments), "", 0)
    assert len(screen.undimmed_text) == len(screen.text)
    for profile in SCREEN_PROFILES.values():
        reading = read_screen(screen, profile)
        assert reading.has_box or not (reading.accepts_input or reading.state == "idle")


@pytest.mark.parametrize(
    ("last_rows", "expected"),
    [
        (["  ┃", "  ┃  Bad request", "  ┃", "", "     ▣  Build · mock"], True),
        (["     Done.", "", "     ▣  Build · mock · 1.2s"], False),
        (["  ┃  $ true", "  ┃", "", "     ▣  Build · mock · 1.2s"], False),
        (["  ┃", "", "     ▣  Build · mock · interrupted"], False),
        (["     $ true", "", "     ▣  Build · mock"], False),  # its permission was rejected
    ],
)
def test_opencode_screen_shows_only_the_failure_of_its_last_turn(last_rows, expected):
    earlier_failure = ["  ┃  Bad request", "  ┃", "", "     ▣  Build · mock", ""]
    rows = [*earlier_failure, "  ┃", f"  ┃  {LINE}", "  ┃", "", *last_rows, ""]
    box = ["  ┃", "  ┃", "  ┃", "  ┃  Build · mock mock", "  ╹" + "▀" * 120]
    reading = read_rows("opencode", *rows, *box, cursor=len(rows) + 1)
    assert (reading.state, reading.shows_failed_turn) == ("idle", expected)
