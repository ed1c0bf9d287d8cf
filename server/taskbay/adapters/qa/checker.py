"""Usage: checker.py JOB    Runs in the sandbox, on any Python from 3.8, and prints one of the job's tokens.

The tests run in this process, and the answer's code in a child that never holds them or the tokens.
Between the two pass only plain values, and handles that equal nothing. So the code can do no more to a test
than return a value.
"""

from __future__ import annotations

import ast
import builtins
import importlib
import json
import operator
import os
import resource
import signal
import sys
import traceback
from collections import OrderedDict, deque
from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Any, NoReturn

_NOBODY = 65534
_MEMORY_BYTES = 2**31
_MAX_MESSAGE_CHARACTERS = 2**26
_PR_SET_DUMPABLE = 4
_MODULES = getattr(sys, "stdlib_module_names", ("math", "sys", "re", "collections", "itertools"))

# By type: how a value is written as a text or as its items, and how it is made again. Subclasses come first.
_TEXTS: dict[type, tuple[Callable[[Any], str], Callable[[str], Any]]] = {
    int: (hex, lambda text: int(text, 16)),
    float: (float.hex, float.fromhex),
    str: (str.__str__, str),
    bytes: (bytes.hex, bytes.fromhex),
    bytearray: (bytearray.hex, bytearray.fromhex),
    complex: (complex.__repr__, complex),
    range: (
        lambda span: f"{span.start} {span.stop} {span.step}",
        lambda text: range(*map(int, text.split())),
    ),
    Decimal: (str, Decimal),
    Fraction: (str, Fraction),
    datetime: (datetime.isoformat, datetime.fromisoformat),
    date: (date.isoformat, date.fromisoformat),
}
_COLLECTIONS = (list, tuple, set, frozenset, deque, OrderedDict, dict)
_KINDS = {kind.__name__: kind for kind in (*_TEXTS, *_COLLECTIONS)}


class Wire:
    """One end of the pipes. `refer` gives a number for what is not plain, and `resolve` takes one."""

    def __init__(
        self, reads: int, writes: int, refer: Callable[[Any], int], resolve: Callable[[int], Any]
    ) -> None:
        self._input, self._output = os.fdopen(reads), os.fdopen(writes, "w")
        self._refer, self._resolve = refer, resolve

    def send(self, *message: Any) -> None:
        self._output.write(json.dumps(self._encode(message)) + "\n")
        self._output.flush()

    def receive(self) -> Any:
        return self._decode(json.loads(self._input.readline(_MAX_MESSAGE_CHARACTERS)))

    def _encode(self, value: Any) -> Any:
        if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
            value = value.tolist()
        if value is None or isinstance(value, bool):
            return value
        for kind, (write, _) in _TEXTS.items():
            if isinstance(value, kind):
                return [kind.__name__, write(value)]
        for kind in _COLLECTIONS:
            if isinstance(value, kind):
                items = value.items() if isinstance(value, dict) else value
                return [kind.__name__, [self._encode(item) for item in items]]
        return ["handle", self._refer(value)]

    def _decode(self, data: Any) -> Any:
        if data is None or isinstance(data, bool):
            return data
        name, content = data
        if name == "handle":
            return self._resolve(int(content))
        kind = _KINDS[name]
        return _TEXTS[kind][1](content) if kind in _TEXTS else kind(map(self._decode, content))


# The child's side.


def serve(reads: int, writes: int) -> NoReturn:
    objects: dict[int, Any] = {}
    namespace = {"__name__": "answer"}

    def refer(value: Any) -> int:
        objects[id(value)] = value
        return id(value)

    def call(function: Any, arguments: Any, named: Any) -> Any:
        result = function(*arguments, **named)
        return result, arguments if result is None else ()

    verbs: dict[str, Callable[..., Any]] = {
        "run": lambda source: exec(compile(source, "answer.py", "exec", dont_inherit=True), namespace),
        "name": namespace.__getitem__,
        "call": call,
        "item": operator.getitem,
        **{verb.__name__: verb for verb in (getattr, setattr, bool, len, iter, next, str)},
    }
    wire = Wire(reads, writes, refer, objects.__getitem__)
    while True:
        verb, *arguments = wire.receive()
        try:
            wire.send(None, verbs[verb](*arguments))
        except Exception as error:
            kind = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
            wire.send(kind.__name__, str(error))


def confine() -> None:
    """No terminal, bounded memory and, where Python stays within reach, a user with no rights."""
    nowhere = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1, 2):
        os.dup2(nowhere, stream)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    libraries = [Path(entry).resolve() for entry in sys.path if os.path.isdir(entry)]
    if all(folder.stat().st_mode & 1 for library in libraries for folder in (library, *library.parents)):
        with suppress(OSError):
            os.chown(".", _NOBODY, _NOBODY)
            os.setgroups([])
            os.setgid(_NOBODY)
            os.setuid(_NOBODY)


# The tests' side.


class Answer:
    """The child, as the tests reach it."""

    def __init__(self, reads: int, writes: int, pid: int, tokens: dict[str, str]) -> None:
        self.was_used = False
        self._wire = Wire(reads, writes, self._number, self._handle)
        self._pid, self._tokens = pid, tokens
        self._handles: dict[int, Handle] = {}

    def ask(self, verb: str, *arguments: Any) -> Any:
        try:
            self._wire.send(verb, *arguments)
            error, value = self._wire.receive()
            kind = None if error is None else getattr(builtins, error)
            assert kind is None or issubclass(kind, Exception)
        except Exception:  # Not raised, as a test that expects an error would pass.
            self.end("exited")
        if kind:
            raise UnicodeError(value) if issubclass(kind, UnicodeError) else kind(value)
        return value

    def end(self, outcome: str) -> NoReturn:
        with suppress(OSError):
            os.kill(self._pid, signal.SIGKILL)
        if sys.exc_info()[0]:
            traceback.print_exc(limit=-5, file=sys.__stdout__)
        print(self._tokens[outcome], file=sys.__stdout__, flush=True)
        os._exit(0)

    def _handle(self, number: int) -> Handle:
        return self._handles.setdefault(number, Handle(self, number))

    def _number(self, value: Any) -> int:
        if not isinstance(value, Handle):
            self.end("unsupported")
        number: int = vars(value)["_number"]
        return number


class Handle:
    """An object of the answer's. It has no comparison or arithmetic, so it equals only itself."""

    def __init__(self, answer: Answer, number: int) -> None:
        vars(self).update(_answer=answer, _number=number)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        self._answer.was_used = True
        result, changed = self._answer.ask("call", self, arguments, named)
        # Only for work in place. Else `f(x) == sorted(x)` would pass by emptying x.
        if result is None:
            for ours, theirs in zip(arguments, changed):  # noqa: B905 (Python 3.8)
                if isinstance(ours, list):
                    ours[:] = theirs
                elif isinstance(ours, (dict, set)):
                    ours.clear()
                    ours.update(theirs)
        return result

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._answer.ask("getattr", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._answer.ask("setattr", self, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self._answer.ask("item", self, key)

    def __bool__(self) -> Any:
        return self._answer.ask("bool", self)

    def __len__(self) -> Any:
        return self._answer.ask("len", self)

    def __iter__(self) -> Any:
        return self._answer.ask("iter", self)

    def __next__(self) -> Any:
        return self._answer.ask("next", self)

    def __str__(self) -> Any:
        return self._answer.ask("str", self)


def run_tests(answer: Answer, job: dict[str, Any]) -> None:
    tests = ast.parse(job["tests"])
    namespace: dict[str, Any] = {"__name__": "tests"}
    exec(job["helpers"], namespace)
    for source in job["sources"]:
        answer.ask("run", source)
    nodes = list(ast.walk(tests))
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    for name in used.intersection(_MODULES):  # MBPP's tests rely on the imports of its solutions.
        with suppress(ImportError):
            namespace.setdefault(name, importlib.import_module(name))
    # These and no others, so that the code's own `abs` or `math` cannot stand in for the real one.
    for name in job["names"]:
        namespace[name] = answer.ask("name", name)
    # Tests under a main guard must run too, unless it only starts a runner, as `pytest.main()` does.
    if not any(isinstance(node, ast.Attribute) and node.attr == "main" for node in nodes):
        namespace["__name__"] = "__main__"
    exec(compile(tests, "tests.py", "exec", dont_inherit=True), namespace)
    for node in tests.body:
        if isinstance(node, ast.FunctionDef) and node.name.startswith("test") and node.name not in used:
            namespace[node.name]()


def main(job_file: Path) -> NoReturn:
    requests, replies = os.pipe(), os.pipe()
    pid = os.fork()  # Before the job is read, so that the child's memory has none of it.
    if pid == 0:
        try:
            os.close(requests[1])
            os.close(replies[0])
            confine()
            serve(requests[0], replies[1])
        finally:
            os._exit(1)
    os.close(requests[0])
    os.close(replies[1])
    with suppress(ImportError, AttributeError):  # Closes this process's memory to others of its user.
        importlib.import_module("ctypes").CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)
    job = json.loads(job_file.read_bytes())
    job_file.unlink()
    answer = Answer(replies[0], requests[1], pid, job["tokens"])
    try:
        run_tests(answer, job)
    except BaseException:
        answer.end("failed")
    answer.end("passed" if answer.was_used else "unused")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
