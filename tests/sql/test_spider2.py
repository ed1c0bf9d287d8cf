import pytest

from taskbay.adapters import registry
from taskbay.adapters.base import NoSolutionError
from taskbay.adapters.sql import ADAPTER
from taskbay.model import InputError
from tests.sql.support import adapter_for, bulk, first_task, grade, make_source, make_spider2, serving

PEOPLE = "id,name,note\n3,ann,marker\n1,ann,\n2,bob,\n"


async def rewards(source, answers, **options):
    """Alone and in bulk, which must agree."""
    async with serving(source, **options) as adapter:
        alone = [(await grade(adapter, answer)).reward for answer in answers]
        assert [outcome.reward for outcome in await bulk(adapter, [(0, sql) for sql in answers])] == alone
        return alone


async def test_sqlite_tasks_are_served_and_the_others_say_why_not(tmp_path):
    assert registry.detect(make_spider2(tmp_path, {"": PEOPLE})) is ADAPTER
    async with serving(tmp_path) as adapter:
        local, bigquery, snowflake = map(adapter.complete, adapter.scan())
        (outcome,) = await bulk(adapter, [(1, "SELECT 1")])
    assert (local.id, local.unrunnable) == ("local001", None) and local.prompt.endswith("Who means name.")
    assert "marker" not in local.model_dump_json() + adapter.grading(local) + repr(adapter.key(local))
    assert "on BigQuery" in bigquery.unrunnable and "on Snowflake" in snowflake.unrunnable
    assert outcome.reward is None and "on BigQuery" in outcome.reason
    with pytest.raises(InputError, match="on BigQuery"):
        adapter.export(bigquery, adapter.key(local), tmp_path / "task")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_only_the_listed_columns_count(tmp_path, encoding):
    gold = PEOPLE.replace("\n", "\r\n").encode(encoding)
    make_spider2(tmp_path, {"": gold}, condition_cols=[0, 1], ignore_order=True)
    answers = [
        "SELECT 0, name, id FROM t",
        "```sql\nSELECT * FROM t\n```",
        "SELECT id FROM t",
        "",
        "DELETE FROM t",
    ]
    assert await rewards(tmp_path, answers) == [1, 1, 0, 0, 0]


async def test_any_one_result_will_do_each_with_its_own_columns(tmp_path):
    make_spider2(tmp_path, {"_a": "n,x\n1,a\n2,b\n", "_b": "n,n\n0,7\n"}, condition_cols=[[0], [1]])
    answers = ["VALUES (1), (2)", "VALUES (2), (1)", "SELECT 7", "SELECT 0"]
    assert await rewards(tmp_path, answers) == [1, 0, 1, 0]


@pytest.mark.parametrize(
    ("columns", "ours", "official"), [([0, 1], [1, 0], [0, 0]), ([1, 2], [0, 0], [1, 1])]
)
async def test_parity_misreads_the_columns_of_a_lone_lettered_result(tmp_path, columns, ours, official):
    make_spider2(tmp_path, {"_a": "a,b,c\n1,2,3\n"}, condition_cols=columns)
    assert await rewards(tmp_path, ["SELECT 1, 2", "SELECT 2"]) == ours
    assert await rewards(tmp_path, ["SELECT 1, 2", "SELECT 2"], parity=True) == official


async def test_the_reference_is_the_published_query_if_there_is_one(tmp_path):
    adapter = adapter_for(make_spider2(tmp_path, {"": PEOPLE}))
    task, watched = first_task(adapter), set(adapter.watched())
    with pytest.raises(NoSolutionError):
        await adapter.solve(task, adapter.key(task), None)
    query = tmp_path / "evaluation_suite/gold/sql/local001.sql"
    query.parent.mkdir()
    query.write_text("SELECT * FROM t\n")
    adapter = adapter_for(tmp_path)
    assert await adapter.solve(task, adapter.key(task), None) == "SELECT * FROM t"
    assert tmp_path / "evaluation_suite/gold/exec_result/local001.csv" in watched


@pytest.mark.parametrize(
    ("results", "standard", "missing", "reason"),
    [
        ({"0": PEOPLE}, {}, None, "has no local001.csv or local001_a.csv"),
        ({"": ""}, {}, None, "local001.csv is empty"),
        ({"": "a;b\nmarker;2\n"}, {}, None, "separated by commas"),
        ({"": "a\nmarker,2\n"}, {}, None, "more cells than its header"),
        ({"": PEOPLE}, {"condition_cols": [3]}, None, "local001: condition_cols: lists a column"),
        ({"": PEOPLE}, {"ignore_order": "perhaps"}, None, "local001: ignore_order: "),
        ({"": PEOPLE}, {"instance_id": "local002"}, None, "no readable row for local001"),
        ({"": PEOPLE}, {}, "resource/documents/rule.md", "rule.md: No such file"),
        ({"": PEOPLE}, {}, "resource/databases/spider2-localdb/shop.sqlite", "download the local databases"),
    ],
)
def test_a_task_that_lacks_a_part_is_listed_with_the_reason(tmp_path, results, standard, missing, reason):
    make_spider2(tmp_path, results, **standard)
    if missing:
        (tmp_path / missing).unlink()
    task = first_task(adapter_for(tmp_path))
    assert reason in task.unrunnable and "marker" not in task.model_dump_json()


def test_a_document_cannot_be_the_gold(tmp_path):
    questions = make_spider2(tmp_path, {"": PEOPLE}) / "spider2-lite.jsonl"
    path = "../../evaluation_suite/gold/exec_result/local001.csv"
    questions.write_text(questions.read_text().replace("rule.md", path))
    assert next(adapter_for(tmp_path).scan()).cause.startswith("external_knowledge: ")


@pytest.mark.parametrize("gold", [{"gold_sql": "SELECT 'x', 1.5"}, {"gold_result": [[["x", 1.5]]]}])
async def test_rows_that_carry_their_own_gold_keep_spider_2s_rule(tmp_path, gold):
    fields = {"db_id": "shop", "question": "Who?", "ignore_order": True, "condition_cols": [1], **gold}
    assert await rewards(make_source(tmp_path, [fields]), ["SELECT 1.505", "SELECT 'x'"]) == [1, 0]


def test_predictions_are_a_folder_of_queries(tmp_path):
    adapter = adapter_for(make_spider2(tmp_path / "set", {"": PEOPLE}))
    (tmp_path / "local001.csv").write_text("n\n1\n")
    with pytest.raises(InputError, match="not their saved results"):
        adapter.predictions(tmp_path)
    (tmp_path / "local001.sql").write_text("SELECT 1")
    assert [(found.task, found.answer) for found in adapter.predictions(tmp_path)] == [
        ("local001", "SELECT 1")
    ]
