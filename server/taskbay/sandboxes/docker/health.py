"""Waits for a side service to be ready."""

from collections.abc import Sequence

import anyio

from taskbay.model import InfraError
from taskbay.sandboxes.base import Service
from taskbay.sandboxes.docker.engine import Engine, EngineRefusedError

POLL_SECONDS = 0.1
CHECK_SECONDS = 30


async def await_ready(engine: Engine, container: str, service: Service, check: Sequence[str]) -> None:
    """Raises an `InfraError` that quotes the end of the service's log."""
    fault = f"was not ready in {service.ready_timeout_seconds:g} seconds"
    with anyio.move_on_after(service.ready_timeout_seconds):
        while (state := await engine.state(container))["Running"]:
            if not service.runs_once and (not check or await _passes(engine, container, check)):
                return
            await anyio.sleep(POLL_SECONDS)
        if state["ExitCode"] == 0 and (service.runs_once or not check):
            return
        fault = f"exited with code {state['ExitCode']}"
    log = await engine.call(lambda api: api.logs(container, tail=20))
    raise InfraError(f"the service {service.name!r} {fault}\n{log[-4000:].decode(errors='replace')}".strip())


async def _passes(engine: Engine, container: str, check: Sequence[str]) -> bool:
    """It needs no shell, which a service's image may lack."""
    try:
        process = (await engine.call(lambda api: api.exec_create(container, list(check))))["Id"]
        await engine.call(lambda api: api.exec_start(process, detach=True))
        with anyio.move_on_after(CHECK_SECONDS):
            while (code := (await engine.call(lambda api: api.exec_inspect(process)))["ExitCode"]) is None:
                await anyio.sleep(POLL_SECONDS)
            return bool(code == 0)
    except EngineRefusedError:
        pass  # The service has just exited.
    return False
