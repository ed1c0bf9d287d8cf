"""Which folders of a source are tasks, and what they are called."""

import shutil

import pytest

from taskbay import demo
from taskbay.bay import Bay
from tests.harbor.tasks import serve, write_task

pytestmark = pytest.mark.usefixtures("no_engine")


async def ids(bay):
    return [card.ref.partition("/")[2] for card in await bay.all_tasks()]


async def test_tasks_are_found_at_any_depth_but_not_inside_a_task(tmp_path):
    source = tmp_path / "set"
    for name in ("carry", "sums/carry", "words/long/carry", "tasks/carry", "tasks/own", "tasks/deep/rare"):
        write_task(source / name)
    write_task(source / "carry/environment/sample")
    (source / "words/instruction.md").write_text("How to write a task of this category.")
    async with serve(source) as bay:
        expected = ["carry", "sums/carry", "tasks/carry", "deep/rare", "own", "words/long/carry"]
        assert (await ids(bay), bay.sources["set"].failures) == (expected, [])
        assert await bay.task_ref("carry") == "set/carry"
        assert await bay.task_ref("rare") == await bay.task_ref("set/deep/rare") == "set/deep/rare"


async def test_links_are_followed_once(tmp_path):
    source = write_task(tmp_path / "set/sums/carry").parents[1]
    write_task(tmp_path / "elsewhere/far")
    write_task(tmp_path / "unrelated")
    links = {"again": "sums", "sums/loop": "..", "up": "..", "linked": "../elsewhere", "one": "sums/carry"}
    for name, target in links.items():
        (source / name).symlink_to(target)
    async with serve(source) as bay:
        assert await ids(bay) == ["linked/far", "one", "sums/carry"]


async def test_what_looks_like_a_task_is_counted_with_its_reason(tmp_path):
    source = write_task(tmp_path / "set/a/good").parents[1]
    write_task(source / "a/.draft")
    write_task(source / "a/half", {"task.toml": None})
    write_task(source / "a/half/tests/fixture")
    (source / "a/moved").symlink_to("nowhere")
    async with serve(source) as bay:
        (taskset,) = (await bay.list_tasksets()).tasksets
    assert (taskset.count, taskset.failed_count) == (1, 3)
    for row, cause in zip(taskset.failed, ["a dot", "cannot read task.toml", "leads nowhere"], strict=True):
        assert cause in row.cause


async def test_a_task_that_is_added_deep_down_is_noticed(tmp_path):
    source = write_task(tmp_path / "set/a/b/first").parents[2]
    async with serve(source):
        write_task(source / "a/b/c/second")
    async with serve(source) as bay:
        assert await ids(bay) == ["a/b/c/second", "a/b/first"]


async def test_exported_twins_inside_another_format_do_not_hide_it(tmp_path):
    source = shutil.copytree(demo.FOLDERS["demo-sql"], tmp_path / "set")
    write_task(source / "exported/twin")
    async with Bay.open(source) as bay:
        assert bay.sources["set"].format == "sql"
