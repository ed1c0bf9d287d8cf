"""Asks the benchmarks' own packages, in a child process.

Their parsers' patterns can take hours on a hostile log, and importing them sets up logging.
"""

import atexit
from collections import deque
from pathlib import Path
from typing import Any

from taskbay.grading.faults import Fault, GradingError
from taskbay_tools.child import command
from taskbay_tools.parent import Child, ChildError, ChildTimeoutError

_TIMEOUT_SECONDS = 120
_MOST_IDLE = 2
_PROGRAM = str(Path(__file__).with_name("upstream_child.py"))

# A start takes far longer than an answer, so children are kept, by the package that a question names first.
# The other answers depend on what the child has imported before.
_idle: dict[str, deque[Child]] = {"swebench": deque(), "swesmith": deque()}


def ask(question: str, **arguments: Any) -> Any:
    """Calls the function of that name in `upstream_child`."""
    try:
        reply = _reply(question, arguments)
    except ChildTimeoutError:  # A log can cause this, or an error, so neither is the machinery's for sure.
        raise GradingError(f"the benchmark's own code took over {_TIMEOUT_SECONDS} s ({question})") from None
    except ChildError:
        reason = f"the process that runs the benchmark's own code ended ({question})"
        raise GradingError(reason, Fault.MACHINERY) from None
    if "error" in reply:
        raise GradingError(f"the benchmark's own code failed ({question}: {reply['error']})")
    return reply["answer"]


def _reply(question: str, arguments: dict[str, Any]) -> Any:
    idle = _idle.get(question.partition("_")[0])
    if idle:
        try:
            return _ask_and_keep(idle.pop(), (question, arguments), idle)
        except ChildTimeoutError:
            raise
        except (IndexError, ChildError):
            pass  # Another thread took it, or it ended while idle. An exported verifier even reaps it.
    return _ask_and_keep(Child(command(_PROGRAM)), (question, arguments), idle)


def _ask_and_keep(child: Child, request: object, idle: deque[Child] | None) -> Any:
    try:
        reply = child.ask(request, _TIMEOUT_SECONDS)
    except BaseException:
        child.close()
        raise
    if idle is not None and len(idle) < _MOST_IDLE:
        idle.append(child)
    else:
        child.close()
    return reply


@atexit.register
def _close_idle() -> None:
    for children in _idle.values():
        while children:
            children.pop().close()
