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
