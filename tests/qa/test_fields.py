"""CSV files and the option `fields`, which every row format has."""

import csv
import io
import json
import re
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from taskbay import Bay
from taskbay.adapters.rows import Row, RowFile, read_rows
from taskbay.model import InputError
from tests.qa.support import write_rows
from tests.support import machine, runs

TABLE = [["Task ID", "Question", "ANSWER"], ["1", 'Say "é; a, b"\nnow', "007"], ["2", "Why?", ""]]
ROWS = [
    {"task_id": "1", "question": 'Say "é; a, b"\nnow', "answer": "007"},
    {"task_id": "2", "question": "Why?", "answer": ""},
]


def as_csv(table, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(table)
    return text.getvalue()


def fields_of(path):
    return [row.fields if isinstance(row, Row) else row.cause for row in read_rows(path)]


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "above", ["", "sep={0}\r\n", "Quiz, 2024{0}{0}\r\n{0}{0}\r\n", "# From: me, today\r\n"]
)
def test_a_table_reads_alike_however_it_was_saved(tmp_path, delimiter, encoding, above):
    text = above.format(delimiter) + as_csv([*TABLE[:2], [], ["", "", ""], TABLE[2]], delimiter)
    (path := tmp_path / "a.CSV").write_bytes(text.encode(encoding))
    assert fields_of(path) == ROWS
    assert RowFile(path)[1] == ROWS[1]


@given(
    st.lists(st.lists(st.text('ab1,;\t|"\n ').filter(str.strip), min_size=2, max_size=2)),
    st.sampled_from(",;\t"),
)
def test_any_cells_come_back(tmp_path, rows, delimiter):
    (path := tmp_path / "a.csv").write_bytes(as_csv([["question", "answer"], *rows], delimiter).encode())
    assert [list(row.values()) for row in fields_of(path)] == rows


def test_a_damaged_row_is_named(tmp_path):
    (path := tmp_path / "a.csv").write_bytes(b'q,a\nOne, two?,3\ncaf\xe9,1\nfine,2\n"open,3\n')
    extra, encoding, fine, unclosed = fields_of(path)
    assert "line 2 has more cells" in extra and "line 3 is not UTF-8" in encoding and "line 5" in unclosed
    assert fine == {"q": "fine", "a": "2"}
    path.write_text("q,a,A\n1,2,3\n")
    with pytest.raises(InputError, match="2 columns named 'a'"):
        fields_of(path)


async def refusal(source, **settings):
    with pytest.raises(InputError) as error:
        async with Bay.open(source, **settings):
            pass
    return str(error.value)


async def test_sql_rows_load_from_other_columns_and_the_gold_stays_secret(tmp_path):
    row = {"base": "ferries", "chat": [{"text": "How many?"}], "evidence": "SELECT 4242"}
    source = write_rows(tmp_path / "a.jsonl", row | {"other": "SELECT 7"})
    fields = {"db_id": "base", "question": "chat.0.text", "SQL": "evidence"}
    options = {"db_root": runs.FERRIES / "dev_databases", "fields": fields}
    async with Bay.open(source, options=options) as bay:
        task = await bay.get_task("0")
        assert "How many?" in task.prompt and "4242" not in task.model_dump_json()
        assert (await bay.grade("0", "SELECT 4242")).reward == 1
    # The index of one mapping must not serve another.
    async with Bay.open(source, options=options | {"fields": fields | {"SQL": "other"}}) as bay:
        assert "4242" in (await bay.get_task("0")).prompt
        assert (await bay.grade("0", "SELECT 7")).reward == 1


async def test_two_task_sets_map_one_file_apart_for_an_outside_adapter(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(machine.ROOT / "examples/adapter")
    (tmp_path / "a.csv").write_text("Clue;In English;In French\nI purr;cat;chat\n")
    tables = [
        f'[tasksets.{name}]\nsource = "a.csv"\nformat = "taskbay_quiz:QuizAdapter"\n'
        f'fields = {{ riddle = "Clue", solution = "In {name}" }}\n'
        for name in ("English", "French")
    ]
    (config := tmp_path / "taskbay.toml").write_text("".join(tables))
    async with Bay.open(config=config) as bay:
        assert [(await bay.grade(ref, "chat")).reward for ref in ("English/0", "French/0")] == [0, 1]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"question": "meta", "answer": "meta.gold"}, "both read from the column 'meta'"),
        ({"question": "ask", "answer": "ASK"}, "both read from"),
        ({"question": "ask", "category": "solution"}, "'solution' has the name of a secret"),
        ({"question": "aks"}, "no column 'aks' for question. It has: ask, meta, answer, solution"),
    ],
)
async def test_a_mapping_that_would_leak_or_miss_is_refused(tmp_path, fields, message):
    row = {"ask": "?", "meta": json.dumps({"gold": "SECRET"}), "answer": "SECRET", "solution": "SECRET"}
    said = await refusal(write_rows(tmp_path / "a.jsonl", row), options={"fields": fields})
    assert message in said and "SECRET" not in said


async def test_an_unknown_file_is_told_the_options_that_load_it(tmp_path):
    source = write_rows(tmp_path / "a.jsonl", {"n": 1, "Input text": "Capital?", "meta": {"gold": "Oslo"}})
    said = await refusal(source)
    assert "n, Input text, meta.gold" in said and "Oslo" not in said
    advice = shlex.split(re.search("`(.*)`", said)[1])
    assert advice == ["--format", "qa", "-o", "question=Input text", "-o", "answer=meta.gold"]
    async with Bay.open(source, format="qa", options=dict(pair.split("=") for pair in advice[3::2])) as bay:
        assert (await bay.grade("0", "Oslo")).reward == 1


async def test_the_nearest_format_may_be_any_that_has_rows(tmp_path):
    source = write_rows(
        tmp_path / "a.jsonl", {"database": "ferries", "question": "?", "gold_query": "SELECT 1"}
    )
    assert "`--format sql -o fields.db_id=database -o fields.SQL=gold_query`" in await refusal(source)
    source = write_rows(tmp_path / "b.jsonl", {"instance_id": "a", "test_patch": "", "patch": "SECRET"})
    assert "name of a secret" in await refusal(source, options={"fields": {"problem_statement": "patch"}})
