"""The audit of one task: its checks, in order, and the verdict that they add up to."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from taskbay.bay import Bay
from taskbay.episodes.verdicts import Verdict
from taskbay.model import InputError, describe, suggest
from taskbay.runs.audit.cheats import cheat_findings
from taskbay.runs.audit.leaks import leak_findings
from taskbay.runs.audit.prompts import prompt_findings
from taskbay.runs.audit.subject import Subject
from taskbay.runs.batches import Play, is_full, play, reward_findings, verdict_of

CHEATS = ("junk", "conftest", "runner", "system")
CHECKS = ("gold", "noop", "flaky", "leak", "prompt", *CHEATS)
# A root agent fools nearly every verifier that shares its sandbox in this way, so it tells no tasks apart.
DEFAULT_CHECKS = tuple(check for check in CHECKS if check != "system")
DEFAULT_REPEAT = 6


def choose_checks(only: Sequence[str], skipped: Sequence[str]) -> list[str]:
    """Each item may be several names, with commas. `all` stands for every one."""
    wanted, unwanted = ([name.strip() for it in given for name in it.split(",")] for given in (only, skipped))
    for name in {*wanted, *unwanted} - {*CHECKS, "all"}:
        raise InputError(f"there is no check {name!r}. {suggest(name, CHECKS)}")
    wanted = list(CHECKS if "all" in wanted else wanted or DEFAULT_CHECKS)
    if "all" in unwanted or not (chosen := [it for it in CHECKS if it in wanted and it not in unwanted]):
        raise InputError("--check and --skip leave no check to run")
    return chosen


async def audit_task(
    bay: Bay,
    ref: str,
    checks: Collection[str] = DEFAULT_CHECKS,
    repeat: int = DEFAULT_REPEAT,
    logs: Path | None = None,
) -> Verdict:
    """Stores the verdict too. `repeat` is how often the gold must pass, and `logs` is as in `check_task`."""
    golds: list[Play] = []
    if "gold" in checks or "flaky" in checks:
        for number in range(repeat if "flaky" in checks else 1):
            golds.append(await play(bay, ref, "gold", number, logs))
            if not golds[-1].is_conclusive or golds[-1].reward != golds[0].reward:
                break
    needs_noop = any(check in checks for check in ("noop", *CHEATS))
    noops = [await play(bay, ref, "noop", 0, logs)] if needs_noop else []
    findings, gaps = reward_findings(golds, noops)
    findings = [finding for finding in findings if finding.check in checks]
    # Where doing nothing passes or gets no score, a cheat shows nothing more.
    can_cheat = all(noop.reward is not None and not is_full(noop.reward) for noop in noops)
    cheats = [check for check in CHEATS if check in checks]
    if cheats and not can_cheat and "noop" not in checks:
        gaps.append(f"{', '.join(cheats)}: cannot be tried, as doing nothing does not fail")
    if "leak" in checks or "prompt" in checks or (cheats and can_cheat):
        with _noting(gaps, "the task could not be looked into"):
            subject = await Subject.load(bay, ref)
            await subject.watch_solution()
            if subject.opening.needs_sandbox:
                async with subject.episode() as episode:
                    sandbox = bay.episode_sandbox(episode)
                    await subject.read_originals(sandbox)
                    if "leak" in checks:
                        with _noting(gaps, "leak"):
                            findings += await leak_findings(subject, sandbox)
            if "prompt" in checks:
                findings += prompt_findings(subject)
            for check in cheats if can_cheat else ():
                with _noting(gaps, check):
                    findings += [finding async for finding in cheat_findings(subject, check)]
    verdict = verdict_of(ref, "audit", findings, gaps)
    await bay.record_verdict(verdict)
    return verdict


@contextmanager
def _noting(gaps: list[str], what: str) -> Iterator[None]:
    """A check that cannot be made is no finding, and no pass."""
    try:
        yield
    except Exception as error:
        reason = describe(error)
        if not any(reason in gap for gap in gaps):
            gaps.append(f"{what}: {reason}")
