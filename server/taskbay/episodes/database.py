"""The store's SQLite file: its versions, one writer that commits in groups, and a reader.

It must be on a local disk, as the write-ahead log does not work over a network file system. A killed process
loses nothing that is committed, but a power cut may lose the last moments.
"""

import logging
import sqlite3
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

import aiosqlite
import anyio
from filelock import FileLock

from taskbay.model import InfraError, InputError

log = logging.getLogger(__name__)

Statement = tuple[str, Sequence[Any]]
# The script at index N takes a store from version N to N + 1. A released one is never edited.
MIGRATIONS = [path.read_text() for path in sorted(Path(__file__).with_name("schema").glob("*.sql"))]
_LINGER_SECONDS = 0.05
_RETRY_SECONDS = 0.5
_MOST_PENDING = 10_000
_MOST_PENDING_BYTES = 256 * 2**20
_CLOSING_SECONDS = 10
# Faults of the disk or of another process. Any other lies in the write itself, and no retry would help.
_PASSING_FAULTS = {
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_LOCKED,
    sqlite3.SQLITE_PROTOCOL,
    sqlite3.SQLITE_READONLY,
}


@dataclass
class Write:
    statements: Sequence[Statement]
    size: int = 0
    is_settled: bool = False
    failure: str | None = None


@dataclass
class Database:
    path: Path
    _writer: aiosqlite.Connection
    _reader: aiosqlite.Connection
    write_error: str | None = None
    """Why writes are failing. They are kept, in order, and tried again."""
    pending: list[Write] = field(default_factory=list)
    _pending_bytes: int = 0
    _any_pending: anyio.Event = field(default_factory=anyio.Event)
    _awaited: anyio.Event = field(default_factory=anyio.Event)
    _attempted: anyio.Event = field(default_factory=anyio.Event)

    @property
    def is_behind(self) -> bool:
        return len(self.pending) > _MOST_PENDING or self._pending_bytes > _MOST_PENDING_BYTES

    @property
    def write_error_message(self) -> str:
        return f"cannot write to {self.path}: {self.write_error}"

    def write_soon(self, *statements: Statement, size: int = 0) -> Write:
        """Commits within moments, all or none, and no later than any later write."""
        self.pending.append(write := Write(statements, size))
        self._pending_bytes += size
        self._any_pending.set()
        return write

    async def write(self, *statements: Statement) -> None:
        """Returns once the statements are committed. Cancelling does not take them back."""
        await self.committed(self.write_soon(*statements))

    async def committed(self, write: Write, *, unless_failing: bool = False) -> None:
        """Waits for `write`. Raises an `InfraError` if the store refuses it for good."""
        if not write.is_settled:
            self._awaited.set()
        while not (write.is_settled or (unless_failing and self.write_error)):
            await self._attempted.wait()
        if write.failure:
            raise InfraError(f"cannot write to {self.path}: {write.failure}")

    async def flush(self) -> None:
        """Waits for the writes so far, unless they are failing."""
        if self.pending and not self.write_error:
            await self.committed(self.write_soon(), unless_failing=True)

    async def read(self, sql: str, *values: object) -> list[sqlite3.Row]:
        await self.flush()
        try:
            return list(await self._reader.execute_fetchall(sql, values))
        except sqlite3.Error as error:
            raise InfraError(f"cannot read {self.path}: {error}") from error

    async def _serve(self, scope: anyio.CancelScope) -> None:
        with scope:
            while True:
                await self._any_pending.wait()
                with anyio.move_on_after(_LINGER_SECONDS):
                    await self._awaited.wait()
                self._any_pending, self._awaited = anyio.Event(), anyio.Event()
                await self._settle(self.pending[:])

    async def _settle(self, batch: list[Write]) -> None:
        try:
            await self._commit([statement for write in batch for statement in write.statements])
        except Exception as error:
            if len(batch) > 1:  # One bad write must not take the others with it.
                for write in batch:
                    await self._settle([write])
                return
            log.error("a write to %s was refused: %s", self.path, error)
            batch[0].failure = str(error)
        del self.pending[: len(batch)]
        for write in batch:
            write.is_settled, write.statements = True, ()
            self._pending_bytes -= write.size
        self._report(None)

    async def _commit(self, statements: list[Statement]) -> None:
        while statements:
            try:
                for sql, same in groupby(statements, key=lambda statement: statement[0]):
                    await self._writer.executemany(sql, [values for _, values in same])
                await self._writer.commit()
                return
            except Exception as error:
                with suppress(sqlite3.Error):
                    await self._writer.rollback()
                if getattr(error, "sqlite_errorcode", 0) & 0xFF not in _PASSING_FAULTS:
                    raise
                self._report(str(error))
            await anyio.sleep(_RETRY_SECONDS)

    def _report(self, error: str | None) -> None:
        if error and not self.write_error:
            log.error("cannot write to %s, and will keep trying: %s", self.path, error)
        elif self.write_error and not error:
            log.warning("%s can be written again", self.path)
        self.write_error = error
        self._attempted.set()
        self._attempted = anyio.Event()


@asynccontextmanager
async def open_database(path: Path) -> AsyncIterator[Database]:
    async with AsyncExitStack() as stack:
        try:
            await anyio.to_thread.run_sync(_migrate, path)
            database = Database(path, await _connect(path, stack), await _connect(path, stack))
        except (OSError, sqlite3.Error) as error:
            raise InputError(f"cannot open {path}: {error}. TASKBAY_HOME chooses another folder.") from error
        # Shielded, so that a server that is being stopped can still record how its episodes ended.
        serving = anyio.CancelScope(shield=True)
        async with anyio.create_task_group() as group:
            group.start_soon(database._serve, serving)
            try:
                yield database
            finally:
                with anyio.move_on_after(_CLOSING_SECONDS, shield=True):
                    await database.write()
                if lost := sum(bool(write.statements) for write in database.pending):
                    log.error("%d writes are lost: %s", lost, database.write_error_message)
                serving.cancel()


async def _connect(path: Path, stack: AsyncExitStack) -> aiosqlite.Connection:
    async def close() -> None:
        with anyio.CancelScope(shield=True):
            await connection.close()

    with anyio.CancelScope(shield=True):
        connection = await aiosqlite.connect(path, timeout=5, isolation_level="IMMEDIATE")
        stack.push_async_callback(close)
        connection.row_factory = sqlite3.Row
        await connection.executescript(
            f"PRAGMA synchronous = NORMAL; PRAGMA foreign_keys = ON; PRAGMA journal_size_limit = {2**26}"
        )
    return connection


def _migrate(path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            path.touch(mode=0o600)
        with closing(sqlite3.connect(path, timeout=30, isolation_level=None)) as connection:
            version = connection.execute("PRAGMA user_version").fetchone()[0]
            if version > len(MIGRATIONS):
                raise InputError(
                    f"{path} was written by a newer taskbay (store version {version}; this one reads up to "
                    f"{len(MIGRATIONS)}). Upgrade taskbay, or set TASKBAY_HOME to another folder."
                )
            if version == 0:
                connection.executescript("PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL")
            for number, script in enumerate(MIGRATIONS[version:], version + 1):
                connection.executescript(f"BEGIN; {script}; PRAGMA user_version = {number}; COMMIT")
