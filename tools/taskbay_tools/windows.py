"""A window of a file as text, with a footer that says how to get the rest."""

import codecs

from taskbay_tools import tokens

DEFAULT_BYTES = MAX_BYTES = tokens.MAX_BYTES


def window_size(limit: int | None) -> int:
    """How many bytes to read for a caller's `limit`."""
    return DEFAULT_BYTES if limit is None else min(limit, MAX_BYTES)


def render(name: str, data: bytes, offset: int, file_size: int) -> str:
    """As `render_text`, but a binary file is only named."""
    if b"\0" in data:
        return f"[{name} is a binary file of {file_size:,} bytes]"
    return render_text(name, data, offset, file_size)


def render_text(name: str, data: bytes, offset: int, file_size: int) -> str:
    """Shows what fits a result of `data`, which was read at `offset`. Windows in a row lose no character."""
    if offset and not data:
        return f"[offset {offset} is past the end: {name} has {file_size:,} bytes]"
    size = tokens.fitting_size(len(data), lambda size: data[:size].decode(errors="replace"))
    is_last = offset + size >= file_size
    text, decoded_size = codecs.utf_8_decode(data[:size], "replace", is_last)
    if is_last:
        return f"{text}\n[bytes {offset} to {file_size} of {file_size}: the end]" if offset else text
    end = offset + (decoded_size or size)
    return f"{text}\n[cut: bytes {offset} to {end} of {file_size}; read on with offset={end}]"
