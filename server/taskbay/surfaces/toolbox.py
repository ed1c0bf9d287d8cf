"""What both MCP servers share: running a tool, and turning what it gives into a bounded result."""

from collections.abc import Awaitable, Callable
from functools import partial
from importlib.metadata import version
from itertools import count, islice
from typing import Any

import anyio
import mcp_types as types
from mcp.server import Server, ServerRequestContext
from mcp.shared.exceptions import MCPError
from opentelemetry import trace
from pydantic import BaseModel
from pydantic_core import to_json

from taskbay.model import MAX_RESULT_BYTES, JsonObject, ToolError, clip, describe, printable
from taskbay_tools import tokens

Context = ServerRequestContext[Any, Any]
Reply = str | BaseModel | types.CallToolResult
# Many clients give up on a call after 60 s.
PATIENCE_SECONDS = 44
_HEARTBEAT_SECONDS = 5
# Tools cut their own texts, and add a footer. This leaves that whole.
_MAX_TEXT_TOKENS = tokens.MAX_TOKENS + 500


def new_server(
    name: str,
    list_tools: Callable[[Context], Awaitable[list[types.Tool]]],
    run_tool: Callable[[Context, str, dict[str, Any]], Awaitable[Reply]],
    prompt: types.Prompt,
    prompt_text: Callable[[Context, dict[str, str]], Awaitable[str]],
    **options: Any,
) -> Server[Any]:
    """A server with tools and one prompt. A tool's failure becomes a result that starts with `Error`."""

    async def on_list_tools(context: Context, params: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=await list_tools(context))

    async def on_call_tool(context: Context, params: types.CallToolRequestParams) -> types.CallToolResult:
        work = partial(run_tool, context, params.name, params.arguments or {})
        if not (context.meta and "progress_token" in context.meta):
            return await _outcome(work)
        async with anyio.create_task_group() as group:
            group.start_soon(_beat, context)
            result = await _outcome(work)
            group.cancel_scope.cancel()
        return result

    async def on_list_prompts(context: Context, params: object) -> types.ListPromptsResult:
        return types.ListPromptsResult(prompts=[prompt])

    async def on_get_prompt(context: Context, params: types.GetPromptRequestParams) -> types.GetPromptResult:
        if params.name != prompt.name:
            raise MCPError(code=types.INVALID_PARAMS, message=f"the one prompt is {prompt.name!r}")
        text = types.TextContent(text=await prompt_text(context, params.arguments or {}))
        return types.GetPromptResult(messages=[types.PromptMessage(role="user", content=text)])

    server = Server(
        name,
        version=version("taskbay"),
        on_list_tools=on_list_tools,
        on_call_tool=on_call_tool,
        on_list_prompts=on_list_prompts,
        on_get_prompt=on_get_prompt,
        # None of our arguments travels in a header, so the SDK need not list the tools on every call.
        get_tool_input_schema=lambda _: None,
        **options,
    )
    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        server.middleware.clear()  # It only makes spans, which nobody has asked for.
    return server


def text_result(text: str, *, is_error: bool = False) -> types.CallToolResult:
    text = tokens.clip(printable(text), "ask for less", _MAX_TEXT_TOKENS)
    return types.CallToolResult(content=[types.TextContent(text=text)], is_error=is_error)


def structured_result(value: BaseModel, remedy: str = "ask for less") -> types.CallToolResult:
    """Cuts the longest texts and collections, as little as will do."""
    fields = whole = value.model_dump(mode="json")
    room = MAX_RESULT_BYTES
    while not tokens.fits(text := to_json(fields)) and room:
        room = room * 7 // 8
        fields = {name: _cut(field, room, remedy) for name, field in whole.items()}
    return types.CallToolResult(content=[types.TextContent(text=text.decode())], structured_content=fields)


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
        return text_result(str(ToolError(describe(error))), is_error=True)


async def _beat(context: Context) -> None:
    for seconds in count(_HEARTBEAT_SECONDS, _HEARTBEAT_SECONDS):
        await anyio.sleep(_HEARTBEAT_SECONDS)
        await context.session.report_progress(seconds, None, f"working for {seconds} s")


def _cut(value: Any, room: int, remedy: str) -> Any:
    """Texts keep `room` bytes. Ids, statuses and a record's 30 fields are the last to go."""
    if isinstance(value, str):
        return clip(value, max(room, 100), remedy)
    if not isinstance(value, (list, dict)):
        return value
    most = max(room // 50, min(room // 4, 30))
    note = f"{len(value) - most} more; {remedy}"
    if isinstance(value, list):
        items = [_cut(item, room, remedy) for item in value[:most]]
        return items if len(value) <= most else [*items, f"[cut: {note}]"]
    kept = {_cut(name, room, remedy): _cut(value[name], room, remedy) for name in islice(value, most)}
    return kept if len(value) <= most else {**kept, "[cut]": note}
