"""Read-only SQLite: opening a database without touching it, and running SQL that nobody trusts."""

import os
import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from itertools import islice
from pathlib import Path

MAX_VALUE_BYTES = 1_000_000
MAX_SQL_BYTES = 1_000_000

_FOOTER_BYTES = 150
_CUT_NOTE_BYTES = 60
_MIN_CELL_CHARACTERS = 200
_READS = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_RECURSIVE}
# sqlite_stmt lists the connection's other statements, which may be somebody's answer.
_DENIED_TABLES = {"sqlite_stmt"}
_DENIED_FUNCTIONS = {"load_extension", "readfile", "writefile", "edit", "fts3_tokenizer"}
# No query can cause these. One can cause CORRUPT_VTAB, by giving a function a bad value.
_STORAGE_ERRORS = re.compile(r"SQLITE_(IOERR|CANTOPEN|FULL|BUSY|PROTOCOL|NOTADB|CORRUPT)(?!_VTAB|_NOMEM)\w*")
_SCHEMA_PRAGMAS = {
    "data_version",  # Full-text tables ask for it on every read.
    "foreign_key_list",
    "index_info",
    "index_list",
    "index_xinfo",
    "table_info",
    "table_list",
    "table_xinfo",
}


class QueryError(Exception):
    """The query is at fault, not the database. The message may quote the query."""


def connect(path: str | os.PathLike[str]) -> sqlite3.Connection:
    """Opens a database for reading, and creates or changes no file beside it. Raises `sqlite3.Error`.

    The connection may not notice later changes to the file. Call `restrict` before running others' SQL.
    """
    file = Path(os.path.realpath(path))
    if not os.path.isfile(file):
        raise sqlite3.OperationalError("no such database file")
    if _has_content(f"{file}-wal"):
        return _open(file, "mode=ro&readonly_shm=1") if _has_content(f"{file}-shm") else _open_copy(file)
    # Even read-only, SQLite creates -wal and -shm files for a WAL database, unless it is immutable.
    return _open(file, "mode=ro" if _has_content(f"{file}-journal") else "mode=ro&immutable=1")


def version(path: str | os.PathLike[str]) -> tuple[int, ...]:
    """Changes whenever the database's content does. Raises `OSError`."""
    stat = os.stat(path)
    facts = stat.st_ino, stat.st_size, stat.st_mtime_ns
    if os.access(log := f"{path}-wal", os.F_OK):
        with suppress(FileNotFoundError):  # Its writer has just closed it.
            return facts + version(log)
    return facts


def restrict(db: sqlite3.Connection) -> None:
    """Lets `db` do nothing but read: `mode=ro` alone lets ATTACH and VACUUM INTO write files.

    This bounds neither time nor memory. Only a process that can be killed does: see `sql_worker`.
    """
    db.execute("PRAGMA temp_store = MEMORY")
    db.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
    db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_VALUE_BYTES)
    db.setlimit(sqlite3.SQLITE_LIMIT_SQL_LENGTH, MAX_SQL_BYTES)
    db.set_authorizer(_authorize)


@contextmanager
def query(db: sqlite3.Connection, sql: str, bad_text: str = "strict") -> Iterator[sqlite3.Cursor]:
    """The rows of one statement. Raises `QueryError`, or `sqlite3.Error` if the database cannot be read.

    `bad_text` is the codec's error handler for text that is not UTF-8.
    """
    db.text_factory = str if bad_text == "strict" else lambda raw: raw.decode("utf-8", bad_text)
    try:
        with closing(db.execute(sql)) as cursor:
            yield cursor
    except (sqlite3.Error, ValueError) as error:
        if _STORAGE_ERRORS.fullmatch(getattr(error, "sqlite_errorname", "")):
            raise
        raise QueryError(_explain(error)) from None


def preview(db: sqlite3.Connection, sql: str, shown_rows: int, max_rows: int, max_bytes: int) -> str:
    """A query's first rows as text, with the count of all. Raises `QueryError`, also past `max_rows`."""
    with query(db, sql, "replace") as cursor:
        if cursor.description is None:
            raise QueryError("empty query")
        rows = list(islice(cursor, min(shown_rows, max_rows)))
        total = len(rows) + sum(1 for _ in islice(cursor, max_rows + 1 - len(rows)))
        table = [[column[0] for column in cursor.description], *rows]
    if total > max_rows:
        raise QueryError(f"result exceeds {max_rows} rows: add a LIMIT, or aggregate")
    room = max_bytes - _FOOTER_BYTES
    width = max(_MIN_CELL_CHARACTERS, room // (len(table) * len(table[0])) - _CUT_NOTE_BYTES)
    text = "\n".join(" | ".join(_clip(str(cell), width) for cell in row) for row in table)
    if len(encoded := text.encode()) > room:
        text = encoded[:room].decode(errors="ignore") + "\n[cut: ask for fewer rows or columns]"
    if total > len(rows):
        return f"{text}\n... ({total} rows in total)\nUse LIMIT and OFFSET to see the rest."
    return f"{text}\n({total} rows)"


def _clip(cell: str, width: int) -> str:
    if len(cell) <= width:
        return cell
    return f"{cell[:width]}... [cut from {len(cell)} characters: use substr()]"


def _explain(error: Exception) -> str:
    message = f"{type(error).__name__}: {error}"
    if str(error) in ("not authorized", "authorization denied"):
        return f"{message} (the database is read-only: only SELECT and schema PRAGMAs run)"
    return message if len(message) <= 500 else f"{message[:500]}..."


def _authorize(action: int, first: str | None, second: str | None, *_: str | None) -> int:
    if action == sqlite3.SQLITE_READ:
        allowed = (first or "").lower() not in _DENIED_TABLES
    elif action == sqlite3.SQLITE_FUNCTION:
        allowed = second not in _DENIED_FUNCTIONS
    elif action == sqlite3.SQLITE_PRAGMA:
        allowed = (first or "").lower() in _SCHEMA_PRAGMAS
    elif action == sqlite3.SQLITE_UPDATE:
        # Asked on the first use of json_each() and its kin. SQLite itself refuses a real update.
        allowed = first == "sqlite_master"
    else:
        allowed = action in _READS
    return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY


def _has_content(path: str) -> bool:
    return os.path.isfile(path) and os.path.getsize(path) > 0


def _open(file: Path, parameters: str) -> sqlite3.Connection:
    return sqlite3.connect(
        f"{file.as_uri()}?{parameters}",
        uri=True,
        isolation_level=None,
        cached_statements=0,
        check_same_thread=False,
    )


def _open_copy(file: Path) -> sqlite3.Connection:
    """Reading a log that has no index creates one, so that is done elsewhere."""
    import shutil  # Late, because these two would double a worker's start-up time.
    import tempfile

    try:
        with tempfile.TemporaryDirectory(prefix="taskbay-wal-", ignore_cleanup_errors=True) as folder:
            for suffix in ("", "-wal"):
                shutil.copyfile(f"{file}{suffix}", Path(folder, f"copy{suffix}"))
            db = _open(Path(folder, "copy"), "mode=ro")
            db.execute("PRAGMA schema_version")  # Opens all three files, which then outlive their names.
            return db
    except OSError as error:
        raise sqlite3.OperationalError(f"cannot copy it with its -wal file: {error.strerror}") from error
