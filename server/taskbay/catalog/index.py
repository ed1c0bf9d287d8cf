"""One task set's index: an SQLite file that is written once and then only read.

Sets of tasks are Python integers with a bit per position, which makes facet counts a few ANDs.

Words of three letters or more match as prefixes, and case and accents are ignored. A query has no syntax.
"""

import json
import re
import sqlite3
import threading
import weakref
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any

from cachetools import LRUCache, cachedmethod

from taskbay.adapters.drafts import draft_of
from taskbay.model import BadRow, Task

LAYOUT_VERSION = 2
_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA cache_size = -32000;
CREATE TABLE tasks (position INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, body TEXT NOT NULL);
CREATE TABLE names (kind TEXT, name TEXT, position INTEGER, PRIMARY KEY (kind, name, position)) WITHOUT ROWID;
CREATE TABLE facets (facet TEXT, value TEXT, members BLOB);
CREATE TABLE common_words (word TEXT PRIMARY KEY, members BLOB);
CREATE TABLE failures (body TEXT);
CREATE VIRTUAL TABLE words USING fts5(heading, brief, content='', tokenize='unicode61 remove_diacritics 2');
CREATE VIRTUAL TABLE temp.vocabulary USING fts5vocab(main, words, row);
"""
_HAVING = "SELECT json_group_array(rowid) FROM words WHERE words MATCH ?"
# These scripts put no spaces between words, so each character is indexed as a word of its own.
_UNSPACED = re.compile("([\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff])")
_MOST_RANKED = 2000
# The set of a word that one task in so many has is stored, as reading it from the text index is slow.
_COMMON_ONE_IN = 50
# Ranking reads all of a word's tasks, and a word that so many have tells little.
_MOST_FOR_RANKING = 10_000


def build_index(path: Path, scanned: Iterable[Task | BadRow], source: str) -> None:
    with draft_of(path) as draft, closing(sqlite3.connect(draft)) as db:
        db.executescript(_SCHEMA)
        _fill(db, scanned, source)
        db.commit()


def _fill(db: sqlite3.Connection, scanned: Iterable[Task | BadRow], source: str) -> None:
    members: dict[tuple[str, str], list[int]] = defaultdict(list)
    count = 0
    for row, entry in enumerate(scanned):
        if isinstance(entry, Task):
            cause = _insert(db, count, entry)
            if cause is None:
                for facet, values in entry.facets.items():
                    for value in values:
                        members[facet, value].append(count)
                count += 1
                continue
            entry = BadRow(file=source, position=row, cause=cause)
        db.execute("INSERT INTO failures VALUES (?)", [json.dumps(entry.model_dump())])
    for (facet, value), positions in members.items():
        db.execute("INSERT INTO facets VALUES (?, ?, ?)", (facet, value, _pack(_as_set(positions))))
    least = max(count // _COMMON_ONE_IN, 100)
    for (word,) in db.execute("SELECT term FROM vocabulary WHERE doc >= ?", [least]).fetchall():
        having = _members(db.execute(_HAVING, [_phrase(word)]).fetchall())
        db.execute("INSERT INTO common_words VALUES (?, ?)", (word, _pack(having)))


def _insert(db: sqlite3.Connection, position: int, task: Task) -> str | None:
    try:
        body = task.model_dump_json(exclude_defaults=True)
        db.execute("INSERT INTO tasks VALUES (?, ?, ?)", (position, task.id, body))
    except sqlite3.IntegrityError:
        return f"an earlier task has the id {task.id!r}"
    except ValueError:
        return "its text is not valid Unicode (it has half of a surrogate pair)"
    names = [("alias", alias, position) for alias in task.aliases if alias]
    if task.identity:
        names.append(("identity", task.identity, position))
    db.executemany("INSERT OR IGNORE INTO names VALUES (?, ?, ?)", names)
    heading = " ".join(chain([task.id, *task.aliases, task.title], *task.facets.values()))
    db.execute(
        "INSERT INTO words (rowid, heading, brief) VALUES (?, ?, ?)",
        (position, _spaced(heading), _spaced(task.brief)),
    )
    return None


def _spaced(text: str) -> str:
    return text if text.isascii() else _UNSPACED.sub(r" \1 ", text)


def _as_set(positions: Sequence[int]) -> int:
    digits = bytearray(b"0") * (max(positions, default=0) + 1)
    for position in positions:
        digits[position] = ord("1")
    return int(digits[::-1], 2)


def _positions(members: int) -> Iterator[int]:
    return (digit.start() for digit in re.finditer("1", f"{members:b}"[::-1]))


def _pack(members: int) -> bytes:
    return zlib.compress(members.to_bytes(members.bit_length() // 8 + 1, "little"), 1)


def _unpack(packed: bytes) -> int:
    return int.from_bytes(zlib.decompress(packed), "little")


def _words(query: str) -> list[str]:
    return [word for word in re.sub('["\0]', " ", query).split() if any(c.isalnum() for c in word)]


def _phrase(word: str) -> str:
    """A quoted prefix, so that nothing in it is search syntax."""
    quoted = f'"{_spaced(word)}"'
    return f"{quoted}*" if len(word) > 2 else quoted


def _members(rows: list[Any]) -> int:
    """The set in a result of `json_group_array`."""
    return _as_set(json.loads(rows[0][0]))


class Index:
    def __init__(self, path: Path) -> None:
        self._db = sqlite3.connect(f"{path.as_uri()}?mode=ro&immutable=1", uri=True, check_same_thread=False)
        # From Python 3.12, threads that share a connection can be handed each other's rows.
        self._lock = threading.Lock()
        weakref.finalize(self, self._db.close)  # An outdated index is open for as long as a call has it.
        self.count: int = self._column("SELECT coalesce(max(position) + 1, 0) FROM tasks")[0]
        self.everything: int = (1 << self.count) - 1
        self._queries: LRUCache[Any, int] = LRUCache(64)
        self._words: LRUCache[Any, int] = LRUCache(64)

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def task(self, position: int) -> Task:
        (body,) = self._column("SELECT body FROM tasks WHERE position = ?", position)
        return Task.model_validate_json(body)

    def position(self, id: str) -> int | None:
        return next(iter(self._column("SELECT position FROM tasks WHERE id = ?", id)), None)

    def named(self, kind: str, name: str) -> list[int]:
        """The tasks that have this `alias` or `identity`."""
        return self._column("SELECT position FROM names WHERE kind = ? AND name = ?", kind, name)

    @cached_property
    def failures(self) -> list[BadRow]:
        return [BadRow(**json.loads(body)) for body in self._column("SELECT body FROM failures")]

    @cached_property
    def facets(self) -> dict[str, dict[str, int]]:
        """The set of tasks that has each value of each facet."""
        facets: dict[str, dict[str, int]] = {}
        for facet, value, packed in self._rows("SELECT * FROM facets"):
            facets.setdefault(facet, {})[value] = _unpack(packed)
        return facets

    def page(self, members: int, query: str, offset: int, limit: int) -> list[int]:
        """Some of `members`: best match first if the query narrows them enough, else in source order."""
        if not (words := _words(query)) or self.matching(query).bit_count() > _MOST_RANKED:
            return list(islice(_positions(members), offset, offset + limit))
        telling = [word for word in words if self._with_word(word).bit_count() <= _MOST_FOR_RANKING]
        # The plus keeps SQLite from searching the text index once for each position.
        sql = (
            "SELECT rowid FROM words WHERE words MATCH ? AND +rowid IN (SELECT value FROM json_each(?)) "
            "ORDER BY bm25(words, 4, 1), rowid LIMIT ? OFFSET ?"
        )
        phrases = " ".join(map(_phrase, telling or words))
        return self._column(sql, phrases, json.dumps(list(_positions(members))), limit, offset)

    @cachedmethod(lambda self: self._queries, lock=lambda self: self._lock)
    def matching(self, query: str) -> int:
        if query.strip() and not _words(query):
            sql = "SELECT json_group_array(position) FROM tasks WHERE instr(json_extract(body, '$.brief'), ?)"
            return _members(self._rows(sql, query.strip()))
        members = self.everything
        for word in _words(query):
            if members:
                members &= self._with_word(word)
        return members

    @cachedmethod(lambda self: self._words, lock=lambda self: self._lock)
    def _with_word(self, word: str) -> int:
        stored = self._column("SELECT members FROM common_words WHERE word = ?", word.lower())
        return _unpack(stored[0]) if stored else _members(self._rows(_HAVING, _phrase(word)))

    def _column(self, sql: str, *values: object) -> list[Any]:
        return [row[0] for row in self._rows(sql, *values)]

    def _rows(self, sql: str, *values: object) -> list[Any]:
        with self._lock:
            return self._db.execute(sql, values).fetchall()
