"""Tasks, files and tables in the browser."""

import io
import re
import sqlite3
from contextlib import closing

from tests.explorer.samples import PNG, TOKEN, follow, visit
from tests.support import machine

BRIEF = (
    "Why is a*b*c, or _x_ and __init__, in C:\\tmp\\*.py \\_ &amp; <b>?\n\n## Steps\n1. one\n1. `two *2*`\n"
    "```python\nx = a[0](b)  # **kw\n```\n    indented\n[text](https://example.org/a_b_c).\n---\n```\nopen"
)
TOOL_NAMES = re.compile(r"\b(list|search|start|get|read|run)_(tasks?|tasksets|episodes?|task_files?|sql)\b")


async def test_a_brief_keeps_every_character(serve, page):
    await visit(page, await serve({"ask": BRIEF}), "/task", ref="t0")
    assert await page.text_content(".brief") == BRIEF
    assert await page.locator(".brief .fenced").count() == 2
    assert await page.get_attribute(".brief a", "href") == "https://example.org/a_b_c"


async def test_pages_of_long_rows_meet_in_both_directions(serve, page, tmp_path):
    with closing(sqlite3.connect(tmp_path / "long.sqlite")) as database, database:
        database.execute("CREATE TABLE notes (n, text)")
        database.executemany("INSERT INTO notes VALUES (?, ?)", [(n, "文" * 2100) for n in range(110)])
    site = await serve({"databases": {"main": str(tmp_path / "long.sqlite")}})
    assert len((await site.bay.read_table("t0", "notes", limit=50)).rows) < 50

    async def numbers():
        return [int(n) for n in await page.locator("tbody td:first-child").all_text_contents()]

    await visit(page, site, "/task/table", ref="t0", table="notes")
    assert await numbers() == list(range(50))
    assert "[cut: 2,100 characters]" in await page.text_content("tbody")
    await follow(page, "Last")
    assert await numbers() == list(range(100, 110))
    await follow(page, "Previous")
    assert await numbers() == list(range(50, 100))


async def test_files_are_shown_for_what_they_hold(serve, page, tmp_path):
    (workspace := tmp_path / "w").mkdir()
    rows = "".join(f'{"x" * (n % 9)};"a; {n}"\n' for n in range(1, 131))
    (workspace / "long.csv").write_text(f"name;note\n{rows}", encoding="utf-16")
    (workspace / "picture.dat").write_bytes(PNG)
    (workspace / "words.png").write_text("no picture")
    machine.require_module("openpyxl")
    import openpyxl

    book = openpyxl.Workbook()
    for row in (["a", "b"], ["a long cell | with a bar", 2]):
        book.active.append(row)
    book.save(saved := io.BytesIO())
    (workspace / "book.xlsx").write_bytes(saved.getvalue())
    with (workspace / "large.bin").open("wb") as large:
        large.truncate(33 * 2**20)
    site = await serve({"files": str(workspace)})

    async def last_column():
        cells = page.locator("tbody td:last-child")
        edges = await cells.evaluate_all("cells => cells.map(cell => cell.getBoundingClientRect().x)")
        assert len(set(edges)) == 1
        return await cells.all_text_contents()

    await visit(page, site, "/task/file", ref="t0", path="long.csv")
    await follow(page, "Last")
    assert await last_column() == [f"a; {n}" for n in range(101, 131)]
    await visit(page, site, "/task/file", ref="t0", path="book.xlsx")
    assert await last_column() == ["b", "2"]
    assert await page.get_by_role("cell", name="a long cell | with a bar").count() == 1
    await visit(page, site, "/task/file", ref="t0", path="picture.dat")
    assert await page.locator(".picture img").evaluate("img => img.naturalWidth") == 3
    await visit(page, site, "/task/file", ref="t0", path="words.png")
    assert await page.text_content("pre") == "no picture\n"
    await visit(page, site, "/task/file", ref="t0", path="large.bin")
    async with page.expect_download() as started:
        await page.get_by_role("link", name="Download").click()
    assert (await (await started.value).path()).stat().st_size == 33 * 2**20


async def test_others_in_a_treemap_are_the_tasks_in_no_other_cell(serve, page):
    common = [{"facets": {"tag": [f"common{n}" for n in range(11)]}}] * 3
    rare = [{"facets": {"tag": ["common0", "rare"]}}, {"facets": {"tag": ["odd", "odder"]}}, {}]
    await visit(page, await serve(*common, *rare), "/")
    assert await page.get_attribute(".cell.rest", "title") == "Others: 2 tasks"
    await follow(page, "Others")
    assert await page.locator(".hits code").all_text_contents() == ["toy/t4", "toy/t5"]


async def test_task_sets_are_counted_under_the_filters_and_a_ref_finds_its_task(serve, page):
    rows = [{"facets": {"level": [level]}} for level in ("easy", "hard", "hard")]
    site = await serve(*rows, {"id": "t1-again"}, others={"more": rows[:2], "plain": [{}]})
    await visit(page, site, "/tasks", **{"f.level": "hard"})
    counts = await page.locator(".filters section:first-of-type a").all_text_contents()
    assert counts == ["All3", "toy2", "more1", "plain0"]
    await follow(page, "more 1")
    assert await page.locator(".hits code").all_text_contents() == ["more/t1"]
    for query, found in [("toy/t1", ["toy/t1"]), ("toy/t1-aga", ["toy/t1-again"]), ("toy/t9", [])]:
        await visit(page, site, "/tasks", q=query)
        assert await page.locator(".hits code").all_text_contents() == found
        assert [card.ref for card in (await site.bay.search_tasks(query)).tasks] == found


async def test_signing_out_ends_that_session_and_no_other(serve, page):
    site = await serve()
    await site.stranger.get("/", params={"token": TOKEN})
    await visit(page, site, "/tasks")
    cookies = await page.context.cookies()
    async with page.expect_navigation():
        await page.get_by_role("button", name="Sign out").click()
    await page.context.add_cookies(cookies)
    assert (await page.goto(f"{site.base}/tasks")).status == 401
    assert (await site.stranger.get("/tasks")).status_code == 200


async def test_no_page_tells_a_person_to_call_a_tool(serve, page, tmp_path):
    (tmp_path / "w" / "folder").mkdir(parents=True)
    site = await serve({"files": str(tmp_path / "w")}, {"ask": 7})
    for path, query, said in [
        ("/", {}, "No episodes yet"),
        ("/task/episodes", {"ref": "t0"}, "No episodes of this task"),
        ("/task", {"ref": "toy/absent"}, "Refs look like toy/t0. 1 rows failed to load."),
        ("/episode", {"id": "absent"}, "No episode 'absent'"),
        ("/task/file", {"ref": "t0", "path": "folder"}, "is a folder"),
        ("/task/file", {"ref": "t0", "path": "absent"}, "is not in the workspace"),
        ("/task/file", {"ref": "t0", "path": "../toy"}, "is outside the workspace"),
    ]:
        await visit(page, site, path, **query)
        text = await page.inner_text("main")
        assert said in text and not TOOL_NAMES.search(text), text
