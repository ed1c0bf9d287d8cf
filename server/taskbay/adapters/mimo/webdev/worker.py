"""The child of `render`. It gets a job, and sends `STARTED` and the pictures, or an error's text."""

import contextlib
import io
import math
import os
import shutil
import signal
from pathlib import Path

import anyio
from PIL import Image
from playwright.async_api import Browser, Error, FloatRect, Page, Playwright, ViewportSize, async_playwright

from taskbay.adapters.mimo.webdev.render import ENTRY, STARTED, Job, Rendering
from taskbay.adapters.mimo.webdev.traffic import MAX_LISTED, ORIGIN, Traffic, excerpt
from taskbay.model import JsonObject
from taskbay_tools import child

LOAD_SECONDS = 25
JPEG_QUALITY = 75

_VIEWPORT = ViewportSize(width=1440, height=900)
_LARGEST = FloatRect(x=0, y=0, width=2880, height=30_000)
_SETTLE_TRIES = 3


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
