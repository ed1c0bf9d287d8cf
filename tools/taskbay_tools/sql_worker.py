"""A process that runs untrusted SQL and may be killed at any moment.

It reads a list of jobs from stdin, and writes the replies to as many of the first as it does in one turn.
A job is `(verb, path, version, seconds, *arguments)`, where `version` changes when the database does.
A reply is `(status, value)`. Ahead of the replies of a turn that takes long, it writes `SLOW`.
"""

import marshal
import math
import os
import signal
import sqlite3
import struct
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import IO, Any

from taskbay_tools import sql_compare
from taskbay_tools.sql import QueryError, connect, preview, query, restrict

Job = tuple[Any, ...]
Reply = tuple[str, Any]

OK, FAILED, TIMEOUT, EXHAUSTED = "ok", "failed", "timeout", "exhausted"
"""FAILED and TIMEOUT are the query's doing. EXHAUSTED, no memory left or a crash, may be."""
UNREADABLE, KILLED = "unreadable", "killed"
"""The database cannot be read; the worker was ended from outside."""
LAST_WORDS = (TIMEOUT, EXHAUSTED)
"""After these a worker takes no more jobs: it has exited, or what is left of its heap may fail them."""
HEADER = struct.Struct("<I")
SLOW = HEADER.pack(0)
MAX_GOLD_BYTES = 64 * 2**20

_OPEN_DATABASES = 32
_MAPPED_BYTES = 2**30
_TURN_SECONDS = 0.05
_WATCH_SECONDS = 0.1
# On a busy machine a quick query may wait long for the processor, so the clock only tells of a slow disk.
_QUICK_PROCESSOR_SECONDS = 0.1
_QUICK_CLOCK_SECONDS = 5
_START = "import sys; sys.path.append(sys.argv[1]); from taskbay_tools.sql_worker import main; main()"


def command(memory_mb: int) -> list[str]:
    """Starts a worker that sees only the standard library and this package, and ends with the caller."""
    packages = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    return [sys.executable, "-I", "-S", "-c", _START, packages, str(memory_mb), str(os.getpid())]


def reply_of_dead(returncode: int) -> Reply:
    """Stands for the reply of a worker that gave none."""
    if returncode < 0 and -returncode not in (signal.SIGSEGV, signal.SIGABRT, signal.SIGILL, signal.SIGFPE):
        return KILLED, "its worker is killed again and again"
    return EXHAUSTED, "out of memory, or a crash: the query's process keeps dying"


def frame(messages: Sequence[Job | Reply]) -> bytes:
    body = marshal.dumps(list(messages))
    return HEADER.pack(len(body)) + body


def read_frame(stream: IO[bytes]) -> Any:
    """The next list of messages, or None if the stream ends first."""
    header = stream.read(HEADER.size)
    if len(header) < HEADER.size:
        return None
    (size,) = HEADER.unpack(header)
    body = stream.read(size)
    return marshal.loads(body) if len(body) == size else None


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
        self._deadline: tuple[Callable[[], float], float] | None = None
        self._deadline_lock = threading.Lock()
        self._slow_after = math.inf, math.inf

    def serve(self) -> None:
        while jobs := read_frame(sys.stdin.buffer):
            now = time.monotonic()
            self._slow_after = time.process_time() + _QUICK_PROCESSOR_SECONDS, now + _QUICK_CLOCK_SECONDS
            for job in jobs:
                self._replies.append(reply := self._do(*job))
                if reply[0] == EXHAUSTED or time.monotonic() > now + _TURN_SECONDS:
                    break
            self._send()

    def watch(self, parent: int) -> None:
        """Ends the process at a deadline or with its parent. SQLite cannot be interrupted in a function."""
        while True:
            try:
                time.sleep(_WATCH_SECONDS)
                if os.getppid() != parent and sys.platform != "win32":
                    os._exit(1)
                self._check_on_job()
            except MemoryError:  # The query has taken it all, and is about to fail.
                continue

    def _check_on_job(self) -> None:
        with self._deadline_lock:
            if not (deadline := self._deadline):
                return
            if deadline[0]() > deadline[1]:
                try:
                    self._replies.append((TIMEOUT, "timeout"))
                    self._send()
                finally:
                    os._exit(1)
            if time.process_time() > self._slow_after[0] or time.monotonic() > self._slow_after[1]:
                self._slow_after = math.inf, math.inf
                os.write(sys.stdout.fileno(), SLOW)

    def _do(self, verb: str, path: str, version: object, seconds: float, *arguments: object) -> Reply:
        work, clock = _VERBS[verb]
        try:
            db = self._database(path, version)
            self._deadline = clock, clock() + seconds
            return OK, work(db, *arguments)
        except QueryError as error:
            return FAILED, str(error)
        except MemoryError:
            return EXHAUSTED, f"out of memory: a query may use {self._memory_mb} MB"
        except sqlite3.Error as error:
            self._open.pop((path, version), None)  # It may have cached a badly read page.
            return UNREADABLE, str(error)
        finally:
            with self._deadline_lock:  # Either the job replies or `watch` does, never both.
                self._deadline = None

    def _send(self) -> None:
        sys.stdout.buffer.write(frame(self._replies))
        sys.stdout.buffer.flush()
        self._replies.clear()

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
        db.execute(f"PRAGMA hard_heap_limit = {self._memory_mb * 2**20}")
        # A file that is no database must not look like a bad query.
        db.execute("SELECT count(*) FROM sqlite_master").fetchall()
        restrict(db)
        return db


def main() -> None:
    memory_mb, parent = map(int, sys.argv[-2:])
    worker = _Worker(memory_mb)
    threading.Thread(target=worker.watch, args=[parent], daemon=True).start()
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(ValueError, OSError):  # Where this is refused, SQLite's own heap limit has to do.
            resource.setrlimit(resource.RLIMIT_DATA, (memory_mb * 2**20,) * 2)
    # If the host runs out of memory first, Linux should kill the largest worker and not the server.
    with suppress(OSError), open("/proc/self/oom_score_adj", "r+b", buffering=0) as score:
        score.write(b"1000")
    worker.serve()
