"""What an agent may send to its model: nothing that makes the provider fetch, run or look up anything.

That would go round the sandbox's network rules. Providers keep adding such things, so fields, tools and
kinds of content pass only if they are listed here.
"""

from collections.abc import Collection

from taskbay.llm import Json
from taskbay.llm.gateway.wire import AgentError


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_CHAT_FIELDS = _names(
    """messages tools tool_choice parallel_tool_calls response_format stream stream_options n temperature
    top_p top_k min_p max_tokens max_completion_tokens stop seed frequency_penalty presence_penalty
    repetition_penalty logit_bias logprobs top_logprobs reasoning_effort reasoning thinking enable_thinking
    chat_template_kwargs verbosity prediction user metadata safety_identifier prompt_cache_key
    prompt_cache_retention prompt_cache_options"""
)
_RESPONSES_FIELDS = _names(
    """input instructions tools tool_choice parallel_tool_calls text stream stream_options temperature top_p
    max_output_tokens top_logprobs reasoning include store truncation context_management user metadata
    client_metadata safety_identifier prompt_cache_key prompt_cache_retention prompt_cache_options"""
)
_MESSAGES_FIELDS = _names(
    """messages system tools tool_choice stream temperature top_p top_k max_tokens stop_sequences thinking
    output_config output_format context_management cache_control metadata"""
)
# The model and its price are the run's to choose.
_IGNORED = _names("model service_tier speed inference_geo store usage return_token_ids")
_REMOTE = _names(
    """web_search_options search_parameters enable_search plugins mcp_servers container models fallbacks
    background"""
)
_STORED = _names("previous_response_id conversation prompt thread resumption")

_CHAT_MESSAGE_FIELDS = _names(
    """role content name refusal tool_calls tool_call_id reasoning reasoning_content reasoning_details
    thinking_blocks extra_content cache_control"""
)
# Anthropic defines these, and the agent runs them.
_AGENT_RUN_TOOLS = ("bash_", "text_editor_", "memory_", "computer_")


def screen_chat(body: Json) -> Json:
    """Unknown fields are refused, since this is the API that every provider extends."""
    for name in body.keys() - _CHAT_FIELDS - _IGNORED:
        if body[name] is not None:
            raise _refusal(f"the field {name!r}")
    body = _listed_fields(body, _CHAT_FIELDS)
    if body.get("n", 1) != 1:
        raise AgentError("the gateway records one reply to a request, so n must be 1")
    _require_only(body.get("stream_options", {}), "include_usage", "include_obfuscation")
    if not all(isinstance(value, bool) for value in body.get("chat_template_kwargs", {}).values()):
        raise AgentError("chat_template_kwargs may hold only true and false")
    for tool in body.get("tools", ()):
        _require_kind(tool.get("type"), ("function",), "tools")
        _require_only(tool, "type", "function", "cache_control")
        _require_only(tool["function"], "name", "description", "parameters", "strict")
    if isinstance(choice := body.get("tool_choice"), dict):
        _require_kind(choice.get("type"), ("function",), "tool_choice")
        _require_only(choice, "type", "function")
        _require_only(choice["function"], "name")
    for message in body["messages"]:
        if not _CHAT_MESSAGE_FIELDS.issuperset(message.keys()):
            for name in message.keys() - _CHAT_MESSAGE_FIELDS:
                del message[name]
        for call in message.get("tool_calls") or ():
            _require_only(call.get("function", {}), "name", "arguments", "parsed_arguments")
        if not isinstance(content := message.get("content"), str):
            for part in _parts(content):
                _screen_chat_part(part)
        if "thinking_blocks" in message:  # LiteLLM's proxy hands them to Anthropic as they are.
            _screen_blocks(message["thinking_blocks"])
    return body


def _screen_chat_part(part: Json) -> None:
    kind = part.get("type")
    _require_kind(kind, ("text", "refusal", "image_url", "file"), "content")
    _require_only(part, "type", str(kind), "cache_control")
    if kind == "image_url":
        image = part["image_url"]
        _require_inline(image if isinstance(image, str) else image["url"])
    elif kind == "file":
        _require_only(part["file"], "filename", "file_data")
        _require_inline(part["file"]["file_data"])


def screen_responses(body: Json) -> Json:
    body = _listed_fields(body, _RESPONSES_FIELDS)
    _screen_responses_tools(body.get("tools", []))
    if isinstance(choice := body.get("tool_choice"), dict):
        _require_kind(choice.get("type"), ("function", "custom", "allowed_tools"), "tool_choice")
        _screen_responses_tools(choice.get("tools", []))
    for item in _parts(body["input"]):
        match item.get("type") or "message":
            case "message":
                _screen_responses_parts(item["content"])
            case "function_call_output" | "custom_tool_call_output":
                _screen_responses_parts(item["output"])
            case "additional_tools" | "tool_search_output":
                _screen_responses_tools(item["tools"])
            case kind:
                kinds = ("reasoning", "function_call", "custom_tool_call", "tool_search_call", "compaction")
                _require_kind(kind, (*kinds, "compaction_trigger"), "input")
    return body


def _screen_responses_tools(tools: list[Json]) -> None:
    for tool in tools:
        if tool.get("type") == "namespace":
            _screen_responses_tools(tool["tools"])
        elif (tool.get("type"), tool.get("execution")) != ("tool_search", "client"):
            _require_kind(tool.get("type"), ("function", "custom"), "tools")


def _screen_responses_parts(content: object) -> None:
    for part in _parts(content):
        if part.get("type") == "input_image":
            _require_inline(part.get("file_id") or part["image_url"])
        elif part.get("type") == "input_file":
            _require_no_media(part)
            _require_inline(part["file_data"])
        else:
            _require_kind(part.get("type"), ("input_text", "output_text", "text", "refusal"), "content")
            _require_no_media(part)


def screen_messages(body: Json) -> Json:
    body = _listed_fields(body, _MESSAGES_FIELDS)
    for tool in body.get("tools", ()):
        _screen_messages_tool(tool)
    _screen_blocks(body.get("system"))
    for message in body["messages"]:
        _screen_blocks(message["content"])
    return body


def _screen_messages_tool(tool: Json) -> None:
    kind = tool.get("type") or "custom"
    if not kind.startswith(_AGENT_RUN_TOOLS):
        _require_kind(kind, ("custom",), "tools")


def _screen_blocks(content: object) -> None:
    for block in _parts(content):
        match block.get("type"):
            case "tool_result" | "search_result":
                _screen_blocks(block.get("content"))
            case "tool_addition" | "tool_removal":
                _require_kind(block["tool"].get("type"), ("tool_reference", "tool_definition"), "tools")
                _screen_messages_tool(block["tool"].get("definition", {}))
            case "image" | "document":
                source = block["source"]
                _require_kind(source.get("type"), ("base64", "text", "content"), "sources")
                _screen_blocks(source.get("content"))
            case kind:
                kinds = ("text", "tool_use", "thinking", "redacted_thinking", "tool_reference", "compaction")
                _require_kind(kind, kinds, "content")


def _listed_fields(body: Json, allowed: frozenset[str]) -> Json:
    """Others are left out, so that an agent's next release still works."""
    for name in filter(body.get, _STORED):
        raise AgentError(f"the gateway keeps nothing at the provider: send the whole history, not {name!r}")
    for name in _REMOTE:
        if body.get(name) not in (None, False, []):
            raise _refusal(f"the field {name!r}")
    return {name: value for name, value in body.items() if name in allowed and value is not None}


def _parts(content: object) -> list[Json]:
    if content is None or isinstance(content, str):
        return []
    if not isinstance(content, list):
        raise AgentError("content must be text or a list")
    return content


def _require_no_media(part: Json) -> None:
    for name in filter(part.get, ("file_id", "file_url", "image_url", "video_url", "audio_url")):
        raise _refusal(f"the field {name!r}")


def _require_inline(address: str) -> None:
    if not address.startswith("data:"):
        raise _refusal("a file or image that is not a data: URL")


def _require_only(part: Json, *names: str) -> None:
    """Some servers go by the keys of a tool or a part, whatever its type says."""
    for name in part.keys():  # noqa: SIM118 (what is no object must fail here)
        if name not in names:
            raise _refusal(f"the field {name!r}")


def _require_kind(kind: object, allowed: Collection[str], place: str) -> None:
    if kind not in allowed:
        raise _refusal(f"{place} of type {kind!r}")


def _refusal(what: str) -> AgentError:
    return AgentError(
        f"taskbay's gateway does not allow {what[:100]}: "
        "the model may not reach the web or anything else at its provider. Turn it off in the agent."
    )
