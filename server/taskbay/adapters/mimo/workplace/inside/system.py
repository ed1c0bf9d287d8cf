"""Hosts one system: `python3 -m inside.system NAME [PORT]`.

It writes one JSON line, `{"tools"}` or `{"fault"}`, then answers each `{"tool", "arguments"}` line with
`{"text", "failed"}`. With a port, as in an exported task, it is an MCP server instead.
"""

from __future__ import annotations

import asyncio
import contextlib
import difflib
import importlib.util
import inspect
import json
import os
import sys
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import accumulate
from pathlib import Path
from typing import Any

from .schemas import read_tools

# Under the server's own bound, so that a cut result is still JSON.
MAX_RESULT_BYTES = 45_000
_CUT_NOTE = "The result was cut. Narrow it with filters or a limit."
_PYTHON_TYPES: dict[str, Any] = {
    "integer": int,
    "number": (int, float),
    "boolean": bool,
    "array": list,
    "object": dict,
}


class System:
    def __init__(self, name: str) -> None:
        path = Path("tools", f"{name}.py").resolve()
        sys.path.insert(0, str(path.parent))
        spec = importlib.util.spec_from_file_location(f"system_{name}", path)
        assert spec and spec.loader
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        self._functions = {
            tool: function
            for tool, function in inspect.getmembers(module, inspect.isfunction)
            if function.__module__ == spec.name and not tool.startswith("_")
        }
        written = read_tools(path.read_text(encoding="utf-8-sig"))
        self.tools = {
            tool: written.get(tool) or _made_at_import(tool, f) for tool, f in self._functions.items()
        }

    def call(self, tool: str, arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            if tool not in self.tools:
                raise ValueError(f"no such tool. {_suggest(tool, list(self.tools))}")
            result = self._functions[tool](**_checked(arguments, self.tools[tool]["input_schema"]))
            text = bounded(asyncio.run(result) if inspect.iscoroutine(result) else result)
        except (Exception, SystemExit) as error:
            return {"text": f"Error in {tool}: {str(error)[:2000] or type(error).__name__}", "failed": True}
        return {"text": text, "failed": False}


def _made_at_import(name: str, function: Callable[..., Any]) -> dict[str, Any]:
    """A tool that has no `def` of its name: an alias, or the product of a factory."""
    parameters = [
        parameter.replace(annotation=parameter.empty, default=_literal(parameter.default))
        for parameter in inspect.signature(function).parameters.values()
    ]
    return read_tools(f"def {name}{inspect.Signature(parameters)}: {inspect.getdoc(function) or ''!r}")[name]


def _literal(default: object) -> object:
    return default if default is inspect.Parameter.empty or type(default) in (bool, int, float, str) else None


def _checked(arguments: dict[str, Any], schema: dict[str, Any]) -> dict[str, Any]:
    known = schema["properties"]
    for name in arguments:
        if name not in known and not schema["additionalProperties"]:
            raise ValueError(f"unknown argument {name!r}. {_suggest(name, list(known))}")
    if missing := [name for name in schema["required"] if name not in arguments]:
        raise ValueError(f"missing argument {', '.join(map(repr, missing))}")
    return {name: _typed(name, value, known.get(name, {})) for name, value in arguments.items()}


def _typed(name: str, value: object, schema: dict[str, Any]) -> object:
    """As in upstream's server, a number, flag or list may arrive as its JSON text."""
    kinds = [choice.get("type") for choice in schema.get("anyOf", [schema]) if choice.get("type") != "null"]
    if value is None or not kinds or not all(kind in _PYTHON_TYPES for kind in kinds):
        return value
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            value = json.loads(value)
    if isinstance(value, float) and value.is_integer() and "number" not in kinds:
        value = int(value)
    if kinds == ["boolean"] and value in (0, 1):
        return bool(value)
    if value is None or any(isinstance(value, _PYTHON_TYPES[kind]) for kind in kinds):
        return float(value) if kinds == ["number"] and type(value) is int else value
    raise ValueError(f"{name} must be of the type {' or '.join(kinds)}")


def _suggest(name: str, known: list[str]) -> str:
    nearest = difflib.get_close_matches(name, known, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Known: {', '.join(known) or 'none'}."


def bounded(result: object) -> str:
    """A result as text. A long list keeps whole items, and anything else keeps its start."""
    text = result if isinstance(result, str) else _json(result)
    if len(_bytes(text)) <= MAX_RESULT_BYTES:
        return _bytes(text).decode()
    if not isinstance(result, list):
        # Quoting it again may double its size.
        preview = _bytes(text)[: MAX_RESULT_BYTES // 2].decode(errors="ignore")
        return _json({"_truncated": True, "_total_chars": len(text), "_note": _CUT_NOTE, "_preview": preview})
    sizes = accumulate(len(_bytes(_json(item))) + len(", ") for item in result)
    kept = sum(size < MAX_RESULT_BYTES for size in sizes)
    mark = {"_truncated": True, "_returned": kept, "_total": len(result), "_note": _CUT_NOTE}
    return _bytes(_json([*result[:kept], mark])).decode()


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _bytes(text: str) -> bytes:
    return text.encode(errors="replace")


def _silence() -> None:
    for descriptor in (0, 1, 2):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)


def serve_lines(name: str) -> None:
    # The module may print or read, so it gets other streams than the ones that carry the calls.
    with open(os.dup(0), "rb") as requests, open(os.dup(1), "w", buffering=1) as replies:
        _silence()
        try:
            system = System(name)
        except (Exception, SystemExit) as error:
            print(json.dumps({"fault": f"{type(error).__name__}: {error}"[:300]}), file=replies)
            return
        print(json.dumps({"tools": list(system.tools.values())}), file=replies)
        for line in requests:
            print(json.dumps(system.call(**json.loads(line))), file=replies)


def _mcp_reply(system: System, name: str, method: str, params: dict[str, Any]) -> dict[str, Any]:
    if method == "initialize":
        about = {"name": name, "version": "1"}
        return {
            "result": {"protocolVersion": "2025-03-26", "capabilities": {"tools": {}}, "serverInfo": about}
        }
    if method == "tools/list":
        tools = [
            {"name": tool["name"], "description": tool["description"], "inputSchema": tool["input_schema"]}
            for tool in system.tools.values()
        ]
        return {"result": {"tools": tools}}
    if method == "tools/call":
        reply = system.call(params["name"], params.get("arguments") or {})
        return {"result": {"content": [{"type": "text", "text": reply["text"]}], "isError": reply["failed"]}}
    return {"result": {}} if method == "ping" else {"error": {"code": -32601, "message": "Method not found"}}


def serve_mcp(name: str, port: int) -> None:
    """Returns once the port is open, and leaves a child to answer on it."""
    system = System(name)

    class Requests(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            self.send_error(405)

        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            body = b""
            if "id" in request:
                reply = _mcp_reply(system, name, request["method"], request.get("params") or {})
                body = json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}).encode()
            self.send_response(200 if body else 202)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    server = HTTPServer(("127.0.0.1", port), Requests)
    if os.fork() == 0:
        os.setsid()
        _silence()
        server.serve_forever()


if __name__ == "__main__":
    if len(sys.argv) > 2:
        serve_mcp(sys.argv[1], int(sys.argv[2]))
    else:
        serve_lines(sys.argv[1])
