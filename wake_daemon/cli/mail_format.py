"""Formats a list of messages, and one message or Task with its moves."""

from collections.abc import Sequence

from wake_daemon.cli.output import (
    format_table,
    quote_lines,
    strip_control_characters,
)
from wake_daemon.core import limits, prompt
from wake_daemon.core.json_models import encode_json
from wake_daemon.core.mail import Mail
from wake_daemon.core.tasks import TaskMove


def format_mail_table(messages: Sequence[Mail]) -> list[str]:
    def format_row(mail: Mail) -> tuple[object, ...]:
        flags = [
            "" if mail.read_at else "unread",
            "" if mail.priority == "normal" else mail.priority,
            str((mail.task or {}).get("state", "")),
            "archived" if mail.archived_at else "",
        ]
        return (
            mail.message_id,
            (mail.sent_at or "")[5:16].replace("T", " "),
            mail.sender,
            mail.to,
            " ".join(filter(None, flags)),
            mail.subject,
        )

    header, *rows = format_table(
        ["ID", "SENT (UTC)", "FROM", "TO", "", "SUBJECT"], map(format_row, messages), 60
    )
    lines = [header]
    for mail, row in zip(messages, rows, strict=True):
        lines += [row, *quote_lines(mail.body)]
    return lines


def format_message(mail: Mail, moves: Sequence[TaskMove], **first_fields: object) -> list[str]:
    """Return the header, `moves`, and last the body, which therefore cannot imitate either."""
    fields = first_fields | {
        "From": mail.sender,
        "To": mail.to,
        "Sent": mail.sent_at,
        "Priority": mail.priority,
        "Reply to": mail.in_reply_to,
        "Tags": ", ".join(mail.tagged_concepts or ()),
        "Task": encode_json(mail.task) if mail.task else None,
        "Copy of": mail.previous_task_ids and mail.previous_task_ids[-1],
        "Copy": mail.next_task_id,
        "Subject": mail.subject,
    }
    lines = [
        f"{key + ':':<10}{prompt.sanitize_line(text, limits.MAX_SUBJECT_LENGTH)}"
        for key, text in fields.items()
        if text
    ]
    for move in moves:
        actor = (
            f" by {prompt.sanitize_line(move.actor, limits.MAX_NAME_LENGTH)}" if move.actor else ""
        )
        line = f"{'Moved:':<10}{move.at} {move.previous_state} to {move.new_state}{actor}"
        lines.append(line if move.task_id == mail.message_id else f"{line} (in {move.task_id})")
        lines += quote_lines(move.note)
    if mail.body:
        lines += ["", strip_control_characters(mail.body)]
    return lines
