"""Compares `taskbay check` with PyPI's `harbor`: the oracle's and the no-op's reward on each task.

    python benchmarks/harbor_parity.py TASKS --harbor VENV/bin/harbor
    python benchmarks/harbor_parity.py SOURCE --harbor VENV/bin/harbor --export --limit 1

TASKS is a Harbor task or a folder of them. With --export, SOURCE is exported first (further arguments go
to `taskbay export`), and the oracle must also earn 1 and the no-op 0. Exits 1 on any difference.

With no image registry, give both programs the same stand-in base image, drop the `RUN` lines that install
packages, and pass --default-network: Harbor cannot enforce `network_mode` without pulling an image.
"""

import argparse
import json
import math
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

Rewards = tuple[float | None, float | None]
"""The oracle's and the no-op's. None is no score."""

TASKBAY = Path(sys.executable).with_name("taskbay")


def taskbay_rewards(tasks: Path, home: Path, jobs: int) -> dict[str, Rewards]:
    command = [TASKBAY, "check", tasks, "--format=harbor", "--sandbox=docker", f"-j{jobs}", "--json"]
    env = os.environ | {"TASKBAY_HOME": str(home)}
    done = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True)
    subprocess.run([TASKBAY, "clean"], env=env, stdout=subprocess.DEVNULL)
    if done.returncode not in (0, 1):
        sys.exit("taskbay check failed")
    rows = map(json.loads, done.stdout.splitlines())
    return {row["task"].partition("/")[2]: (row["gold"], row["noop"]) for row in rows}


def harbor_rewards(harbor: str, agent: str, tasks: Path, out: Path, jobs: int) -> dict[str, float | None]:
    command = [harbor, "run", "-p", tasks, "-a", agent, "-o", out, "--job-name", agent, f"-n{jobs}", "-qy"]
    subprocess.run(command, env=os.environ | {"HARBOR_TELEMETRY": "0"}, stdout=sys.stderr, check=True)
    rewards = {}
    for file in (out / agent).glob("*/result.json"):
        trial = json.loads(file.read_text())
        name = Path(trial["task_id"]["path"]).name
        if error := trial["exception_info"]:
            print(f"harbor, {agent}, {name}: {error['exception_message'][-500:]}", file=sys.stderr)
        metrics = (trial["verifier_result"] or {}).get("rewards") or {}
        rewards[name] = next(iter(metrics.values())) if len(metrics) == 1 else metrics.get("reward")
    return rewards


def with_default_network(tasks: Path, copy: Path) -> Path:
    shutil.copytree(tasks, copy, symlinks=True)
    for file in copy.rglob("task.toml"):
        file.write_text(re.sub(r"(?m)^(network_mode|allow_internet) *=.*$", "", file.read_text()))
    return copy


def agree(ours: Rewards, theirs: Rewards) -> bool:
    pairs = zip(ours, theirs, strict=True)
    return all(a == b if a is None or b is None else math.isclose(a, b, abs_tol=1e-9) for a, b in pairs)


def report(ours: dict[str, Rewards], theirs: dict[str, Rewards], must_be: Rewards | None) -> bool:
    names = sorted(ours.keys() | theirs.keys())
    same = [it for it in names if it in ours and it in theirs and agree(ours[it], theirs[it])]
    sound = [name for name in same if agree(theirs[name], must_be or (1, 0))]
    print("| task | taskbay: oracle, no-op | harbor: oracle, no-op | same |\n|---|---|---|---|")
    for name in names:
        cells = [
            name,
            ours.get(name, "not run"),
            theirs.get(name, "not run"),
            "yes" if name in same else "NO",
        ]
        print(f"| {' | '.join(map(str, cells))} |")
    print(f"\n{len(same)} of {len(names)} tasks agree; {len(sound)} of those have oracle 1 and no-op 0.")
    return bool(names) and len(sound if must_be else same) == len(names)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("source", type=Path)
    parser.add_argument("--harbor", default="harbor", help="the program, from a Python 3.12 environment")
    parser.add_argument("--export", action="store_true", help="export the source, and run what that writes")
    parser.add_argument("--jobs", type=int, default=2, help="trials at a time")
    parser.add_argument(
        "--default-network",
        action="store_true",
        help="give Harbor copies without network_mode: to enforce it, Harbor must pull an image",
    )
    arguments, export_arguments = parser.parse_known_args()
    if export_arguments and not arguments.export:
        parser.error(f"unknown arguments: {' '.join(export_arguments)}")
    with TemporaryDirectory() as name:
        scratch, tasks = Path(name), arguments.source.resolve()
        if arguments.export:
            tasks = scratch / "exported"
            command = [TASKBAY, "export", arguments.source, "--to", tasks, *export_arguments]
            env = os.environ | {"TASKBAY_HOME": str(scratch / "home")}
            subprocess.run(command, env=env, stdout=sys.stderr, check=True)
        ours = taskbay_rewards(tasks, scratch / "home", arguments.jobs)
        if arguments.default_network:
            tasks = with_default_network(tasks, scratch / "copy" / tasks.name)
        oracle, noop = (
            harbor_rewards(arguments.harbor, agent, tasks, scratch / "jobs", arguments.jobs)
            for agent in ("oracle", "nop")
        )
    theirs = {name: (oracle.get(name), noop.get(name)) for name in oracle.keys() | noop.keys()}
    return 0 if report(ours, theirs, (1, 0) if arguments.export else None) else 1


if __name__ == "__main__":
    sys.exit(main())
