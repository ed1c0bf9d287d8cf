"""Installs taskbay into .venv, then runs one of its commands or, given `test`, its tests.

python3 bootstrap.py demo
python3 bootstrap.py test [PYTEST ARGUMENTS]
"""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent
VENV = CHECKOUT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
WITH_TESTS = ".[test]"


def receipt(target: str) -> Path:
    wanted = f"{CHECKOUT} {target}".encode() + (CHECKOUT / "pyproject.toml").read_bytes()
    return VENV / f"installed-{hashlib.sha256(wanted).hexdigest()[:12]}"


def install(target: str) -> None:
    """Does nothing if `target`, or more, is installed from pyproject.toml as it is now."""
    if PYTHON.exists() and (receipt(target).exists() or receipt(WITH_TESTS).exists()):
        return
    print(f"Installing taskbay into {VENV} ...", file=sys.stderr)
    if not PYTHON.exists() and not succeeds(sys.executable, "-m", "venv", VENV):
        # Debian's Python cannot put pip into a new environment, but its own pip can install there.
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", VENV], check=True)
    has_pip = succeeds(PYTHON, "-m", "pip", "--version")
    pip = [str(PYTHON), "-m", "pip"] if has_pip else [sys.executable, "-m", "pip", "--python", str(PYTHON)]
    options = ["--quiet", "--disable-pip-version-check", "--editable", target]
    subprocess.run([*pip, "install", *options], cwd=CHECKOUT, check=True)
    receipt(target).touch()


def succeeds(*command: object) -> bool:
    return subprocess.run(list(map(str, command)), capture_output=True).returncode == 0


def main(command: str = "--help", *arguments: str) -> int:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"taskbay needs Python 3.11 or later, and this is {sys.version.split()[0]}.")
    try:
        install(WITH_TESTS if command == "test" else ".")
    except subprocess.CalledProcessError:
        sys.exit("The installation failed: see the messages above.")
    if command == "test":
        workers = str(min(8, (os.cpu_count() or 1) + 1))
        pytest = [str(PYTHON), "-m", "pytest", "-q", "-n", workers, "--dist", "worksteal"]
        return subprocess.call([*pytest, *arguments], cwd=CHECKOUT)
    taskbay = [str(PYTHON), "-m", "taskbay", command, *arguments]
    # Where it can, taskbay takes this process's place, so that signals reach it.
    return subprocess.call(taskbay) if os.name == "nt" else os.execv(PYTHON, taskbay)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
