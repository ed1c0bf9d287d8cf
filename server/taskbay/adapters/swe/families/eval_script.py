"""The `eval_script` of a swebench 5 row, cut at its markers into the parts of a `Suite`."""

import re

from taskbay.adapters.swe.verifier.results import END, EXIT_STATUS, START

_MARKER = r"""^(?::|echo) ['"]{}['"] *$"""
_RECORD = re.compile(r"^git (status|show|(-c \S+ )?diff [0-9a-f]{7,})\n", re.MULTILINE)
_APPLY = re.compile(r"^git apply [^\n<]*<<'?\w+'?$", re.MULTILINE)
_PLAIN_PYTEST = re.compile(r"(pytest|tox) [^\n;&|<>#]*")


def parts(script: str, usual_install: str) -> dict[str, str]:
    """The `prelude`, `command` and `install`.

    A line that is the repository's `usual_install` becomes the suite's, which can do without a network.
    """
    before, command = _cut(script, START)
    if not command:
        before, command = "", script
    command, after = _cut(command, END)
    # These lines only print the submission's text, which no parser should see.
    before = _RECORD.sub("", before)
    # A script goes on after an error, and the old tests may pass under the names of the hidden ones.
    before = _APPLY.sub(r"\g<0> || exit", before)
    lines = before.split("\n")
    install = usual_install if usual_install in lines else ""
    if install:
        lines.remove(install)
    command = command.strip("\n")
    if _PLAIN_PYTEST.fullmatch(command):
        command += ' --junitxml="$TASKBAY_REPORT"'
    # Some parsers take names from the shell's trace, so it must show the script's lines and none of ours.
    prelude = ["set -uxo pipefail", *lines, "taskbay_flags=$-", "set +x"]
    resume_trace = "case $taskbay_flags in *x*) set -x ;; esac"
    record_status = ["taskbay_status=$?", "set +x", f"printf '\\n{EXIT_STATUS}: %s\\n' $taskbay_status"]
    return {
        "prelude": "\n".join(prelude),
        "command": "\n".join([resume_trace, command, *record_status, after, "exit $taskbay_status"]),
        "install": install,
    }


def workdir(script: str) -> str:
    """Where a script expects the repository."""
    first_move = re.search(r"^cd (/[\w./-]+)$", script, re.MULTILINE)
    return first_move[1] if first_move and "/testbed" not in script else "/testbed"


def _cut(script: str, marker: str) -> tuple[str, str]:
    found = re.search(_MARKER.format(marker), script, re.MULTILINE)
    return (script[: found.start()], script[found.end() :]) if found else (script, "")
