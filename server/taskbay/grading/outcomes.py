"""Between the procedure's runs, and the outcomes and errors that adapters give."""

import traceback

from pydantic import Field, InstanceOf

from taskbay.grading.faults import TABLE, Evidence, Fault, GradingError, Run
from taskbay.model import (
    InfraError,
    InputError,
    Outcome,
    Scored,
    TaskbayError,
    UngradableError,
    Unscored,
    describe,
    printable,
    sole_cause,
)
from taskbay.sandboxes.base import SandboxBrokenError, SandboxFileError, SandboxFileMissingError

ERROR_FILE = "private/error.txt"


class Undecided(Unscored):
    """A run with no verdict. It is null unless the procedure finds that the fault is the submission's."""

    run: InstanceOf[Run] = Field(exclude=True, repr=False)


def report(run: Run) -> Outcome:
    """What `Adapter.grade` returns for `run`."""
    if run.has_verdict:
        return Scored(reward=run.reward, reason=run.reason, info=run.info, files=run.files)
    return Undecided(reason=str(run.reason), info=run.info, files=run.files, run=run)


def run_of_outcome(outcome: Outcome) -> Run:
    if isinstance(outcome, Undecided):
        return outcome.run
    if isinstance(outcome, Unscored):
        return Run(0, outcome.reason, Fault.UNGRADABLE, outcome.info, outcome.files)
    return Run(outcome.reward, outcome.reason, None, outcome.info, outcome.files)


def run_of_error(error: BaseException) -> Run:
    error = sole_cause(error)
    if isinstance(error, GradingError):
        files = {"private/output.txt": printable(error.output).encode()} if error.output else {}
        return error.as_run(files=files)
    if isinstance(error, SandboxBrokenError):
        return Run(reason=f"the agent left its sandbox unusable: {error}", failure=Fault.NO_VERDICT)
    if isinstance(error, SandboxFileMissingError):  # The agent may have removed it, or never written it.
        return Run(reason=f"a file that grading needs is missing: {error}", failure=Fault.NO_VERDICT)
    if isinstance(error, UngradableError):
        return Run(reason=str(error), failure=Fault.UNGRADABLE)
    if isinstance(error, InfraError | InputError | SandboxFileError):
        return Run(reason=str(error), failure=Fault.MACHINERY)
    fault = Fault.MACHINERY if isinstance(error, OSError) else Fault.UNGRADABLE
    return Run(reason=describe(error), failure=fault, files=error_files(error))


def error_files(error: BaseException) -> dict[str, bytes]:
    """An unexpected error's message may quote a `Key`, so it is kept only in the episode's private files."""
    if isinstance(sole_cause(error), TaskbayError):
        return {}
    return {ERROR_FILE: printable("".join(traceback.format_exception(error))).encode()}


def unscored(error: BaseException) -> Unscored:
    """For an error that no submission can have caused."""
    return Unscored(reason=describe(error), files=error_files(error))


def final_outcome(run: Run, why_unscored: str | None = None) -> Outcome:
    """`info` always has `raw_reward`: what the benchmark's own grader says, with no control or guard."""
    is_ours = run.fault is not None and TABLE[run.fault].zero_needs is Evidence.NEVER
    info = {"raw_reward": None if is_ours else float(run.reward), **run.info}
    # Not validated again: a flaw in an adapter's details must not cost the reward.
    if why_unscored:
        return Unscored.model_construct(reason=why_unscored, info=info, files=run.files)
    return Scored.model_construct(reward=float(run.reward), reason=run.reason, info=info, files=run.files)
