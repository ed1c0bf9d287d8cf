"""Runs one task set's queries in the shared workers: the agent's in its episode, and those of grading."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from weakref import WeakValueDictionary

from cachetools import LRUCache

from taskbay.adapters.base import Session
from taskbay.adapters.sql.options import LEAST_MEMORY_MB, SqlOptions
from taskbay.adapters.sql.pool import Batches, Pool, job_bytes, shared_pool
from taskbay.model import MAX_RESULT_BYTES, InfraError, JsonObject, Submission, ToolError
from taskbay_tools.sql import version
from taskbay_tools.sql_grade import Ask, is_volatile
from taskbay_tools.sql_worker import BROKEN, EXHAUSTED, KILLED, MAX_GOLD_BYTES, OK, TIMEOUT, Job, Reply

_CACHE_BYTES = MAX_GOLD_BYTES + 2**23  # The largest result fits, with its query.
_ENTRY_OVERHEAD_BYTES = 4000
_MAX_QUEUE_SECONDS = 14  # With the default 30 s for the query, a call stays under 45 s.


class Runner:
    def __init__(self, options: SqlOptions) -> None:
        self._options = options
        self._known: LRUCache[Job, tuple[Reply, int]] = LRUCache(_CACHE_BYTES, lambda sized: sized[1])
        self._running: WeakValueDictionary[Job, asyncio.Lock] = WeakValueDictionary()

    async def ask(
        self, verb: str, database: str, sql: str, *arguments: object, via: Batches | None = None
    ) -> Reply:
        """A worker's reply. Raises `InfraError` if the database cannot be read or no worker works.

        Each gold runs once, and so does an answer that several samples of a task have in common.
        """
        job = (verb, database, _version(database), self._options.query_timeout_seconds, sql, *arguments)
        if verb not in ("gold", "check"):
            return await self._run(job, via)
        if job not in self._known:
            if is_volatile(sql):
                return await self._run(job, via)
            async with self._running.setdefault(job, asyncio.Lock()):
                if job not in self._known:
                    return self._remember(job, await self._run(job, via))
        return self._known[job][0]

    @contextmanager
    def batched(self) -> Iterator[Ask]:
        """An `ask` for many callers at once, who care for the total cost and not for their own wait."""
        batches = Batches(self._pool)
        try:
            yield partial(self.ask, via=batches)
        finally:
            batches.cancel()

    async def close(self) -> None:
        self._known.clear()
        await self._pool.trim()

    @property
    def _pool(self) -> Pool:
        return shared_pool(self._options.query_memory_mb)

    async def _run(self, job: Job, via: Batches | None) -> Reply:
        status, value = await (via or self._pool).run(job)
        if status == KILLED and job[0] in ("check", "repeat"):
            # The kernel kills a greedy query's worker too. With little memory, such a query fails by itself.
            small = Pool(LEAST_MEMORY_MB)
            try:
                status, value = await small.run(job)
            finally:
                await small.trim()
        if status == BROKEN:
            raise InfraError(value)
        return status, value

    def _remember(self, job: Job, reply: Reply) -> Reply:
        status, value = reply
        if _version(job[1]) != job[2]:
            raise InfraError(f"the database {job[1]} changed while it was read")
        rows = value[0] if isinstance(value, tuple) else b""
        size = _ENTRY_OVERHEAD_BYTES + job_bytes(job) + len(rows)
        if status not in (EXHAUSTED, KILLED) and size <= _CACHE_BYTES:  # Those two may not happen again.
            self._known[job] = reply, size
        return reply


def _version(database: str) -> tuple[int, ...]:
    try:
        return version(database)
    except OSError as error:
        raise InfraError(f"cannot read the database {database}: {error.strerror}") from error


def counts(*, submitted: bool, queries: int = 0, errors: int = 0) -> JsonObject:
    return {
        "env_rounds": queries + submitted,
        "submitted": int(submitted),
        "num_queries": queries,
        "num_query_errors": errors,
    }


class SqlSession(Session):
    can_fork = True

    def __init__(self, runner: Runner, database: str, options: SqlOptions) -> None:
        self._runner = runner
        self._database = database
        self._options = options
        self._queries = self._errors = 0
        self._last_working: str | None = None
        self._interrupted: str | None = None
        self._limits = options.max_obs_rows, options.max_result_rows, MAX_RESULT_BYTES

    async def run_sql(self, sql: str) -> str:
        self._queries += 1
        seconds = self._options.query_timeout_seconds
        try:
            async with asyncio.timeout(seconds + _MAX_QUEUE_SECONDS):
                status, text = await self._runner.ask("preview", self._database, sql, *self._limits)
        except TimeoutError:
            status, text = TIMEOUT, "timeout"
        if status in (TIMEOUT, KILLED):
            self._interrupted = sql
        if status != OK:
            self._errors += 1
            raise ToolError(f"Error: {text}")
        self._last_working, self._interrupted = sql, None
        return str(text)

    async def collect(self, answer: str | None) -> Submission:
        return self._submission(answer, submitted=True)

    async def collect_unfinished(self) -> Submission:
        if self._interrupted:  # Perhaps by a busy machine, so it gets its processor time now.
            status, _ = await self._runner.ask("repeat", self._database, self._interrupted, *self._limits)
            if status in (OK, KILLED):  # One that is still killed from outside is Unscored, not a 0.
                self._last_working = self._interrupted
        return self._submission(self._last_working, submitted=False)

    async def forfeit(self) -> Submission:
        return self._submission(None, submitted=False)

    def _submission(self, answer: str | None, *, submitted: bool) -> Submission:
        state = counts(submitted=submitted, queries=self._queries, errors=self._errors)
        return Submission(answer, state=state)
