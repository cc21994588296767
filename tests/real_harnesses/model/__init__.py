"""A scriptable mock of the four providers' model APIs."""

from .replies import Failure, Hold, McpCall, Text, ToolCall
from .server import MockModel, Request

__all__ = ["Failure", "Hold", "McpCall", "MockModel", "Request", "Text", "ToolCall"]
