"""Text previews of spreadsheets, documents, slides and PDFs."""

import contextlib
import csv
import io
import json
from functools import lru_cache
from pathlib import PurePosixPath

from taskbay.catalog import documents
from taskbay.extras import missing_extra
from taskbay.model import InputError
from taskbay_tools.child import command
from taskbay_tools.parent import Child, ChildError, ChildTimeoutError

TIMEOUT_SECONDS = 30
CSV_ROWS = 60
_LONGEST_ROW = 2**17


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
    delimiter = ","
    with contextlib.suppress(csv.Error):
        delimiter = csv.Sniffer().sniff(text[:2048], ",;\t|").delimiter
    lines = list(documents.table(csv.reader(io.StringIO(text), delimiter=delimiter), CSV_ROWS))
    if lines and lines[-1].startswith("["):
        lines.append("[to read the file as plain text, give an offset in bytes]")
    return "".join(f"{line}\n" for line in lines)
