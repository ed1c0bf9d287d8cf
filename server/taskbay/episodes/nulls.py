"""Null for an optional argument of a task's own tool is leaving it out, unless its schema allows null."""

from typing import Any
from urllib.parse import unquote

_MAX_DEPTH = 6  # References may form a circle.


def without_unset(value: Any, schema: Any, root: Any = None) -> Any:
    """`value` without such nulls, at any depth. `root` is the schema that references start from."""
    root = root or schema
    if not isinstance(value, (list, dict)):
        return value
    forms = _forms(schema, root)
    if isinstance(value, list):
        items = {"anyOf": [form["items"] for form in forms if "items" in form]}
        return [without_unset(item, items, root) for item in value]
    kept = {}
    for name, item in value.items():
        owners = [form for form in forms if name in _part(form, "properties", dict)]
        field = {"anyOf": [owner["properties"][name] for owner in owners]}
        is_optional = any(name not in _part(owner, "required", list) for owner in owners)
        if item is None and is_optional and not any(map(_allows_null, _forms(field, root))):
            continue
        kept[name] = without_unset(item, field, root)
    return kept


def _forms(schema: Any, root: Any, depth: int = 0) -> list[dict[str, Any]]:
    """The plain schemas that `schema` offers, through its references and unions."""
    if not isinstance(schema, dict) or depth > _MAX_DEPTH:
        return [{}]
    branches = [branch for union in ("anyOf", "oneOf", "allOf") for branch in _part(schema, union, list)]
    if reference := _part(schema, "$ref", str):
        target = root
        for name in unquote(reference).split("/")[1:]:
            target = _part(target, name, dict)
        branches.append(target)
    return [schema | form for branch in branches for form in _forms(branch, root, depth + 1)] or [schema]


def _allows_null(form: dict[str, Any]) -> bool:
    if form.get("nullable"):
        return True
    kinds = _part(form, "type", list) or [form.get("type", "null")]
    values = _part(form, "enum", list) or [form.get("const")]
    return "null" in kinds and None in values


def _part(schema: dict[str, Any], keyword: str, kind: type) -> Any:
    """Tasks write their own schemas, so a malformed part counts as an empty one."""
    part = schema.get(keyword)
    return part if isinstance(part, kind) else kind()
