"""Every result fits a client's 25,000 tokens, and pages have no gaps."""

import base64
import json
import random
import re
import sqlite3
import string
from contextlib import closing

import pytest

from taskbay.model import Scored
from taskbay.surfaces.toolbox import structured_result
from taskbay_tools import tokens, windows
from tests.support.machine import ROOT
from tests.support.servers import ask, refused
from tests.support.toy import Toy


def drawn(alphabet):
    return "".join(random.Random(1).choices(alphabet, k=60_000))


# Each with the tokens a character that GPT-2's or SmolLM2's tokenizer needed, whichever is more.
DENSE = {
    "hex": (drawn("0123456789abcdef"), 0.9),
    "base64": (base64.b64encode(random.Random(1).randbytes(45_000)).decode(), 0.81),
    "digits": (drawn(string.digits), 1),
    "signs": (drawn(string.punctuation), 0.82),
    "letters": (drawn(string.ascii_lowercase), 0.6),
    "chinese": (drawn([chr(code) for code in range(0x4E00, 0x9FFF)]), 2.71),
    "emoji": (drawn([chr(code) for code in range(0x1F300, 0x1F650)]), 3),
    "controls": (drawn([chr(code) for code in range(1, 32)]), 5.3),
    "whitespace": (drawn(" \t\r\n"), 1.56),
}


async def read_whole(read):
    pieces, offset = [], 0
    while offset is not None:
        shown = await read(offset)
        pieces.append(re.sub(r"\n\[(cut: )?bytes [^\]]*\]\Z", "", shown))
        more = re.search(r"offset=(\d+)\]\Z", shown)
        offset = more and int(more[1])
    return pieces


@pytest.mark.parametrize("kind", DENSE)
async def test_dense_text_comes_in_small_windows_with_no_gap(kind):
    text, rate = DENSE[kind]
    data = text.encode()

    async def read(offset):
        return windows.render("f", data[offset : offset + windows.window_size(10**9)], offset, len(data))

    pieces = await read_whole(read)
    assert "".join(pieces) == text
    assert 12_000 < max(map(len, pieces)) * rate < 25_000
    assert len(tokens.clip(text, "ask for less")) * rate < 25_000


def test_ordinary_code_keeps_its_window():
    code = b"".join(path.read_bytes() for path in sorted(ROOT.glob("server/taskbay/episodes/*.py")))
    assert len(windows.render("f", code[:50_000], 0, len(code))) > 45_000


async def test_every_tool_is_bounded(operator, tmp_path, image, monkeypatch):
    digits = DENSE["digits"][0]
    (tmp_path / "image" / "digits").write_text(digits)
    monkeypatch.setattr(Toy, "grading", lambda *_: digits)
    row = {"ask": digits, "image": image, "systems": {"crm": ["find"]}, "facets": {digits: [digits]}}
    async with operator(row) as client:
        episode = (await ask(client, "start_episode", task="t0"))["episode"]
        for tool, arguments in [
            ("bash", {"episode": episode, "command": "cat digits; echo END"}),
            ("read_file", {"episode": episode, "path": "digits", "limit": 10**6}),
            (
                "call_system",
                {"episode": episode, "system": "crm", "tool": "find", "arguments": {"a": digits}},
            ),
            ("get_episode", {"episode": episode}),
            ("read_task_file", {"task": "t0", "path": "digits"}),
            ("get_task", {"task": "t0"}),
            ("get_grading", {"task": "t0"}),
            ("start_episode", {"task": "t0"}),
            ("search_tasks", {}),
            ("list_tasksets", {}),
            ("list_episodes", {}),
        ]:
            text = (await client.call_tool(tool, arguments)).content[0].text
            assert (digits[:50] in text, len(re.findall(r"\d", text)) < 24_000) == (True, True), tool
        assert "END\n[output cut" in await ask(
            client, "bash", episode=episode, command="cat digits; echo END"
        )
        assert len(await refused(client, "search_tasks", filters={"x": "y"})) < 24_000


def test_a_deep_and_wide_result_is_cut_to_fit():
    info = "1234567890"
    for _ in range(3):
        info = {f"k{number}": info for number in range(25)}
    result = structured_result(Scored(reward=1, info=info))
    assert (tokens.fits(result.content[0].text), result.structured_content["reward"]) == (True, 1)


async def test_dense_lists_are_paged_with_no_gap(operator, tmp_path):
    names = [f"{number:03}" + "7" * 200 for number in range(150)]
    (folder := tmp_path / "files").mkdir()
    with closing(sqlite3.connect(tmp_path / "db")) as db, db:
        db.execute("CREATE TABLE names (name)")
        for name in names:
            (folder / name).touch()
            db.execute("INSERT INTO names VALUES (?)", [name])
            db.execute(f'CREATE TABLE "{name}" (a)')
    async with operator({"files": str(folder), "databases": {"main": str(tmp_path / "db")}}) as client:
        for tool, arguments in [
            ("list_task_files", {}),
            ("list_tables", {}),
            ("read_table", {"table": "names"}),
        ]:
            seen, offset = [], 0
            while offset is not None:
                page = await ask(client, tool, task="t0", limit=500, offset=offset, **arguments)
                found = re.findall(r"\d{203}", json.dumps(page))
                assert 0 < len(found) * 203 < 25_000
                seen, offset = seen + found, page["next_offset"]
            assert seen == names, tool
