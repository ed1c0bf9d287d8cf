"""Reads what lies beside Spider 2.0-Lite's questions: documents, gold results, and the columns that count.

Its databases are a separate download, into `resource/databases/spider2-localdb` or under `db_root`. Only a
few tasks have a published query, so the others have no reference solution. The option `comparator` does not
apply.
"""

import csv
import io
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from taskbay.adapters.rows import Row, is_file, read_rows, read_text, reading
from taskbay.model import Frozen, InputError, explain
from taskbay_tools.sql_grade import GoldTables
from taskbay_tools.sql_worker import MAX_GOLD_BYTES

DATABASES = "resource/databases/spider2-localdb"

_Rows = list[list[int | float | str | None]]


def cloud_of(instance_id: str) -> str | None:
    """The service that holds the task's database. None for SQLite."""
    if instance_id.startswith("local"):
        return None
    return "Snowflake" if instance_id.startswith("sf") else "BigQuery"


class GoldRow(Frozen, extra="ignore"):
    """A row of `spider2lite_eval.jsonl`, or of NeMo Gym's copy, which has the results too."""

    condition_cols: list[int] | list[list[int] | None] | int | None = None
    ignore_order: bool = False
    gold_result: list[_Rows] = []

    def tables(self, results: Sequence[_Rows], *, is_lettered: bool = False) -> GoldTables:
        """With no `results`, the gold query gives the one result. Raises `ValueError`."""
        count = len(results) or 1
        listed = [self.condition_cols] if isinstance(self.condition_cols, int) else self.condition_cols or []
        shared = [entry for entry in listed if isinstance(entry, int)]
        columns = [entry or [] for entry in listed if not isinstance(entry, int)]
        if not any(columns):
            columns = [shared] * count
        if len(columns) < count:
            raise ValueError(f"condition_cols: has {len(columns)} lists for {count} results")
        official = None
        if is_lettered and count == 1 and shared:
            # The evaluator takes the first number for the whole list, and 0 for an empty one.
            official = [shared[:1]] if shared[0] else [[]]
        tables = GoldTables(list(results), columns[:count], self.ignore_order, official)
        try:
            tables.counted(results, parity=False)
        except IndexError:
            raise ValueError("condition_cols: lists a column that a gold result does not have") from None
        return tables


class Release:
    """The folder `spider2-lite`. Its methods raise `InputError`, which quotes no gold."""

    def __init__(self, root: Path) -> None:
        self._documents = root / "resource/documents"
        gold = root / "evaluation_suite/gold"
        self._standards_file = gold / "spider2lite_eval.jsonl"
        self._results, self._queries = gold / "exec_result", gold / "sql"

    def watched(self) -> list[Path]:
        """Nothing, in another benchmark's folder."""
        folders = [self._documents, self._results, self._queries]
        files = [*self._documents.glob("*"), *self._results.glob("local*"), *self._queries.glob("local*")]
        return [*filter(Path.exists, [self._standards_file, *folders]), *files]

    def document(self, name: str) -> str:
        return read_text(self._documents / name)

    def query(self, instance_id: str) -> str:
        """Empty for most tasks, whose query is not published."""
        path = self._queries / f"{instance_id}.sql"
        return read_text(path).strip() if is_file(path) else ""

    def tables(self, instance_id: str) -> GoldTables:
        if instance_id not in self._standards:
            raise InputError(f"{self._standards_file} has no readable row for {instance_id}")
        names = [f"{instance_id}.csv"]
        is_lettered = names[0] not in self._result_names
        if is_lettered:
            pattern = re.compile(rf"{re.escape(instance_id)}_[a-z]\.csv")
            names = list(filter(pattern.fullmatch, self._result_names))
        if not names:
            raise InputError(f"{self._results} has no {instance_id}.csv or {instance_id}_a.csv")
        results = [_read_result(self._results / name) for name in names]
        try:
            return GoldRow.model_validate(self._standards[instance_id]).tables(
                results, is_lettered=is_lettered
            )
        except ValueError as error:
            cause = explain(error) if isinstance(error, ValidationError) else error
            raise InputError(f"{self._standards_file}, {instance_id}: {cause}") from None

    @cached_property
    def _standards(self) -> dict[str, dict[str, Any]]:
        rows = [row.fields for row in read_rows(self._standards_file) if isinstance(row, Row)]
        return {str(row.get("instance_id")): row for row in rows}

    @cached_property
    def _result_names(self) -> list[str]:
        with reading(self._results):
            return sorted(path.name for path in self._results.iterdir())


def _read_result(path: Path) -> _Rows:
    """The rows under the header. Not by `read_rows`: here names may repeat, and a row of nulls counts."""
    try:
        lines = [cells for cells in csv.reader(io.StringIO(read_text(path, MAX_GOLD_BYTES))) if cells]
    except csv.Error as error:
        raise InputError(f"{path} is not CSV: {error}") from error
    if not lines:
        raise InputError(f"{path} is empty")
    header, *rows = lines
    if len(header) == 1 and re.search(r"[;\t]", header[0]):
        raise InputError(f"{path}: its columns must be separated by commas")
    if any(len(cells) > len(header) for cells in rows):
        raise InputError(f"{path} has a row with more cells than its header")
    return [[*cells, *[None] * (len(header) - len(cells))] for cells in rows]
