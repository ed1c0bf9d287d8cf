"""Runs our own small scripts in a sandbox, as commands: nothing is uploaded that an agent could change."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from taskbay.grading.machine import run_in_time
from taskbay.sandboxes.base import Result, Sandbox

ROOT = "root"
SCRIPT_SECONDS = 120
CLEAR = Path(__file__).with_name("clear.sh").read_text()
LIST_ORPHANS = Path(__file__).with_name("orphans.sh").read_text()


def with_arguments(script: str, arguments: Sequence[str]) -> str:
    return f"{shlex.join(['set', '--', *arguments])}\n{script}"


async def run_as_root(sandbox: Sandbox, script: str, *arguments: str) -> Result:
    """Raises `GradingError` if it times out."""
    command, what = with_arguments(script, arguments), "a command around the tests"
    return await run_in_time(sandbox, command, timeout=SCRIPT_SECONDS, what=what, user=ROOT, cwd="/")


def reported(result: Result, label: str) -> list[str]:
    """The values of a script's `label:value` words. An image's shell may print warnings among them."""
    return [word.partition(":")[2] for word in result.text.split() if word.startswith(f"{label}:")]
