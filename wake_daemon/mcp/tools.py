"""The table of MCP tools, with Neo's names."""

from wake_daemon.mcp import agent_tools, mail_tools, subscription_tool, task_tools
from wake_daemon.mcp.base_tool import Tool

TOOLS: dict[str, type[Tool]] = {
    "add_message": mail_tools.AddMessage,
    "list_messages": mail_tools.ListMessages,
    "get_message": mail_tools.GetMessage,
    "list_tasks": task_tools.ListTasks,
    "mark_read": mail_tools.MarkRead,
    "archive_message": mail_tools.ArchiveMessage,
    "delete_message": mail_tools.DeleteMessage,
    "transition_task": task_tools.TransitionTask,
    "claim_task": task_tools.ClaimTask,
    "renew_lease": task_tools.RenewLease,
    "assign_task": task_tools.AssignTask,
    "grant_permission": agent_tools.GrantPermission,
    "revoke_permission": agent_tools.RevokePermission,
    "list_permissions": agent_tools.ListPermissions,
    "manage_wake_subscription": subscription_tool.ManageWakeSubscription,
    "who_is_online": agent_tools.WhoIsOnline,
    "list_schedules": mail_tools.ListSchedules,
    "cancel_schedule": mail_tools.CancelSchedule,
}
