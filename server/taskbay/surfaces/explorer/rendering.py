"""Templates and the few static files."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from anyio import to_thread
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from taskbay.model import printable
from taskbay.surfaces.explorer import diffs, wording
from taskbay.surfaces.explorer.addresses import Here, url
from taskbay.surfaces.explorer.prose import prose
from taskbay.surfaces.explorer.treemap import treemap

_FOLDER = Path(__file__).parent
_ASSET_TYPES = {"explorer.css": "text/css", "explorer.js": "text/javascript", "icon.svg": "image/svg+xml"}
_ASSET_HEADERS = {"Cache-Control": "max-age=86400"}


@dataclass(frozen=True)
class Page:
    template: str
    context: Mapping[str, object]
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict)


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
    asset=lambda name: url(f"/static/{name}", v=_ASSETS_VERSION),
    treemap=treemap,
    read_patch=diffs.read_patch,
    compare=diffs.compare,
)
_templates.filters.update(wording.FILTERS, prose=prose)


async def render(page: Page, request: Request, *, has_session: bool) -> Response:
    """In a thread, since long diffs and briefs must not hold up the agents that share this server."""
    context = {**page.context, "here": Here(request), "has_session": has_session}
    html = await to_thread.run_sync(lambda: _templates.get_template(f"{page.template}.html").render(context))
    return HTMLResponse(printable(html), page.status, page.headers)
