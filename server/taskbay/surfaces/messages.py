"""Refusing a message that is too large to parse, on any transport."""

import json
import re

import mcp_types as types

from taskbay.episodes.values import MAX_VALUES

MAX_MESSAGE_BYTES = 64 * 2**20
# Of a message that is too large only the ends are read. Its id comes either before its params or after them.
END_BYTES = 512
_ID = rb'"id"\s*:\s*(-?[1-9]\d*|0|"[ !#-\[\]-~]*")\s*'
_OTHER = rb'"(?:jsonrpc|method)"\s*:\s*"[^"]*"\s*'
_LEADING_ID = re.compile(rb"\s*\{\s*(?:%b,\s*)*%b," % (_OTHER, _ID))
_TRAILING_ID = re.compile(rb",\s*%b(?:,\s*%b)*\}\s*\Z" % (_ID, _OTHER))
# A value takes one or two marks: a comma, an opening bracket. `Arguments` keeps the exact limit.
_MAX_MARKS = 2 * MAX_VALUES + 1000
_NEITHER_MARK_NOR_QUOTE = bytes(set(range(256)) - set(b',[{"'))


def is_too_large(message: bytearray) -> bool:
    """Parsed, a value takes a hundred times its bytes. So values are counted first, outside strings."""
    if len(message) <= _MAX_MARKS:
        return False
    # A NUL means UTF-16 or UTF-32, which MCP forbids and in which the count would be wrong.
    if len(message) > MAX_MESSAGE_BYTES or b"\0" in message:
        return True
    unescaped = message.replace(b"\\\\", b"").replace(b'\\"', b"")
    skeleton = unescaped.translate(None, _NEITHER_MARK_NOR_QUOTE)
    if skeleton.count(b'"') > 4 * _MAX_MARKS:  # A key and its text have four.
        return True
    outside_strings = skeleton.split(b'"')[::2]
    return sum(map(len, outside_strings)) > _MAX_MARKS


def refusal(message: bytearray) -> types.JSONRPCError:
    found = _LEADING_ID.match(message[:END_BYTES]) or _TRAILING_ID.search(message[-END_BYTES:])
    advice = (
        f"A message has at most {MAX_MESSAGE_BYTES:,} bytes of UTF-8, and at most {MAX_VALUES:,} values. "
        "Send a large file in parts."
    )
    error = types.ErrorData(code=types.INVALID_REQUEST, message=advice)
    return types.JSONRPCError(jsonrpc="2.0", id=json.loads(found[1]) if found else None, error=error)
