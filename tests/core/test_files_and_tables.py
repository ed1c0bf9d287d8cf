import base64
import os
import re
import shutil
import sqlite3
from contextlib import closing
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mcp.shared.exceptions import MCPError

from taskbay_tools import windows
from tests.support.servers import ask, refused

PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"


@pytest.fixture
def workspace(tmp_path):
    folder = tmp_path / "ws"
    (folder / "sub dir").mkdir(parents=True)
    (folder / "sub dir" / "é #1.txt").write_text("hello")
    (folder / "dot.png").write_bytes(PNG)
    (tmp_path / "ws2").mkdir()
    (tmp_path / "ws2" / "outside").write_text("MARKER")
    (folder / "link").symlink_to(tmp_path / "ws2" / "outside")
    (folder / "linked").symlink_to(tmp_path / "ws2")
    os.mkfifo(folder / "pipe")
    return folder


async def test_files_are_listed_and_read(operator, workspace):
    async with operator({"files": str(workspace)}) as client:
        listed = await ask(client, "list_task_files", task="t0")
        assert [file["path"] for file in listed["files"]] == ["dot.png", "sub dir/é #1.txt"]
        assert await ask(client, "read_task_file", task="t0", path="sub dir/é #1.txt") == "hello"


async def test_nothing_outside_the_workspace_is_read(operator, workspace):
    async with operator({"files": str(workspace)}) as client:
        for path in ("link", "linked/outside", "../ws2/outside", f"{workspace}2/outside", "pipe", "a\0b"):
            assert "MARKER" not in await refused(client, "read_task_file", task="t0", path=path)
            with pytest.raises(MCPError):
                await client.read_resource(f"taskbay://tasks/t0/files/{path}")
        assert "outside the workspace" in await refused(client, "list_task_files", task="t0", path="linked")


@pytest.mark.parametrize("name", ["dot.png", "dot", "dot.pdf", "dot.csv"])
async def test_a_binary_file_is_named_as_such_and_its_bytes_are_a_resource(operator, workspace, name):
    (workspace / name).write_bytes(PNG)
    async with operator({"files": str(workspace)}) as client:
        text, image = (await client.call_tool("read_task_file", {"task": "toy/t0", "path": name})).content
        assert "binary file of 16 bytes" in text.text
        assert (image.mime_type, base64.b64decode(image.data)) == ("image/png", PNG)
        (raw,) = (await client.read_resource(text.text.split()[-1])).contents
        assert base64.b64decode(raw.blob) == PNG


async def test_a_large_file_comes_in_windows_of_at_most_50_kb(operator, workspace):
    (workspace / "big").write_text("more " * 60_000 + "END")
    async with operator({"files": str(workspace)}) as client:
        first = await ask(client, "read_task_file", task="t0", path="big", limit=10**9)
        assert first.endswith("read on with offset=50000]")
        assert (await ask(client, "read_task_file", task="t0", path="big", offset=300_000)).startswith("END")


async def test_a_csv_file_whose_preview_does_not_fit_comes_as_plain_text(operator, workspace):
    (workspace / "small.CSV").write_text("a,b\n1,2\n")
    (workspace / "long.csv").write_text("a," + "b" * 140_000)
    async with operator({"files": str(workspace)}) as client:
        read = partial(ask, client, "read_task_file", task="t0")
        assert await read(path="small.CSV") == "1: a | b\n2: 1 | 2\n"
        assert (
            await read(path="small.CSV", limit=4) == "a,b\n\n[cut: bytes 0 to 4 of 8; read on with offset=4]"
        )
        assert (await read(path="small.CSV", offset=4)).startswith("1,2\n")
        assert (await read(path="long.csv")).startswith("a,bbb")


@given(st.text(st.sampled_from("a€é𝄞\n"), min_size=1), st.integers(4, 9))
def test_windows_lose_no_character(text, size):
    data, offset, pieces = text.encode(), 0, []
    while offset is not None:
        shown = windows.render("f", data[offset : offset + size], offset, len(data))
        pieces.append(re.sub(r"\n\[[^\]]*\]\Z", "", shown))
        offset = (more := re.search(r"offset=(\d+)", shown)) and int(more[1])
    assert "".join(pieces) == text


async def test_a_workspace_in_an_image_is_read_once(operator, image):
    async with operator({"image": image}) as client:
        assert (await ask(client, "get_task", task="t0"))["files"] is None
        assert await ask(client, "read_task_file", task="t0", path="notes.txt") == "one\ntwo\n"
    shutil.rmtree(image)
    async with operator({"image": image}) as client:
        assert await ask(client, "read_task_file", task="t0", path="notes.txt") == "one\ntwo\n"


@pytest.fixture
def database(tmp_path):
    path = tmp_path / "odd #?.db"
    with closing(sqlite3.connect(path)) as db:
        db.executescript("""
            CREATE TABLE "we""ird; name" (a, b, c, d);
            INSERT INTO "we""ird; name" VALUES (x'00ff', CAST(x'61ff' AS TEXT), 9e999, NULL);
            CREATE TABLE numbers AS
                WITH n(i) AS (SELECT 0 UNION SELECT i + 1 FROM n LIMIT 700) SELECT * FROM n;
            CREATE TABLE wide AS SELECT hex(zeroblob(900)) FROM numbers;
            CREATE VIEW broken AS SELECT * FROM missing;
        """)
    return {"databases": {"main": str(path)}}


async def test_odd_tables_and_cells_are_readable(operator, database):
    async with operator(database) as client:
        tables = (await ask(client, "list_tables", task="t0"))["tables"]
        assert {table["name"]: table["rows"] for table in tables} == {
            'we"ird; name': 1,
            "numbers": 700,
            "wide": 700,
            "broken": None,
        }
        rows = (await ask(client, "read_table", task="t0", table='we"ird; name'))["rows"]
        assert rows == [["<BLOB of 2 bytes: 00ff>", "a\ufffd", "Infinity", None]]
        assert "Did you mean 'numbers'" in await refused(client, "read_table", task="t0", table="number")


@pytest.mark.parametrize(("arguments", "count"), [({}, 100), ({"limit": 9999}, 500), ({"limit": 0}, 0)])
async def test_a_page_has_100_rows_and_at_most_500(operator, database, arguments, count):
    async with operator(database) as client:
        page = await ask(client, "read_table", task="t0", table="numbers", offset=3, **arguments)
        assert (page["rows"], page["total"]) == ([[3 + n] for n in range(count)], 700)


@pytest.mark.parametrize("table", ['we"ird; name', "numbers", "wide", "binary", "long"])
async def test_a_table_that_is_open_gives_the_same_page(operator, database, table):
    with closing(sqlite3.connect(database["databases"]["main"])) as db:
        db.execute("CREATE TABLE binary AS SELECT x'00ff', 9e999")
        db.execute("CREATE TABLE long AS SELECT hex(zeroblob(9000))")
    async with operator(database) as client:
        first = await ask(client, "read_table", task="t0", table=table)
        assert first["rows"] and await ask(client, "read_table", task="t0", table=table) == first


async def test_a_changed_database_is_read_afresh(operator, database):
    async with operator(database) as client:
        assert (await ask(client, "read_table", task="t0", table="numbers", limit=1))["rows"] == [[0]]
        with closing(sqlite3.connect(database["databases"]["main"])) as db:
            db.executescript("PRAGMA journal_mode = WAL; DELETE FROM numbers WHERE i < 5")
            assert (await ask(client, "read_table", task="t0", table="numbers", limit=1))["rows"] == [[5]]
            db.executescript("DELETE FROM numbers WHERE i < 9")
            page = await ask(client, "read_table", task="t0", table="numbers", limit=1)
        assert (page["rows"], page["total"]) == ([[9]], 691)


async def test_wide_rows_are_paged_to_fit_a_result(operator, database):
    async with operator(database) as client:
        page = await ask(client, "read_table", task="t0", table="wide")
        assert 0 < len(page["rows"]) == page["next_offset"] < 100
        assert all(row == ["0" * 1800] for row in page["rows"])
