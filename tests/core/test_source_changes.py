import errno
import gc
import json
import weakref
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest

from taskbay.adapters.rows import RowFile, read_text
from taskbay.bay import Bay
from taskbay.catalog import taskset
from taskbay.model import InfraError, InputError
from tests.sql.support import ADAPTER, make_source, row
from tests.support.faults import until


@pytest.fixture(autouse=True)
def checks_at_every_call(monkeypatch):
    monkeypatch.setattr(taskset, "_CHECK_PAUSE_FACTOR", 0)


@contextmanager
def failing(method, path):
    real = getattr(Path, method)

    def fail(self, *arguments, **options):
        if self == path:
            raise OSError(errno.EIO, "Input/output error")
        return real(self, *arguments, **options)

    with patch.object(Path, method, fail):
        yield


def test_rows_are_read_again_after_an_error(tmp_path):
    path = tmp_path / "rows.jsonl"
    rows = RowFile(path)
    with pytest.raises(InputError, match="cannot read"):
        rows[1]
    path.write_text('{"a": 0}\n{"a": 1}')
    with failing("open", path), pytest.raises(InfraError, match="Input/output error"):
        rows[1]
    assert [rows[1], rows[0]] == [{"a": 1}, {"a": 0}]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("text", ["", "a", "a = 'é表'\n"])
def test_text_loads_in_any_unicode_encoding(tmp_path, text, encoding):
    (tmp_path / "text").write_text(text, encoding)
    assert read_text(tmp_path / "text") == text


@pytest.mark.parametrize("format", [None, "sql"])
@pytest.mark.parametrize(("method", "name"), [("open", "inner/dev.json"), ("iterdir", "inner")])
async def test_a_read_error_at_the_start_is_not_remembered(tmp_path, format, method, name):
    source = make_source(tmp_path / "set", [row(question="Dev?")], "inner/dev.json")
    (source / "train.json").write_text(json.dumps([row(question="Train?")]))
    with failing(method, source / name), pytest.raises(InfraError, match="Input/output error"):
        async with Bay.open(source, format=format):
            pass
    async with Bay.open(source, format=format) as bay:
        assert (await bay.get_task("0")).title == "Dev?"


async def test_a_read_error_while_serving_passes(tmp_path):
    file = make_source(tmp_path / "set", [row()]) / "dev.json"
    async with Bay.open(file) as bay:
        with failing("open", file):
            assert (await bay.grade("0", "SELECT name FROM t")).reward is None
        file.write_text(json.dumps([row("SELECT 2")]))
        with failing("open", file), pytest.raises(InfraError, match="Input/output error"):
            await bay.get_task("0")
        assert (await bay.grade("0", "SELECT 2")).reward == 1


async def test_an_outdated_adapter_and_index_are_closed_once_no_episode_has_them(tmp_path):
    closed = []

    class Counted(ADAPTER):
        async def close(self):
            closed.append(self)
            await super().close()

    file = make_source(tmp_path / "set", [row("SELECT 0")]) / "dev.json"
    async with Bay.open(file, format=Counted) as bay:
        first_index = weakref.ref((await bay.catalog.find("0")).snapshot.index)
        episode = (await bay.start_episode("0")).episode
        for number in (1, 22, 333):
            file.write_text(json.dumps([row(f"SELECT {number}")]))
            await bay.get_task("0")
        gc.collect()
        await bay.get_task("0")
        assert len(closed) == 2 and first_index()
        assert (await bay.submit(episode, "SELECT 0")).reward == 1
        await until(lambda: gc.collect() >= 0 and not first_index())
        await bay.get_task("0")
        assert len(closed) == 3
    assert len(closed) == len(set(closed)) == 4
