"""What `check` and `audit` last said of each task, kept for as long as the task stays the same."""

import json
import time
from collections.abc import Mapping
from typing import Literal

from pydantic import Field

from taskbay.episodes.database import Database
from taskbay.episodes.values import strict_json
from taskbay.model import Frozen, printable


class Finding(Frozen):
    """One thing that is wrong. Surfaces show it, so it quotes nothing of a `Key`."""

    check: str
    evidence: str


class Verdict(Frozen):
    task: str
    command: Literal["check", "audit"]
    ok: bool | None
    """None if the task could not be examined, which says nothing for it or against it."""
    findings: tuple[Finding, ...] = ()
    reason: str | None = None
    """What could not be examined, and why."""
    ended: float = Field(default_factory=time.time)


class Verdicts:
    """A task is known here by its ref and a digest of its content."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def record(self, verdict: Verdict, digest: str) -> None:
        # A day when the engine is down must not clear a task that has failed.
        sql = (
            "INSERT INTO verdicts VALUES (?, ?, ?, ?, ?, ?, ?) "
            "ON CONFLICT (task, digest, command) DO UPDATE SET ok = excluded.ok, "
            "findings = excluded.findings, reason = excluded.reason, ended = excluded.ended "
            "WHERE excluded.ok IS NOT NULL OR ok IS NULL"
        )
        findings = strict_json([finding.model_dump() for finding in verdict.findings])
        said = (verdict.ok, findings, verdict.reason and printable(verdict.reason), verdict.ended)
        await self._database.write((sql, (verdict.task, digest, verdict.command, *said)))

    async def of_task(self, task: str) -> Mapping[str, list[Verdict]]:
        """By digest: that of `check`, then that of `audit`."""
        sql = "SELECT * FROM verdicts WHERE task = ? ORDER BY command = 'audit'"
        verdicts: dict[str, list[Verdict]] = {}
        for row in await self._database.read(sql, task):
            fields = {**dict(row), "findings": json.loads(row["findings"])}
            verdicts.setdefault(fields.pop("digest"), []).append(Verdict(**fields))
        return verdicts

    async def failures(self) -> set[tuple[str, str]]:
        """Refs, each with a digest under which it has failed."""
        rows = await self._database.read("SELECT task, digest FROM verdicts WHERE ok = 0")
        return {(task, digest) for task, digest in rows}
