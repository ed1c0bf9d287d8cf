"""Shell scripts in a sandbox. Ours run as commands: nothing is uploaded that an agent could change."""

import codecs
import shlex
from collections.abc import Collection, Sequence
from pathlib import Path

from taskbay.grading.faults import GradingError
from taskbay.grading.machine import run_in_time, try_twice
from taskbay.sandboxes.base import Result, Sandbox

ROOT = "root"
SCRIPT_SECONDS = 120
_CLEAR = Path(__file__).with_name("clear.sh").read_text()
LIST_ORPHANS = Path(__file__).with_name("orphans.sh").read_text()
# KNOWN FOLDER... Lists the orphans, and clears the folders if each of those is known.
_CLEAR_IF_QUIET = f"""known=$1
shift
list_orphans() {{
{LIST_ORPHANS}}}
orphans=$(list_orphans)
echo "$orphans"
for orphan in $orphans; do
    case " $known " in *" ${{orphan#orphan:}} "*) ;; *) exit ;; esac
done
{_CLEAR}[ $? -ne 0 ] || echo folders:cleared
"""


def with_arguments(script: str, arguments: Sequence[str]) -> str:
    return f"{shlex.join(['set', '--', *arguments])}\n{script}"


async def run_as_root(sandbox: Sandbox, script: str, *arguments: str) -> Result:
    """Raises `GradingError` if it times out."""
    command, what = with_arguments(script, arguments), "a command around the tests"
    return await run_in_time(sandbox, command, timeout=SCRIPT_SECONDS, what=what, user=ROOT, cwd="/")


async def run_chore(sandbox: Sandbox, script: str, *arguments: str, failure: str) -> Result:
    """As `run_as_root`, for a script that has to succeed. Raises `GradingError` if it fails twice."""

    async def attempt() -> Result:
        result = await run_as_root(sandbox, script, *arguments)
        if not result.ok:
            raise GradingError(failure, output=result.text)
        return result

    return await try_twice(attempt)


async def clear(sandbox: Sandbox, *folders: str) -> None:
    await run_chore(sandbox, _CLEAR, *folders, failure=f"{' and '.join(folders)} cannot be emptied")


async def clear_if_quiet(sandbox: Sandbox, known: Collection[str], *folders: str) -> tuple[set[str], bool]:
    """The orphans, and whether the folders were emptied, which is tried only if all those are `known`."""
    result = await try_twice(lambda: run_as_root(sandbox, _CLEAR_IF_QUIET, " ".join(known), *folders))
    return set(reported(result, "orphan")), "cleared" in reported(result, "folders")


async def upload(sandbox: Sandbox, archive: bytes, folder: str) -> None:
    await try_twice(lambda: sandbox.upload(archive, folder, user=ROOT))


def reported(result: Result, label: str) -> list[str]:
    """The values of a script's `label:value` words. An image's shell may print warnings among them."""
    return [word.partition(":")[2] for word in result.text.split() if word.startswith(f"{label}:")]


def was_saved_on_windows(script: bytes) -> bool:
    return script.startswith(codecs.BOM_UTF8) or script.partition(b"\n")[0].endswith(b"\r")


def as_unix(script: bytes) -> bytes:
    return script.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
