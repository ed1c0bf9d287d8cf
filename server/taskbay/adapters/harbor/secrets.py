"""A task's tests/ and solution/ folders, as `audit` looks for them."""

from pathlib import Path

from taskbay.adapters.harbor.folder import TaskFolder, select
from taskbay.adapters.rows import reading
from taskbay.adapters.secrets import file_secret
from taskbay.model import Secret, Secrets

_PATHS = ("/tests", "/solution", "/logs/verifier", "/logs/agent/oracle.txt")
_MOST_BYTES = 2**20


def folder_secrets(folder: TaskFolder) -> Secrets:
    found: dict[Path, Secret] = {}
    for step in folder.steps:
        files: dict[tuple[str, str], Path] = {}
        if solution := folder.solution(step):
            files |= {("solution", name): it for name, it in select(folder, [solution], "solve.sh").items()}
        # A verifier's own image may bring the script, so none is required here.
        for layer in folder.tests(step):
            files |= {("tests", it.relative_to(layer).as_posix()): it for it in sorted(layer.rglob("*"))}
        for (top, name), path in files.items():
            if path.is_file() and path not in found:
                with reading(path), path.open("rb") as file:
                    content = file.read(_MOST_BYTES)
                found[path] = file_secret(top, name, content)
    later_prompts = tuple(folder.instruction(step) for step in folder.steps[1:])
    return Secrets(items=tuple(found.values()), paths=_PATHS, later_prompts=later_prompts)
