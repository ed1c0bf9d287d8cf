"""The tools of a system's module with their JSON schemas, read from its source without running it."""

from __future__ import annotations

import ast
import json
from collections.abc import Iterator
from typing import Any

# In this order they decide between the types that a body tests a parameter against.
_TESTED_TYPES = ("int", "float", "list", "dict", "str", "bool")
_JSON_TYPES = {
    "int": "integer",
    "float": "number",
    "str": "string",
    "bool": "boolean",
    "none": "null",
    **dict.fromkeys(["list", "tuple", "set", "sequence", "iterable"], "array"),
    **dict.fromkeys(["dict", "mapping"], "object"),
}


def read_tools(source: str) -> dict[str, dict[str, Any]]:
    """By name: `name`, `description` and `input_schema`. Raises `SyntaxError` or `ValueError`."""
    functions = {function.name: function for function in _functions(ast.parse(source))}
    return {
        name: {
            "name": name,
            "description": (ast.get_docstring(function) or "").strip().partition("\n")[0] or name,
            "input_schema": _input_schema(function),
        }
        for name, function in sorted(functions.items())
        if not name.startswith("_")
    }


def _functions(node: ast.AST) -> Iterator[ast.FunctionDef | ast.AsyncFunctionDef]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef):
            yield child
        elif isinstance(child, ast.Try | ast.If) and not _runs_only_as_script(child):
            yield from _functions(child)


def _runs_only_as_script(block: ast.AST) -> bool:
    return isinstance(block, ast.If) and "__main__" in ast.dump(block.test)


def _input_schema(function: ast.FunctionDef | ast.AsyncFunctionDef) -> dict[str, Any]:
    signature = function.args
    positional = [*signature.posonlyargs, *signature.args]
    undefaulted = [None] * (len(positional) - len(signature.defaults))
    defaults = [*undefaulted, *signature.defaults, *signature.kw_defaults]
    properties, required = {}, []
    for index, parameter in enumerate([*positional, *signature.kwonlyargs]):
        value = _constant(defaults[index])
        if parameter.annotation:
            schema = _annotated(parameter.annotation)
        else:
            default_type = "str" if value is None else type(value).__name__
            schema = _annotated(ast.Name(_tested_type(function, parameter.arg) or default_type))
        properties[parameter.arg] = schema if value is None else {**schema, "default": value}
        if defaults[index] is None:
            required.append(parameter.arg)
    return {
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": signature.kwarg is not None,
    }


def _constant(node: ast.expr | None) -> Any:
    try:
        return node and json.loads(json.dumps(ast.literal_eval(node), allow_nan=False))
    except (ValueError, TypeError):
        return None


def _tested_type(function: ast.AST, parameter: str) -> str | None:
    tested = set()
    for call in ast.walk(function):
        if not isinstance(call, ast.Call) or _name(call.func) != "isinstance" or len(call.args) != 2:
            continue
        if getattr(call.args[0], "id", None) == parameter:
            tested |= {_name(node) for node in ast.walk(call.args[1])}
    return next((name for name in _TESTED_TYPES if name in tested), None)


def _annotated(node: ast.expr) -> dict[str, Any]:
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        try:
            return _annotated(ast.parse(node.value, mode="eval").body)
        except SyntaxError:
            return {}
    if isinstance(node, ast.BinOp):
        return _either([_annotated(node.left), _annotated(node.right)])
    if not isinstance(node, ast.Subscript):
        kind = _JSON_TYPES.get(_name(node))
        return {"type": kind, **({"items": {}} if kind == "array" else {})} if kind else {}
    name = _name(node.value)
    parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
    if name == "literal":
        return {"enum": [_constant(part) for part in parts]}
    if name == "optional":
        return _either([_annotated(parts[0]), {"type": "null"}])
    if name == "union":
        return _either([_annotated(part) for part in parts])
    if name == "annotated":
        return _annotated(parts[0])
    schema = _annotated(node.value)
    return {**schema, "items": _annotated(parts[0])} if "items" in schema and len(parts) == 1 else schema


def _either(schemas: list[dict[str, Any]]) -> dict[str, Any]:
    choices = [choice for schema in schemas for choice in schema.get("anyOf", [schema])]
    return {"anyOf": choices} if all(choices) else {}


def _name(node: ast.AST) -> str:
    """`typing.List`, `List` and `list` are all "list"."""
    if isinstance(node, ast.Constant):
        return "none" if node.value is None else ""
    return str(getattr(node, "id", None) or getattr(node, "attr", "")).lower()
