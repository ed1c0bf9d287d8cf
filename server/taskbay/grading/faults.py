"""The ways in which grading can fall short of a reward, and the table that says when each is a 0."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple


class Fault(Enum):
    WRONG_ANSWER = "the grader gave 0, the patch does not apply, or a limit left nothing to grade"
    TIMED_OUT = "the tests ran out of time, with their share of the processors"
    STARVED = "the tests ran out of time while they waited for a busy machine"
    NO_VERDICT = "the tests crashed or gave no reward, or the sandbox is unusable"
    FILLED_DISK = "this episode's sandbox wrote more than `disk_mb`, or much of a disk that is full"
    MACHINERY = "a sandbox was lost, another filled the disk, or the source cannot be read"
    UNGRADABLE = "the task, its judge, its adapter or the harness is broken"


class Evidence(Enum):
    """What a 0 needs. A control run plays the reference solution or, if there is none, the untouched task."""

    REFERENCE = "the reference solution, if there is one, has passed on this image and machine"
    CONTROL = "a control run has worked on this image and machine"
    FRESH_CONTROL = "a control run works now"
    REFERENCE_FITS = "the reference solution needs at most half the time that the tests really had"
    NEVER = "nothing will do: it is null"


class Rule(NamedTuple):
    retries: int
    """How often the submission is graded again first, each time in a fresh sandbox."""
    zero_needs: Evidence


TABLE = {
    Fault.WRONG_ANSWER: Rule(retries=0, zero_needs=Evidence.REFERENCE),
    Fault.TIMED_OUT: Rule(retries=0, zero_needs=Evidence.CONTROL),
    Fault.STARVED: Rule(retries=1, zero_needs=Evidence.REFERENCE_FITS),
    Fault.NO_VERDICT: Rule(retries=1, zero_needs=Evidence.FRESH_CONTROL),
    Fault.FILLED_DISK: Rule(retries=0, zero_needs=Evidence.FRESH_CONTROL),
    Fault.MACHINERY: Rule(retries=2, zero_needs=Evidence.NEVER),
    Fault.UNGRADABLE: Rule(retries=0, zero_needs=Evidence.NEVER),
}


@dataclass(frozen=True)
class Run:
    """What one run of a grader showed. Its `reason` and `info` quote no secret."""

    reward: float = 0
    """What the submission earns if this stands."""
    reason: str | None = None
    failure: Fault | None = None
    """Why the grader gave no verdict, if it gave none."""
    info: dict[str, Any] = field(default_factory=dict)
    """Two entries have a meaning here: `test_seconds`, and `raw_reward` where upstream's verdict differs."""
    files: dict[str, bytes] = field(default_factory=dict, repr=False)
    usable_seconds: float = 0
    """For starved tests: their time limit, less what they lost by waiting."""

    @property
    def fault(self) -> Fault | None:
        """Its row in the table. None for a reward that stands by itself."""
        if self.failure is None and self.reward == 0:
            return Fault.WRONG_ANSWER
        return self.failure

    @property
    def has_verdict(self) -> bool:
        return self.failure in (None, Fault.WRONG_ANSWER)

    @property
    def has_passed(self) -> bool:
        return self.failure is None and self.reward > 0


class GradingError(Exception):
    """Collecting or grading failed, perhaps through the submission. The message quotes no secret."""

    def __init__(
        self, reason: str, fault: Fault = Fault.NO_VERDICT, *, output: str = "", usable_seconds: float = 0
    ) -> None:
        super().__init__(reason)
        self.fault = fault
        self.output = output
        """What the step printed, which may be secret."""
        self.usable_seconds = usable_seconds

    def as_run(self, reward: float = 0, **details: Any) -> Run:
        """`details` are the run's `info` and `files`."""
        return Run(reward, str(self), self.fault, usable_seconds=self.usable_seconds, **details)
