"""Text previews of spreadsheets, documents, slides and PDFs."""

import contextlib
import csv
import io
import json
import subprocess
import sys
from functools import lru_cache
from pathlib import PurePosixPath

from taskbay.catalog import documents
from taskbay.extras import missing_extra
from taskbay.model import InputError

TIMEOUT_SECONDS = 30
CSV_ROWS = 60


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
    command = [sys.executable, "-P", documents.__file__, suffix]
    try:
        reader = subprocess.run(command, input=data, capture_output=True, timeout=TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        raise InputError(f"reading it takes over {TIMEOUT_SECONDS} s") from None
    if reader.returncode:
        raise InputError(reader.stderr.decode(errors="replace").strip()[-200:] or "its reader crashed")
    return reader.stdout.decode()


def _csv(data: bytes) -> str:
    text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors="replace").read()
    delimiter = ","
    with contextlib.suppress(csv.Error):
        delimiter = csv.Sniffer().sniff(text[:2048], ",;\t|").delimiter
    lines = list(documents.table(csv.reader(io.StringIO(text), delimiter=delimiter), CSV_ROWS))
    if lines and lines[-1].startswith("["):
        lines.append("[to read the file as plain text, give an offset in bytes]")
    return "".join(f"{line}\n" for line in lines)
