"""The answer to every request that a page makes."""

import contextlib
import mimetypes
import os
import posixpath
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import anyio
from playwright.async_api import Error, Request, Route

from taskbay.adapters.mimo.options import MimoOptions
from taskbay.model import printable

from .browser import tailwind_v3
from .outside import Asset, FetchError, Outside
from .render import ENTRY

# Browsers count this name as secure, as they do the loopback server of the published grader.
ORIGIN = "http://site.localhost"
MAX_REQUESTS = 5_000
MAX_LISTED = 50
# Python's own table, not the host's, so that a page looks the same on any machine.
_NEWER_TYPES = {".webp": "image/webp", ".avif": "image/avif", ".woff2": "font/woff2"}
_CONTENT_TYPES = mimetypes.MimeTypes().types_map[True] | _NEWER_TYPES
# Tailwind's CDNs, for which local copies are served.
_MIRROR = r"https?://(?:cdn\.jsdelivr\.net/npm|unpkg\.com|cdnjs\.cloudflare\.com/ajax/libs)"
_V3_SCRIPT = re.compile(r"https?://cdn\.tailwindcss\.com(?:[/?]|$)")
_V4_SCRIPT = re.compile(rf"{_MIRROR}/(?:@tailwindcss/browser|tailwindcss-browser)(?:[@/?]|$)")
_V2_STYLESHEET = re.compile(rf"{_MIRROR}/tailwindcss[@/][^?]*\btailwind(?:\.min)?\.css(?:\?|$)")


class Traffic:
    def __init__(self, site: Path, options: MimoOptions) -> None:
        self.failed: dict[str, str] = {}
        """Why each asset did not load."""
        self.stand_ins: list[str] = []
        """Other versions of Tailwind, for which version 3 was used."""
        self.late_script: Path | None = None
        """Version 3, if it stands in for a stylesheet and so has to be added to the page."""
        self._outside = Outside(options.allow_hosts)
        self._site = site
        self._options = options
        self._requests = 0

    async def answer(self, route: Route) -> None:
        with contextlib.suppress(Error):  # The page may be gone by now.
            try:
                asset = await self._find(route.request)
            except FetchError as error:
                self.note_failure(route.request.url, str(error))
                await route.abort("aborted")  # Any other reason replaces the page with an error page.
            else:
                headers = {"Content-Type": asset.content_type, "Access-Control-Allow-Origin": "*"}
                await route.fulfill(body=asset.body, headers=headers)

    def note_failure(self, url: str, why: str) -> None:
        if len(self.failed) < MAX_LISTED:
            self.failed.setdefault(excerpt(url.removeprefix(ORIGIN)), excerpt(why))

    async def _find(self, request: Request) -> Asset:
        self._requests += 1
        if self._requests > MAX_REQUESTS:
            raise FetchError(f"the page makes over {MAX_REQUESTS:,} requests")
        if request.method != "GET":
            raise FetchError("only GET is served")
        if request.url.startswith(f"{ORIGIN}/"):
            return site_asset(self._site, unquote(urlsplit(request.url).path))
        # Or a redirect would have someone else's site scored.
        if request.is_navigation_request() and not _in_iframe(request):
            raise FetchError("the page may not leave the site")
        if _V3_SCRIPT.match(request.url):
            return await _script(tailwind_v3(self._options))
        if _V4_SCRIPT.match(request.url) and self._options.tailwind_v4:
            return await _script(self._options.tailwind_v4)
        try:
            return await self._outside.get(request.url, request.headers.get("user-agent", ""))
        except FetchError:
            version_3 = tailwind_v3(self._options)
            if _V4_SCRIPT.match(request.url):
                stand_in = await _script(version_3)
            elif _V2_STYLESHEET.match(request.url):
                stand_in, self.late_script = Asset(b"", "text/css"), version_3
            else:
                raise
            self.stand_ins = [*self.stand_ins, excerpt(request.url)][:MAX_LISTED]
            return stand_in


def site_asset(site: Path, url_path: str) -> Asset:
    """`site` must hold no link that leads out of it."""
    named = site / posixpath.normpath(f"/{url_path}").lstrip("/")
    for file in (named, named / ENTRY):
        if os.path.isfile(file):
            content_type = _CONTENT_TYPES.get(file.suffix.lower(), "application/octet-stream")
            return Asset(file.read_bytes(), content_type)
    raise FetchError("not in dist/")


def excerpt(text: str) -> str:
    """A page's own text, made fit to store."""
    return printable(text[:200])


def _in_iframe(request: Request) -> bool:
    try:
        return request.frame.parent_frame is not None
    except Error:  # A new window has no frame yet.
        return False


async def _script(path: Path | None) -> Asset:
    assert path, "`obstacle` has been checked"
    return Asset(await anyio.Path(path).read_bytes(), "text/javascript; charset=utf-8")
