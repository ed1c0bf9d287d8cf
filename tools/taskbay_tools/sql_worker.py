"""The child process that runs untrusted SQL.

A request is a list of jobs. It gets the replies to as many of the first as are done in one turn.
A job is `(verb, path, version, seconds, *arguments)`, where `version` changes when the database does.
A reply is `(status, value)`. Ahead of the replies of a turn that takes long, it sends `SLOW`.
"""

import marshal
import os
import sqlite3
import sys
import time
from collections.abc import Callable
from typing import Any

from taskbay_tools import child, sql_compare
from taskbay_tools.sql import QueryError, connect, preview, query, restrict

Job = tuple[Any, ...]
Reply = tuple[str, Any]

OK, FAILED, TIMEOUT, EXHAUSTED = "ok", "failed", "timeout", "exhausted"
"""FAILED and TIMEOUT are the query's doing. EXHAUSTED, no memory left or a crash, may be."""
BROKEN, KILLED = "broken", "killed"
"""The database cannot be read, or no worker works; the worker was ended from outside."""
LAST_WORDS = (TIMEOUT, EXHAUSTED)
"""After these a worker takes no more jobs: it has exited, or what is left of its heap may fail them."""
SLOW = "slow"
MAX_GOLD_BYTES = 64 * 2**20

_OPEN_DATABASES = 32
_MAPPED_BYTES = 2**30
_TURN_SECONDS = 0.05
# On a busy machine a quick query may wait long for the processor, so the clock only tells of a slow disk.
_QUICK_PROCESSOR_SECONDS = 0.1
_QUICK_CLOCK_SECONDS = 5


def command(memory_mb: int) -> list[str]:
    return child.command(__file__, str(memory_mb), isolated=True)


def _run_gold(db: sqlite3.Connection, sql: str, comparator: str) -> tuple[bytes, int]:
    """The rows, packed for `_check`, and their count."""
    with query(db, sql, sql_compare.BAD_TEXT[comparator]) as cursor:
        if cursor.description is None:
            raise QueryError("empty query")
        rows = list(set(cursor) if comparator == "bird" else cursor)
    packed = marshal.dumps(rows)
    if len(packed) > MAX_GOLD_BYTES:
        raise QueryError("result too large")
    return packed, len(rows)


def _check(
    db: sqlite3.Connection, sql: str, gold: bytes, comparator: str, ordered: bool, blank: bool
) -> bool:
    """Whether `sql` gives the rows in `gold`. With `blank`, no statement at all counts as giving no rows."""
    with query(db, sql, sql_compare.BAD_TEXT[comparator]) as cursor:
        if cursor.description is None and not blank:
            raise QueryError("empty query")
        if comparator == "bird":
            return sql_compare.bird_match(marshal.loads(gold), cursor)
        if comparator == "spider2":
            return sql_compare.spider2_match(marshal.loads(gold), cursor, ordered=ordered)
        return sql_compare.spider_match(marshal.loads(gold), cursor, ordered=ordered)


# Grading counts processor time, so that a reward does not depend on what else the machine is doing.
_VERBS: dict[str, tuple[Callable[..., object], Callable[[], float]]] = {
    "preview": (preview, time.monotonic),
    "repeat": (preview, time.process_time),
    "gold": (_run_gold, time.process_time),
    "check": (_check, time.process_time),
    "control": (_check, time.process_time),
}


class _Worker:
    def __init__(self, memory_mb: int) -> None:
        self._memory_mb = memory_mb
        self._open: dict[tuple[str, object], sqlite3.Connection] = {}
        self._replies: list[Reply] = []

    def take_turn(self, jobs: list[Job]) -> list[Reply]:
        self._replies = []
        end = time.monotonic() + _TURN_SECONDS
        with (
            child.Alarm(time.process_time, _QUICK_PROCESSOR_SECONDS, lambda: child.send(SLOW)),
            child.Alarm(time.monotonic, _QUICK_CLOCK_SECONDS, lambda: child.send(SLOW)),
        ):
            for job in jobs:
                reply = self._do(*job)
                self._replies.append(reply)
                if reply[0] == EXHAUSTED or time.monotonic() > end:
                    break
        return self._replies

    def _do(self, verb: str, path: str, version: object, seconds: float, *arguments: object) -> Reply:
        work, clock = _VERBS[verb]
        try:
            db = self._database(path, version)
            with child.Alarm(clock, seconds, self._time_out):
                return OK, work(db, *arguments)
        except QueryError as error:
            return FAILED, str(error)
        except MemoryError:
            return EXHAUSTED, f"out of memory: a query may use {self._memory_mb} MB"
        except sqlite3.Error as error:
            self._open.pop((path, version), None)  # It may have cached a badly read page.
            return BROKEN, f"cannot read the database {path}: {error}"

    def _time_out(self) -> None:
        try:
            child.send([*self._replies, (TIMEOUT, "timeout")])
        finally:
            os._exit(1)

    def _database(self, path: str, version: object) -> sqlite3.Connection:
        """The most recently used stay open. By hand, because a worker sees only the standard library."""
        db = self._open.pop((path, version), None) or self._connect(path)
        self._open[path, version] = db
        if len(self._open) > _OPEN_DATABASES:
            self._open.pop(next(iter(self._open))).close()
        return db

    def _connect(self, path: str) -> sqlite3.Connection:
        db = connect(path)
        db.execute(f"PRAGMA mmap_size = {_MAPPED_BYTES}")  # Workers then share one copy of the pages.
        # For systems that do not enforce a limit on the whole process.
        db.execute(f"PRAGMA hard_heap_limit = {self._memory_mb * 2**20}")
        # A file that is no database must not look like a bad query.
        db.execute("SELECT count(*) FROM sqlite_master").fetchall()
        restrict(db)
        return db


def main() -> None:
    memory_mb = int(sys.argv[-2])
    child.serve(_Worker(memory_mb).take_turn, memory_mb)


if __name__ == "__main__":
    main()
