"""A SQL task as a Harbor folder, graded by the same code as here."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import taskbay_tools
from taskbay.adapters.export import write_harbor_task
from taskbay.adapters.sql.options import SqlOptions
from taskbay.model import Task
from taskbay_tools.sql_grade import Rule

_SCRIPTS = Path(__file__).with_name("scripts")
_SERVER = Path(__file__).parents[2]
_SERVER_FILES = (
    "adapters/sql/faults.py",
    "adapters/sql/pool.py",
    "grading/faults.py",
    "grading/procedure.py",
)
_ANSWER = "/app/answer.sql"
_INSTRUCTIONS = f"""The SQLite database is /app/database.sqlite. Explore it like this:

    python3 /app/run_sql.py 'SELECT ...'

Then write one SQL query that answers the question to {_ANSWER}.
Only that query is graded, by the rows it returns on an untouched copy of the database."""


def export_task(
    folder: Path, task: Task, gold: str, databases: Sequence[Path], rule: Rule, options: SqlOptions
) -> None:
    copies = {f"databases/{number}.sqlite": path for number, path in enumerate(databases)}
    key = {
        "gold": gold,
        "databases": list(copies),
        "rule": asdict(rule),
        "seconds": options.query_timeout_seconds,
        "memory_mb": options.query_memory_mb,
    }
    write_harbor_task(
        folder,
        task,
        instruction=f"{task.prompt}\n\n{_INSTRUCTIONS}",
        config={
            "artifacts": [_ANSWER],
            "environment": {
                "docker_image": options.export_image,
                "workdir": "/app",
                "network_mode": "no-network" if options.export_network == "none" else None,
            },
            # In a container of its own, so that the agent cannot have changed Python or the reward file.
            "verifier": {
                "environment_mode": "separate",
                "timeout_sec": 60 + 8 * len(databases) * options.query_timeout_seconds,
            },
        },
        environment={"run_sql.py": _SCRIPTS / "run_sql.py", **_with_logs({"database.sqlite": databases[0]})},
        tests={
            "test.sh": _SCRIPTS / "test.sh",
            "verify.py": _SCRIPTS / "verify.py",
            "key.json": json.dumps(key, indent=2),
            "taskbay_tools": Path(taskbay_tools.__file__).parent,
            **{f"taskbay/{name}": _SERVER / name for name in _SERVER_FILES},
            **_with_logs(copies),
        },
        solution={"solve.sh": f"#!/bin/sh\nprintf '%s' {shlex.quote(gold)} > {_ANSWER}\n"},
    )


def _with_logs(databases: dict[str, Path]) -> dict[str, Path]:
    """A write-ahead log may hold committed rows."""
    logs = {f"{name}-wal": Path(f"{path.resolve()}-wal") for name, path in databases.items()}
    return databases | {name: log for name, log in logs.items() if log.is_file()}
