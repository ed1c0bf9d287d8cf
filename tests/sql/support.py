"""Small SQL task sets, and their adapter driven directly."""

import json
import os
import sqlite3
from contextlib import asynccontextmanager, closing
from pathlib import Path

from taskbay.adapters.base import Source
from taskbay.adapters.sql import ADAPTER
from taskbay.adapters.sql.options import SqlOptions
from taskbay.grading.outcomes import final_outcome, run_of_outcome
from taskbay.grading.procedure import run_with_retries, why_unscored
from taskbay.model import Submission

SHOP = """
CREATE TABLE t (id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT, attribute_value REAL);
INSERT INTO t VALUES (1, 'ann', 2.0), (2, 'bob', 2.0), (3, 'ann', NULL);
"""
NUMBERS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n)"
ENDLESS = f"{NUMBERS} SELECT count(*) FROM n"


def make_database(path, script=SHOP):
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(path)) as db:
        db.executescript(script)
    return path


def row(gold="SELECT name FROM t", benchmark="bird", **fields):
    return {"db_id": "shop", "question": "Who?", "SQL" if benchmark == "bird" else "query": gold, **fields}


def make_source(folder, rows, name="dev.json", root="dev_databases"):
    make_database(folder / root / "shop" / "shop.sqlite")
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(json.dumps(rows))
    return folder


def adapter_for(path, hub=None, **options):
    return ADAPTER(
        Source("set", path, Path(os.environ["TASKBAY_HOME"]) / "cache", hub), SqlOptions(**options)
    )


def first_task(adapter):
    return adapter.complete(next(adapter.scan()))


@asynccontextmanager
async def serving(path, **options):
    adapter = adapter_for(path, **options)
    try:
        yield adapter
    finally:
        await adapter.close()


async def start(adapter):
    task = first_task(adapter)
    return await adapter.prepare(task, adapter.key(task), None)


async def bulk(adapter, answers):
    tasks = list(adapter.scan())
    return [outcome async for outcome in adapter.grade_all([(tasks[index], sql) for index, sql in answers])]


async def grade(adapter, answer, position=0):
    task = list(adapter.scan())[position]
    submission = answer if isinstance(answer, Submission) else Submission(answer)

    async def run_once():
        return run_of_outcome(await adapter.grade(task, adapter.key(task), submission, None))

    run = await run_with_retries(run_once)
    return final_outcome(run, await why_unscored(run, None))


def make_spider2(folder, results, **standard):
    """A release with one SQLite task, `local001`, and two on clouds. `results` is by suffix, such as `_a`."""
    gold = folder / "evaluation_suite/gold"
    tasks = [("local001", "rule.md"), ("bq001", None), ("sf_bq001", None)]
    rows = [
        {"instance_id": id, "db": "shop", "question": "Who?", "external_knowledge": doc} for id, doc in tasks
    ]
    files = {
        folder / "spider2-lite.jsonl": "\n".join(map(json.dumps, rows)),
        folder / "resource/documents/rule.md": "Who means name.",
        gold / "spider2lite_eval.jsonl": json.dumps({"instance_id": "local001", **standard}),
        **{gold / f"exec_result/local001{suffix}.csv": text for suffix, text in results.items()},
    }
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
    make_database(folder / "resource/databases/spider2-localdb/shop.sqlite")
    return folder


def dialogue(*turns):
    interaction = [{"utterance": said, "query": gold, "sql": {"from": {}}} for said, gold in turns]
    return {"database_id": "shop", "interaction": interaction, "final": {"utterance": "The whole goal"}}
