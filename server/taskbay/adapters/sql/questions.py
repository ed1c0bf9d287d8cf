"""Reads the rows of Spider, BIRD and their derivatives as questions. A dialogue gives one for each turn."""

import hashlib
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, AliasChoices, Field, StringConstraints, ValidationError

from taskbay.adapters.fields import field_map_for
from taskbay.adapters.rows import read_rows
from taskbay.adapters.sql.spider2 import GoldRow, Release, cloud_of
from taskbay.model import BadRow, Frozen, InputError, JsonObject, explain
from taskbay_tools.sql_grade import GoldTables

GOLD_FIELDS = ("SQL", "query", "sql", "gold_sql", "gt_sql", "gold_query", "sql_query", "target_sql")
NO_TURNS = "interaction: the dialogue has no turns"
# A table's headings come in lower case.
_QUESTION_FIELDS = ("question", "SpiderSynQuestion", "spidersynquestion")
# In a table these are JSON text.
_NESTED_FIELDS = ("rollout_args", "interaction", "condition_cols", "gold_result")
_WHOLE_FLOAT = re.compile(r"\d+\.0")


def _plain_name(name: str) -> str:
    if name in (".", "..") or any(sign in name for sign in "/\\\0"):
        raise ValueError("must be a name, not a path")
    return name


_Text = Annotated[str, StringConstraints(strip_whitespace=True)]
_Required = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
_Name = Annotated[_Required, AfterValidator(_plain_name)]


class Question(Frozen, extra="ignore", strict=True):
    """What a row says, and then what its reader adds."""

    db_id: _Name = Field(validation_alias=AliasChoices("db_id", "database_id"))
    question: _Required = Field(validation_alias=AliasChoices(*_QUESTION_FIELDS))
    evidence: _Text = Field(default="", validation_alias=AliasChoices("evidence", "external_knowledge"))
    difficulty: _Text = Field(default="", validation_alias=AliasChoices("difficulty", "sql_complexity"))
    question_id: _Text = ""
    rollout_args: JsonObject = {}

    id: str
    benchmark: Literal["bird", "spider", "spider2"]
    gold: str = Field(repr=False)
    """Empty for a Spider 2.0 task whose query is not published."""
    tables: GoldTables | None = Field(repr=False)
    earlier: tuple[str, ...] | None
    """In a dialogue, the user's earlier turns."""
    unrunnable: str | None

    @property
    def identity(self) -> str:
        """Public, so the gold has no part in it: a hash would let a guess be checked."""
        content = "\0".join([self.id, self.db_id, self.question, self.evidence, *(self.earlier or ())])
        return f"sql:{hashlib.sha256(content.encode()).hexdigest()[:20]}"


class _Spider2Row(Frozen, extra="ignore", strict=True):
    instance_id: _Name
    db: _Name
    external_knowledge: _Name | None = None


_UNSET = {"gold": "", "tables": None, "earlier": None, "unrunnable": None}


def is_question(row: Mapping[str, Any]) -> bool:
    if _is_dialogue(row):
        return "database_id" in row or "db_id" in row
    return ("db_id" in row or is_spider2(row)) and any(name in row for name in _QUESTION_FIELDS)


def is_spider2(row: Mapping[str, Any]) -> bool:
    """Whether it is a row of `spider2-lite.jsonl`, whose gold lies in other files."""
    return "instance_id" in row and "db" in row and "db_id" not in row


def read_questions(files: Iterable[Path]) -> Iterator[Question | BadRow]:
    release_in = cache(Release)
    rows = ((path, row) for path in files for row in read_rows(path))
    for position, (path, row) in enumerate(rows):
        if isinstance(row, BadRow):
            yield row.model_copy(update={"position": position})
            continue
        fields = _tidied(row.fields)
        found: Iterable[Question | str]
        try:
            if _is_dialogue(fields):
                found = _turns(position, fields)
            elif is_spider2(fields):
                found = [_spider2_question(fields, release_in(path.parent))]
            else:
                found = [_question(position, fields, field_map_for(path).columns)]
        except ValueError as error:
            found = [_cause(error)]
        for entry in found:
            yield BadRow(file=str(path), position=position, cause=entry) if isinstance(entry, str) else entry


def _is_dialogue(row: Mapping[str, Any]) -> bool:
    return "interaction" in row and "question" not in row


def _cause(error: ValueError) -> str:
    return explain(error) if isinstance(error, ValidationError) else str(error)


def _tidied(row: Mapping[str, Any]) -> dict[str, Any]:
    """Undoes what parquet, data frames and tables do to a row."""
    fields = _without_nulls(row)
    for name in (*_NESTED_FIELDS, "ignore_order", "evidence", "external_knowledge"):
        if fields.get(name) == "":
            del fields[name]
    for name in _NESTED_FIELDS:
        with suppress(KeyError, TypeError, ValueError, RecursionError):
            fields[name] = json.loads(fields[name])
    if isinstance(fields.get("rollout_args"), dict):
        fields["rollout_args"] = _without_nulls(fields["rollout_args"])
    number = fields.get("question_id")
    # A data frame turns a column of ids with one gap into floats.
    if type(number) is int or _WHOLE_FLOAT.fullmatch(str(number)):
        fields["question_id"] = str(number).removesuffix(".0")
    return fields


def _without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    """In parquet, a row has a null for every field that only other rows give."""
    return {name: value for name, value in fields.items() if value is not None}


def _question(position: int, row: Mapping[str, Any], mapped: Collection[str]) -> Question:
    added: dict[str, Any] = {**_UNSET, "id": str(position)}
    field, added["gold"] = _gold(row, mapped, is_needed="gold_result" not in row)
    added["benchmark"] = "spider" if field == "query" else "bird"
    # NeMo Gym's copy of Spider 2.0-Lite. Rows under an older name for the gold keep their rule.
    if "gold_result" in row or ("ignore_order" in row and field == "gold_sql"):
        gold = GoldRow.model_validate(row)
        added |= {"benchmark": "spider2", "tables": gold.tables(gold.gold_result)}
    return Question.model_validate({**row, **added})


def _gold(row: Mapping[str, Any], mapped: Collection[str] = (), *, is_needed: bool = True) -> tuple[str, str]:
    """The field that holds the gold query, and the query. One that the option `fields` names goes first."""
    names = [name for name in GOLD_FIELDS if name in mapped] or GOLD_FIELDS
    golds = {name: row[name] for name in names if name in row and str(row[name]).strip()}
    # In Spider, `sql` is a parse tree.
    if str(golds.get("sql")).startswith("{"):
        del golds["sql"]
    if not golds:
        if is_needed:
            raise ValueError("SQL (BIRD) or query (Spider): the gold query is missing")
        return "", ""
    first, gold = next(iter(golds.items()))
    if not isinstance(gold, str):
        raise ValueError(f"{first}: the gold query must be text")
    for name, other in golds.items():
        if isinstance(other, str) and _words(other) != _words(gold):
            raise ValueError(
                f"{first} and {name} hold different queries, so the gold is ambiguous: "
                "name its column with the option fields.SQL (BIRD's rule) or fields.query (Spider's)"
            )
    return first, gold.strip()


def _words(sql: str) -> list[str]:
    return sql.strip().removesuffix(";").split()


def _turns(position: int, row: Mapping[str, Any]) -> list[Question | str]:
    """For each turn, its question or why it has none. `final` states the whole goal, so it is not read."""
    if not isinstance(row["interaction"], list):
        raise ValueError("interaction: must be a list of turns")
    if not row["interaction"]:
        raise ValueError(NO_TURNS)
    found: list[Question | str] = []
    said: list[str] = []
    for number, turn in enumerate(row["interaction"]):
        utterance = turn.get("utterance") if isinstance(turn, dict) else None
        try:
            if len(said) < number:
                raise ValueError(f"it follows turn {len(said)}, which has no utterance")
            if not (isinstance(utterance, str) and utterance.strip()):
                raise ValueError("utterance: must be text that is not blank")
            said.append(utterance.strip())
            added = {"id": f"d{position}t{number}", "benchmark": "spider", "earlier": tuple(said[:-1])}
            added |= {"question": utterance, "gold": _gold(_without_nulls(turn))[1]}
            found.append(Question.model_validate({**row, **_UNSET, **added}))
        except ValueError as error:
            found.append(f"interaction.{number}: {_cause(error)}")
    return found


def _spider2_question(row: Mapping[str, Any], release: Release) -> Question:
    own = _Spider2Row.model_validate(row)
    added: dict[str, Any] = {**_UNSET, "id": own.instance_id, "db_id": own.db, "benchmark": "spider2"}
    added["evidence"] = ""
    try:
        if own.external_knowledge:
            added["evidence"] = release.document(own.external_knowledge)
        if not cloud_of(own.instance_id):
            added |= {"tables": release.tables(own.instance_id), "gold": release.query(own.instance_id)}
    except InputError as error:
        added["unrunnable"] = str(error)
    if cloud := cloud_of(own.instance_id):
        added["unrunnable"] = f"its database is on {cloud}: only the tasks on SQLite, local..., can run"
    return Question.model_validate({**row, **added})
