import shutil
import sqlite3
from collections import Counter
from contextlib import closing
from itertools import permutations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from taskbay_tools.sql import QueryError, connect, preview, restrict
from taskbay_tools.sql_compare import bird_match, spider2_match, spider_match, spider_rewrite
from taskbay_tools.sql_grade import is_volatile
from tests.sql.support import NUMBERS, make_database


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def show(db, sql, rows=10):
    return preview(db, sql, rows, 1000, 50_000)


@pytest.fixture
def db(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with closing(connect(make_database(tmp_path / "shop.sqlite"))) as db:
        restrict(db)
        yield db


@pytest.mark.parametrize("name", ["a b", "a?mode=rw", "a#b", "100%25", "数据", "file:x"])
def test_any_path_opens(tmp_path, name):
    with closing(connect(make_database(tmp_path / name / name))) as db:
        assert db.execute("SELECT count(*) FROM t").fetchone() == (3,)


def test_a_missing_database_is_not_created(tmp_path):
    with pytest.raises(sqlite3.Error):
        connect(tmp_path / "none.sqlite")
    assert not contents(tmp_path)


@pytest.mark.parametrize("left_behind", [None, ["-wal"], ["-wal", "-shm"]])
def test_a_wal_database_is_read_whole_and_left_alone(tmp_path, left_behind):
    live, folder = make_database(tmp_path / "shop.sqlite"), tmp_path / "copy"
    folder.mkdir()
    with closing(sqlite3.connect(live)) as writer:
        writer.executescript("PRAGMA journal_mode = WAL; INSERT INTO t (name) VALUES ('cy')")
        if not left_behind:
            writer.execute("PRAGMA wal_checkpoint")
        for suffix in ["", *(left_behind or ())]:
            shutil.copy(f"{live}{suffix}", folder)
    before = contents(folder)
    with closing(connect(folder / "shop.sqlite")) as db:
        assert db.execute("SELECT count(*) FROM t").fetchone() == (4,)
        assert contents(folder) == before
    assert contents(folder) == before


@pytest.mark.parametrize(
    "sql",
    [
        "WITH x AS (SELECT 1) DELETE FROM t",
        "SELECT 1; DROP TABLE t",
        "PRAGMA user_version=1",
        "PRAGMA query_only=0",
        "PRAGMA writable_schema=1",
        "PRAGMA case_sensitive_like=1",
        "ATTACH 'x.db' AS x",
        "VACUUM INTO 'x.db'",
        "CREATE TEMP VIEW t AS SELECT 1",
        "UPDATE sqlite_master SET name = 'u'",
        "BEGIN",
        "SELECT load_extension('x')",
        "SELECT * FROM pragma_database_list",
        "SELECT sql FROM SQLITE_STMT",
        "SELECT zeroblob(2000000)",
        "SELECT '\0'",
        "SELECT '\ud800'",
        "-- nothing",
    ],
)
def test_only_reading_is_allowed(db, tmp_path, sql):
    before = contents(tmp_path)
    with pytest.raises(QueryError):
        show(db, sql)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("sql", "cell"),
    [
        ("WITH x AS (SELECT 7) SELECT * FROM x", "7"),
        ("SELECT 'drop;' AS a;", "drop;"),
        ("-- why\n/* and */ SELECT 7 AS a; /* unclosed", "7"),
        ('SELECT "no column" AS a', "no column"),
        ("SELECT value FROM json_each('[7]')", "7"),
        ("SELECT name FROM pragma_table_info('t') LIMIT 1", "id"),
        ("PRAGMA TABLE_INFO(t)", "0 | id | INTEGER | 0 | None | 1"),
        ("SELECT CAST(x'61ff' AS TEXT)", "a\ufffd"),
    ],
)
def test_reading_is_allowed(db, sql, cell):
    assert show(db, sql).splitlines()[1] == cell


def test_a_preview_counts_what_it_does_not_show(db):
    assert show(db, "SELECT * FROM t WHERE id = 3") == "id | name | attribute_value\n3 | ann | None\n(1 rows)"
    assert show(db, f"{NUMBERS} SELECT i FROM n LIMIT 1000", 2).startswith(
        "i\n1\n2\n... (1000 rows in total)"
    )
    with pytest.raises(QueryError, match="result exceeds 1000 rows"):
        show(db, f"{NUMBERS} SELECT i FROM n")


@pytest.mark.parametrize("columns", [1, 100])
def test_a_preview_is_bounded_and_says_so(db, columns):
    cells = ", ".join(["replace(hex(zeroblob(20000)), '0', '€')"] * columns)
    text = show(db, f"SELECT {cells} FROM t")
    assert len(text.encode()) <= 50_000 and "[cut" in text and text.endswith("(3 rows)")


@pytest.mark.parametrize(
    ("sql", "rewritten"),
    [
        ("SELECT Distinct a, count(DISTINCT b)", "SELECT  a, count( b)"),
        ("""SELECT 'it''s distinct;', "distinct", `distinct`, [distinct], is_distinct -- distinct""", None),
        ("SELECT a IS NOT DISTINCT FROM b /* ; */", None),
        ("SELECT 1; SELECT 2", "SELECT 1"),
        ("a > = 1 AND b < = 2 AND c ! = 3", "a >= 1 AND b <= 2 AND c != 3"),
        ("SELECT year( CurDate ( ) ) - age", "SELECT 2020- age"),
    ],
)
def test_spiders_rewriting(sql, rewritten):
    assert spider_rewrite(sql) == (rewritten or sql)


@given(st.lists(st.sampled_from(["'", '"', "`", "[", "]", "--", "/*", "*/", "\n", " ", "a", ";"])))
def test_rewriting_never_does_more_than_cut_a_query_without_distinct(parts):
    sql = "".join(parts)
    rewritten = spider_rewrite(sql)
    assert sql.startswith(rewritten) and sql[len(rewritten) :][:1] in ("", ";")


@given(st.data(), st.integers(1, 4), st.integers(1, 4), st.booleans())
def test_spiders_match_equals_trying_every_column_order(data, width, height, ordered):
    tables = st.lists(st.tuples(*[st.sampled_from([0, 1, None])] * width), min_size=height, max_size=height)
    gold = data.draw(tables)
    order = data.draw(st.permutations(range(width)))
    shuffled = st.permutations([tuple(row[i] for i in order) for row in gold])
    scrambled = st.tuples(*[st.permutations(row).map(tuple) for row in gold])
    answer = data.draw(tables | shuffled | scrambled)
    form = list if ordered else Counter
    arrangements = ([tuple(row[i] for i in order) for row in answer] for order in permutations(range(width)))
    assert spider_match(gold, answer, ordered=ordered) == any(form(gold) == form(a) for a in arrangements)


def test_many_columns_are_matched_without_trying_every_order():
    gold = [tuple(int(column == place) for column in range(40)) for place in range(20)]
    assert spider_match(gold, [row[::-1] for row in gold], ordered=False)


@given(*[st.lists(st.tuples(st.integers(0, 2)))] * 2)
def test_birds_match_is_set_equality(gold, answer):
    assert bird_match(gold, iter(answer)) == (set(gold) == set(answer))


def test_queries_that_read_the_clock_or_chance_are_recognised():
    volatile = [
        "date('NOW')",
        "CURRENT_TIMESTAMP",
        "datetime( )",
        "strftime('%Y')",
        "random()",
        "current_date",
    ]
    assert all(map(is_volatile, volatile))
    assert not any(map(is_volatile, ["date(born)", "strftime('%Y', born)", "date('2020-01-01')", "snow"]))


@pytest.mark.parametrize(
    ("gold", "answer", "ordered", "matches"),
    [
        ([("1.5",)], [("extra", 1.509)], True, True),
        ([("1.5",)], [(1.52,)], True, False),
        ([("7",), ("8",)], [("007",), (8.0,)], True, True),
        ([("7",), ("x",)], [(7.0,), ("x",)], True, False),
        ([("True",), ("",)], [(1,), (None,)], True, True),
        ([("0",), ("1",)], [("N/A",), (1,)], True, True),
        ([("Ann",)], [("ann",)], True, False),
        ([("1000",)], [("1_000",)], True, False),
        ([("1",), ("2",)], [(2,), (1,)], True, False),
        ([("1", "a"), ("2", "b")], [(2, "a"), (1, "b")], False, True),
        ([("9.999",), ("5",)], [(10.001,), (5,)], False, False),
        ([("1",)], [(1,), (1,)], False, False),
        ([("1",)], [], False, False),
        ([], [], False, True),
    ],
)
def test_spider_2_compares_columns_as_they_come_back_from_csv(gold, answer, ordered, matches):
    assert spider2_match([gold], iter(answer), ordered=ordered) is matches
