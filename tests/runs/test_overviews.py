"""The store's own sums of a run are those of the report."""

import json
import random
import sqlite3
from contextlib import closing

import pytest

from taskbay.bay import Bay
from taskbay.episodes import database
from taskbay.episodes.views import LOST, OUT_OF_MONEY
from taskbay.runs.reports.summary import Outcomes, compared, gains, summary_of
from taskbay.surfaces.explorer.figures import Facets
from tests.support.toy import write_toy

ENDINGS = [
    *[("scored", reward, None) for reward in (0, 0, 1, 1, 1, 0.3)],
    ("scored", 0, "wrong"),
    *[("unscored", None, reason) for reason in ("down", None, LOST, OUT_OF_MONEY)],
    ("abandoned", None, None),
    ("running", None, None),
    ("grading", None, None),
]


def attempt(chance, number):
    task, (status, reward, reason) = chance.randrange(40), chance.choice(ENDINGS)
    usage = {"prompt_tokens": chance.randrange(3), "cost": chance.choice([None, 0, 0.1, 0.0007])}
    return {
        "episode": f"ep-{number}",
        "task": f"toy/t{task}",
        "run": chance.choice("ab"),
        "sample": chance.choice([0, 1, 2, None]),
        "status": status,
        "reward": reward,
        "reason": reason,
        "started": chance.randrange(100),
        "ended": None if status in ("running", "grading") else 100 + chance.random(),
        "facets": json.dumps({"tag": [["x"], ["x", "y"], ["z", "z"], []][task % 4]} if task % 5 else {}),
        "notes": json.dumps({**usage, "exposed": chance.random() < 0.2, "audit": [1] * chance.randrange(2)}),
        "info": json.dumps({"judge_usage": usage} if chance.random() < 0.5 else {}),
        "digest": "",
        "server": "",
        "reference": 0,
        "opening": "{}",
    }


def write_store(home, rows):
    with closing(sqlite3.connect(home / "store.sqlite")) as store, store:
        store.executescript(f"{';'.join(database.MIGRATIONS[:3])}; PRAGMA user_version = 3")
        store.executemany(
            f"INSERT INTO episodes ({', '.join(rows[0])}) VALUES (:{', :'.join(rows[0])})", rows
        )


@pytest.mark.parametrize("seed", range(3))
async def test_of_a_store_that_is_migrated_with_attempts_of_every_kind(tmp_path, seed):
    chance = random.Random(seed)
    write_store(tmp_path, [attempt(chance, number) for number in range(400)])
    async with Bay.open(write_toy(tmp_path), home=tmp_path, recover=False) as bay:
        first, second = [Outcomes(await bay.run_results(run)) for run in "ab"]
        overview, facets = await bay.run_overview("a"), Facets(await bay.run_facets("a"))
        comparison = compared(gains(await bay.run_rewards("a"), await bay.run_rewards("b")))
    assert len(first.attempts) > len(first.standing) > len(first.counted) > 50
    assert summary_of(overview.totals, every_k=True) == first.summary(every_k=True)
    assert set(overview.standing.episode) == {result.episode for result in first.standing}
    assert sum(dict(overview.zero_reasons).values()) == sum(result.reward == 0 for result in first.counted)
    assert comparison == second.against(first)
    shown = {"tasks", "mean", "interval", "scored", "passed", "unscored"}
    assert {value: summary.model_dump(include=shown) for value, summary in facets.split("tag")} == {
        value: summary.model_dump(include=shown) for value, summary in first.by_facet("tag").items()
    }


async def test_replaced_attempts_are_found_without_a_scan_of_the_run_for_each(tmp_path):
    chance, thousands_of_instructions = random.Random(0), []
    slots = [{"run": "a", "task": f"toy/t{number // 2}", "sample": 0} for number in range(1000)]
    write_store(tmp_path, [attempt(chance, number) | slot for number, slot in enumerate(slots)])
    async with Bay.open(write_toy(tmp_path), home=tmp_path, recover=False) as bay:
        reader = bay.episodes.store.database._reader
        await reader.set_progress_handler(lambda: thousands_of_instructions.append(1), 1000)
        assert len((await bay.run_overview("a")).standing.episode) == 500
    assert len(thousands_of_instructions) < 500
