"""What both MCP servers share: running a tool, and turning what it gives into a bounded result."""

import json
from collections.abc import Awaitable, Callable
from importlib.metadata import version
from itertools import count
from typing import Any

import anyio
import mcp_types as types
from mcp.server import Server, ServerRequestContext
from opentelemetry import trace
from pydantic import BaseModel
from pydantic_core import to_json

from taskbay.model import MAX_RESULT_BYTES, JsonObject, ToolError, clip, describe, printable

Context = ServerRequestContext[Any, Any]
Reply = str | BaseModel | types.CallToolResult
# Many clients give up on a call after 60 s.
PATIENCE_SECONDS = 44
MAX_MESSAGE_BYTES = 64 * 2**20
_HEARTBEAT_SECONDS = 5


def new_server(name: str, **handlers: Any) -> Server[Any]:
    # None of our arguments travels in a header, so the SDK need not list the tools on every call.
    server = Server(name, version=version("taskbay"), get_tool_input_schema=lambda _: None, **handlers)
    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        server.middleware.clear()  # It only makes spans, which nobody has asked for.
    return server


async def respond(context: Context, work: Callable[[], Awaitable[Reply]]) -> types.CallToolResult:
    """Any failure becomes a result that starts with `Error`."""
    if not (context.meta and "progress_token" in context.meta):
        return await _outcome(work)
    async with anyio.create_task_group() as group:
        group.start_soon(_beat, context)
        result = await _outcome(work)
        group.cancel_scope.cancel()
    return result


def too_large(request_id: types.RequestId | None) -> types.JSONRPCError:
    advice = f"A message has at most {MAX_MESSAGE_BYTES:,} bytes. Send a large file in parts."
    error = types.ErrorData(code=types.INVALID_REQUEST, message=advice)
    return types.JSONRPCError(jsonrpc="2.0", id=request_id, error=error)


def text_result(text: str, *, is_error: bool = False) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(text=printable(text))], is_error=is_error)


def structured_result(value: BaseModel, remedy: str = "ask for less") -> types.CallToolResult:
    fields = value.model_dump(mode="json")
    if len(text := to_json(fields)) > MAX_RESULT_BYTES:
        fields = _fitted(fields, remedy)
        text = to_json(fields)
    return types.CallToolResult(content=[types.TextContent(text=text.decode())], structured_content=fields)


def fits(value: BaseModel) -> bool:
    return len(to_json(value)) <= MAX_RESULT_BYTES


def output_schema(model: type[BaseModel]) -> JsonObject:
    """The top-level fields and their types. Deeper levels would cost a model more than they tell it."""
    properties: JsonObject = {}
    for name, field in model.model_json_schema(mode="serialization")["properties"].items():
        kinds: list[Any] = [option.get("type", "object") for option in field.get("anyOf", [field])]
        properties[name] = {"type": kinds if len(kinds) > 1 else kinds[0]}
    return {"type": "object", "properties": properties}


async def _outcome(work: Callable[[], Awaitable[Reply]]) -> types.CallToolResult:
    try:
        reply = await work()
        if isinstance(reply, str):
            return text_result(reply)
        return reply if isinstance(reply, types.CallToolResult) else structured_result(reply)
    except Exception as error:
        message = clip(
            str(ToolError(describe(error))), MAX_RESULT_BYTES + 1000, "the rest is of the same kind"
        )
        return text_result(message, is_error=True)


async def _beat(context: Context) -> None:
    for seconds in count(_HEARTBEAT_SECONDS, _HEARTBEAT_SECONDS):
        await anyio.sleep(_HEARTBEAT_SECONDS)
        await context.session.report_progress(seconds, None, f"working for {seconds} s")


def _fitted(fields: dict[str, Any], remedy: str) -> dict[str, Any]:
    """Cuts the longest texts and collections, as little as will do."""
    room = MAX_RESULT_BYTES
    while True:
        cut = {name: _cut(value, room, remedy) for name, value in fields.items()}
        if room < 200 or len(json.dumps(cut, ensure_ascii=False).encode()) <= MAX_RESULT_BYTES:
            return cut
        room = room * 7 // 8


def _cut(value: Any, room: int, remedy: str) -> Any:
    most = max(room // 50, 30)
    if isinstance(value, str):
        return clip(value, room, remedy)
    if isinstance(value, list):
        rest = [f"[cut: {len(value) - most} more; {remedy}]"] * (len(value) > most)
        return [*(_cut(item, room, remedy) for item in value[:most]), *rest]
    if isinstance(value, dict):
        more = {"[cut]": f"{len(value) - most} more; {remedy}"} if len(value) > most else {}
        return {name: _cut(item, room, remedy) for name, item in list(value.items())[:most]} | more
    return value
