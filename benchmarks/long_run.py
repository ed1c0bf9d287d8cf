"""A finished run of SQL tasks, written straight into a store, as playing it would take an hour."""

import json
import random
import sqlite3
from contextlib import closing
from pathlib import Path

from benchmarks import sources
from benchmarks.client import expect
from taskbay.bay import Bay
from taskbay.model import digest
from taskbay.runs.rollouts.run import _GRADED_BY, _digest

NAME = "long"


def command(source: Path, tasks: int, samples: int) -> list[str]:
    """The arguments of `taskbay` that make and resume it. Nothing listens at that port."""
    model = ["--model", "qwen3-32b", "--base-url", "http://127.0.0.1:9/v1", "--temperature", "0.7"]
    return ["run", str(source), *model, "--name", NAME, "--limit", str(tasks), "--samples", str(samples)]


async def fill(home: Path, source: Path, samples: int) -> None:
    """`home` holds one episode of the run, whose settings and opening the others copy."""
    async with Bay.open(source, home=home) as bay:
        tasks = [bay.indexed_task(card.ref) for card in await bay.all_tasks()]
        keys = await bay.key_digests(task.ref for task in tasks)
    chance = random.Random(0)
    with closing(sqlite3.connect(home / "store.sqlite")) as db, db:
        ((notes, opening),) = db.execute("SELECT notes, opening FROM episodes")
        expect("settings" in notes, notes)
        db.executescript("DELETE FROM files; DELETE FROM episodes")
        slots = ((task, sample) for task in tasks for sample in range(samples))
        for number, (task, sample) in enumerate(slots):
            row = {
                "episode": f"ep-{1_790_000_000 + number:x}{chance.getrandbits(40):010x}",
                "task": task.ref,
                "digest": digest(task.id, task.brief),
                "source": str(source),
                "server": "0123456789ab",
                "run": NAME,
                "sample": sample,
                "reference": 0,
                "started": 1_790_000_000.5 + number,
                "ended": 1_790_000_030.5 + number,
                "facets": json.dumps(task.facets),
                "notes": json.dumps({**json.loads(notes), "wording": _digest(task.brief), **_usage(chance)}),
                "opening": opening,
                **_outcome(chance),
            }
            db.execute(f"INSERT INTO episodes ({', '.join(row)}) VALUES (:{', :'.join(row)})", row)
            graded_by = json.dumps({"key": keys.get(task.ref), "image": None}).encode()
            db.execute(
                "INSERT INTO files VALUES (?, 'harness', ?, ?)", (row["episode"], _GRADED_BY, graded_by)
            )


def _usage(chance: random.Random) -> dict[str, float]:
    prompt, completion = chance.randrange(2000, 60_000), chance.randrange(100, 4000)
    tokens = {"prompt_tokens": prompt, "completion_tokens": completion, "cached_tokens": prompt // 2}
    return {**tokens, "turns": chance.randrange(1, 30), "cost": (prompt + 4 * completion) / 10**7}


def _outcome(chance: random.Random) -> dict[str, object]:
    reward, rows = float(chance.random() < 0.6), chance.randrange(500)
    return {
        "status": "scored",
        "reward": reward,
        "reason": None if reward else f"the query gave {rows} rows, which are not those of the reference",
        "info": json.dumps({"match": "bird", "rows": rows, "seconds": chance.random()}),
        "step_count": chance.randrange(30),
        "answer": f"SELECT {sources.words(chance, 12)}",
    }
