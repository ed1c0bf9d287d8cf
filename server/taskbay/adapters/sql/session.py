"""One episode on a database: the agent's queries, and the counts that go into `info`."""

import asyncio

from taskbay.adapters.base import Session
from taskbay.adapters.sql.options import SqlOptions
from taskbay.adapters.sql.runner import Runner
from taskbay.model import MAX_RESULT_BYTES, JsonObject, Submission, ToolError
from taskbay_tools.sql_worker import KILLED, OK, TIMEOUT

_MAX_QUEUE_SECONDS = 14  # With the default 30 s for the query, a call stays under 45 s.


def counts(*, submitted: bool, queries: int = 0, errors: int = 0) -> JsonObject:
    return {
        "env_rounds": queries + submitted,
        "submitted": int(submitted),
        "num_queries": queries,
        "num_query_errors": errors,
    }


class SqlSession(Session):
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
