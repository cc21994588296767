"""The types that `wake_daemon` exports: the API's classes, their results, and the errors."""

from wake_daemon.admin.backups import BackupResult, RestoreResult
from wake_daemon.admin.compaction import CompactResult
from wake_daemon.admin.migration import MigrationResult
from wake_daemon.admin.rebinding import RebindResult
from wake_daemon.core.errors import (
    Broken,
    IdempotencyConflict,
    NotFound,
    Refused,
    Unauthorized,
    Unavailable,
    WakeError,
)
from wake_daemon.core.idle import IdleSignal
from wake_daemon.core.json_types import (
    AlertEvent,
    Digest,
    Event,
    Gap,
    GrantEvent,
    IdleEvent,
    MailEvent,
    PulseEvent,
    StallEvent,
    TaskEvent,
)
from wake_daemon.core.leases import ClaimResult, RenewResult
from wake_daemon.core.mail import Mail, MailList, MarkResult, SendResult, TaskDetails
from wake_daemon.core.mail_log import MailLogEntry, MailLogPage
from wake_daemon.core.schedules import CancelResult, ScheduleDetails
from wake_daemon.core.tasks import AssignResult, MoveResult, TaskMove
from wake_daemon.diagnostics.activity import Activity
from wake_daemon.diagnostics.attention import Attention
from wake_daemon.diagnostics.findings import Finding
from wake_daemon.diagnostics.status import Status
from wake_daemon.diagnostics.summary import Summary
from wake_daemon.diagnostics.trace.model import DeliveryTrace
from wake_daemon.services.agent_removal import AgentRemoval
from wake_daemon.services.console import Console
from wake_daemon.services.mailbox import Mailbox, PermissionResult
from wake_daemon.services.resync import ReplayResult, ResyncResult
from wake_daemon.services.roles import Role
from wake_daemon.services.subscriptions import Subscriptions
from wake_daemon.services.tokens import IssuedToken, RevocationResult
from wake_daemon.store.graph.agents import Agent
from wake_daemon.store.graph.permissions import Permissions
from wake_daemon.store.graph.routes import RotatedKey, SubscribeResult
from wake_daemon.store.ledger.dead_letters import DeadLetter
from wake_daemon.store.ledger.tokens import Token
from wake_daemon.team import Team

__all__ = [
    "Activity",
    "Agent",
    "AgentRemoval",
    "AlertEvent",
    "AssignResult",
    "Attention",
    "BackupResult",
    "Broken",
    "CancelResult",
    "ClaimResult",
    "CompactResult",
    "Console",
    "DeadLetter",
    "DeliveryTrace",
    "Digest",
    "Event",
    "Finding",
    "Gap",
    "GrantEvent",
    "IdempotencyConflict",
    "IdleEvent",
    "IdleSignal",
    "IssuedToken",
    "Mail",
    "MailEvent",
    "MailList",
    "MailLogEntry",
    "MailLogPage",
    "Mailbox",
    "MarkResult",
    "MigrationResult",
    "MoveResult",
    "NotFound",
    "PermissionResult",
    "Permissions",
    "PulseEvent",
    "RebindResult",
    "Refused",
    "RenewResult",
    "ReplayResult",
    "RestoreResult",
    "ResyncResult",
    "RevocationResult",
    "Role",
    "RotatedKey",
    "ScheduleDetails",
    "SendResult",
    "StallEvent",
    "Status",
    "SubscribeResult",
    "Subscriptions",
    "Summary",
    "TaskDetails",
    "TaskEvent",
    "TaskMove",
    "Team",
    "Token",
    "Unauthorized",
    "Unavailable",
    "WakeError",
]
