"""The task sets that the benchmarks serve."""

import json
import random
import sqlite3
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from itertools import accumulate, product
from pathlib import Path

import anyio

from benchmarks.client import TASKBAY, StdioClient, listening, serve
from taskbay.sandboxes.base import Tenant
from taskbay.sandboxes.providers import make_provider
from tests.support import machine

SOLUTION = "#!/bin/bash\necho 42 > /opt/answer\n"
_TEST = "#!/bin/bash\nif grep -qx 42 /opt/answer; then echo 1; else echo 0; fi > /logs/verifier/reward.txt\n"

DATABASES = [f"db{number}" for number in range(200)]
DIFFICULTIES = ["simple", "moderate", "challenging"]
_SYLLABLES = [consonant + vowel for consonant in "bdklmnrst" for vowel in "aeo"]
_WORDS = random.Random(0).sample(["".join(parts) for parts in product(_SYLLABLES, repeat=3)], 10_000)
_ZIPF = list(accumulate(1 / rank for rank in range(1, len(_WORDS) + 1)))


def trivial_task(scratch: Path) -> Path:
    """A Harbor task named `trivial`, on an image that is there already."""
    files = {
        "task.toml": f'[environment]\ndocker_image = "{machine.base_image()}"\nworkdir = "/opt"\n',
        "instruction.md": "Write 42 to /opt/answer.\n",
        "environment/Dockerfile": f"FROM {machine.base_image()}\n",
        "tests/test.sh": _TEST,
        "solution/solve.sh": SOLUTION,
    }
    for name, text in files.items():
        (path := scratch / "trivial" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return scratch / "trivial"


@contextmanager
def docker_server(home: Path, *arguments: str | Path) -> Iterator[StdioClient]:
    """Sandboxes have no network, as the bare containers have none. Snapshots are removed afterwards."""
    try:
        with serve(home, *arguments, "--sandbox=docker", "-o", "network=none") as client:
            yield client
    finally:
        anyio.run(_remove_snapshots, home)


def oci_server(home: Path, *arguments: str | Path) -> StdioClient:
    """It takes its images from the Docker engine, and keeps them in `home`."""
    return serve(home, *arguments, "--sandbox=oci", "-o", "network=none")


def http_server(home: Path, task: Path, sandbox: str) -> AbstractContextManager[dict[str, str]]:
    options = f"--sandbox={sandbox}", "-o", "network=none", "--http=0", "--json"
    return listening(home, TASKBAY, "serve", task, *options)


async def _remove_snapshots(home: Path) -> None:
    provider = make_provider("docker", Tenant(home, "benchmarks"))
    await provider.clean()
    await provider.close()


def words(chance: random.Random, count: int) -> str:
    """Made-up words, as unevenly common as real ones."""
    return " ".join(chance.choices(_WORDS, cum_weights=_ZIPF, k=count))


def questions(folder: Path, count: int) -> Path:
    """`count` tasks in BIRD's layout. Only the first one's database exists, with 10,000 `people`."""
    chance = random.Random(count)
    database = folder / "dev_databases" / DATABASES[0] / f"{DATABASES[0]}.sqlite"
    database.parent.mkdir(parents=True)
    with closing(sqlite3.connect(database)) as db, db:
        db.execute(
            "CREATE TABLE people (id INTEGER PRIMARY KEY, name TEXT, city TEXT, born INT, height REAL)"
        )
        people = [
            (id, words(chance, 2), words(chance, 1), 1940 + id % 70, id % 50 / 4) for id in range(10_000)
        ]
        db.executemany("INSERT INTO people VALUES (?, ?, ?, ?, ?)", people)
    with (folder / "dev.jsonl").open("w") as file:
        for number in range(count):
            row = {
                "question_id": number,
                "db_id": DATABASES[number % len(DATABASES)],
                "question": words(chance, 15),
                "evidence": words(chance, chance.choice([0, 12])),
                "SQL": f"SELECT name FROM people WHERE id = {number}",
                "difficulty": chance.choice(DIFFICULTIES),
            }
            print(json.dumps(row), file=file)
    return folder
