"""Text previews of spreadsheets, documents, slides and PDFs, and telling an image by its bytes."""

import contextlib
import csv
import io
import json
import re
from functools import lru_cache
from itertools import islice
from pathlib import Path, PurePosixPath

from taskbay.catalog import documents
from taskbay.catalog.views import Rows
from taskbay.extras import missing_extra
from taskbay.model import InputError
from taskbay_tools.child import command
from taskbay_tools.parent import Child, ChildError, ChildTimeoutError

TIMEOUT_SECONDS = 30
CSV_ROWS = 60
_LONGEST_ROW = 2**17
_SNIFFED_CHARACTERS = 2048
_SIGNATURE_BYTES = 12
_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF....WEBP",
}


def image_type(data: bytes) -> str | None:
    """The media type of a raster image, from its first bytes. A name could say anything."""
    return next((kind for kind, signature in _SIGNATURES.items() if re.match(signature, data)), None)


def file_image_type(file: Path) -> str | None:
    with file.open("rb") as stream:
        return image_type(stream.read(_SIGNATURE_BYTES))


def is_document(name: str) -> bool:
    return _suffix(name) in (".csv", *documents.READERS)


def is_csv(name: str) -> bool:
    return _suffix(name) == ".csv"


def preview(name: str, data: bytes) -> str | None:
    """The document's text, or None if it has only its plain text. Raises `InputError` if it is damaged."""
    if not is_document(name):
        return None
    try:
        return _csv(data) if is_csv(name) else _document(_suffix(name), data)
    except csv.Error:
        return None
    except InputError as error:
        raise InputError(f"{name} cannot be previewed: {error}") from None


def _suffix(name: str) -> str:
    return PurePosixPath(name).suffix.lower()


# A reader asks for one window after another of the same document.
@lru_cache(maxsize=1)
def _document(suffix: str, data: bytes) -> str:
    if missing := missing_extra("mimo", documents.READERS[suffix][0]):
        raise InputError(f"that {missing}")
    try:
        with contextlib.closing(Child(command(documents.__file__))) as reader:
            reply = reader.ask((suffix, data), TIMEOUT_SECONDS)
    except ChildTimeoutError:
        raise InputError(f"reading it takes over {TIMEOUT_SECONDS} s") from None
    except ChildError:
        raise InputError("its reader crashed") from None
    if "error" in reply:
        raise InputError(reply["error"])
    return str(reply["text"])


def _csv(data: bytes) -> str | None:
    text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors="replace").read()
    if any(len(line) > _LONGEST_ROW for line in text.split("\n", CSV_ROWS)[:CSV_ROWS]):
        return None
    lines = list(documents.table(csv.reader(io.StringIO(text), delimiter=_delimiter(text)), CSV_ROWS))
    if lines and lines[-1].startswith("["):
        lines.append("[to read the file as plain text, give an offset in bytes]")
    return "".join(f"{line}\n" for line in lines)


def csv_rows(file: Path, offset: int, limit: int) -> Rows:
    """A page of a file of any size. Its first row names the columns."""
    with file.open("rb") as stream:
        encoding = json.detect_encoding(stream.read(4))
    with file.open(encoding=encoding, errors="replace", newline="") as text:
        delimiter = _delimiter(text.read(_SNIFFED_CHARACTERS))
        text.seek(0)
        rows = filter(None, csv.reader(text, delimiter=delimiter))
        try:
            columns = next(rows, [])
            before = sum(1 for _ in islice(rows, offset))
            page = list(islice(rows, limit))
            after = sum(1 for _ in rows)
        except csv.Error as error:
            raise InputError(f"{file.name} cannot be read as a table: {error}") from error
    end = before + len(page)
    return Rows(columns=columns, rows=page, total=end + after, next_offset=end if after else None)


def _delimiter(text: str) -> str:
    try:
        return csv.Sniffer().sniff(text[:_SNIFFED_CHARACTERS], ",;\t|").delimiter
    except csv.Error:
        return ","
