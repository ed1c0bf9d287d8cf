import subprocess
import sys
import tomllib

import pytest

from taskbay.model import InputError
from tests.sql.support import (
    ENDLESS,
    adapter_for,
    first_task,
    grade,
    make_database,
    make_source,
    make_spider2,
    row,
    serving,
)

GOLD = "SELECT id, name FROM t WHERE name != 'it''s a $marker'"
SWAPPED = "SELECT name, id FROM t"


def export(adapter, folder):
    task = first_task(adapter)
    adapter.export(task, adapter.key(task), folder)
    return folder


def verify(folder, answer_file):
    reward = folder.parent / "logs" / "reward.txt"
    reward.unlink(missing_ok=True)
    subprocess.run([sys.executable, "-ES", folder / "tests/verify.py", answer_file, reward.parent])
    return float(reward.read_text()) if reward.exists() else None


@pytest.mark.parametrize(
    ("benchmark", "rewards"),
    [
        ("bird", {"SELECT id, name FROM t;\r\n": 1, SWAPPED: 0, ENDLESS: 0, "DELETE FROM t": 0}),
        ("spider", {SWAPPED: 1}),
    ],
)
async def test_the_verifier_gives_the_adapters_reward(tmp_path, benchmark, rewards):
    source = make_source(tmp_path / "source", [row(GOLD, benchmark)])
    async with serving(source, query_timeout_seconds=0.25) as adapter:
        folder = export(adapter, tmp_path / "task")
        for answer, reward in rewards.items():
            (tmp_path / "answer.sql").write_bytes(answer.encode())
            assert verify(folder, tmp_path / "answer.sql") == (await grade(adapter, answer)).reward == reward


@pytest.mark.parametrize(("gold", "reward"), [(GOLD, 0), ("SELECT * FROM missing", None)])
def test_no_answer_earns_0_but_a_broken_gold_gives_no_reward(tmp_path, gold, reward):
    folder = export(adapter_for(make_source(tmp_path / "source", [row(gold)])), tmp_path / "task")
    assert verify(folder, tmp_path / "absent.sql") == reward


def test_the_gold_is_only_where_the_agent_cannot_look(tmp_path):
    adapter = adapter_for(make_source(tmp_path / "source", [row(GOLD)]), export_image="mine:1")
    folder = export(adapter, tmp_path / "task")
    marked = {path for path in folder.rglob("*") if path.is_file() and b"marker" in path.read_bytes()}
    assert marked == {folder / "tests/key.json", folder / "solution/solve.sh"}
    config = tomllib.loads((folder / "task.toml").read_text())
    assert config["metadata"]["taskbay_identity"] == first_task(adapter).identity
    assert config["environment"]["docker_image"] == "mine:1"
    look = [sys.executable, folder / "environment/run_sql.py", "SELECT id, name FROM t LIMIT 1"]
    assert subprocess.check_output(look, text=True) == "id | name\n1 | ann\n"


def test_exported_tasks_share_one_copy_of_a_large_database(tmp_path):
    source = make_source(tmp_path / "source", [row()])
    original = make_database(
        source / "dev_databases/shop/shop.sqlite", "CREATE TABLE b AS SELECT zeroblob(1e5)"
    )
    one, other = (
        export(adapter_for(source), tmp_path / name) / "environment/database.sqlite" for name in "ab"
    )
    assert one.samefile(other) and not one.samefile(original) and one.read_bytes() == original.read_bytes()


def test_a_task_without_its_database_is_not_exported(tmp_path):
    with pytest.raises(InputError, match="db_root"):
        export(adapter_for(make_source(tmp_path, [row(db_id="zoo")])), tmp_path / "task")


def test_a_spider_2_task_is_exported_with_its_results_and_no_solution(tmp_path):
    source = make_spider2(tmp_path / "source", {"": "id,note\n2,marker\n"}, condition_cols=[0])
    folder = export(adapter_for(source), tmp_path / "task")
    marked = {path for path in folder.rglob("*") if path.is_file() and b"marker" in path.read_bytes()}
    assert marked == {folder / "tests/key.json"} and not (folder / "solution").exists()
    for answer, reward in [("SELECT 'x', 2.001", 1), ("SELECT 3", 0)]:
        (tmp_path / "answer.sql").write_text(answer)
        assert verify(folder, tmp_path / "answer.sql") == reward
