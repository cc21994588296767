"""A listing's query, and the SQL conditions that each way of executing it shares."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from wake_daemon.core import names
from wake_daemon.store.graph.schema import select_property

BOXES = ("inbox", "outbox", "all")
STATUSES = {"all": (0, 1), "unread": (0,), "read": (1,)}
ARCHIVED_FLAG = 2  # in `select_mailbox_state`


class MailKey(NamedTuple):
    """Messages sort by time, then rowid. Nodes and Edges can share one, so the id comes last."""

    message_id: str
    time: str
    rowid: int


class MailQuery(Struct, kw_only=True):
    owner: str
    box: str = "inbox"
    status: str = "all"
    archived: bool = False
    sender: str | None = None
    thread: str | None = None
    tags: Sequence[str] = ()
    limit: int
    offset: int = 0
    include_bodies: bool = False
    after: MailKey | None = None  # if set, list oldest first, starting after this key
    before: MailKey | None = None  # only messages that sort before this one

    @property
    def sort_order(self) -> str:
        return "ASC" if self.after else "DESC"


class Parameters(list[object]):
    """The parameters of one statement."""

    def bind_value(self, value: object) -> str:
        """Append `value`, and return its placeholder."""
        self.append(value)
        return f"?{len(self)}"


def list_mailbox_states(status: str, includes_archived: bool) -> list[int]:
    """Return the values of `select_mailbox_state` that have `status`."""
    states = list(STATUSES[status])
    if includes_archived:
        states += [read_flag + ARCHIVED_FLAG for read_flag in STATUSES[status]]
    return states


def list_tag_forms(tag: str) -> list[str]:
    """Return `tag`, and then the form in which Neo stores it, if that differs."""
    neo_tag = names.convert_to_neo_tag(tag)
    return [tag] if neo_tag in ("", tag) else [tag, neo_tag]


def match_tags(tags: Sequence[str], parameters: Parameters) -> list[str]:
    """Return a condition on the message `n` for each of `tags`."""
    is_neo_format = f"{select_property('tagFormat', 'n.')} IS NULL"
    conditions = []
    for tag in tags:
        tag_conditions = [
            f"$holds(n.data, properties.taggedConcepts, {parameters.bind_value(form)})"
            for form in list_tag_forms(tag)
        ]
        conditions.append(f"({f' OR {is_neo_format} AND '.join(tag_conditions)})")
    return conditions


def match_page_bounds(query: MailQuery, time: str, rowid: str, parameters: Parameters) -> list[str]:
    """Return the conditions of `query.after` and `query.before` on the message `n`."""
    conditions = []
    if query.after:
        after_time, after_rowid = map(parameters.bind_value, (query.after.time, query.after.rowid))
        conditions.append(
            f"{time} >= {after_time} AND ({time} > {after_time} OR {rowid} > {after_rowid})"
        )
    if query.before:
        before_id, before_time, before_rowid = map(parameters.bind_value, query.before)
        conditions.append(
            f"""{time} <= {before_time} AND ({time} < {before_time} OR {rowid} < {before_rowid}
            OR {rowid} = {before_rowid} AND n.id || '' < {before_id})"""
        )
    return conditions
