"""A workplace episode: the agent's sandbox, and a second one that holds its own copy of the systems."""

import json
import shlex
from typing import Any

import anyio
from anyio.streams.buffered import BufferedByteStream

from taskbay.adapters.base import Session
from taskbay.adapters.mimo.work import download_work
from taskbay.model import InfraError, JsonObject, Submission, System, ToolError
from taskbay.sandboxes.base import Sandbox

WORKSPACE, DATABASES = "workspace.tar", "system.tar"
CALL_SECONDS = 40
_START_SECONDS = 120
_MAX_LINE_BYTES = 2**22
_STREAM_ERRORS = (anyio.IncompleteRead, anyio.DelimiterNotFound, anyio.BrokenResourceError, ValueError)


class _Host:
    """The process of one system. If a call hangs or kills it, the next call gets a new one."""

    def __init__(self, sandbox: Sandbox, name: str) -> None:
        self._sandbox = sandbox
        self._name = name
        self._stream: BufferedByteStream | None = None
        self._turn = anyio.Lock()

    async def start(self) -> None:
        stream = await self._sandbox.spawn(f"python3 -m inside.system {shlex.quote(self._name)}")
        self._stream = BufferedByteStream(stream)
        try:
            with anyio.fail_after(_START_SECONDS):
                greeting = await self._receive()
        except (TimeoutError, *_STREAM_ERRORS):
            greeting = {"fault": "its sandbox needs python3, version 3.10 or later"}
        if "fault" in greeting:
            raise InfraError(f"the system {self._name} did not start: {greeting['fault']}")
        self.system = System(name=self._name, tools=greeting["tools"])

    async def call(self, tool: str, arguments: JsonObject) -> str:
        request = json.dumps({"tool": tool, "arguments": arguments})
        async with self._turn:
            reply = None
            try:
                with anyio.fail_after(CALL_SECONDS):
                    if self._stream is None:
                        await self.start()
                    assert self._stream
                    await self._stream.send(f"{request}\n".encode())
                    reply = await self._receive()
            except TimeoutError:
                raise ToolError(f"{tool} took over {CALL_SECONDS} s and was stopped") from None
            except _STREAM_ERRORS:
                raise ToolError(f"{tool} crashed its system, which will be started again") from None
            finally:
                if reply is None:
                    await self.stop()
        if reply["failed"]:
            raise ToolError(reply["text"])
        return str(reply["text"])

    async def stop(self) -> None:
        stream, self._stream = self._stream, None
        if stream:
            with anyio.CancelScope(shield=True):
                await stream.aclose()

    async def _receive(self) -> dict[str, Any]:
        assert self._stream
        return dict(json.loads(await self._stream.receive_until(b"\n", _MAX_LINE_BYTES)))


class WorkplaceSession(Session):
    sandbox: Sandbox

    def __init__(self, sandbox: Sandbox, sidecar: Sandbox, names: list[str]) -> None:
        self.sandbox = sandbox
        self._sidecar = sidecar
        self._hosts = {name: _Host(sidecar, name) for name in names}

    async def start_systems(self) -> None:
        try:
            async with anyio.create_task_group() as group:
                for host in self._hosts.values():
                    group.start_soon(host.start)
        except BaseException:
            await self.close()
            raise
        self.systems = tuple(host.system for host in self._hosts.values())

    async def call_system(self, system: str, tool: str, arguments: JsonObject) -> str:
        return await self._hosts[system].call(tool, arguments)

    async def collect(self, answer: str | None) -> Submission:
        await self.close()
        await self.sandbox.kill_processes()
        workspace = await download_work(self.sandbox, ".")
        databases = await download_work(self._sidecar, "system")
        return Submission(answer, {WORKSPACE: workspace, DATABASES: databases})

    async def close(self) -> None:
        for host in self._hosts.values():
            await host.stop()
