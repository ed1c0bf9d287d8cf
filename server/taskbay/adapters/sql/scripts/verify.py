"""Usage: verify.py ANSWER_FILE LOG_FOLDER    Writes reward.txt, unless the task itself is broken."""

import asyncio
import json
import sys
from pathlib import Path

from taskbay.adapters.sql.faults import run_of_verdict
from taskbay.adapters.sql.pool import Pool
from taskbay.grading.faults import Run
from taskbay.grading.procedure import run_with_retries, why_unscored
from taskbay_tools.sql import MAX_SQL_BYTES
from taskbay_tools.sql_grade import GoldTables, Rule, grade
from taskbay_tools.sql_worker import BROKEN, EXHAUSTED, KILLED, Reply

HERE = Path(__file__).resolve().parent


def read_answer(path: Path) -> str | None:
    try:
        if path.is_symlink() or not path.is_file():  # A link could point at the key.
            return None
        with path.open("rb") as file:
            return file.read(5 * MAX_SQL_BYTES).decode("utf-8-sig", "surrogateescape")
    except OSError:
        return None


async def main(answer_file: Path, logs: Path) -> None:
    key = json.loads((HERE / "key.json").read_text())
    pool = Pool(key["memory_mb"])

    async def ask(verb: str, database: str, *arguments: object) -> Reply:
        status, value = await pool.run((verb, str(HERE / database), None, key["seconds"], *arguments))
        await pool.trim()
        if status == BROKEN:
            sys.exit(f"No reward: {value}")
        if status == KILLED:  # Alone in its container, a worker is killed only for its memory.
            return EXHAUSTED, "out of memory"
        return status, value

    async def run_once() -> Run:
        rule, tables = Rule(**key["rule"]), key["tables"] and GoldTables(**key["tables"])
        verdict = await grade(ask, key["databases"], rule, key["gold"], read_answer(answer_file), tables)
        return run_of_verdict(verdict, {})

    run = await run_with_retries(run_once)
    if reason := await why_unscored(run, controls=None):
        sys.exit(f"No reward: {reason}")
    logs.mkdir(parents=True, exist_ok=True)
    (logs / "reward.txt").write_text(f"{run.reward:g}\n")
    print(ascii(run.reason or "correct"))


if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036 (this runs on the image's Python)
        sys.exit("No reward: the verifier needs Python 3.11 or later")
    asyncio.run(main(Path(sys.argv[1]), Path(sys.argv[2])))
