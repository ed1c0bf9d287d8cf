"""A `Sandbox` for any provider that can start a POSIX shell in one."""

import posixpath
import secrets
import shlex
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress

import anyio
from anyio.abc import ByteStream

from taskbay.model import MAX_RESULT_BYTES, InfraError, InputError, as_text
from taskbay.sandboxes.base import (
    MAX_TRANSFER_BYTES,
    Chunk,
    Door,
    Result,
    Sandbox,
    SandboxBrokenError,
    SandboxFileError,
    SandboxFileMissingError,
    SandboxLostError,
)
from taskbay.sandboxes.channel import MAX_FRAME_BYTES, Capture, ChannelClosedError, Reply
from taskbay.sandboxes.door.relay import RelayedDoor
from taskbay.sandboxes.pool import ANSWER_SECONDS, ChannelPool

ROOT = "0"
FILE_SECONDS = 300
SETUP_SECONDS = 1800
# Text up to this size travels within the request, which saves a process and two round trips.
INLINE_BYTES = 32_000
_PLAIN = b"\t\n\r" + bytes(range(32, 127))


class ShellSandbox(Sandbox):
    """A provider supplies `open_shell`, `restart` and `remove`, and calls `initialize` after a start."""

    scratch = "/tmp"

    def __init__(self, handle: str, workdir: str) -> None:
        self.handle = handle
        self.workdir = workdir
        self.channels = ChannelPool(self.open_shell, self._restart_with_doors)
        self.known_users: set[str] = set()
        """The users that existed before any command ran."""
        self._own_names: set[str] = set()
        self._doors: list[RelayedDoor] = []

    @abstractmethod
    async def open_shell(self, user: str | None) -> ByteStream:
        """The stdin and stdout of a new `sh -s`. Raises `ChannelClosedError` if a restart may help."""

    @abstractmethod
    async def restart(self) -> None:
        """Ends all processes and keeps all files. Raises `SandboxLostError` or `SandboxBrokenError`."""

    @abstractmethod
    async def remove(self) -> None:
        """Ends all processes and removes all files, if there still are any."""

    async def start_relay(self) -> ByteStream:
        """For `doors`: the stdin and stdout of `door/program.py`, run in the sandbox's network alone."""
        raise InfraError("this sandbox has no door to the server")

    def locate(self, path: str) -> str:
        """The absolute path for a file operation."""
        if "\0" in path:
            raise SandboxFileError("A path cannot hold a NUL character")
        return posixpath.join(self.workdir, path)

    def shell_user(self, user: str | None) -> str | None:
        """Whose channel serves `user`. None is the spec's user, under any name."""
        user = ROOT if user == "root" else user
        return None if user in self._own_names else user

    async def initialize(self) -> None:
        """Opens the first channel, learns the users and makes the workdir."""
        try:
            reply = await self._call(None, "initialize", self.workdir, limit=2**20, seconds=ANSWER_SECONDS)
        except (SandboxBrokenError, SandboxFileError) as error:
            raise InfraError(f"the sandbox did not start: {error}") from error
        owner, *accounts = [line.split(":") for line in as_text(reply.output).split("\n")]
        self.known_users = {account[0] for account in accounts}
        self._own_names = {owner[0]} | {account[0] for account in accounts if account[2:3] == owner[:1]}
        if not reply.ok:
            folder = shlex.quote(self.workdir)
            command = f"mkdir -p {folder} && chown {shlex.quote(':'.join(owner))} {folder}"
            result = await self.run(command, timeout=ANSWER_SECONDS, user=ROOT, cwd="/")
            if not result.ok:
                raise InfraError(f"the workdir {self.workdir} cannot be made: {result.text.strip()}")

    survey = initialize  # The first release's name.

    async def answers(self) -> bool:
        """Whether a shell does, which starts no process."""
        return (await self._call(None, "hello", seconds=ANSWER_SECONDS)).ok

    async def require_running(self) -> None:
        """One that has stopped has no network for a relay to join. This restarts it, or raises."""
        with suppress(SandboxFileError):
            await self.answers()

    async def set_up(self, script: str, env: Mapping[str, str] | None = None) -> None:
        try:
            result = await self.run(script, timeout=SETUP_SECONDS, user=ROOT, env=env, max_output=4000)
        except SandboxBrokenError as error:
            raise InfraError(f"the sandbox's set-up failed: {error}") from error
        if not result.ok:
            how = "timed out" if result.timed_out else f"failed with exit code {result.exit_code}"
            last_lines = "\n".join(result.text.splitlines()[-20:])
            raise InfraError(f"the sandbox's set-up {how}:\n{last_lines}")

    async def run(
        self,
        command: str,
        *,
        timeout: float,
        user: str | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        max_output: int = MAX_RESULT_BYTES,
    ) -> Result:
        if "\0" in command:
            return Result(126, b"A command cannot hold a NUL character.\n")
        context = self._context(cwd, env)
        async with self.channels.checkout(self.shell_user(user)) as checkout:
            return await checkout.run(command, self._new_job(), context, timeout, Capture(max_output))

    async def read(
        self, path: str, *, offset: int = 0, limit: int = MAX_TRANSFER_BYTES, user: str | None = None
    ) -> Chunk:
        if offset < 0 or limit < 0:
            raise SandboxFileError("The offset and limit cannot be negative")
        path = self.locate(path)
        data = _checked(await self._call(user, "read", path, offset, limit, limit=limit)).output
        if len(data) < limit and (data or not offset):
            return Chunk(data, offset + len(data))
        size = _checked(await self._call(user, "size", path)).detail
        if not size.isdecimal():
            raise SandboxFileError("Its size cannot be read")
        return Chunk(data, int(size))

    async def write(self, path: str, data: bytes, *, user: str | None = None) -> None:
        if path.endswith("/"):
            raise SandboxFileError("Is a directory")
        draft = f".taskbay-{secrets.token_hex(8)}"
        arguments = (self.locate(path), draft, len(data))
        if text := _inline(data):
            reply = await self._call(user, "write", *arguments, text)
            # On failure the long way is tried too, as a shell's own message does not name the cause.
            if reply.ok:
                return
        _checked(await self._call(user, "write", *arguments, data=data), explained=True)

    async def upload(self, archive: bytes, folder: str, *, user: str | None = None) -> None:
        reply = await self._call(user, "upload", self.locate(folder), len(archive), data=archive)
        _checked(reply, explained=True)

    async def download(
        self,
        path: str,
        *,
        exclude: Sequence[str] = (),
        limit: int = MAX_TRANSFER_BYTES,
        user: str | None = None,
    ) -> bytes:
        options = [f"--exclude={pattern}" for pattern in exclude]
        room = limit + MAX_FRAME_BYTES
        reply = await self._call(user, "download", self.locate(path), room, *options, limit=room)
        if len(reply.output) > limit:
            raise SandboxFileError(f"It is larger than {limit:,} bytes")
        return _checked(reply).output

    async def spawn(
        self, command: str, *, user: str | None = None, env: Mapping[str, str] | None = None
    ) -> ByteStream:
        job, context = self._new_job(), self._context(None, env)
        try:
            return await self.channels.hand_over(self.shell_user(user), job, "spawn", command, job, *context)
        except ChannelClosedError as error:
            raise SandboxBrokenError(f"a program cannot be started in {self.workdir}") from error

    async def connect(self, host: str, port: int) -> ByteStream:
        job = self._new_job()
        try:
            return await self.channels.hand_over(self.shell_user(None), job, "connect", job, host, port)
        except ChannelClosedError as error:
            raise ConnectionRefusedError(f"nothing in the sandbox answers at {host}:{port}") from error

    async def listen(self, port: int = 0) -> Door:
        door = RelayedDoor(self.start_relay, port)
        await self.require_running()
        self._doors = [*(each for each in self._doors if not each.is_closed), door]
        try:
            await door.open()
        except BaseException:
            await door.aclose()
            raise
        return door

    async def kill_processes(self) -> None:
        """For a sandbox with a process namespace of its own."""
        restarts = self.channels.restarts
        with suppress(SandboxFileError):
            if (await self._call(ROOT, "kill_all", seconds=ANSWER_SECONDS)).ok:
                await self.channels.drop_idle(but=[self.shell_user(ROOT)])
                return
        await self.channels.restart(unless_since=restarts)

    async def close(self) -> None:
        with anyio.CancelScope(shield=True):
            await self.channels.close()
            for door in self._doors:
                await door.aclose()
            await self.remove()

    async def _restart_with_doors(self) -> None:
        await self.restart()
        for door in self._doors:
            try:
                await door.open()
            except SandboxLostError:
                raise
            except (InfraError, OSError) as error:
                # What an agent has left can stop the sandbox again at once, or take the port.
                raise SandboxBrokenError(f"the sandbox's door cannot be opened again: {error}") from error

    def _new_job(self) -> str:
        return f"{self.handle}.{secrets.token_hex(6)}"

    def _context(self, cwd: str | None, env: Mapping[str, str] | None) -> list[str]:
        env = {**self.command_env, **(env or {})}
        for name, value in env.items():
            if not (name.isidentifier() and name.isascii()) or "\0" in value:
                raise InputError(f"a shell cannot set the environment variable {name!r}")
        folder = posixpath.join(self.workdir, cwd) if cwd else self.workdir
        return [self.workdir, folder, *(f"{name}={value}" for name, value in env.items())]

    async def _call(
        self,
        user: str | None,
        verb: str,
        *arguments: str | int,
        data: bytes = b"",
        limit: int = 2**16,
        seconds: float = FILE_SECONDS,
    ) -> Reply:
        async with self.channels.checkout(self.shell_user(user)) as checkout:
            try:
                with anyio.fail_after(seconds):
                    return await (await checkout.request(verb, *arguments)).reply(data=data, limit=limit)
            except TimeoutError as error:
                raise SandboxFileError(f"No answer in {seconds} seconds") from error
            except ChannelClosedError as error:
                # Raises if the sandbox itself is lost or broken.
                await checkout.prepare()
                raise SandboxFileError("The sandbox's shell was killed meanwhile") from error


def _inline(data: bytes) -> str:
    """`data` for `printf %b`, or "" if it does not fit a request. Shells read ASCII alike in every locale."""
    if len(data) > INLINE_BYTES or b"\0" in data:
        return ""
    # The backslash goes first, as the other escapes bring their own.
    data = data.replace(b"\\", b"\\0134")
    for byte in set(data.translate(None, _PLAIN)):
        data = data.replace(bytes([byte]), b"\\0%03o" % byte)
    return data.decode() if len(data) <= INLINE_BYTES else ""


def _checked(reply: Reply, *, explained: bool = False) -> Reply:
    """Raises for a failed reply. If it is `explained`, its output is a program's message."""
    if reply.ok:
        return reply
    if reply.kind == "missing":
        raise SandboxFileMissingError("No such file or directory")
    message = as_text(reply.output).partition("\n")[0] if explained else ""
    raise SandboxFileError(reply.detail or message.rpartition(": ")[2] or "Input/output error")
