"""A task's tests/ and solution/ folders, as `audit` looks for them."""

from pathlib import Path

from taskbay.adapters.harbor.folder import TaskFolder, select
from taskbay.adapters.rows import reading
from taskbay.adapters.secrets import Kind, Secret, Secrets, kind_by_name

_PATHS = ("/tests", "/solution", "/logs/verifier", "/logs/agent/oracle.txt")
_CODE = {".sh", ".py", ".js", ".ts", ".rb", ".pl", ".go", ".rs", ".c", ".cpp", ".java", ".r", ".sql"}
_PATCHES = {".patch", ".diff"}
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
                found[path] = Secret(kind=_kind(top, Path(name)), name=f"{top}/{name}", content=content)
    return Secrets(items=tuple(found.values()), paths=_PATHS)


def _kind(top: str, name: Path) -> Kind:
    is_code, kind = name.suffix.lower() in _CODE | _PATCHES, kind_by_name(str(name))
    if is_code and top == "solution":
        return "solution"
    if is_code:
        return "data" if kind == "data" else "tests"
    return "gold" if kind == "gold" else "data"
