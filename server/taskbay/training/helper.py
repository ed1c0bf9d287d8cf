"""The process behind a local `Gym`."""

import asyncio
import base64
import json
import logging
import os
import pickle
import signal
import sys
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO

import anyio
from anyio.abc import TaskGroup

from taskbay.bay import Bay
from taskbay.model import TaskbayError
from taskbay.process import allow_many_open_files, collect_garbage_seldom
from taskbay.training import wire
from taskbay.training.host import Host


async def _serve(opening: bytes, ready: IO[bytes]) -> None:
    settings = json.loads(opening)
    if os.path.isdir(start := settings.pop("folder")):  # A pickled `Gym` may come from another machine.
        os.chdir(start)
    with tempfile.TemporaryDirectory(prefix="taskbay-") as folder:
        address = str(Path(folder, "socket"))
        async with anyio.create_task_group() as life:
            life.start_soon(_end_with_owner, life.cancel_scope)
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, life.cancel_scope.cancel)
            try:
                async with (
                    Bay.open(*settings.pop("sources"), **settings) as bay,
                    anyio.create_task_group() as clients,
                ):
                    await _listen(bay, address, clients)
                    ready.write(wire.encode({"result": address}) + b"\n")
                    await anyio.sleep_forever()
            except TaskbayError as error:
                ready.write(Host.error_reply(error) + b"\n")
                life.cancel_scope.cancel()


async def _listen(bay: Bay, address: str, clients: TaskGroup) -> None:
    host = Host(bay, is_remote=False)
    host.verbs["call_pickled"] = partial(_call_pickled, bay)  # Only our own user can open this socket.

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        clients.start_soon(_answer, host, reader, writer)

    await asyncio.start_unix_server(accept, address, backlog=4096, limit=wire.MAX_REQUEST_BYTES + 1)


async def _answer(host: Host, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        with suppress(ConnectionError, asyncio.IncompleteReadError):
            while True:
                request = json.loads(await reader.readuntil(b"\n"))
                writer.write(await host.answer(request["verb"], request["arguments"]) + b"\n")
    finally:
        writer.close()


async def _call_pickled(bay: Bay, call: str) -> str:
    """`call` is an async function of a `Bay`, with its other arguments."""
    function, arguments, keywords = pickle.loads(base64.b64decode(call))
    try:
        result = await function(bay, *arguments, **keywords)
    except TaskbayError as error:  # Pickled too, so that it keeps its class.
        result = error
    return base64.b64encode(pickle.dumps(result)).decode()


async def _end_with_owner(scope: anyio.CancelScope) -> None:
    await anyio.wait_readable(sys.stdin.fileno())
    scope.cancel()


def main() -> None:
    logging.basicConfig(format="taskbay: %(message)s", level=logging.WARNING)
    allow_many_open_files()
    collect_garbage_seldom()
    with os.fdopen(os.dup(1), "wb", buffering=0) as pipe:
        os.dup2(2, 1)  # A stray print must not be taken for a reply.
        anyio.run(_serve, sys.stdin.buffer.readline(), pipe)
