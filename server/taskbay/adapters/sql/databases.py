"""Finds a question's database, and reads what the prompt says about it."""

import csv
import io
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path, PurePosixPath

from taskbay.adapters.base import Source
from taskbay.adapters.drafts import draft_of
from taskbay.adapters.rows import read_text
from taskbay.adapters.sql.spider2 import DATABASES as SPIDER2_DATABASES
from taskbay.adapters.sql.splits import split_of
from taskbay.model import InfraError, InputError, as_text, digest
from taskbay_tools.sql import connect, version

_ROOTS = (
    "database",
    "dev_databases",
    "train_databases",
    "train_databases/train_databases",
    "databases",
    ".",
    SPIDER2_DATABASES,
    "resource/databases",
)
_SIDECARS = ("-wal", "-shm", "-journal")
_SCHEMA = r"""SELECT sql FROM sqlite_master
    WHERE type = 'table' AND sql IS NOT NULL AND name NOT LIKE 'sqlite\_%' ESCAPE '\'"""


@dataclass(frozen=True)
class Database:
    path: Path
    folder: Path
    """Where it was found. For one built from a dump, `path` is in the cache."""
    suite: tuple[Path, ...]
    """`path`, and the variants beside it on which Spider's test suite also runs an answer."""

    def schema(self) -> str:
        try:
            return _schema(self.path, version(self.path))
        except (sqlite3.Error, OSError) as error:
            raise InfraError(f"cannot read the database {self.path}: {error}") from error

    def column_notes(self) -> str:
        """What BIRD's description files say. They come in mixed encodings, with ragged rows."""
        notes = []
        for file in sorted(self.folder.glob("database_description/[!.]*.csv")):
            try:
                rows = list(csv.DictReader(io.StringIO(file.read_text("utf-8-sig", "replace"))))
            except (OSError, csv.Error) as error:
                raise InfraError(f"cannot read {file}: {error}") from error
            for row in rows:
                parts = (row.get(name) for name in ("column_name", "column_description", "value_description"))
                texts = [" ".join(part.split()) for part in parts if part and part.strip()]
                note = "; ".join(dict.fromkeys(texts))
                if note and (column := row.get("original_column_name")):
                    notes.append(f"{file.stem}.{column.strip()}: {note}")
        return "\n".join(notes)


@lru_cache(256)
def _schema(path: Path, version: object) -> str:
    with closing(connect(path)) as db:
        db.text_factory = as_text
        return "\n\n".join(statement for (statement,) in db.execute(_SCHEMA))


class Databases:
    def __init__(self, source: Source, db_root: Path | None, questions: Path) -> None:
        self._source = source
        self._db_root = db_root
        self._questions = questions
        self._lock = threading.Lock()
        self._found: dict[str, Database] = {}

    def known(self, db_id: str) -> Database | None:
        """As `find`, if that would not block."""
        return self._found.get(db_id)

    def find(self, db_id: str) -> Database:
        """Raises `InfraError`."""
        if not (db_id in self._found and self._found[db_id].path.exists()):
            with self._lock:
                try:
                    self._found[db_id] = self._search(db_id)
                except (OSError, InputError) as error:
                    raise InfraError(f"cannot read the database {db_id}: {error}") from error
        return self._found[db_id]

    def _search(self, db_id: str) -> Database:
        roots = [*self._download(db_id), *self._roots()]
        for root in roots:
            folder = root / db_id
            if (path := folder / f"{db_id}.sqlite").is_file():
                return Database(path, folder, (path, *_variants(path)))
            if (path := root / f"{db_id}.sqlite").is_file():
                return Database(path, folder, (path,))
        for root in roots:
            if (dump := root / db_id / f"{db_id}.sql").is_file():
                path = _built(dump, self._source.cache)
                return Database(path, dump.parent, (path,))
        if self._db_root and not self._db_root.is_dir():
            raise InfraError(f"the option db_root is {self._db_root}, which is not a folder")
        place = self._db_root or self._questions.parent
        if (place / "evaluation_suite").is_dir():
            remedy = f"download the local databases that its README links, into {SPIDER2_DATABASES}"
            raise InfraError(f"{db_id}.sqlite was not found under {place}: {remedy}")
        archive = next(place.glob("*database*.zip"), None)
        remedy = f"unzip {archive.name}" if archive else "set the option db_root to the folder of databases"
        raise InfraError(f"{db_id}/{db_id}.sqlite was not found under {place}: {remedy}")

    def _roots(self) -> Iterator[Path]:
        split = split_of(self._questions)
        places = self._questions.parents[:2]
        if self._db_root:
            yield self._db_root
            places = (self._db_root,)
        for place in places:
            yield from (place / name for name in (f"{split}_databases", f"{split}_database", *_ROOTS))

    def _download(self, db_id: str) -> Iterator[Path]:
        hub = self._source.hub
        if hub is None or self._db_root:
            return
        for path in map(PurePosixPath, hub.files):
            if path.parts[-2:] == (db_id, f"{db_id}.sqlite"):
                yield hub.fetch_folder(str(path.parent)).parent
                return


def _variants(database: Path) -> list[Path]:
    # Not `glob`, which takes a folder that it cannot read for an empty one.
    named = [file for file in database.parent.iterdir() if fnmatchcase(file.name, "[!.]*.sqlite*")]
    others = [file for file in named if file != database and not file.name.endswith(_SIDECARS)]
    return sorted(file for file in others if file.is_file())


def _built(dump: Path, cache: Path) -> Path:
    script = read_text(dump)
    path = cache / digest(script) / f"{dump.stem}.sqlite"
    if not path.exists():
        try:
            with draft_of(path) as draft, closing(sqlite3.connect(draft)) as db:
                db.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)  # A dump may write no other file.
                db.executescript(f"PRAGMA synchronous = OFF; PRAGMA journal_mode = MEMORY;\n{script}")
                db.commit()
        except (sqlite3.Error, ValueError) as error:
            raise InfraError(f"cannot build a database from {dump}: {error}") from error
    return path
