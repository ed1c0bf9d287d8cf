import json
import sqlite3
from contextlib import aclosing, closing

import pytest

from taskbay.model import InfraError, ToolError, Unscored
from tests.sql.support import ENDLESS, NUMBERS, bulk, grade, make_database, make_source, row, serving, start
from tests.support import machine

NAMES = "SELECT name FROM t"
NOTHING = "SELECT id FROM t WHERE 0"
# gold, answer, then the reward by BIRD's rule and by Spider's
RULES = [
    (NAMES, f"{NAMES} GROUP BY name", 1, 0),
    (NAMES, f"{NAMES} ORDER BY name DESC", 1, 1),
    ("SELECT id FROM t ORDER BY id", "SELECT id FROM t ORDER BY id DESC", 1, 0),
    ("SELECT id FROM t ORDER  BY id", "SELECT id FROM t ORDER BY id DESC", 1, 1),
    ("SELECT id, name FROM t", "SELECT name, id FROM t", 0, 1),
    ("SELECT id FROM t", "SELECT id, name FROM t", 0, 0),
    ("SELECT count(DISTINCT name) FROM t", "SELECT count(name) FROM t", 0, 1),
    ("SELECT 1", "SELECT 1.0", 1, 1),
    ("SELECT 1", "SELECT '1'", 0, 0),
    ("SELECT 1, 1.5", "SELECT 1.0, 1.5", 1, 0),
    ("SELECT 0.3", "SELECT 0.1 + 0.2", 0, 0),
    ("SELECT 'a'", "SELECT 'A'", 0, 0),
    ("SELECT NULL", "SELECT attribute_value FROM t WHERE id = 3", 1, 1),
    (f"{NAMES} ORDER BY attribute_value DESC LIMIT 1", "SELECT 'bob'", 0, 0),
    (NOTHING, "SELECT 1, 2 WHERE 0", 1, 1),
    (NOTHING, "SELECT missing FROM t", 0, 0),
    (NOTHING, "DELETE FROM t", 0, 0),
    (NOTHING, " ", 0, 0),
    (NOTHING, "-- no idea", 0, 0),
    (NAMES, f"{NAMES}; SELECT 2", 0, 1),
    (NAMES, f"{NAMES}; /* done", 1, 1),
    ("SELECT 'a'", "SELECT CAST(x'61ff' AS TEXT)", 0, 1),
    ("SELECT id FROM t WHERE id >= 2", "SELECT id FROM t WHERE id > = 2", 0, 1),
    ("SELECT 2020", "SELECT YEAR(CURDATE())", 0, 1),
    (
        f"{NAMES} WHERE attribute_value IS DISTINCT FROM 2",
        f"{NAMES} WHERE id IS DISTINCT FROM 2 LIMIT 1",
        1,
        1,
    ),
    ("SELECT 1", f"{NUMBERS} SELECT i FROM n", 0, 0),
    ("SELECT 1", "SELECT '\ud800'", 0, 0),
    (f"{NUMBERS} SELECT i FROM n LIMIT 100001", f"{NUMBERS} SELECT +i FROM n LIMIT 100001", 1, 1),
]


@pytest.mark.parametrize(
    ("questions", "pattern", "count"),
    [
        ("spider", "spider-*", 2916),
        ("bird", "bird-[dt]*", 654),
        ("bird/mini_dev_sqlite.json", "bird-mini-*", 574),
    ],
)
async def test_every_official_verdict_is_reproduced(questions, pattern, count):
    """Published model predictions, each with its official evaluator's verdict, under default options."""
    files = sorted(machine.shared("sql/verdicts").glob(pattern))
    verdicts = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    async with serving(machine.shared(f"sql/{questions}")) as adapter:
        outcomes = await bulk(adapter, [(verdict["index"], verdict["sql"]) for verdict in verdicts])
    assert len(verdicts) == count
    assert [v for v, outcome in zip(verdicts, outcomes, strict=True) if outcome.reward != v["correct"]] == []


@pytest.mark.parametrize(("benchmark", "column"), [("bird", 2), ("spider", 3)])
async def test_each_benchmarks_rule_alone_and_in_bulk(tmp_path, benchmark, column):
    make_source(tmp_path, [row(case[0], benchmark) for case in RULES])
    async with serving(tmp_path) as adapter:
        alone = [await grade(adapter, case[1], index) for index, case in enumerate(RULES)]
    async with serving(tmp_path) as adapter:
        assert await bulk(adapter, [(index, case[1]) for index, case in enumerate(RULES)]) == alone
    assert [case for case, outcome in zip(RULES, alone, strict=True) if outcome.reward != case[column]] == []


@pytest.mark.parametrize(
    ("options", "gold", "answer", "default", "changed"),
    [
        ({"parity": True}, "SELECT attribute_value FROM t", "SELECT attribute_value  FROM t", 1, 0),
        ({"parity": True}, "SELECT 1", "SELECT value", 0, 1),
        ({"parity": True}, NOTHING, "", 0, 1),
        ({"keep_distinct": True}, "SELECT DISTINCT name FROM t", NAMES, 1, 0),
        ({"comparator": "bird"}, "SELECT id, name FROM t", "SELECT name, id FROM t", 1, 0),
    ],
)
async def test_options_change_the_rule_and_its_text(tmp_path, options, gold, answer, default, changed):
    make_source(tmp_path, [row(gold, "spider")])
    async with serving(tmp_path) as plain, serving(tmp_path, **options) as other:
        assert [(await grade(adapter, answer)).reward for adapter in (plain, other)] == [default, changed]
        assert plain.grading(next(plain.scan())) != other.grading(next(other.scan()))


async def test_spider_runs_every_database_of_a_test_suite(tmp_path):
    make_source(tmp_path, [row("SELECT count(*) FROM t", benchmark) for benchmark in ("spider", "bird")])
    make_database(tmp_path / "dev_databases/shop/shop_round1.sqlite", "CREATE TABLE t (id)")
    async with serving(tmp_path) as adapter:
        outcomes = await bulk(adapter, [(0, "SELECT 3"), (0, "SELECT count(id) FROM t"), (1, "SELECT 3")])
    assert [outcome.reward for outcome in outcomes] == [0, 1, 1]


@pytest.mark.parametrize(
    ("gold", "cause"),
    [
        ("SELECT * FROM marker", "no such table"),
        ("SELECT marker marker marker", "syntax error"),
        ("SELECT json_extract('{}', 'marker')", "SQL error"),
        ("-- marker", "empty query"),
        (f"{ENDLESS} AS marker", "timeout"),
    ],
)
async def test_a_broken_gold_is_unscored_and_not_quoted(tmp_path, gold, cause):
    async with serving(make_source(tmp_path, [row(gold)]), query_timeout_seconds=0.1) as adapter:
        for answer in (gold, "SELECT 1", None):
            outcome = await grade(adapter, answer)
            assert isinstance(outcome, Unscored) and cause in outcome.reason
            assert outcome.info["gold_error"] == 1 and "marker" not in repr(outcome)


async def test_an_endless_answer_earns_0_and_spoils_no_other(tmp_path):
    answers = [f"{NAMES} -- {number}" for number in range(40)]
    answers[7] = ENDLESS
    async with serving(make_source(tmp_path, [row()]), query_timeout_seconds=0.2) as adapter:
        outcomes = await bulk(adapter, [(0, answer) for answer in answers])
    assert [outcome.reward for outcome in outcomes] == [1] * 7 + [0] + [1] * 32
    assert "timeout" in outcomes[7].reason


async def test_bulk_grading_can_be_left_early(tmp_path):
    async with serving(make_source(tmp_path, [row()])) as adapter:
        task = next(adapter.scan())
        async with aclosing(adapter.grade_all([(task, NAMES), (task, ENDLESS)])) as outcomes:
            assert (await anext(outcomes)).reward == 1
        assert (await grade(adapter, "SELECT 1")).reward == 0


async def test_a_gold_that_depends_on_chance_is_run_each_time(tmp_path):
    async with serving(make_source(tmp_path, [row("SELECT random() > 0")])) as adapter:
        assert {(await grade(adapter, "SELECT 1")).reward for _ in range(50)} == {0, 1}


async def test_grading_follows_the_database_when_it_changes_or_breaks(tmp_path):
    database = tmp_path / "dev_databases/shop/shop.sqlite"
    async with serving(make_source(tmp_path, [row("SELECT count(*) FROM t")])) as adapter:
        assert (await grade(adapter, "SELECT 3")).reward == 1
        make_database(database, "DELETE FROM t; CREATE TABLE more (id)")
        assert (await grade(adapter, "SELECT 3")).reward == 0
        with closing(sqlite3.connect(database)) as writer:
            writer.execute("PRAGMA journal_mode = WAL")
            for count in range(2):
                assert (await grade(adapter, f"SELECT {count}")).reward == 1
                writer.executescript("INSERT INTO t (name) VALUES ('only in the log')")
        for damage in (lambda: database.write_text("not a database" * 20), database.unlink):
            damage()
            with pytest.raises(InfraError, match="cannot read the database"):
                await grade(adapter, "SELECT 3")
            assert (await bulk(adapter, [(0, "SELECT 3")]))[0].reward is None


async def test_a_damaged_page_that_only_the_answer_reads_is_no_0(tmp_path):
    database = make_source(tmp_path, [row("SELECT 3")]) / "dev_databases/shop/shop.sqlite"
    with database.open("r+b") as file:
        file.seek(4096)
        file.write(b"\xff" * 4096)
    async with serving(tmp_path) as adapter:
        right, wrong = await bulk(adapter, [(0, "SELECT count(*) FROM t"), (0, "SELECT 4")])
    assert (right.reward, wrong.reward) == (None, 0) and "malformed" in right.reason


async def test_info_counts_the_episode_however_it_ends(tmp_path):
    async with serving(make_source(tmp_path, [row(NOTHING)])) as adapter:
        session = await start(adapter)
        await session.run_sql("SELECT 1 WHERE 0")
        with pytest.raises(ToolError, match=r"^Error: OperationalError: no such table: u$"):
            await session.run_sql("SELECT * FROM u")
        endings = [session.collect(NOTHING), session.collect_unfinished(), session.forfeit()]
        submitted, automatic, forfeited = [await grade(adapter, await ending) for ending in endings]
    common = {"num_queries": 2, "num_query_errors": 1, "gold_error": 0, "gold_empty": 1}
    assert (submitted.reward, submitted.info) == (
        1,
        {**common, "raw_reward": 1, "env_rounds": 3, "submitted": 1},
    )
    assert (automatic.reward, automatic.info) == (
        1,
        {**common, "raw_reward": 1, "env_rounds": 2, "submitted": 0},
    )
    assert (forfeited.reward, forfeited.info) == (0, {**automatic.info, "raw_reward": 0})
