"""Draws docs/latency.svg from the latency table in docs/performance.md."""

from itertools import takewhile
from math import log10

from benchmarks.support import ROOT

LEFT, DECADE_WIDTH, ROW_HEIGHT, TOP = 215, 115, 28, 44


def get_x_position(milliseconds):
    return round(LEFT + DECADE_WIDTH * (log10(milliseconds) + 0.5), 1)


def format_text(left, y, content, anchor="start"):
    return f'<text x="{left}" y="{y}" text-anchor="{anchor}">{content}</text>'


def main():
    page = (ROOT / "docs/performance.md").read_text()
    lines = takewhile(bool, page.partition("| Commit to webhook | Samples")[2].splitlines()[2:])
    rows = [[cell.strip() for cell in line.split("|")[1:]] for line in lines]
    bottom = TOP + ROW_HEIGHT * len(rows)
    parts = [
        format_text(12, 24, "Commit to webhook in ms, on a log scale. Bar: p50. Line: to p99.")
    ]
    for milliseconds in (1, 10, 100, 1000):
        parts.append(
            f'<path d="M{get_x_position(milliseconds)} {TOP - 6}V{bottom}" stroke="#ddd"/>'
        )
        parts.append(
            format_text(get_x_position(milliseconds), bottom + 18, f"{milliseconds:,}", "middle")
        )
    for index, (name, _, p50, p99, *_) in enumerate(rows):
        y, color = TOP + ROW_HEIGHT * index + 10, "#2563eb" if "wake-daemon" in name else "#8b95a5"
        middle, end = (get_x_position(float(each.replace(",", ""))) for each in (p50, p99))
        parts += [
            format_text(LEFT - 8, y + 4, name, "end"),
            f'<path d="M{LEFT} {y}H{middle}" stroke="{color}" stroke-width="16"/>',
            f'<path d="M{middle} {y}H{end}" stroke="{color}" stroke-width="2"/>',
            format_text(end + 6, y + 4, p50),
        ]
    (ROOT / "docs/latency.svg").write_text(
        f'<svg xmlns="http://www.w3.org/2000/svg" width="780" height="{bottom + 30}"'
        ' font-family="sans-serif" font-size="13">\n'
        '<rect width="100%" height="100%" fill="#fff"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )


if __name__ == "__main__":
    main()
