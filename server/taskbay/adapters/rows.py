"""The one reader of users' text and row files: JSON Lines, a JSON array, CSV or parquet, gzipped or not.

What is wrong with a file raises `InputError`. A read error that may pass raises `InfraError`.
"""

import errno
import gzip
import io
import json
import pickle
import stat
import threading
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from taskbay.adapters.csv_rows import csv_values
from taskbay.adapters.fields import field_map_for
from taskbay.model import BadRow, InfraError, InputError, Task

if TYPE_CHECKING:
    import pyarrow.parquet

ROW_SUFFIXES = (".json", ".jsonl", ".ndjson", ".parquet", ".json.gz", ".jsonl.gz", ".ndjson.gz")
# Apart, because in most formats' folders such a file is data, and holds no tasks.
CSV_SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz")
NOT_AN_OBJECT = "the row is not a JSON object"
MAX_LINE_CHARACTERS = 256 * 2**20
MAX_TEXT_CHARACTERS = 2**30
MAX_ROWS = 20_000_000
# Task files pack to a tenth or so, and a bomb to a thousandth. Small files may pack as they like.
MAX_PACKING_RATIO = 400
MAX_PARQUET_ROW_BYTES = 256 * 2**20
_FREE_UNPACKED_BYTES = 64 * 2**20
_PARQUET_BATCH_ROWS = 64
_PARQUET_BATCH_BYTES = 2**32
_PART_CHARACTERS = 2**22
_TITLE_CHARACTERS = 120
# These last until the user changes something. Damaged content has no error number.
_LASTING_ERRORS = (
    None,
    errno.ENOENT,
    errno.ENOTDIR,
    errno.EISDIR,
    errno.EACCES,
    errno.ELOOP,
    errno.ENAMETOOLONG,
)


@dataclass(frozen=True)
class Row:
    position: int
    """From 0. Blank lines do not count; bad rows do, so that one bad row renumbers no other."""
    fields: dict[str, Any]


def read_text(path: Path, most: int = MAX_TEXT_CHARACTERS) -> str:
    """A whole text file, less its byte order mark, with LF line ends."""
    with reading(path), _open_text(path, errors="strict") as stream:
        parts: list[str] = []
        while part := stream.read(_PART_CHARACTERS):
            if len(parts) * _PART_CHARACTERS + len(part) > most:
                raise InputError(f"{path} is too large to be read whole: it has over {most:,} characters")
            parts.append(part)
        return "".join(parts)


def read_rows(path: Path) -> Iterator[Row | BadRow]:
    """Every row in order, with the option `fields` applied. It raises only if the whole file is unreadable.

    In CSV and TSV, every value is a text, and names are in lower case with `_` for spaces.
    """
    field_map = field_map_for(path)
    with reading(path):
        for position, value in enumerate(_values(path)):
            if position == MAX_ROWS:
                raise _too_many_rows(path)
            if isinstance(value, dict):
                yield Row(position, field_map.apply(value))
            else:
                cause = str(value) if isinstance(value, ValueError) else NOT_AN_OBJECT
                yield BadRow(file=str(path), position=position, cause=cause)


def peek_rows(path: Path, count: int = 20) -> list[dict[str, Any]]:
    """The readable ones among the first rows, for telling formats apart."""
    try:
        return [row.fields for row in islice(read_rows(path), count) if isinstance(row, Row)]
    except InputError:
        return []


class RowFile:
    """Rows by position. The file is read once, and kept compressed because SWE sets run to gigabytes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.Lock()
        self._packed: dict[int, bytes] = {}
        self._unread: Iterator[Row | BadRow] | None = None

    def __getitem__(self, position: int) -> dict[str, Any]:
        with self._lock:
            if position not in self._packed:
                self._read_up_to(position)
        fields: dict[str, Any] = pickle.loads(zlib.decompress(self._packed[position]))
        return fields

    def _read_up_to(self, position: int) -> None:
        rows = self._unread or read_rows(self.path)
        self._unread = None  # A reader that fails is spent, so the next call starts a new one.
        for row in rows:
            if isinstance(row, Row):
                self._packed[row.position] = zlib.compress(pickle.dumps(row.fields), 1)
                if row.position == position:
                    self._unread = rows
                    return
        raise InputError(f"{self.path} has no readable row {position}")


def require_same_row(task: Task, file: str | Path, *, indexed: object, found: object) -> None:
    """Keeps a task from getting the key of a row that has taken its place."""
    if found != indexed:
        raise InfraError(f"{file} has changed since {task.ref} was read from it")


class _Unpacked(gzip.GzipFile):
    """Refuses a bomb. Text is read from it through `read1` alone."""

    def __init__(self, path: Path, packed: IO[bytes]) -> None:
        super().__init__(fileobj=packed)
        self._path = path
        self._room = _room_to_unpack(path)

    def read1(self, size: int = -1) -> bytes:
        data = super().read1(size)
        self._room -= len(data)
        if self._room < 0:
            raise _bomb(self._path)
        return data


def _room_to_unpack(path: Path) -> int:
    return max(_FREE_UNPACKED_BYTES, MAX_PACKING_RATIO * path.stat().st_size)


def _bomb(path: Path) -> InputError:
    return InputError(
        f"{path} unpacks to over {MAX_PACKING_RATIO} times its size: if that is right, save it uncompressed"
    )


def _too_many_rows(path: Path) -> InputError:
    return InputError(f"{path} has over {MAX_ROWS:,} rows: split it")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns the errors of reading `path`, or what is under it, into ours."""
    try:
        yield
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 (or UTF-16): save it as UTF-8") from error
    except (EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    except OSError as error:
        kind = InputError if error.errno in _LASTING_ERRORS else InfraError
        raise kind(f"cannot read {error.filename or path}: {error.strerror or error}") from error


@contextmanager
def _open_text(path: Path, errors: str) -> Iterator[IO[str]]:
    with path.open("rb") as raw:
        stream = _Unpacked(path, raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        yield io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)[:4]), errors)


def _values(path: Path) -> Iterator[object]:
    """In place of a row that cannot be parsed, a `ValueError`."""
    with path.open("rb") as stream:
        if stream.read(4) == b"PAR1":
            return _parquet_values(path)
    return _csv_values(path) if path.name.lower().endswith(CSV_SUFFIXES) else _json_values(path)


def _csv_values(path: Path) -> Iterator[object]:
    with _open_text(path, errors="surrogateescape") as stream:
        yield from csv_values(str(path), iter(lambda: stream.readline(MAX_LINE_CHARACTERS + 1), ""))


def _json_values(path: Path) -> Iterator[object]:
    # Bad bytes are carried as surrogates, so that they spoil their own line and no other.
    with _open_text(path, errors="surrogateescape") as stream:
        lines = _lines(stream)
        number, line = next(lines, (0, ""))
        if not line:
            return
        is_one_document = line.lstrip().startswith("[") or line.strip() == "{"
        if not is_one_document:
            yield _parse_line(line, number)
            yield from (_parse_line(line, number) for number, line in lines)
            return
    document = _parse(read_text(path), 1)
    if isinstance(document, ValueError):
        raise InputError(f"{path}: {document}")
    yield from document if isinstance(document, list) else [document]


def _lines(stream: IO[str]) -> Iterator[tuple[int, str]]:
    """Those that are not blank, by number. Of one that is too long, only enough to tell that it is."""
    for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
        if line.strip() or len(line) > MAX_LINE_CHARACTERS:
            yield number, line
        while line and not line.endswith("\n"):
            line = stream.readline(_PART_CHARACTERS)


def _parse_line(line: str, number: int) -> object:
    if len(line) > MAX_LINE_CHARACTERS and not line.endswith("\n"):
        return ValueError(f"line {number} has over {MAX_LINE_CHARACTERS:,} characters")
    return _parse(line, number)


def _parse(text: str, first_line: int) -> object:
    try:
        text.encode()
        return json.loads(text.rstrip())
    except UnicodeError:
        return ValueError(f"line {first_line} is not UTF-8: save the file as UTF-8")
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        return ValueError(f"invalid JSON at line {line}, column {error.colno}: {error.msg}")
    except (RecursionError, ValueError):
        return ValueError(f"the JSON at line {first_line} is nested too deeply or has too long a number")


def _parquet_values(path: Path) -> Iterator[object]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            for batch in file.iter_batches(_batch_rows(path, file.metadata)):
                yield from _batch_values(batch)
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not a readable parquet file: {error}") from error


def _batch_rows(path: Path, footer: "pyarrow.parquet.FileMetaData") -> int:
    """How many rows to unpack at once. What the footer shows to be too large is refused unread."""
    if footer.num_rows > MAX_ROWS:
        raise _too_many_rows(path)
    sizes = [footer.row_group(number).total_byte_size for number in range(footer.num_row_groups)]
    if sum(sizes) > _room_to_unpack(path):
        raise _bomb(path)
    # A value that rows share is stored once, so each row may be as large as its whole group.
    return max(1, min(_PARQUET_BATCH_ROWS, _PARQUET_BATCH_BYTES // max([1, *sizes])))


def _batch_values(batch: "pyarrow.RecordBatch") -> Iterable[object]:
    if batch.get_total_buffer_size() <= MAX_PARQUET_ROW_BYTES:
        with suppress(ValueError, OverflowError):
            return list(batch.to_pylist())
    return (_row_value(batch.slice(number, 1)) for number in range(batch.num_rows))


def _row_value(row: "pyarrow.RecordBatch") -> object:
    if row.nbytes > MAX_PARQUET_ROW_BYTES:
        return ValueError(f"the row has over {MAX_PARQUET_ROW_BYTES:,} bytes")
    fields = {}
    for name, column in zip(row.schema.names, row.columns, strict=True):
        try:
            fields[name] = column[0].as_py()
        except UnicodeError:
            return ValueError(f"{name}: is not UTF-8")
        except (ValueError, OverflowError):
            return ValueError(f"{name}: is not a readable {column.type}")
    return fields


def file_mode(path: Path, *, follow_symlinks: bool = True) -> int:
    """0 if nothing is there. Unlike `os.path`, it raises `InfraError` for a read error that may pass."""
    with suppress(InputError), reading(path):
        return path.stat(follow_symlinks=follow_symlinks).st_mode
    return 0


def is_file(path: Path) -> bool:
    return stat.S_ISREG(file_mode(path))


def is_folder(path: Path) -> bool:
    return stat.S_ISDIR(file_mode(path))


def as_title(text: str) -> str:
    """On one line, and cut if it is long."""
    line = " ".join(text.split())
    return line if len(line) <= _TITLE_CHARACTERS else f"{line[: _TITLE_CHARACTERS - 1].rstrip()}…"
