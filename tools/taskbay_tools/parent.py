"""Starts a process that is written with `child`, talks to it, and tells why it gave no reply."""

import asyncio
import io
import os
import pickle
import signal
import subprocess
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from taskbay_tools.child import HEADER, frame

_MAX_REPLY_BYTES = 2**28
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGILL, signal.SIGFPE)


class ChildError(Exception):
    """The child gave no reply, and is of no more use. Unless a subclass says otherwise, it crashed."""


class ChildKilledError(ChildError):
    """From outside, or by the kernel for its memory."""


class ChildTimeoutError(ChildError):
    """It stayed silent for as long as the caller would wait, by the clock."""


class Child:
    """For callers that may block."""

    def __init__(self, command: Sequence[str]) -> None:
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        self._timed_out = False

    def ask(self, request: object, seconds: float) -> Any:
        """The reply to `request`. Raises `ChildError`."""
        assert self._process.stdin
        self._timed_out = False
        timer = threading.Timer(seconds, self._time_out)
        timer.start()
        try:
            with suppress(BrokenPipeError):  # Its exit status will tell why.
                self._process.stdin.write(frame(request))
                self._process.stdin.flush()
            size = _size(self._read(HEADER.size))
            return _plain_data(self._read(size))
        finally:
            timer.cancel()

    def close(self) -> None:
        with suppress(BrokenPipeError), self._process:
            self._process.kill()

    def _read(self, size: int) -> bytes:
        assert self._process.stdout
        data = self._process.stdout.read(size)
        if len(data) < size:
            status = self._process.wait()
            raise ChildTimeoutError if self._timed_out else _death(status)
        return data

    def _time_out(self) -> None:
        self._timed_out = True
        self._process.kill()


class AsyncChild:
    """For callers on the event loop. A request may have several replies."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin and process.stdout
        self.process = process
        self._stdin, self._stdout = process.stdin, process.stdout

    @classmethod
    async def start(cls, command: Sequence[str], env: Mapping[str, str] | None = None) -> "AsyncChild":
        process = await asyncio.create_subprocess_exec(
            *command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=env,
            limit=_MAX_REPLY_BYTES,  # Past this asyncio stops reading, and would not see the child end.
            start_new_session=True,  # Ctrl-C must not reach it before the server has decided what to do.
        )
        return cls(process)

    def send(self, request: object) -> None:
        self._stdin.write(frame(request))

    async def receive(self, seconds: float) -> Any:
        """The next reply. Raises `ChildError`."""
        timer = asyncio.get_running_loop().call_later(seconds, self._time_out)
        try:
            size = _size(await self._stdout.readexactly(HEADER.size))
            return _plain_data(await self._stdout.readexactly(size))
        except asyncio.IncompleteReadError:
            raise _death(await self.process.wait()) from None
        finally:
            timer.cancel()

    def kill(self) -> None:
        # Not `process.kill()`, which may reap the process behind the event loop's back.
        if self.process.returncode is None:
            with suppress(OSError):
                os.kill(self.process.pid, getattr(signal, "SIGKILL", signal.SIGTERM))

    def _time_out(self) -> None:
        self._stdout.set_exception(ChildTimeoutError())


def _death(status: int) -> ChildError:
    return ChildKilledError() if status < 0 and -status not in _CRASHES else ChildError()


def _size(header: bytes) -> int:
    size: int = HEADER.unpack(header)[0]
    if size > _MAX_REPLY_BYTES:
        raise ChildError("its reply is too long")
    return size


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        """A pickle that can name no class or function can run no code."""
        raise pickle.UnpicklingError(name)


def _plain_data(body: bytes) -> Any:
    try:
        return _PlainUnpickler(io.BytesIO(body)).load()
    except Exception as error:
        raise ChildError("its reply is not plain data") from error
