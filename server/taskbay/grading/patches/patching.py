"""Puts a patch and the hidden tests into an untouched repository."""

import asyncio
import os
from dataclasses import replace
from typing import NamedTuple

from taskbay.grading.faults import Fault, GradingError
from taskbay.grading.patches.diffs import applicable
from taskbay.grading.patches.shell import Shell, run_chore, script
from taskbay.grading.patches.steering import Guard

_REJECTED = 3
_SUBMODULE = b"160000"


class Patch(NamedTuple):
    diff: bytes = b""
    reverse: bool = False


class _Change(NamedTuple):
    is_new: bool
    index_entry: bytes


async def apply(
    shell: Shell, patch: Patch, test_patch: str, guard: Guard, deliver_to: str = ""
) -> tuple[list[str], list[str]]:
    """Applies the tests, and all of `patch` that `guard` lets through, or saves both as `deliver_to`.

    Gives the paths that were kept and those that were put back. Git itself says which paths a patch
    changes, so none can be smuggled past a parser of ours.
    """
    try:
        hidden = await _stage(shell, "tests", Patch(test_patch.encode()))
    except GradingError as error:  # It may name a hidden file, and the submission has had no part yet.
        if error.fault is Fault.WRONG_ANSWER:
            reason = "the hidden tests do not apply to the image's repository"
            raise GradingError(reason, Fault.UNGRADABLE) from error
        raise GradingError(str(error), Fault.MACHINERY, output=error.output) from error
    changes = await _stage(shell, "patch", patch)
    installed = os.fsdecode(await shell.read(f"{shell.tmp}/installed")).split("\0")[:-1] if changes else []
    guard = replace(guard, hidden=(*guard.hidden, *hidden))
    novelty = {path: change.is_new for path, change in changes.items()}
    discarded = await asyncio.to_thread(guard.discarded, novelty, installed)
    kept = {path: change for path, change in changes.items() if path not in discarded}
    entries = b"".join(change.index_entry for change in [*kept.values(), *hidden.values()])
    await shell.write(f"{shell.tmp}/entries", entries)
    command = script("store", "apply", store=shell.store, tmp=shell.tmp, deliver_to=deliver_to)
    await run_chore(shell, command, "writing the changed files")
    return list(kept), sorted(discarded)


async def _stage(shell: Shell, name: str, patch: Patch) -> dict[str, _Change]:
    if not (diff := applicable(patch.diff)):
        return {}
    await shell.write(f"{shell.tmp}/{name}.diff", diff)
    reverse = "--reverse" if patch.reverse else ""
    command = script("store", "stage", store=shell.store, tmp=shell.tmp, name=name, reverse=reverse)
    await run_chore(shell, command, "reading the patch", rejection=_REJECTED)
    fields = (await shell.read(f"{shell.tmp}/{name}.changes")).split(b"\0")[:-1]
    changes = {}
    for summary, path in zip(fields[::2], fields[1::2], strict=True):
        _, mode, _, blob, status = summary.split()
        if mode != _SUBMODULE:
            changes[os.fsdecode(path)] = _Change(status == b"A", b"%s %s\t%s\0" % (mode, blob, path))
    return changes
