"""The child of `render`: it drives the browser, and answers every request that the page makes.

It gets a job, and sends `STARTED` and the pictures, or an error's text.
"""

import contextlib
import io
import math
import mimetypes
import os
import posixpath
import re
import shutil
import signal
from pathlib import Path
from urllib.parse import unquote, urlsplit

import anyio
from PIL import Image
from playwright.async_api import (
    Browser,
    Error,
    FloatRect,
    Page,
    Playwright,
    Request,
    Route,
    ViewportSize,
    async_playwright,
)

from taskbay.adapters.mimo.options import MimoOptions
from taskbay.adapters.mimo.webdev.outside import Asset, FetchError, Outside
from taskbay.adapters.mimo.webdev.render import ENTRY, STARTED, Job, Rendering, tailwind_v3
from taskbay.model import JsonObject, printable
from taskbay_tools import child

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
LOAD_SECONDS = 25
JPEG_QUALITY = 75

_VIEWPORT = ViewportSize(width=1440, height=900)
_LARGEST = FloatRect(x=0, y=0, width=2880, height=30_000)
_SETTLE_TRIES = 3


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


async def _work(job: Job) -> None:
    async with async_playwright() as playwright:
        try:
            chromium, isolation = await _launch(playwright, job)
            child.send(STARTED)
            rendering = await _shoot(chromium, job)
        except Error as error:
            child.send(excerpt(error.message))
            return
        rendering.info.update(browser=chromium.version, browser_isolation=isolation)
        child.send(rendering.model_dump())


async def _launch(playwright: Playwright, job: Job) -> tuple[Browser, str]:
    """The browser, and what confines it beyond its switches."""
    folder = str(job.launcher.parent)

    async def launch(*, own_sandbox: bool) -> Browser:
        return await playwright.chromium.launch(
            executable_path=job.launcher,
            chromium_sandbox=own_sandbox,
            env={"PATH": os.defpath, "HOME": folder, "TMPDIR": folder, "LANG": "C.UTF-8"},
        )

    if not job.confined and os.geteuid():  # Chromium's sandbox refuses root, and most containers refuse it.
        with contextlib.suppress(Error):
            return await launch(own_sandbox=True), "chromium"
    return await launch(own_sandbox=False), "bubblewrap" if job.confined else "none"


async def _shoot(chromium: Browser, job: Job) -> Rendering:
    errors: list[str] = []
    traffic = Traffic(job.site, job.options)
    page = await _open(chromium, traffic, errors)
    await _settle(page, traffic, job.pace)
    whole = await page.screenshot(full_page=True, clip=_LARGEST, type="jpeg", quality=JPEG_QUALITY)
    info: JsonObject = {
        "failed_assets": [{"url": url, "why": why} for url, why in traffic.failed.items()],
        "tailwind_stand_ins": [*traffic.stand_ins],
        "page_errors": [*errors],
    }
    screenshot = _shrink(whole, 20_000_000)
    return Rendering(screenshot=screenshot, small_screenshot=_shrink(screenshot, 2_000_000, 4_096), info=info)


async def _open(chromium: Browser, traffic: Traffic, errors: list[str]) -> Page:
    def note_error(error: Error) -> None:
        if len(errors) < MAX_LISTED:
            errors.append(excerpt(error.message))

    context = await chromium.new_context(viewport=_VIEWPORT, service_workers="block", accept_downloads=False)
    context.set_default_timeout(0)
    await context.route("**/*", traffic.answer)
    page = await context.new_page()
    page.on("pageerror", note_error)
    page.on("requestfailed", lambda request: traffic.note_failure(request.url, request.failure or "failed"))
    page.on("websocket", lambda socket: traffic.note_failure(socket.url, "WebSocket is not served"))
    # A page that is slow to load, or moves on to another, is scored as it then stands.
    with contextlib.suppress(Error):
        await page.goto(f"{ORIGIN}/{ENTRY}", timeout=LOAD_SECONDS * 1000)
    return page


async def _settle(page: Page, traffic: Traffic, pace: float) -> None:
    script = await anyio.Path(Path(__file__).with_name("settle.js")).read_text(encoding="utf-8")
    # A redirect within the site ends the script. If the page breaks it for good, it is shot unsettled.
    for _ in range(_SETTLE_TRIES):
        with contextlib.suppress(Error):
            await page.evaluate(script, pace)
            if traffic.late_script:
                await page.add_script_tag(path=traffic.late_script)
                await page.add_style_tag(content=" ")  # Tailwind builds at the next change to the page.
                await page.evaluate(script, pace)
            return


def _shrink(screenshot: bytes, max_pixels: int, max_side: float = math.inf) -> bytes:
    """Keeps the proportions: a page that is too wide should look it."""
    image = Image.open(io.BytesIO(screenshot))
    scale = min(math.sqrt(max_pixels / (image.width * image.height)), max_side / max(image.size))
    if scale >= 1:
        return screenshot
    size = (int(image.width * scale), int(image.height * scale))
    image.thumbnail(size, Image.Resampling.LANCZOS, reducing_gap=1)
    image.save(smaller := io.BytesIO(), "JPEG", quality=JPEG_QUALITY)
    return smaller.getvalue()


def _clean_up(job: Job) -> None:
    shutil.rmtree(job.launcher.parent, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    received = child.receive()
    child.watch(lambda: _clean_up(received))
    anyio.run(_work, received)
