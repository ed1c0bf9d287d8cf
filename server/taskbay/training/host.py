"""The process behind a `Service`. A request is an async function of a `Bay`, with its other arguments."""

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
from anyio.abc import SocketStream

from taskbay.bay import Bay
from taskbay.model import InfraError, TaskbayError, describe


async def _host(opening: bytes, ready: IO[bytes]) -> None:
    settings = json.loads(opening)
    if os.path.isdir(start := settings.pop("folder")):  # A pickled `Gym` may come from another machine.
        os.chdir(start)
    with tempfile.TemporaryDirectory(prefix="taskbay-") as folder:
        address = Path(folder, "socket")
        async with anyio.create_task_group() as group:
            group.start_soon(_end_with_owner, group.cancel_scope)
            group.start_soon(_end_on_signal, group.cancel_scope)
            try:
                async with (
                    Bay.open(*settings.pop("sources"), **settings) as bay,
                    await anyio.create_unix_listener(address, backlog=4096) as listener,
                ):
                    pickle.dump(str(address), ready)
                    await listener.serve(partial(_answer, bay))
            except TaskbayError as error:
                pickle.dump(error, ready)
                group.cancel_scope.cancel()


async def _answer(bay: Bay, stream: SocketStream) -> None:
    with suppress(anyio.BrokenResourceError):
        async with stream:
            request = b"".join([chunk async for chunk in stream])
            try:
                function, arguments, keywords = pickle.loads(request)
                reply = pickle.dumps(await function(bay, *arguments, **keywords))
            except TaskbayError as error:
                reply = pickle.dumps(error)
            except Exception as error:
                reply = pickle.dumps(InfraError(describe(error)))
            await stream.send(reply)


async def _end_with_owner(scope: anyio.CancelScope) -> None:
    await anyio.wait_readable(sys.stdin.fileno())
    scope.cancel()


async def _end_on_signal(scope: anyio.CancelScope) -> None:
    with anyio.open_signal_receiver(signal.SIGTERM) as signals:
        await anext(signals)
    scope.cancel()


if __name__ == "__main__":
    logging.basicConfig(format="taskbay: %(message)s", level=logging.WARNING)
    with os.fdopen(os.dup(1), "wb", buffering=0) as pipe:
        os.dup2(2, 1)  # A stray print must not be taken for a reply.
        anyio.run(_host, sys.stdin.buffer.readline(), pipe)
