"""Asks the benchmarks' own packages, in a child process.

Their parsers' patterns can take hours on a hostile log, and importing them sets up logging.
"""

import atexit
import json
import subprocess
import sys
import threading
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

from taskbay.grading.faults import Fault, GradingError

_TIMEOUT_SECONDS = 120
_MOST_IDLE = 2


class _Child:
    def __init__(self) -> None:
        # By its path, because importing it as a module would load all of taskbay first.
        command = [sys.executable, str(Path(__file__).with_name("upstream_child.py"))]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        self.timed_out = False

    def exchange(self, request: bytes) -> bytes:
        """The reply's line, which is cut short if the child has ended."""
        assert self._process.stdin and self._process.stdout
        timer = threading.Timer(_TIMEOUT_SECONDS, self._time_out)
        timer.start()
        try:
            self._process.stdin.write(request + b"\n")
            self._process.stdin.flush()
            return self._process.stdout.readline()
        except BrokenPipeError:
            return b""
        finally:
            timer.cancel()

    def close(self) -> None:
        with suppress(BrokenPipeError), self._process:
            self._process.kill()

    def _time_out(self) -> None:
        self.timed_out = True
        self._process.kill()


# A start takes far longer than an answer, so children are kept, by the package that a question names first.
# The other answers depend on what the child has imported before.
_idle: dict[str, deque[_Child]] = {"swebench": deque(), "swesmith": deque()}


def ask(question: str, **arguments: Any) -> Any:
    """Calls the function of that name in `upstream_child`."""
    request = json.dumps([question, arguments]).encode()
    try:
        child = _idle[_package(question)].pop()
    except LookupError:
        reply = None
    else:
        reply = _reply(child, question, request)
    # One that was kept may have been killed meanwhile.
    reply = reply or _reply(_Child(), question, request)
    if reply is None:
        raise GradingError(
            f"the process that runs the benchmark's own code ended ({question})", Fault.MACHINERY
        )
    if "error" in reply:  # A log can cause this, or a time-out, so neither is the machinery's for sure.
        raise GradingError(f"the benchmark's own code failed ({question}: {reply['error']})")
    return reply["answer"]


def _package(question: str) -> str:
    return question.partition("_")[0]


def _reply(child: _Child, question: str, request: bytes) -> dict[str, Any] | None:
    answered = False
    try:
        line = child.exchange(request)
        answered = line.endswith(b"\n")
    finally:
        idle = _idle.get(_package(question))
        if answered and idle is not None and len(idle) < _MOST_IDLE:
            idle.append(child)
        else:
            child.close()
    if answered:
        return dict(json.loads(line))
    if child.timed_out:
        raise GradingError(f"the benchmark's own code took over {_TIMEOUT_SECONDS} s ({question})")
    return None


@atexit.register
def _close_idle() -> None:
    for children in _idle.values():
        while children:
            children.pop().close()
