"""Episodes, their steps and their files, as rows."""

import json
import sqlite3
import time
from collections.abc import Mapping
from typing import NamedTuple

from taskbay.episodes.controls import ControlRuns
from taskbay.episodes.database import Database, Statement, Write
from taskbay.episodes.listings import STORED_STEPS, SUMMARY, Listings, page_bounds, summary_fields
from taskbay.episodes.overviews import Overviews
from taskbay.episodes.values import strict_json
from taskbay.episodes.views import LOST, EpisodeSummary, EpisodeView, Step
from taskbay.model import JsonObject, NotFoundError, Opening, Submission, printable

_OWNERSHIP = "episode, task, digest, grader, server, submission, tested"


class Ownership(NamedTuple):
    """Who has an episode, and what another server needs to take it over."""

    episode: str
    task: str
    digest: str
    grader: str
    server: str
    submitted: bool
    held: tuple[str, ...]
    tested: bool
    """Whether a grader has had the `held` sandboxes."""
    met_full_disk: bool
    """Whether a call of the agent failed on a disk that another had filled."""


class Store:
    def __init__(self, database: Database, server: str) -> None:
        self.database = database
        self.server = server
        self.controls = ControlRuns(database)
        self.listings = Listings(database)
        self.overviews = Overviews(database, self.listings)

    def add(self, view: EpisodeView, digest: str, source: str) -> None:
        sql = (
            "INSERT INTO episodes (episode, task, digest, server, status, started, run, sample, "
            "reference, facets, notes, opening, parent, source) "
            "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
        )
        identity = (view.episode, view.task, digest, self.server, view.status, view.started)
        labels = (view.run, view.sample, view.reference, json.dumps(view.facets), json.dumps(view.notes))
        self.database.write_soon((sql, (*identity, *labels, _opening(view), view.parent, printable(source))))

    def mark_running(self, view: EpisodeView) -> None:
        sql = "UPDATE episodes SET status = 'running', opening = ? WHERE episode = ?"
        self.database.write_soon((sql, (_opening(view), view.episode)))

    def add_step(self, episode: str, step: Step) -> int:
        """Gives the size of its texts."""
        facts = (episode, step.number, printable(step.tool), step.is_error, step.started, step.seconds)
        texts = (strict_json(step.arguments), printable(step.result))
        sql, size = "INSERT INTO steps VALUES (?, ?, ?, ?, ?, ?, ?, ?)", sum(map(len, texts))
        self.database.write_soon((sql, (*facts, *texts)), size=size)
        return size

    def copy_steps(self, parent: str, fork: str) -> None:
        sql = (
            "INSERT INTO steps SELECT ?, number, tool, is_error, started, seconds, arguments, result "
            "FROM steps WHERE episode = ?"
        )
        self.database.write_soon((sql, (fork, parent)))

    def add_submission(self, episode: str, submission: Submission, grader: str, met_full_disk: bool) -> Write:
        sql = (
            "UPDATE episodes SET status = 'grading', answer = ?, submission = ?, grader = ? WHERE episode = ?"
        )
        answer = submission.answer and printable(submission.answer)
        notes = {"state": submission.state, "held": submission.held, "met_full_disk": met_full_disk}
        update = (sql, (answer, json.dumps(notes), grader, episode))
        return self.database.write_soon(update, *_files(episode, "submission", submission.files))

    def mark_tested(self, episode: str) -> Write:
        return self.database.write_soon(("UPDATE episodes SET tested = 1 WHERE episode = ?", (episode,)))

    def end(self, view: EpisodeSummary, files: Mapping[str, bytes]) -> Write:
        sql = (
            "UPDATE episodes SET status = ?, reward = ?, reason = ?, info = ?, ended = ?, "
            f"step_count = max(?, {STORED_STEPS}) WHERE episode = ? AND server = ?"
        )
        outcome = (view.status, view.reward, view.reason, json.dumps(view.info), view.ended, view.step_count)
        if files:  # Apart, so that a file which cannot be stored does not cost the reward.
            self.database.write_soon(*_files(view.episode, "outcome", files))
        return self.database.write_soon((sql, (*outcome, view.episode, self.server)))

    def give_up(self, server: str) -> None:
        """Ends the episodes that a dead server left with no submission."""
        sql = (
            f"UPDATE episodes SET status = 'unscored', reason = ?, ended = ?, step_count = {STORED_STEPS} "
            "WHERE server = ? AND ended IS NULL AND submission IS NULL"
        )
        self.database.write_soon((sql, (LOST, time.time(), server)))

    def annotate(self, episode: str, notes: JsonObject, files: Mapping[str, bytes]) -> None:
        sql = "UPDATE episodes SET notes = json_patch(notes, ?) WHERE episode = ?"
        self.database.write_soon((sql, (json.dumps(notes), episode)), *_files(episode, "harness", files))

    async def take_over(self, ownership: Ownership, status: str, grader: str) -> bool:
        """Makes this the server that grades an episode now in `status`, unless another got there first."""
        sql = (
            "UPDATE episodes SET server = ?, grader = ?, status = 'grading', reason = NULL, ended = NULL "
            "WHERE episode = ? AND server = ? AND status = ?"
        )
        await self.database.write((sql, (self.server, grader, ownership.episode, ownership.server, status)))
        row = await self._row("server, status", ownership.episode)
        return tuple(row) == (self.server, "grading")

    async def view(self, episode: str) -> EpisodeView:
        fields = summary_fields(await self._row(f"{SUMMARY}, answer, opening", episode))
        return EpisodeView(**json.loads(fields.pop("opening")), **fields)

    async def latest(self, episode_or_task: str | None) -> str | None:
        if episode_or_task is None:
            test, values = "1", []
        else:
            test, values = "episode = ? OR (task = ? AND NOT reference)", [printable(episode_or_task)] * 2
        sql = f"SELECT episode FROM episodes WHERE {test} ORDER BY rowid DESC LIMIT 1"
        return next((episode for (episode,) in await self.database.read(sql, *values)), None)

    async def origin(self, episode: str) -> tuple[str, str, str | None]:
        """Its task's ref, the digest of that task's text, and the path of its source."""
        task, digest, source = await self._row("task, digest, source", episode)
        return task, digest, source

    async def ownership(self, episode: str) -> Ownership:
        return _ownership(await self._row(_OWNERSHIP, episode))

    async def busy_servers(self) -> set[str]:
        """The others that have open episodes."""
        sql = "SELECT DISTINCT server FROM episodes WHERE ended IS NULL AND server != ?"
        return {server for (server,) in await self.database.read(sql, self.server)}

    async def ungraded(self) -> list[Ownership]:
        """The open episodes that have a stored submission."""
        sql = f"SELECT {_OWNERSHIP} FROM episodes WHERE ended IS NULL AND submission IS NOT NULL"
        return [_ownership(row) for row in await self.database.read(sql)]

    async def submission(self, episode: str) -> Submission:
        answer, stored = await self._row("answer, submission", episode)
        sql = "SELECT name, data FROM files WHERE episode = ? AND role = 'submission'"
        files = {row["name"]: row["data"] for row in await self.database.read(sql, episode)}
        notes = json.loads(stored)
        return Submission(answer, files, notes["state"], tuple(notes["held"]))

    async def steps(self, episode: str, offset: int, limit: int | None) -> list[Step]:
        columns = ", ".join(Step.model_fields)
        sql = f"SELECT {columns} FROM steps WHERE episode = ? ORDER BY number LIMIT ? OFFSET ?"
        rows = await self.database.read(sql, episode, *page_bounds(limit, offset))
        return [Step(**{**dict(row), "arguments": json.loads(row["arguments"])}) for row in rows]

    async def file_names(self, episode: str) -> list[str]:
        sql = "SELECT DISTINCT name FROM files WHERE episode = ? ORDER BY name"
        return [name for (name,) in await self.database.read(sql, episode)]

    async def public_file_names(self, episode: str) -> list[str]:
        return [name for name in await self.file_names(episode) if not name.startswith("private/")]

    async def file(self, episode: str, name: str) -> bytes:
        sql = "SELECT data FROM files WHERE episode = ? AND name = ? ORDER BY rowid DESC LIMIT 1"
        return bytes((await self.database.read(sql, episode, name))[0][0])

    async def rename_run(self, old: str, new: str) -> None:
        await self.database.write(("UPDATE episodes SET run = ? WHERE run = ?", (new, old)))

    async def _row(self, columns: str, episode: str) -> sqlite3.Row:
        sql = f"SELECT {columns} FROM episodes WHERE episode = ?"
        for row in await self.database.read(sql, printable(episode)):
            return row
        raise NotFoundError(
            f"no episode {episode[:100]!r}: start_episode gives one, list_episodes lists them"
        )


def _opening(view: EpisodeView) -> str:
    return json.dumps(view.model_dump(include=set(Opening.model_fields)))


def _ownership(row: sqlite3.Row) -> Ownership:
    episode, task, digest, grader, server, submission, tested = row
    notes = json.loads(submission or "{}")
    held, met_full_disk = tuple(notes.get("held", ())), notes.get("met_full_disk", False)
    return Ownership(episode, task, digest, grader, server, bool(notes), held, bool(tested), met_full_disk)


def _files(episode: str, role: str, files: Mapping[str, bytes]) -> list[Statement]:
    sql = "INSERT OR REPLACE INTO files VALUES (?, ?, ?, ?)"
    return [(sql, (episode, role, printable(name), data)) for name, data in files.items()]
