import pytest

from wake_daemon.core.watches import MAX_TAIL_BYTES, MAX_TAIL_LINES, format_tail


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (b"", ""),
        (b"\x1b[1;31mFAILED\x1b[0m\x1b(B a\r\nb\r\n\n", "FAILED a\nb"),
        (b"10%\r50%\r100%\r\ndone", "100%\ndone"),
        (b"\x1b]0;title\a\x1b]8;;url\x1b\\link", "link"),
        (b"a\x00\x07\tb \xff", "a\tb \ufffd"),
    ],
)
def test_tail_is_plain_text(output, expected):
    assert format_tail(output) == expected


def test_tail_is_bounded_in_lines_and_bytes():
    lines = [str(number) for number in range(1000)]
    assert format_tail("\n".join(lines).encode()).split() == lines[-MAX_TAIL_LINES:]
    assert format_tail("€".encode() * 10_000) == "…" + "€" * (MAX_TAIL_BYTES // 3)
