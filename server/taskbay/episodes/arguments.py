"""Tool arguments: how they are checked, and how their schemas are kept short."""

from collections.abc import Mapping
from difflib import get_close_matches
from functools import cache
from typing import Any, Self

from pydantic import ConfigDict, ValidationError

from taskbay.episodes.values import excess
from taskbay.model import Frozen, InputError, JsonObject, ToolSpec, explain

MAX_NAME_CHARACTERS = 4096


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
        fields = cls.model_fields
        present = {
            name: value for name, value in given.items() if value is not None or fields[name].is_required()
        }
        try:
            return cls.model_validate(present)
        except ValidationError as error:
            raise InputError(f"bad argument {explain(error)}") from error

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
