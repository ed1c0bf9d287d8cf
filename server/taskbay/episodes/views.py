"""What is told about an episode."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from pydantic import BaseModel

from taskbay.model import Frozen, JsonObject, Opening

Status = Literal["starting", "running", "grading", "scored", "unscored", "abandoned"]
OPEN_STATUSES = ("starting", "running", "grading")
TIME_LIMIT = "the time limit of"
"""How the reason starts if that ended the episode."""
LOST = "its server stopped before the work was submitted"
OUT_OF_MONEY = "its run was stopped by --max-cost before the work was submitted"


class EpisodeSummary(Frozen):
    episode: str
    task: str
    status: Status
    reward: float | None = None
    reason: str | None = None
    """Why it ended as it did or, while it is starting, what it waits for."""
    info: JsonObject = {}
    step_count: int = 0
    started: float
    """Seconds since the epoch, as all times here."""
    ended: float | None = None
    facets: dict[str, tuple[str, ...]] = {}
    run: str | None = None
    sample: int | None = None
    parent: str | None = None
    """The episode that it was forked from."""
    notes: JsonObject = {}
    """What the harness recorded, such as token counts."""
    reference: bool = False
    """It is a check of the task and no attempt. Its steps, answer and files are withheld."""

    @property
    def is_over(self) -> bool:
        return self.status not in OPEN_STATUSES


class EpisodeView(Opening, EpisodeSummary):
    answer: str | None = None


class Step(BaseModel, defer_build=True, extra="forbid", hide_input_in_errors=True):
    number: int
    tool: str
    arguments: JsonObject
    result: str
    is_error: bool
    started: float
    seconds: float


class EpisodeDetail(EpisodeView):
    steps: list[Step]
    files: list[str]
    """Names for `Bay.read_episode_file`: the submitted patch, a screenshot."""


class Forks(Frozen):
    episodes: list[EpisodeDetail]


class EpisodePage(Frozen):
    episodes: list[EpisodeSummary]
    total: int
    next_offset: int | None


class Result(NamedTuple):
    """What reports need of an episode. A long run's are read many times faster than its summaries."""

    episode: str
    task: str
    sample: int | None
    status: Status
    reward: float | None
    reason: str | None
    started: float
    ended: float | None
    agent: str | None
    exposed: int
    """1 if the agent could have read the answers, else 0."""
    prompt_tokens: int
    completion_tokens: int
    facets: Mapping[str, tuple[str, ...]]
    steps: int = 0
    step: int | None = None
    """Of the training run that played it."""
    parent: str | None = None
    flagged: int = 0
    """1 if an audit has found something in it, else 0."""
    cached_tokens: int = 0
    cost: float | None = None
    """In US dollars, of its model's calls that have a price. None if none has."""
    unpriced: int = 0
    """1 if some of its model's calls have no price, else 0."""
    judge_prompt_tokens: int = 0
    judge_completion_tokens: int = 0
    judge_cached_tokens: int = 0
    judge_cost: float | None = None


class Origin(NamedTuple):
    """Where an episode's task came from."""

    source: str | None
    """Its path, if that was recorded."""
    is_served: bool
    """Whether the episode's ref names that same question on this server."""


class Usage(Frozen):
    """What a model was used for, in every attempt: those that were replaced or stopped were paid for too."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    """They are among the prompt tokens."""
    cost: float | None
    """In US dollars, of the calls that have a price. None if none has."""
    unpriced: int
    """Episodes with calls that have no price, and that `cost` therefore lacks."""


class RunCard(Frozen):
    name: str
    started: float
    updated: float
    episodes: int
    """Every attempt, also those that were interrupted or done again."""
    replaced: int = 0
    """Of those, the ones that another attempt stands for."""
    flagged: int = 0
    """Of those, the ones in which an audit has found something."""


class Load(NamedTuple):
    """What one server has in hand."""

    open: Mapping[str, int]
    """Episodes by status, as is `ended`."""
    ended: Mapping[str, int]
    sandboxes: int
    """Episodes that hold sandboxes."""
    max_sandboxes: int
    queued: int
    pending_writes: int
    write_error: str | None
    """Why the store cannot be written at the moment."""
