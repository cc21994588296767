"""Request parsing and response encoding for each provider's API."""

import json
from abc import ABC, abstractmethod
from typing import NamedTuple

from .replies import Failure, McpCall, Text

USAGE_LIMIT_RESET_SECONDS = 3600


class Entry(NamedTuple):
    role: str  # assistant, user, system, developer or tool
    text: str  # for a tool call, its arguments as JSON


def extract_text(content):
    """Return the text of a string or of a list of content parts."""
    if isinstance(content, str):
        return content
    return "\n".join(part.get("text", "") for part in content or ())


class Protocol(ABC):
    name: str
    path_suffixes: tuple[str, ...]
    first_token_event_count: int  # the events of a `Text` reply up to its first token

    @abstractmethod
    def parse_conversation(self, body):
        """Yield an `Entry` for each part of the conversation in `body`."""

    @abstractmethod
    def build_events(self, reply, reply_id):
        """Return the server-sent events of a `Text`, `ToolCall` or `McpCall`."""

    @abstractmethod
    def build_error(self, failure):
        """Return the JSON body of an error response."""

    def build_error_headers(self, failure):
        return {}

    def is_streaming(self, path, body):
        return bool(body.get("stream"))

    def build_response(self, reply, reply_id):
        """Return the JSON body for a request that is not streamed."""
        raise NotImplementedError(f"the {self.name} mock supports only streaming requests")

    def encode_event(self, event):
        return f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n"


class AnthropicMessages(Protocol):
    name = "anthropic"
    path_suffixes = ("/v1/messages",)
    first_token_event_count = 3

    def parse_conversation(self, body):
        for message in body["messages"]:
            if isinstance(message["content"], str):
                yield Entry(message["role"], message["content"])
                continue
            for block in message["content"]:
                if block["type"] == "tool_result":
                    yield Entry("tool", extract_text(block.get("content")))
                elif block["type"] == "tool_use":
                    yield Entry("assistant", json.dumps(block["input"]))
                else:
                    yield Entry(message["role"], block.get("text", ""))

    def build_response(self, reply, reply_id):
        if isinstance(reply, Text):
            block, stop_reason = {"type": "text", "text": reply.text}, "end_turn"
        else:
            prefix = f"mcp__{reply.server}__" if isinstance(reply, McpCall) else ""
            block = {"type": "tool_use", "id": f"toolu_{reply_id}", "name": prefix + reply.name}
            block["input"], stop_reason = reply.arguments, "tool_use"
        return {
            "id": f"msg_{reply_id}",
            "type": "message",
            "role": "assistant",
            "model": "mock",
            "content": [block],
            "stop_reason": stop_reason,
            "usage": {"input_tokens": 10, "output_tokens": 1},
        }

    def build_events(self, reply, reply_id):
        message = self.build_response(reply, reply_id)
        (block,) = message["content"]
        if isinstance(reply, Text):
            empty_block, delta = block | {"text": ""}, {"type": "text_delta", "text": reply.text}
        else:
            empty_block = block | {"input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(reply.arguments)}
        final_delta = {"stop_reason": message["stop_reason"]}
        return [
            {"type": "message_start", "message": message | {"content": [], "stop_reason": None}},
            {"type": "content_block_start", "index": 0, "content_block": empty_block},
            {"type": "content_block_delta", "index": 0, "delta": delta},
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": final_delta, "usage": message["usage"]},
            {"type": "message_stop"},
        ]

    def build_error(self, failure):
        error_types = {
            Failure.BAD_REQUEST: "invalid_request_error",
            Failure.USAGE_LIMIT: "rate_limit_error",
            Failure.UNAVAILABLE: "api_error",
        }
        return {"type": "error", "error": {"type": error_types[failure], "message": failure.name}}

    def encode_event(self, event):
        return f"event: {event['type']}\n{super().encode_event(event)}"


class OpenAiResponses(Protocol):
    name = "responses"
    path_suffixes = ("/v1/responses",)
    first_token_event_count = 3

    def parse_conversation(self, body):
        for item in body["input"]:
            if item.get("type") == "function_call_output":
                yield Entry("tool", extract_text(item["output"]))
            elif item.get("type") == "function_call":
                yield Entry("assistant", item["arguments"])
            else:
                yield Entry(item.get("role", "assistant"), extract_text(item.get("content")))

    def build_events(self, reply, reply_id):
        response = {"id": f"resp_{reply_id}"}
        events = [{"type": "response.created", "response": response}]
        if isinstance(reply, Text):
            item = {"type": "message", "role": "assistant", "id": f"msg_{reply_id}"}
            events.append({"type": "response.output_item.added", "item": item | {"content": []}})
            events.append({"type": "response.output_text.delta", "delta": reply.text})
            item["content"] = [{"type": "output_text", "text": reply.text}]
        else:
            item = {"type": "function_call", "call_id": f"call_{reply_id}", "name": reply.name}
            item["arguments"] = json.dumps(reply.arguments)
            if isinstance(reply, McpCall):
                item["namespace"] = "mcp__" + reply.server.replace("-", "_")
        events.append({"type": "response.output_item.done", "item": item})
        events.append({"type": "response.completed", "response": response})
        return events

    def build_error(self, failure):
        error_type = "usage_limit_reached" if failure is Failure.USAGE_LIMIT else "mock_error"
        return {"error": {"type": error_type, "message": failure.name}}


class OpenAiChat(Protocol):
    name = "chat"
    path_suffixes = ("/v1/chat/completions",)
    first_token_event_count = 1

    def parse_conversation(self, body):
        for message in body["messages"]:
            yield Entry(message["role"], extract_text(message.get("content")))
            for call in message.get("tool_calls") or ():
                yield Entry("assistant", call["function"]["arguments"])

    def build_events(self, reply, reply_id):
        if isinstance(reply, Text):
            delta, finish_reason = {"content": reply.text}, "stop"
        else:
            prefix = f"{reply.server}_" if isinstance(reply, McpCall) else ""
            function = {"name": prefix + reply.name, "arguments": json.dumps(reply.arguments)}
            call = {"index": 0, "id": f"call_{reply_id}", "type": "function", "function": function}
            delta, finish_reason = {"tool_calls": [call]}, "tool_calls"
        choices = [
            {"index": 0, "delta": {"role": "assistant", **delta}},
            {"index": 0, "delta": {}, "finish_reason": finish_reason},
        ]
        return [*({"id": f"chat_{reply_id}", "choices": [choice]} for choice in choices), "[DONE]"]

    def build_error(self, failure):
        message = "Usage limit reached" if failure is Failure.USAGE_LIMIT else failure.name
        return {"error": {"type": "mock_error", "message": message}}

    def build_error_headers(self, failure):
        # Without this header OpenCode retries within seconds, as for a 503.
        if failure is Failure.USAGE_LIMIT:
            return {"Retry-After": str(USAGE_LIMIT_RESET_SECONDS)}
        return {}


class GeminiContent(Protocol):
    name = "gemini"
    path_suffixes = (":streamGenerateContent", ":generateContent")
    first_token_event_count = 1

    def is_streaming(self, path, body):
        return path.endswith(":streamGenerateContent")

    def parse_conversation(self, body):
        for content in body["contents"]:
            role = "assistant" if content["role"] == "model" else content["role"]
            for part in content["parts"]:
                if "functionResponse" in part:
                    response = part["functionResponse"]["response"]
                    yield Entry("tool", "\n".join(map(str, response.values())))
                elif "functionCall" in part:
                    yield Entry(role, json.dumps(part["functionCall"]["args"]))
                else:
                    yield Entry(role, part.get("text", ""))

    def build_response(self, reply, reply_id):
        if isinstance(reply, Text):
            part = {"text": reply.text}
        else:
            prefix = f"mcp_{reply.server}_" if isinstance(reply, McpCall) else ""
            part = {"functionCall": {"name": prefix + reply.name, "args": reply.arguments}}
        content = {"role": "model", "parts": [part]}
        return {"candidates": [{"content": content, "finishReason": "STOP"}]}

    def build_events(self, reply, reply_id):
        first_event = self.build_response(reply, reply_id)
        del first_event["candidates"][0]["finishReason"]
        return [first_event, self.build_response(Text(""), reply_id)]

    def build_error(self, failure):
        error = {"code": failure.value, "message": failure.name}
        if failure is Failure.USAGE_LIMIT:
            # Gemini CLI treats only a daily quota as a usage limit, and retries any other 429.
            violations = [{"quotaId": "GenerateRequestsPerDayPerProjectPerModel"}]
            detail_type = "type.googleapis.com/google.rpc.QuotaFailure"
            error["status"] = "RESOURCE_EXHAUSTED"
            error["details"] = [{"@type": detail_type, "violations": violations}]
        return {"error": error}


PROTOCOLS = (AnthropicMessages(), OpenAiResponses(), OpenAiChat(), GeminiContent())
