"""CSV and TSV as spreadsheets save them. `rows.py` opens the file, and is the way in."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

from taskbay.model import InputError

_DELIMITERS = ",;\t|"
_SAMPLE_LINES = 200
_MAX_TITLE_ROWS = 20
_MAX_NAME_CHARACTERS = 100
# Formats spell their fields in lower case, but for these.
_CAPITAL_NAMES = ("FAIL_TO_PASS", "PASS_TO_PASS")

csv.field_size_limit(2**28)


def column_name(heading: str) -> str:
    """`Task ID` is `task_id`."""
    name = "_".join(heading.split())
    return name if name in _CAPITAL_NAMES else name.lower()


def csv_values(file: str, lines: Iterator[str]) -> Iterator[dict[str, str] | ValueError]:
    """Each row under the header that is not empty, with text for every cell, or why it cannot be read."""
    sample = list(islice(lines, _SAMPLE_LINES))
    delimiter = max(_DELIMITERS, key=lambda delimiter: _fit(sample, delimiter))
    records = _records(chain(sample, lines), delimiter)
    for _, title in islice(records, _header_position(_cells(sample, delimiter)) or 0):
        if isinstance(title, UnicodeError):  # It may be the real header.
            raise InputError(f"{file}: {title}")
    for line, header in records:
        if isinstance(header, ValueError):
            raise InputError(f"{file}: {header}")
        names = [column_name(heading) for heading in header]
        for name, count in Counter(filter(None, names)).items():
            if count > 1:
                raise InputError(f"{file}: the header, in line {line}, has {count} columns named {name!r}")
        break
    for line, cells in records:
        if isinstance(cells, ValueError):
            yield cells
        elif _filled(cells[len(names) :]):
            yield ValueError(f"line {line} has more cells than the header: quote those with {delimiter!r}")
        else:
            yield {name: cell for name, cell in zip(names, cells, strict=False) if name}


def _records(lines: Iterable[str], delimiter: str) -> Iterator[tuple[int, list[str] | ValueError]]:
    """Those that are not empty, each with the number of its first line."""
    reader = csv.reader(lines, delimiter=delimiter, strict=True)
    while True:
        line = reader.line_num + 1
        try:
            cells = next(reader)
            "".join(cells).encode()
        except StopIteration:
            return
        except csv.Error as error:
            yield line, ValueError(f"line {line} has a stray or unclosed quote: {error}")
        except UnicodeError:
            yield line, UnicodeError(f"line {line} is not UTF-8: save the file as CSV UTF-8")
        else:
            if _filled(cells):
                yield line, cells


def _cells(sample: Sequence[str], delimiter: str) -> list[list[str]]:
    return [cells if isinstance(cells, list) else [] for _, cells in _records(sample, delimiter)]


def _fit(sample: Sequence[str], delimiter: str) -> tuple[int, int]:
    """How many rows are as wide as the header, and how wide that is. `csv.Sniffer` trips over titles."""
    rows = _cells(sample, delimiter)
    if (position := _header_position(rows)) is None:
        return 0, 0
    width = len(rows[position])
    return sum(len(cells) == width for cells in rows[position:]), width


def _header_position(rows: Sequence[Sequence[str]]) -> int | None:
    """The first row of several names. A title has one cell, and a note such as a date is no name."""
    for position, cells in enumerate(rows[:_MAX_TITLE_ROWS]):
        names = _filled(cells)
        is_comment = bool(names) and names[0].startswith("# ")
        if len(names) > 1 and not is_comment and any(map(_is_name, names[1:])):
            return position
    return None


def _is_name(cell: str) -> bool:
    return len(cell) <= _MAX_NAME_CHARACTERS and cell.strip()[0].isalpha()


def _filled(cells: Sequence[str]) -> list[str]:
    return [cell for cell in cells if cell.strip()]
