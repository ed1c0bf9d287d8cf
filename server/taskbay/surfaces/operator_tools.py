"""The operator's tools as a client sees them: descriptions, arguments and results."""

from pydantic import ConfigDict, Field, field_validator

from taskbay.catalog.tables import DEFAULT_ROWS
from taskbay.episodes.arguments import Arguments
from taskbay.episodes.tools import Text
from taskbay.episodes.views import Status, Step
from taskbay.model import Frozen, JsonObject, Limits, System


class _Lenient(Arguments):
    # SQL task ids, cursors and some facet values look like numbers, and clients send them as such.
    model_config = ConfigDict(coerce_numbers_to_str=True)


class OfTask(_Lenient):
    task: str = Field(description="A ref, NAME/ID.")


class OfEpisode(Arguments):
    episode: str


class _Filtered(_Lenient):
    taskset: str | None = None
    filters: dict[str, str | list[str]] = Field({}, description="Facet name to a value or a list of values.")

    @field_validator("filters", mode="before")
    @classmethod
    def _without_nulls(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        return {facet: wanted for facet, wanted in given.items() if wanted is not None}


class ListTasksets(Arguments):
    """Start here: the task sets being served, with their facets, reward design and rows that failed to
    load. Then use search_tasks."""


class SearchTasks(_Filtered):
    """Find tasks that have every word of the query; with none, list them. Pass next_cursor as cursor for
    more, and a hit's ref to get_task or start_episode."""

    query: str = ""
    limit: int = Field(20, ge=0)
    cursor: str | None = None


class RandomTask(_Filtered):
    """Pick one task at random. The same seed gives the same task."""

    seed: int | None = None


class GetTask(OfTask):
    """Read a task before working on it: brief, the agent's exact prompt, set-up, and whether it can run
    here. Then use get_grading or start_episode."""


class GetGrading(OfTask):
    """Read how a task's reward is decided. The answers are withheld."""


class ListTaskFiles(OfTask):
    """List a task's workspace as the agent finds it, with no episode. Read one with read_task_file."""

    path: str = Field("", description="A folder in the workspace.")
    offset: int = 0
    limit: int = 200


class ReadTaskFile(OfTask):
    """Read a workspace file with no episode: text, a document's text, or an image. offset and limit
    count bytes, up to 50 KB a call."""

    path: str
    offset: int = 0
    limit: int | None = None


class ListTables(OfTask):
    """List the tables of a task's databases, with columns and row counts. Read one with read_table."""

    system: str | None = None
    limit: int = DEFAULT_ROWS
    offset: int = 0


class ReadTable(OfTask):
    """Read up to 500 rows of a task's untouched table. For a query, use start_episode and run_sql."""

    table: str
    system: str | None = None
    limit: int = DEFAULT_ROWS
    offset: int = 0


class StartEpisode(OfTask):
    """Begin an attempt at a task. Follow its prompt with its tools, then submit. If status is `starting`,
    wait with get_episode. A limit of 0 is none; with auto_submit, work is graded when a limit ends it."""

    max_steps: int | None = None
    timeout_minutes: float | None = None
    auto_submit: bool | None = None


class _Waiting(OfEpisode):
    wait_seconds: float | None = Field(None, ge=0)


class GetEpisode(_Waiting):
    """An episode's status, reward and steps (from offset). wait_seconds, up to 45, waits for a start or
    a grade, or for a running episode to end. A null reward is no score, never a 0: read reason."""

    offset: int = Field(0, ge=0)


class EndEpisode(_Waiting):
    """Give an episode up and free its sandbox. To get a reward, use submit instead."""


class Regrade(_Waiting):
    """Grade an `unscored` episode's stored submission again, once the cause is fixed. A score is final."""


class ListEpisodes(_Lenient):
    """List episodes, newest first, to find one or compare rewards. get_episode shows its steps."""

    task: str | None = None
    status: Status | None = None
    run: str | None = None
    limit: int = Field(50, ge=0)
    offset: int = Field(0, ge=0)


class Grade(Arguments):
    """Grade a query, a text or a patch in one call, with no episode to start. If status is `grading`,
    wait with get_episode."""

    task: str = Field(coerce_numbers_to_str=True)
    answer: Text


class EpisodeOutcome(Frozen):
    episode: str
    status: Status
    reward: float | None
    reason: str | None
    info: JsonObject


class Submitted(EpisodeOutcome):
    prompt: str | None = None
    """The next step's, if the task goes on."""


class Started(Frozen):
    episode: str
    task: str
    status: Status
    reason: str | None
    prompt: str
    system_prompt: str | None
    tools: tuple[str, ...]
    systems: tuple[System, ...]
    limits: Limits
    agent_url: str | None = None
    agent_token: str | None = None


class Transcript(EpisodeOutcome):
    task: str
    prompt: str | None
    """While there is work to do."""
    systems: tuple[System, ...]
    answer: str | None
    files: list[str]
    step_count: int
    steps: list[Step]
    next_offset: int | None
