"""A client of OpenCode's HTTP server."""

import time
from typing import Any
from urllib.parse import quote

import aiohttp
from ulid import ULID

from wake_daemon.core.delivery import AgentState
from wake_daemon.core.errors import NotFound, Refused, Unavailable
from wake_daemon.core.json_models import Json

TIMEOUT_SECONDS = 20.0  # the first request for a directory loads the project
MIN_LIMIT_SECONDS = 120.0
RECENT_MESSAGE_COUNT = 8


def format_message_id(key: str, prefix: str = "msg") -> str:
    """Return the id for the ULID `key`. Like OpenCode's own ids, it sorts by time."""
    return f"{prefix}_{ULID.from_str(key).milliseconds * 4096 % 2**48:012x}{key[-14:]}"


class OpenCodeClient:
    def __init__(self, url: str, directory: str, password: str = "", user: str = "") -> None:
        login = aiohttp.encode_basic_auth(user or "opencode", password)
        self._http = aiohttp.ClientSession(
            url,
            headers={"Authorization": login} if password else None,
            timeout=aiohttp.ClientTimeout(total=TIMEOUT_SECONDS),
        )
        self._query = {"directory": directory} if directory else {}

    async def aclose(self) -> None:
        await self._http.close()

    async def send_request(self, path: str, body: Json | None = None, **query: str | int) -> Any:
        """GET `path`, or POST `body`. Raise `Refused` for a 4xx, and otherwise `Unavailable`."""
        method = "GET" if body is None else "POST"
        try:
            async with self._http.request(
                method, path, json=body, params={**query, **self._query}, allow_redirects=False
            ) as response:
                if response.status < 300:
                    return await response.json(content_type=None)
        except (aiohttp.ClientError, OSError, ValueError):
            raise Unavailable(f"OpenCode did not answer {path}") from None
        message = f"OpenCode answered {path} with HTTP {response.status}"
        if response.status == 404:
            raise NotFound(message)
        raise Refused(message) if response.status < 500 else Unavailable(message)

    async def get_active_sessions(self) -> dict[str, AgentState]:
        active = {
            session_id: AgentState.LIMITED if _get_limit_reset_time(status) else AgentState.BUSY
            for session_id, status in (await self.send_request("/session/status")).items()
            if status["type"] != "idle"
        }
        for path in ("/permission", "/question") if active else ():
            for dialog in await self.send_request(path):
                active[dialog["sessionID"]] = AgentState.BLOCKED
        return active

    async def send_prompt(self, session_id: str, key: str, text: str) -> None:
        """Submit `text`, which may still start no turn. Repeating the ULID `key` is harmless."""
        part = {"id": format_message_id(key, "prt"), "type": "text", "text": text}
        body: Json = {"messageID": format_message_id(key), "parts": [part]}
        # If omitted, these are reset, and a session that may only plan would begin to edit.
        session = await self.send_request(_format_path(session_id))
        if agent := session.get("agent"):
            body["agent"] = agent
        if model := session.get("model"):
            body["model"] = {"providerID": model["providerID"], "modelID": model["id"]}
            if model.get("variant"):
                body["variant"] = model["variant"]
        await self.send_request(_format_path(session_id, "/prompt_async"), body)

    async def has_prompt(self, session_id: str, key: str) -> bool:
        try:
            return bool(
                await self.send_request(
                    _format_path(session_id, f"/message/{format_message_id(key)}")
                )
            )
        except NotFound:
            return False

    async def find_last_answer(self, session_id: str, key: str) -> Json | None:
        """Return the `info` of the last answer to the prompt `key`, among the recent messages."""
        messages = await self.send_request(
            _format_path(session_id, "/message"), limit=RECENT_MESSAGE_COUNT
        )
        answers = [each["info"] for each in messages if each["info"]["role"] == "assistant"]
        own_answers = [each for each in answers if each.get("parentID") == format_message_id(key)]
        is_prompt_listed = any(each["info"]["id"] == format_message_id(key) for each in messages)
        if own_answers or is_prompt_listed:
            answers = own_answers
        return answers[-1] if answers else None

    async def get_limit_reset_time(self, session_id: str) -> float | None:
        return _get_limit_reset_time(
            (await self.send_request("/session/status")).get(session_id, {})
        )

    async def abort_turn(self, session_id: str) -> None:
        await self.send_request(_format_path(session_id, "/abort"), {})


def _get_limit_reset_time(status: Json) -> float | None:
    """Return when OpenCode will retry after a usage limit. It retries other errors sooner."""
    retry_at = status.get("next", 0) / 1000 if status.get("type") == "retry" else 0
    return retry_at if retry_at > time.time() + MIN_LIMIT_SECONDS else None


def _format_path(session_id: str, suffix: str = "") -> str:
    return f"/session/{quote(session_id, safe='')}{suffix}"
