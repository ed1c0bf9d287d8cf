"""The rule `tests`: an answer's Python code runs in a fresh sandbox, under `checker.py`.

Tests are statements, functions named `test...`, or a `check(candidate)` with an `entry_point`. They cannot
hand the code a function or an object of their own, compare its objects by `==`, or catch its exception
classes by name: the reference then fails, and the task is null. A change to an argument reaches the test only
if the call returns None.
"""

import ast
import builtins
import json
import secrets
import shlex
import sys
import time
import warnings
from contextlib import suppress
from pathlib import Path

from taskbay.adapters.qa import replies
from taskbay.grading.faults import Fault, GradingError
from taskbay.grading.machine import run_in_time
from taskbay.model import Key, Scored, printable
from taskbay.sandboxes.base import Sandbox

_CHECKER = Path(__file__).with_name("checker.py")
_VERDICTS = {
    "passed": None,
    "failed": "the code raised an error or failed a test",
    "exited": "the code ended its process before the tests did",
}
_NO_VERDICTS = {
    "unused": "the tests pass without calling the code",
    "unsupported": "the tests hand the code something that is not plain data, such as a function",
}


class Program(Key):
    """A programming task's private side."""

    tests: str
    solution: str | None = None
    stub: str = ""
    """The start of the program, which the prompt shows and an answer may continue."""
    entry_point: str | None = None

    def names(self) -> list[str]:
        """What the tests take from the code. Raises `SyntaxError` or `ValueError` if they are not Python."""
        if self.entry_point:
            return [self.entry_point]
        return sorted(self._free_names() - self._solution_imports().keys())

    def imports(self) -> str:
        """What the tests use and only the solution imports. From the code, it could be a stand-in."""
        found = self._solution_imports()
        wanted = self._free_names() - {self.entry_point}
        return "".join(f"{found[name]}\n" for name in sorted(wanted & found.keys()))

    def has_unrun_tests(self) -> bool:
        """Whether it has a test method or an async test that nothing names."""
        tree = _parse(self.tests)
        named = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        named |= {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
        members = [member for node in tree.body if isinstance(node, ast.ClassDef) for member in node.body]
        functions = [node for node in members if isinstance(node, ast.FunctionDef)]
        coroutines = [node for node in (*tree.body, *members) if isinstance(node, ast.AsyncFunctionDef)]
        unnamed = {node.name for node in functions} | {node.name for node in coroutines}
        return any(name.startswith("test") for name in unnamed - named)

    def _solution_imports(self) -> dict[str, str]:
        """By the name that each binds."""
        found = {}
        with suppress(SyntaxError, ValueError, RecursionError):
            for node in _parse(self.solution or "").body:
                if isinstance(node, ast.Import | ast.ImportFrom):
                    for alias in node.names:
                        found[alias.asname or alias.name.partition(".")[0]] = ast.unparse(node)
        own = replies.defined_names(self.solution or "")
        return {name: statement for name, statement in found.items() if name not in own}

    def _free_names(self) -> set[str]:
        used, bound, called = set[str](), set[str](), set[str]()
        for node in ast.walk(_parse(self.tests)):
            if isinstance(node, ast.Name):
                (used if isinstance(node.ctx, ast.Load) else bound).add(node.id)
            elif isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
                called.add(node.func.id)
            elif isinstance(node, ast.arg):
                bound.add(node.arg)
            elif isinstance(node, ast.alias):
                bound.add(node.asname or node.name.partition(".")[0])
            elif isinstance(node, ast.FunctionDef | ast.ClassDef | ast.ExceptHandler):
                bound.add(node.name or "")
        given = {*dir(builtins), *(sys.stdlib_module_names - called)}
        # A task may ask for a function with a built-in's name.
        return used - bound - (given - replies.defined_names(self.solution or ""))


async def run_tests(sandbox: Sandbox, program: Program, text: str, seconds: float) -> Scored:
    """Raises `GradingError` if the checker gives no verdict."""
    names = program.names()
    code = printable(replies.code(text, names))
    helpers = _completed(program.stub)
    is_whole = not program.stub or program.entry_point in replies.defined_names(code)
    # The code could write to the checker's output, so each outcome is told by a word that it cannot know.
    tokens = {outcome: secrets.token_hex(16) for outcome in (*_VERDICTS, *_NO_VERDICTS)}
    job = {
        "sources": [helpers, code] if is_whole else [program.stub + code],
        "helpers": f"{helpers}\n{program.imports()}",
        "tests": program.tests,
        "names": names,
        "tokens": tokens,
    }
    checker, job_file = f"{sandbox.scratch}/checker.py", f"{sandbox.scratch}/job.json"
    await sandbox.write(checker, _CHECKER.read_bytes())
    await sandbox.write(job_file, json.dumps(job).encode())
    # With -I, no file that the code writes can be imported by the tests.
    command = shlex.join(["python3", "-I", "-B", checker, job_file])
    started = time.monotonic()
    result = await run_in_time(sandbox, command, timeout=seconds, what="the tests")
    outcome = next((outcome for outcome, token in tokens.items() if token in result.text), None)
    if outcome in _NO_VERDICTS:
        # Only a reference solution that passes can show that the code, not the task, is the cause.
        fault = Fault.NO_VERDICT if program.solution else Fault.UNGRADABLE
        raise GradingError(_NO_VERDICTS[outcome], fault, output=result.text)
    if outcome is None:
        cause = "the image has no python3" if result.exit_code == 127 else "the tests gave no verdict"
        raise GradingError(cause, output=result.text)
    return Scored(
        reward=float(outcome == "passed"),
        reason=_VERDICTS[outcome],
        info={"test_seconds": round(time.monotonic() - started, 3)},
        files={"private/output.txt": result.text.encode()},
    )


def _completed(stub: str) -> str:
    """A stub that ends in a docstring is a program already. One that ends in `def f():` needs a body."""
    for source in (stub, f"{stub}\n        pass\n"):
        with suppress(SyntaxError, ValueError):
            _parse(source)
            return source
    return ""


def _parse(source: str) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They would quote a hidden test.
        return ast.parse(source)
