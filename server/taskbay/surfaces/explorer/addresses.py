"""Making and reading addresses. Refs and paths go in the query, where any character is safe."""

from collections.abc import Sized
from dataclasses import dataclass
from urllib.parse import urlencode

from starlette.requests import Request

from taskbay.model import InputError

_Pairs = list[tuple[str, object]]


def url(path: str, /, **query: object) -> str:
    return _joined(path, list(query.items()))


@dataclass(frozen=True)
class Pager:
    """Where a page of `shown` items stands in a list. Bay may give fewer than the `size` asked for."""

    offset: int
    shown: int
    total: int
    size: int

    @property
    def previous(self) -> int | None:
        return max(0, min(self.offset, self.total) - self.size) if self.offset else None

    @property
    def next(self) -> int | None:
        end = self.offset + self.shown
        return end if end < self.total else None

    @property
    def last(self) -> int:
        return max((self.total - 1) // self.size * self.size, self.offset + self.shown)


class Address:
    """The address of the page being shown, and those that differ from it a little."""

    def __init__(self, request: Request) -> None:
        self.path: str = request.scope["path"]
        self.query = request.query_params
        self._pairs: _Pairs = [*self.query.multi_items()]

    def required(self, name: str) -> str:
        if not self.query.get(name):
            raise InputError(f"this address needs ?{name}=")
        return self.query[name]

    @property
    def offset(self) -> int:
        text = self.query.get("offset", "0")
        if not text.isdecimal() or len(text) > 12:
            raise InputError(f"offset must be a whole number of up to 12 digits, and not {text[:40]!r}")
        return int(text)

    def pager(self, shown: Sized, total: int, size: int) -> Pager:
        return Pager(self.offset, len(shown), total, size)

    def but(self, path: str | None = None, /, **changes: object) -> str:
        """None takes a parameter out. Any change goes back to the first page."""
        kept = [pair for pair in self._pairs if pair[0] not in ("offset", *changes)]
        return _joined(path or self.path, [*kept, *changes.items()])

    def toggled(self, name: str, value: str) -> str:
        kept = [pair for pair in self._pairs if pair[0] != "offset" and pair != (name, value)]
        return _joined(self.path, kept if (name, value) in self._pairs else [*kept, (name, value)])


def _joined(path: str, pairs: _Pairs) -> str:
    query = urlencode([pair for pair in pairs if pair[1] is not None], safe="/", errors="replace")
    return f"{path}?{query}" if query else path
