"""A terminal program that imitates the screen and the faults of the harness in its file name.

JSON objects on the FIFO `control` set its attributes. It appends its input and the resulting
turns to the file `log`. Both are in the directory given as its argument.
"""

import codecs
import json
import os
import re
import select
import signal
import sys
import time
import tty

KEY_PATTERN = re.compile(
    r"\x1b\[200~(?P<paste>.*?)\x1b\[201~|\x1b\[0n|[^\x1b]|\x1b(?!\[|$)", re.DOTALL
)
LIMIT_NOTICES = {
    "claude": "  ⎿  You've hit your limit · resets 3pm",
    "codex": "■ You’ve hit your usage limit. Try again at 3:00 PM.",
}


class FakeTui:
    box = ""
    suggestion = ""
    starting = busy = menu = shell = limited = False
    long_turns = False  # a turn lasts until `busy` is cleared
    skips_turn = False  # it accepts a prompt but starts no turn
    drop_enters = 0
    menu_on_paste = False
    kill_on_paste = 0  # a pid

    def __init__(self, name, width=100):
        self.name, self.width, self.history, self.last_input = name, width, [], 0.0

    def wrap_text(self, first_prefix, next_prefix, text):
        column_count = self.width - 20
        rows = [
            line[offset : offset + column_count]
            for line in text.split("\n")
            for offset in range(0, len(line) + 1, column_count)
        ]
        return [first_prefix + rows[0], *(next_prefix + row for row in rows[1:])]

    def render_screen(self):
        """Return the rows, the title, and the cursor's row or None if it is hidden."""
        if self.starting:
            return ["Loading"], "", None
        hint = f"\x1b[7m{self.suggestion[:1]}\x1b[0;2m{self.suggestion[1:]}\x1b[0m"
        return getattr(self, f"render_{self.name}")(self.box or (hint if self.suggestion else ""))

    def render_transcript(self, prompt, indent, bullet):
        rows = []
        for text, response in self.history:
            rows += [*self.wrap_text(prompt, indent, text), ""]
            if response:
                rows += [LIMIT_NOTICES[self.name] if response == "limit" else f"{bullet} ok", ""]
        return rows

    def render_claude(self, text):
        rows, border = self.render_transcript("❯ ", "  ", "●"), "─" * self.width
        if self.menu:
            return [*rows, border, " Do you want to proceed?", " ❯ 1. Yes", "   2. No"], "✳", None
        if self.busy:
            rows += ["✽ Kneading…", "  ⎿  Tip: try a plan", ""]
        box = self.wrap_text("!\xa0" if self.shell else "❯\xa0", "  ", text)
        return [*rows, border, *box, border, "  ? for shortcuts"], "✳", None

    def render_codex(self, text):
        rows, border = self.render_transcript("› ", "  ", "•"), "─" * self.width
        if self.menu:
            menu = ["› 1. Yes, proceed (y)", "  2. No (esc)"]
            return [*rows, *menu], "[ ! ] Action Required | project", None
        if self.busy:
            rows += ["• Working (3s • esc to interrupt)", ""]
        text = text or "\x1b[2mAsk Codex to do anything\x1b[0m"
        rows += [border, *self.wrap_text("! " if self.shell else "› ", "  ", text)]
        return (
            [*rows, border, "  fake default"],
            "⠧ project" if self.busy else "project",
            len(rows) - 1,
        )

    def render_gemini(self, text):
        rows = self.render_transcript(" > ", "   ", "✦")
        if self.menu:
            menu = ["╭────╮", "│ ● 1. Allow once │", "│   2. No │", "╰────╯"]
            return [*rows, *menu], "✋  Action Required", None
        spinner = " ⠹ Thinking... (esc to cancel, 3s)" if self.busy else ""
        rows += [spinner + "    ? for shortcuts"]
        text = text or "\x1b[7m \x1b[0m Type your message or @path/to/file"
        box = self.wrap_text(" ! " if self.shell else " > ", "   ", text)
        rows += ["─" * self.width, " Shift+Tab to accept edits", "", *box, "", "", " workspace"]
        return rows, "✦  Working…" if self.busy else "◇  Ready", None

    def render_opencode(self, text):
        rows = self.render_transcript("  ┃  ", "  ┃  ", "    ")
        if self.menu:
            menu = ["  ┃  △ Permission required", "  ┃   Allow once   Reject    enter confirm"]
            return [*rows, *menu], "OpenCode", None
        rows += ["  ┃", *self.wrap_text("  ┃  ", "  ┃  ", text or 'Ask anything… "Fix a test"')]
        mode = "Shell" if self.shell else "Build · m fake"
        footer = "   ⬝⬝⬝⬝  esc interrupt" if self.busy else "   project"
        below = ["  ┃", f"  ┃  {mode}", "  ╹" + "▀" * (self.width - 5), footer]
        return [*rows, *below], "OpenCode", len(rows) - 1

    def handle_key(self, key, paste):
        """Apply a key or a paste, and return the resulting log entry, if any."""
        is_too_soon, self.last_input = time.monotonic() < self.last_input + 0.12, time.monotonic()
        if self.starting:
            return None
        if self.menu:
            self.menu = key != "\r"
            return None if self.menu else {"approved": True}
        if paste is not None:
            self.box += paste if len(paste) <= 150 else "[Pasted ~1 lines]"
        elif key == "\x7f":
            self.box = self.box[:-1]
        elif key != "\r" or is_too_soon:
            self.box += key.replace("\r", "\n")
        elif self.drop_enters:
            self.drop_enters -= 1
        elif self.box:
            text, self.box = self.box.strip(), ""
            response = "limit" if self.limited else not (self.skips_turn or self.long_turns)
            self.history.append((text, response))
            self.busy = self.long_turns and not self.limited
            return {"rejected" if self.limited else "turn": text}
        return None


def write_screen(fake):
    rows, title, cursor = fake.render_screen()
    top_row = max(len(rows) - os.get_terminal_size().lines, 0)
    cursor_escape = "\x1b[?25l" if cursor is None else f"\x1b[{cursor - top_row + 1};3H\x1b[?25h"
    body = "\x1b[K\r\n".join(rows[top_row:])
    os.write(1, f"\x1b[H{body}\x1b[J\x1b]2;{title}\x07{cursor_escape}".encode())


def main(name, directory):
    fake, pending = FakeTui(name, os.get_terminal_size().columns), ""
    decode = codecs.getincrementaldecoder("utf-8")().decode
    control_fd = os.open(f"{directory}/control", os.O_RDWR)
    log_fd = os.open(f"{directory}/log", os.O_WRONLY | os.O_APPEND)

    def write_log(entry):
        os.write(log_fd, json.dumps(entry).encode() + b"\n")

    tty.setraw(0)
    os.write(1, b"\x1b[?2004h")
    while True:
        if control_fd in select.select([0, control_fd], [], [])[0]:
            vars(fake).update(json.loads(os.read(control_fd, 65536)))
            if "quit" in vars(fake):
                return
            write_screen(fake)
            os.write(1, b"\x1b[5n")  # tmux replies after processing all earlier output
            continue
        pending += decode(os.read(0, 65536))
        while key := KEY_PATTERN.match(pending):
            pending = pending[key.end() :]
            if key[0] == "\x1b[0n":
                write_log({"rendered": True})
                continue
            write_log({"input": key[0] if key["paste"] is None else key["paste"]})
            if entry := fake.handle_key(key[0], key["paste"]):
                write_log(entry)
            if key["paste"] and re.search(r"\(wake \w+\)$", fake.box):
                if fake.kill_on_paste:
                    os.kill(fake.kill_on_paste, signal.SIGKILL)
                fake.menu, fake.menu_on_paste, fake.kill_on_paste = fake.menu_on_paste, False, 0
        write_screen(fake)


if __name__ == "__main__":
    main(os.path.basename(sys.argv[0]), sys.argv[1])
    os.write(1, b"\x1b[?2004l\x1b[?25h\r\n")
    os.system("stty sane")
