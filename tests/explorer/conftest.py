import sqlite3
from contextlib import AsyncExitStack, closing
from types import SimpleNamespace

import httpx2
import pytest

from taskbay.bay import Bay
from taskbay.surfaces import http
from taskbay.surfaces.access import Access
from tests.explorer.samples import ATTACK, ODD, PNG, SECRET, TOKEN
from tests.support import machine
from tests.support.toy import write_toy


@pytest.fixture(scope="package")
async def browser():
    machine.require_module("playwright")
    from playwright.async_api import async_playwright

    chromium = machine.require_program("chromium")
    async with async_playwright() as playwright:
        yield await playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
async def page(browser):
    async with await browser.new_context() as context:
        context.set_default_timeout(200_000)  # On a slow machine, a live page pauses for up to 30 s.
        page, errors = await context.new_page(), []
        page.on("pageerror", lambda error: errors.append(error.message))
        page.on("console", lambda entry: entry.type == "error" and errors.append(entry.text))
        yield page
    assert [error for error in errors if "status of 40" not in error] == []


@pytest.fixture
async def serve(toy_format, tmp_path):
    """Serves toy rows over HTTP. `.client` sends the operator's token, and `.stranger` nothing."""
    async with AsyncExitStack() as stack:

        async def serve(*rows, token=TOKEN, others=None):
            source, more = write_toy(tmp_path, *rows), []
            for name, other_rows in (others or {}).items():
                (tmp_path / name).mkdir()
                more.append(f"{name}={write_toy(tmp_path / name, *other_rows)}")
            bay = await stack.enter_async_context(Bay.open(source, *more, sandbox="local"))
            access = Access("127.0.0.1", token)
            listener = stack.enter_context(http.listen("127.0.0.1", 0))
            base = await stack.enter_async_context(http.serving(bay, listener, access))
            client, stranger = [
                await stack.enter_async_context(
                    httpx2.AsyncClient(base_url=base, headers=headers, timeout=60, trust_env=False)
                )
                for headers in ({"Authorization": f"Bearer {TOKEN}"}, {})
            ]
            return SimpleNamespace(
                bay=bay, access=access, base=base, client=client, stranger=stranger, source=source
            )

        yield serve


@pytest.fixture
def hostile_row(tmp_path):
    """A task with awkward names throughout, and with markup wherever text can be."""
    workspace = tmp_path / "workspace"
    (workspace / "文档 #1?").mkdir(parents=True)
    (workspace / "文档 #1?" / "a&b %2F.txt").write_text(ATTACK)
    (workspace / "page.html").write_text(ATTACK)
    (workspace / "fake.png").write_text(ATTACK)
    (workspace / "drawing.svg").write_text(f'<svg xmlns="http://www.w3.org/2000/svg">{ATTACK}</svg>')
    (workspace / "real.png").write_bytes(PNG)
    with closing(sqlite3.connect(tmp_path / "shop.sqlite")) as database, database:
        database.execute('CREATE TABLE "订单 #?" (note TEXT, price REAL, gone)')
        database.execute('INSERT INTO "订单 #?" VALUES (?, 2.5, NULL)', [ATTACK])
    return {
        "id": ODD,
        "ask": f"{ATTACK}\n\n![pixel](/nowhere.png) [click](javascript:window.ran=1) **bold**",
        "secret": SECRET,
        "facets": {"level": ["hard"], ATTACK: [ODD]},
        "aliases": [f"also {ODD}"],
        "systems": {ATTACK: ["look"]},
        "files": str(workspace),
        "databases": {"店 /1": str(tmp_path / "shop.sqlite")},
    }
