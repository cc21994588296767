"""The result type of `doctor`, which can be imported without the transports."""

from typing import Literal

from msgspec import field

from wake_daemon.core.json_models import JsonModel


class Finding(JsonModel):
    area: str
    level: Literal["ok", "warning", "problem"]
    text: str
    fix: str = field(default="", name="cure")
