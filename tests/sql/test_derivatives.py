"""Sets that build on Spider and BIRD: other names for the fields, and dialogues."""

import csv
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from taskbay.adapters import registry
from taskbay.adapters.fields import FieldMap
from taskbay.adapters.sql import ADAPTER
from taskbay.adapters.sql.questions import GOLD_FIELDS
from taskbay.model import BadRow, InputError, Task
from tests.sql.support import adapter_for, bulk, dialogue, first_task, make_source, row, serving

BARE = {"db_id": "shop", "question": "Who?"}
TALK = dialogue(("All names?", "SELECT name FROM t"), ("How many is that?", "SELECT count(name) FROM t"))


def gold_and_rule(adapter):
    task = first_task(adapter)
    return adapter.key(task).gold, task.setup["comparator"]


def test_a_dated_release_is_the_split_that_it_revises(tmp_path):
    shard = "data/dev_20251106-00000-of-00001.json"
    make_source(tmp_path, [row(question="Revised?")], shard)
    assert registry.detect(tmp_path) is ADAPTER and ADAPTER.hub_files(["README.md", shard], {}) == [shard]
    for split in (None, "dev", "dev_20251106"):
        assert first_task(adapter_for(tmp_path, split=split)).title == "Revised?"
    (tmp_path / "data/dev_20240627.json").write_text(json.dumps([row(question="Old?")]))
    with pytest.raises(InputError, match=r"split=dev_20240627\|dev_20251106"):
        first_task(adapter_for(tmp_path))
    assert first_task(adapter_for(tmp_path, split="dev_20240627")).title == "Old?"


def test_synsqls_hint_is_shown_and_its_worked_answer_is_not(tmp_path):
    fields = {"external_knowledge": "who means name", "cot": "marker", "sql_complexity": "Highly Complex"}
    make_source(tmp_path, [{**BARE, "sql": "SELECT 'marker'", "evidence": "", **fields}], "data.json")
    task = first_task(adapter_for(tmp_path))
    assert task.prompt.endswith("Who?\n\nExternal knowledge: who means name")
    assert task.facets["difficulty"] == ("highly complex",) and "marker" not in task.model_dump_json()


def test_spider_syn_is_asked_in_its_new_words(tmp_path):
    fields = {"db_id": "shop", "SpiderQuestion": "Names?", "SpiderSynQuestion": "Who?", "query": "SELECT 1"}
    assert registry.detect(make_source(tmp_path, [fields])) is ADAPTER
    task = first_task(adapter_for(tmp_path))
    assert task.brief == "Who?" and "Names?" not in task.model_dump_json()
    assert task.setup["comparator"] == "spider"


@pytest.mark.parametrize("name", GOLD_FIELDS)
def test_the_gold_may_have_any_of_its_usual_names(tmp_path, name):
    adapter = adapter_for(make_source(tmp_path, [{**BARE, name: "SELECT 1"}]))
    assert gold_and_rule(adapter) == ("SELECT 1", "spider" if name == "query" else "bird")


def test_two_golds_that_disagree_are_ambiguous_until_one_is_named(tmp_path):
    rows = [
        {**BARE, "SQL": "SELECT 'marker'", "gt_sql": "SELECT 2"},
        {**BARE, "SQL": "SELECT 1", "gt_sql": "SELECT  1;", "query": ""},
    ]
    bad, good = adapter_for(make_source(tmp_path, rows)).scan()
    assert bad.cause.startswith("SQL and gt_sql hold different queries") and "marker" not in bad.cause
    assert good.id == "1"
    with FieldMap({"query": "gt_sql"}, tmp_path).in_force():
        assert gold_and_rule(adapter_for(tmp_path)) == ("SELECT 2", "spider")


@pytest.mark.parametrize(
    "fields",
    [
        row(evidence="a, b", question_id=7, rollout_args={"temperature": 0}),
        row(benchmark="spider", sql={"from": {}}, rollout_args=None),
        {"db_id": "shop", "SpiderSynQuestion": "Who?", "query": "SELECT 1"},
        TALK,
    ],
)
def test_a_table_gives_the_same_tasks_as_json(tmp_path, fields):
    source = make_source(tmp_path, [fields])
    expected = list(adapter_for(source).scan())
    (source / "dev.json").unlink()
    cells = [json.dumps(value) if isinstance(value, dict | list) else value for value in fields.values()]
    with (source / "dev.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows([list(fields), cells])
    assert registry.detect(source) is ADAPTER
    assert list(adapter_for(source).scan()) == expected and isinstance(expected[0], Task)


def test_a_table_of_results_does_not_displace_the_questions(tmp_path):
    make_source(tmp_path, [row()], "mine.json")
    (tmp_path / "dev.csv").write_text("db_id,question,sql\nshop,Other?,SELECT 1\n")
    assert first_task(adapter_for(tmp_path)).title == "Who?"


async def test_each_turn_is_a_task_that_shows_earlier_words_and_no_query(tmp_path):
    async with serving(make_source(tmp_path, [TALK, TALK])) as adapter:
        tasks = [adapter.complete(task) for task in adapter.scan()]
        answers = [(0, "SELECT DISTINCT name FROM t"), (1, "SELECT 3"), (1, "SELECT name FROM t")]
        assert [outcome.reward for outcome in await bulk(adapter, answers)] == [1, 1, 0]
    assert [task.id for task in tasks] == ["d0t0", "d0t1", "d1t0", "d1t1"]
    assert tasks[0].brief == "All names?"
    assert tasks[1].prompt.endswith("1. All names?\n\nAnswer only the next turn: How many is that?")
    assert not any(secret in task.model_dump_json() for task in tasks for secret in ("SELECT", "whole goal"))


def test_a_bad_turn_is_counted_and_so_are_those_that_need_its_words(tmp_path):
    rows = [dialogue(), dialogue(("A?", None), ("B?", "SELECT 1"), (" ", "SELECT 1"), ("D?", "SELECT 1"))]
    empty, no_gold, good, silent, after = adapter_for(make_source(tmp_path, rows)).scan()
    assert (empty.position, empty.cause) == (0, "interaction: the dialogue has no turns")
    assert no_gold.cause.startswith("interaction.0: SQL") and silent.cause.startswith(
        "interaction.2: utterance"
    )
    assert after.cause == "interaction.3: it follows turn 2, which has no utterance"
    assert good.id == "d1t1" and "1. A?" in good.brief


VALUES = st.none() | st.integers() | st.text(max_size=3) | st.lists(st.booleans(), max_size=1)


@given(
    turns=st.lists(
        VALUES | st.dictionaries(st.sampled_from(["utterance", "query", "sql"]), VALUES), max_size=3
    )
)
def test_every_turn_is_a_task_or_a_bad_row(tmp_path, turns):
    (tmp_path / "dev.json").write_text(json.dumps([{"database_id": "shop", "interaction": turns}]))
    entries = list(adapter_for(tmp_path / "dev.json").scan())
    assert len(entries) == max(1, len(turns)) and all(isinstance(entry, Task | BadRow) for entry in entries)


def test_cosqls_folder_serves_its_sql_task(tmp_path):
    make_source(tmp_path, [TALK], "sql_state_tracking/cosql_dev.json", "database")
    (tmp_path / "sql_state_tracking/cosql_train.json").write_text(
        json.dumps([dialogue(("Train?", "SELECT 1"))])
    )
    (tmp_path / "user_intent_prediction").mkdir()
    (tmp_path / "user_intent_prediction/cosql_dev.json").write_text(
        '[{"utterance": "Hi", "intent": ["GREETING"]}]'
    )
    assert registry.detect(tmp_path) is ADAPTER
    task = first_task(adapter_for(tmp_path))
    assert (task.title, task.unrunnable) == ("All names?", None)
    assert first_task(adapter_for(tmp_path, split="train")).title == "Train?"
