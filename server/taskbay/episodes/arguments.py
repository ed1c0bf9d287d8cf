"""Tool arguments: how they are checked, and how their schemas are kept short."""

from collections.abc import Mapping
from difflib import get_close_matches
from functools import cache
from typing import Any, Self, TypeVar
from urllib.parse import unquote

from pydantic import ConfigDict, ValidationError

from taskbay.episodes.values import excess
from taskbay.model import Frozen, InputError, JsonObject, ToolSpec, explain

ModelT = TypeVar("ModelT", bound=Frozen)
MAX_NAME_CHARACTERS = 4096
_MAX_DEPTH = 6  # A schema's references may form a circle.


def validated(model: type[ModelT], values: Mapping[str, Any]) -> ModelT:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        raise InputError(f"bad argument {explain(error)}") from error


class Arguments(Frozen):
    """A subclass's fields are a tool's arguments, and its docstring is the tool's description."""

    # A field that takes a longer text states its own limit.
    model_config = ConfigDict(str_max_length=MAX_NAME_CHARACTERS)

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        if fault := excess(dict(given)):
            raise InputError(f"a call's arguments {fault}")
        for name in given.keys() - cls.model_fields.keys():
            nearest = get_close_matches(name[:100], cls.model_fields.keys() - given.keys(), n=1, cutoff=0.5)
            guess = f"Did you mean {nearest[0]!r}? " if nearest else ""
            known = ", ".join(cls.model_fields) or "none"
            raise InputError(f"unknown argument {name[:100]!r}. {guess}The arguments are: {known}.")
        # A client in OpenAI's strict mode sends null for each argument that its model leaves out.
        required = {name for name, field in cls.model_fields.items() if field.is_required()}
        present = {name: value for name, value in given.items() if value is not None or name in required}
        return validated(cls, present)

    @classmethod
    def description(cls) -> str:
        return " ".join((cls.__doc__ or "").split())

    @classmethod
    @cache
    def spec(cls, name: str) -> ToolSpec:
        full = cls.model_json_schema()
        properties: JsonObject = {name: _plain(field) for name, field in full["properties"].items()}
        schema: JsonObject = {"type": "object", "properties": properties}
        if "required" in full:
            schema["required"] = full["required"]
        return ToolSpec(name=name, description=cls.description(), input_schema=schema)


def _plain(field: dict[str, Any]) -> JsonObject:
    """An optional argument is shown as its plain type: fewer tokens, and every client can read it."""
    merged = {**field.get("anyOf", [{}])[0], **field}
    return {
        key: merged[key] for key in ("type", "enum", "description", "default") if merged.get(key) is not None
    }


def without_unset(value: Any, schema: Any, root: Any = None) -> Any:
    """Null for an optional argument of a task's own tool is leaving it out, unless its schema allows null.

    This drops such nulls at any depth. `root` is the schema that references start from.
    """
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
