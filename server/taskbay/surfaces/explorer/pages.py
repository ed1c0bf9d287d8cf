"""What pages are made with: addresses, templates, the few static files, and downloads."""

import hashlib
import math
from collections.abc import Awaitable, Callable, Sequence, Sized
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import TypeVar
from urllib.parse import quote, urlencode

from anyio import to_thread
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from jinja2.runtime import Macro
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, Response

from taskbay.catalog.previews import file_image_type, image_type
from taskbay.model import InputError, printable, suggest
from taskbay.surfaces.explorer import diffs, episode_facts, wording

ItemT = TypeVar("ItemT")
NumberT = TypeVar("NumberT", int, float)
_Pairs = list[tuple[str, object]]
_FOLDER = Path(__file__).parent
_ASSET_TYPES = {"explorer.css": "text/css", "explorer.js": "text/javascript", "icon.svg": "image/svg+xml"}
_ASSET_HEADERS = {"Cache-Control": "max-age=86400"}
_STATUS_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 405: {"Allow": "GET, HEAD"}}


def url(path: str, /, **query: object) -> str:
    """Refs and paths go in the query, where any character is safe."""
    return _joined(path, list(query.items()))


class Pager:
    """Where a page of `shown` items stands in a list."""

    def __init__(self, offset: int, shown: int, total: int, size: int) -> None:
        self.offset, self.shown, self.total, self.size = offset, shown, total, size
        end = offset + shown
        self.previous = max(0, min(offset, total) - size) if offset else None
        self.next = end if end < total else None
        self.last = max((total - 1) // size * size, end)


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

    def choice(self, name: str, allowed: Sequence[ItemT]) -> ItemT:
        """The first one is the default."""
        given = self.query.get(name) or allowed[0]
        for value in allowed:
            if value == given:
                return value
        raise InputError(
            f"no {name} {given!r}. {suggest(str(given), [str(value) for value in allowed if value])}"
        )

    def number(self, name: str, kind: type[NumberT]) -> NumberT | None:
        """None if it is absent or, as a form sends it, empty."""
        if not (text := self.query.get(name)):
            return None
        with suppress(ValueError):
            number = kind(text)
            if abs(number) < (2**63 if kind is int else math.inf):
                return number
        raise InputError(f"{name} must be a {'whole ' if kind is int else ''}number, and not {text[:40]!r}")

    @property
    def facet(self) -> tuple[str, str] | None:
        """The one facet and value that a run's tasks or episodes are narrowed to."""
        return (self.query["facet"], self.query.get("value", "")) if "facet" in self.query else None

    def prefixed(self, prefix: str) -> dict[str, list[str]]:
        """The values of each parameter whose name starts so, by the rest of its name."""
        names = [name for name in self.query if name.startswith(prefix)]
        return {name.removeprefix(prefix): self.query.getlist(name) for name in names}

    @property
    def offset(self) -> int:
        text = self.query.get("offset", "0")
        if not text.isdecimal() or len(text) > 12:
            raise InputError(f"offset must be a whole number of up to 12 digits, and not {text[:40]!r}")
        return int(text)

    def pager(self, shown: Sized, total: int, size: int) -> Pager:
        return Pager(self.offset, len(shown), total, size)

    def page_of(self, items: Sequence[ItemT], size: int) -> tuple[Sequence[ItemT], Pager]:
        shown = items[self.offset : self.offset + size]
        return shown, self.pager(shown, len(items), size)

    async def filled_page(
        self, read: Callable[[int, int], Awaitable[tuple[Sequence[ItemT], int]]], size: int
    ) -> tuple[list[ItemT], Pager]:
        """`read(offset, limit)` gives items and their total. It may give fewer, to fit a model."""
        shown: list[ItemT] = []
        while True:
            items, total = await read(self.offset + len(shown), size - len(shown))
            shown += items
            if not items or len(shown) >= min(size, total - self.offset):
                return shown, self.pager(shown, total, size)

    def but(self, path: str | None = None, /, **changes: object) -> str:
        """None takes a parameter out, and a list repeats it. Any change goes back to the first page."""
        kept = [pair for pair in self._pairs if pair[0] not in ("offset", *changes)]
        return _joined(path or self.path, [*kept, *changes.items()])

    def toggled(self, name: str, value: str) -> str:
        kept = [pair for pair in self._pairs if pair[0] != "offset" and pair != (name, value)]
        return _joined(self.path, kept if (name, value) in self._pairs else [*kept, (name, value)])


def _joined(path: str, pairs: _Pairs) -> str:
    query = urlencode([pair for pair in pairs if pair[1] is not None], doseq=True, safe="/", errors="replace")
    return f"{path}?{query}" if query else path


class Page:
    def __init__(self, template: str, status: int = 200, /, **context: object) -> None:
        self.template, self.status, self.context = template, status, context


ASSETS = {
    f"/static/{name}": Response((_FOLDER / "static" / name).read_bytes(), 200, _ASSET_HEADERS, media_type)
    for name, media_type in _ASSET_TYPES.items()
}
_ASSETS_VERSION = hashlib.sha256(b"".join(asset.body for asset in ASSETS.values())).hexdigest()[:12]

_templates = Environment(
    loader=FileSystemLoader(_FOLDER / "templates"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.globals.update(
    url=url,
    about=episode_facts,
    asset=lambda name: url(f"/static/{name}", v=_ASSETS_VERSION),
    read_patch=diffs.read_patch,
    compare=diffs.compare,
)
_templates.filters.update(
    {function.__name__: function for function in (*wording.FILTERS, episode_facts.cost)}
)
# Every template may use the macros of parts.html.
_parts = vars(_templates.get_template("parts.html").module)
_templates.globals.update({name: part for name, part in _parts.items() if isinstance(part, Macro)})


async def render(page: Page, request: Request, *, has_session: bool) -> Response:
    """In a thread, since long diffs and briefs must not hold up the agents that share this server."""
    context = {**page.context, "here": Address(request), "has_session": has_session}
    html = await to_thread.run_sync(lambda: _templates.get_template(f"{page.template}.html").render(context))
    return HTMLResponse(printable(html), page.status, _STATUS_HEADERS.get(page.status))


def download(name: str, content: bytes | Path) -> Response:
    """Shows a raster image, and only ever saves anything else. The bytes decide: an agent picks any name."""
    image = file_image_type(content) if isinstance(content, Path) else image_type(content)
    filename = quote(PurePosixPath(name).name, safe="")
    headers = {
        "Content-Disposition": f"{'inline' if image else 'attachment'}; filename*=UTF-8''{filename}",
        "Content-Security-Policy": "default-src 'none'; sandbox",
    }
    media_type = image or "application/octet-stream"
    if isinstance(content, Path):
        return FileResponse(content, headers=headers, media_type=media_type)
    return Response(content, headers=headers, media_type=media_type)
