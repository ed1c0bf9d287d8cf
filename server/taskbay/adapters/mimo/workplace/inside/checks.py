"""Runs one step of a task's own grading code: `python3 -m inside.checks STEP [ARGUMENT]...`.

It prints one JSON object. `{"broken"}` means that the image or the task is at fault, whatever was submitted.
"""

from __future__ import annotations

import contextlib
import errno
import json
import math
import os
import re
import sqlite3
import subprocess
import sys
import traceback
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

EVIDENCE_CHARACTERS = 20_000
_WORKSPACE = Path("workspace").resolve()
_GRADER = Path("grader").resolve()


def ready() -> dict[str, Any]:
    # Checks open databases read-only, which cannot roll back what a killed tool left half written.
    for path in Path("system").glob("*/state.db"):
        with contextlib.suppress(sqlite3.Error), contextlib.closing(sqlite3.connect(path)) as database:
            database.execute("SELECT count(*) FROM sqlite_master")
    _WORKSPACE.mkdir(exist_ok=True)
    try:
        _load("_helpers.py")
    except Exception as error:
        return {"broken": f"its _helpers.py cannot be loaded ({type(error).__name__})"}
    return {}


def protect() -> dict[str, Any]:
    protected = json.loads((_GRADER / "protect.json").read_bytes())
    # An error in the task's own gate passes it, and a folder in the place of a file could cause one.
    changed = [name for name in protected.get("files") or () if not os.path.isfile(_WORKSPACE / name)]
    try:
        changed = changed or _load("_helpers.py")["protect_diff"](_WORKSPACE, protected)
    except Exception as error:
        return {"score": 1, "detail": f"not checked, which upstream counts as a pass: {error!r}"}
    return {"score": int(not changed), "detail": "; ".join(changed)[:1000]}


def rule(function: str) -> dict[str, Any]:
    result = _load("_helpers.py", "check_code.py")[function](_WORKSPACE)
    score = float(result.get("score", 0))
    return {
        "score": min(1, max(0, score)) if math.isfinite(score) else 0,
        "detail": str(result.get("detail", ""))[:1000],
    }


def evidence(name: str) -> dict[str, Any]:
    helpers, path = _load("_helpers.py"), _WORKSPACE / name
    if not path.exists() and "locate_deliverable" in helpers:
        words = [word for word in re.split(r"[·\s_./]+", Path(name).stem) if len(word) > 1]
        path = helpers["locate_deliverable"](_WORKSPACE, *words) or path
    if not path.exists():
        return {"detail": f"===== {name} (missing) ====="}
    if "extract_evidence" in helpers:
        found = helpers["extract_evidence"](path, budget=EVIDENCE_CHARACTERS)
    elif "extract_text" in helpers:
        found = {"text": helpers["extract_text"](path)[:EVIDENCE_CHARACTERS]}
    else:
        return {"broken": "its _helpers.py has no extract_evidence"}
    loss = f"\nNot extracted: {'; '.join(found['loss'])}" if found.get("loss") else ""
    return {"detail": f"===== {path.name} =====\n{found['text'][: 2 * EVIDENCE_CHARACTERS]}{loss}"}


def _load(*names: str) -> dict[str, Any]:
    """The files run as one program, as upstream joins them."""
    lines = ["from pathlib import Path"]
    for name in names:
        lines += (_GRADER / name).read_text(encoding="utf-8").split("\n")
    lines.sort(key=lambda line: not line.startswith("from __future__ import"))
    module = sys.modules["task_checks"] = types.ModuleType("task_checks")
    module.__file__ = str(_GRADER / names[-1])
    exec(compile("\n".join(lines), names[-1], "exec", dont_inherit=True), vars(module))
    return vars(module)


def _may_be_submitted_code(error: BaseException) -> bool:
    """Whether the submission made the failed import, or was meant to supply the module."""
    files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    places = [*files, *map(os.path.abspath, sys.path)]
    return "<string>" in files or any(place.startswith(str(_WORKSPACE)) for place in places)


def main(step: str, *arguments: str) -> None:
    steps: dict[str, Callable[..., dict[str, Any]]] = {
        f.__name__: f for f in (ready, protect, rule, evidence)
    }
    # What a check prints may be the agent's text, so it must not reach the stream that carries the score.
    with open(os.dup(1), "wb") as output:
        for descriptor in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        try:
            result = steps[step](*arguments)
        except (Exception, SystemExit) as error:
            # These may be the machine's doing, so the step ends with no result.
            is_disk_full = isinstance(error, OSError) and error.errno == errno.ENOSPC
            if is_disk_full or isinstance(error, MemoryError | subprocess.TimeoutExpired):
                raise
            result = {"failure": repr(error)[:1000]}
            if isinstance(error, ModuleNotFoundError) and not _may_be_submitted_code(error):
                result = {"broken": f"its checks need the module {error.name}, which the sandbox lacks"}
        output.write(json.dumps(result, ensure_ascii=False).encode(errors="replace"))


if __name__ == "__main__":
    main(*sys.argv[1:])
