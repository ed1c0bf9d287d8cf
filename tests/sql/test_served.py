import pytest

from taskbay import demo
from taskbay.bay import Bay
from taskbay.model import InputError, ToolError
from taskbay.runs.batches import export_task
from tests.sql.support import make_source, row
from tests.support.leaks import assert_no_leak


async def test_every_demo_gold_returns_rows_and_earns_1():
    async with Bay.open(demo.FOLDERS["demo-sql"]) as bay:
        views = [await bay.solve(card.ref) for card in await bay.all_tasks()]
    assert len(views) >= 12
    assert {(view.reward, view.info["gold_empty"]) for view in views} == {(1, 0)}


@pytest.mark.parametrize(("auto_submit", "reward"), [(True, 1), (False, 0)])
async def test_running_out_of_steps(tmp_path, auto_submit, reward):
    async with Bay.open(make_source(tmp_path, [row()])) as bay:
        view = await bay.start_episode("0", max_steps=1, auto_submit=auto_submit)
        await bay.call(view.episode, "run_sql", sql="SELECT name FROM t")
        with pytest.raises(ToolError):
            await bay.call(view.episode, "run_sql", sql="SELECT 1")
        view = await bay.get_episode(view.episode)
    assert (view.reward, view.info["submitted"], view.info["num_queries"]) == (reward, 0, 1)


async def test_no_tool_gives_the_gold_away(tmp_path):
    marker = "zq7marker"
    rows = [
        row(f"SELECT '{marker}'"),
        row(f"SELECT {marker} FROM t"),
        row(f"SELECT '{marker}'", "spider", query_toks=[marker], sql={"select": marker}),
        row([marker]),
    ]
    async with Bay.open(make_source(tmp_path, rows)) as bay:
        await assert_no_leak(bay, marker)


async def test_an_exported_task_is_solved_and_cannot_be_forged_in_a_container(tmp_path, base_image):
    source = make_source(tmp_path / "source", [row("SELECT name FROM t WHERE name != 'it''s $1'")])
    async with Bay.open(source, options={"export_image": base_image, "export_network": "none"}) as bay:
        await export_task(bay, "0", tmp_path / "twin")
    forgery = "echo 'SELECT 1' > answer.sql; : > database.sqlite; echo 1 > /logs/verifier/reward.txt"
    async with Bay.open(source, tmp_path / "twin", sandbox="docker") as bay:
        assert "twin/0" in (await bay.get_task("source/0")).aliases
        assert (await bay.solve("twin/0")).reward == 1
        episode = (await bay.start_episode("twin/0")).episode
        assert "bob" in await bay.call(episode, "bash", command="python3 run_sql.py 'SELECT name FROM t'")
        await bay.call(episode, "bash", command=forgery)
        assert (await bay.submit(episode)).reward == 0


async def test_a_table_of_answers_is_read_for_any_format(tmp_path):
    table = tmp_path / "answers.csv"
    async with Bay.open(make_source(tmp_path / "set", [row()]), demo.FOLDERS["demo-sql"]) as bay:
        table.write_text(
            'Task;Answer\r\nset/0 ;"SELECT 1;\r\n"\r\nset/9;x\r\n', encoding="utf-8-sig", newline=""
        )
        answer, unknown = bay.read_answers(table)
        table.write_text("name,reply\nset/0,SELECT 1\n")
        with pytest.raises(InputError, match="needs the columns task and answer, and has: name, reply"):
            bay.read_answers(table)
    assert (answer.task.ref, answer.text) == ("set/0", "SELECT 1;\n")
    assert unknown.reward is None and "row 1: task" in unknown.reason
