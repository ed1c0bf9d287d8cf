"""JSON values that an agent had a hand in: how large they may be, and a form that can always be read back.

A value that could be stored but not served would keep its episode's reward from the operator.
"""

import json
from typing import Any

from taskbay.model import InputError, JsonObject, printable

MAX_NESTING = 64
MAX_VALUES = 100_000


def excess(value: object) -> str | None:
    """The limit that `value` is over, if any."""
    level, count = [value], 0
    for _ in range(MAX_NESTING + 1):
        groups = [
            item.values() if isinstance(item, dict) else item
            for item in level
            if isinstance(item, (dict, list, tuple))
        ]
        if not groups:
            return None
        if (count := count + sum(map(len, groups))) > MAX_VALUES:
            return f"may hold at most {MAX_VALUES:,} values"
        level = [item for group in groups for item in group]
    return f"may be nested at most {MAX_NESTING} deep"


def checked_notes(notes: JsonObject) -> JsonObject:
    if fault := excess(notes):
        raise InputError(f"notes {fault}")
    return dict(json.loads(strict_json(notes)))


def strict_json(value: Any) -> str:
    """Half a surrogate pair becomes `?`, and NaN or an object that JSON has no form for becomes text."""
    try:
        return printable(json.dumps(value, ensure_ascii=False, allow_nan=False, default=repr, skipkeys=True))
    except ValueError:
        return strict_json(json.loads(json.dumps(value, default=repr, skipkeys=True), parse_constant=str))
