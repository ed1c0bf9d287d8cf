"""Joins a Ray cluster or starts one, once for the whole process, and lists its nodes.

With no `RAY_ADDRESS` it uses the cluster of a program that has called `ray.init`, else starts one node that
ends with us. Ray gives a node's agents 15 s to start, so on an overloaded machine that fails and has to be
tried again.
"""

import asyncio
import logging
import os
import socket
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import anyio

from taskbay.extras import missing_extra
from taskbay.model import InfraError

T = TypeVar("T")
PROBE_SECONDS = 5
JOIN_SECONDS = 60
_ADVICE = "Run the server on a node of the cluster, with its Python, its Ray and its RAY_AUTH_TOKEN"
# How any conversation in gRPC begins.
_HTTP2_PREFACE, _HTTP2_SETTINGS = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", b"\x04"
# Ray reads these when it is imported. Else its core would handle SIGTERM.
_ALWAYS = {"RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1"}
_LOCAL_CLUSTER = {
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_worker_niceness": "0",
}


class Connection:
    def __init__(self) -> None:
        self.is_local = False
        """Whether the cluster is our own, which no autoscaler will grow."""
        self._attempt: Future[None] | None = None
        self._lock = threading.Lock()
        self.threads = ThreadPoolExecutor(8, "taskbay-ray")

    async def open(self) -> None:
        """Raises an `InfraError` that says what to do. The next call then tries again."""
        with self._lock:
            if self._attempt is None or (self._attempt.done() and self._attempt.exception()):
                self._attempt = Future()
                self._attempt.set_running_or_notify_cancel()
                threading.Thread(target=self._hold, args=(self._attempt,), daemon=True).start()
            attempt = self._attempt
        if not attempt.done():
            with anyio.move_on_after(JOIN_SECONDS):
                await asyncio.wrap_future(attempt)
        if not attempt.done():
            raise InfraError(f"the Ray cluster gave no answer in {JOIN_SECONDS} seconds. {_ADVICE}")
        attempt.result()

    async def ask(self, question: Callable[[], T]) -> T:
        """Makes one of Ray's blocking calls to its head node."""
        from ray.exceptions import RayError

        try:
            return await asyncio.wrap_future(self.threads.submit(question))
        except RayError as error:
            raise InfraError(f"the Ray cluster does not answer: {last_line(error)}") from error

    def _hold(self, attempt: Future[None]) -> None:
        """Off the main thread, Ray leaves SIGTERM alone."""
        try:
            self._connect()
        except InfraError as error:
            attempt.set_exception(error)
        except Exception as error:
            attempt.set_exception(InfraError(f"Ray cannot be loaded: {last_line(error)}"))
        else:
            attempt.set_result(None)
            # The kernel ends a local cluster when the thread that started it ends.
            threading.Event().wait()

    def _connect(self) -> None:
        if remedy := missing_extra("ray", "ray"):
            raise InfraError(f"--sandbox ray {remedy}")
        address = os.environ.get("RAY_ADDRESS") or "local"
        for name, value in (_ALWAYS | (_LOCAL_CLUSTER if address == "local" else {})).items():
            os.environ.setdefault(name, value)
        if "ray" in sys.modules and sys.modules["ray"].is_initialized():
            return  # We are part of a program that has its cluster, such as a trainer.
        if address not in ("local", "auto"):
            probe(address)
        import ray

        # Whatever `log_to_driver` says, Ray would print the cluster's errors on stdout.
        ray._private.worker._worker_logs_enabled = False
        try:
            ray.init(address, include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR)
        except Exception as error:
            if address == "local":
                raise InfraError(f"a local Ray cluster did not start: {last_line(error)}") from error
            cause = last_line(error).rstrip(".")
            raise InfraError(f"the Ray cluster at {address} cannot be joined: {cause}. {_ADVICE}") from error
        self.is_local = address == "local"


def probe(address: str) -> None:
    """Ray itself would keep trying a dead address for minutes."""
    host, _, port = address.rpartition(":")
    if "://" in address or not (host and port.isdecimal() and int(port) < 2**16):
        raise InfraError(f"RAY_ADDRESS must be the head node's HOST:PORT or `auto`, not {address!r}")
    try:
        with socket.create_connection((host.strip("[]"), int(port)), PROBE_SECONDS) as peer:
            if os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true"):
                peer.sendall(_HTTP2_PREFACE)
                if peer.recv(4, socket.MSG_WAITALL)[3:] != _HTTP2_SETTINGS:
                    raise ConnectionError("another program does")
    except (OSError, UnicodeError) as error:
        raise InfraError(
            f"no Ray cluster answers at {address} ({error}): "
            "start it, or unset RAY_ADDRESS for a cluster on this machine"
        ) from error


def last_line(error: BaseException) -> str:
    """Ray's messages are reports of many lines that end with the cause."""
    return (str(error).strip() or type(error).__name__).splitlines()[-1].strip()[:300]


CONNECTION = Connection()


@dataclass(frozen=True)
class Machine:
    id: str
    name: str
    resources: dict[str, float]


def required_labels() -> dict[str, str]:
    """The labels that a node must have to get sandboxes."""
    pairs = [pair.partition("=") for pair in os.environ.get("TASKBAY_RAY_LABELS", "").split(",") if pair]
    if not all(key.strip() and value.strip() for key, _, value in pairs):
        raise InfraError("TASKBAY_RAY_LABELS must be KEY=VALUE pairs with commas between them")
    return {key.strip(): value.strip() for key, _, value in pairs}


async def machines() -> dict[str, Machine]:
    """The living nodes that may get sandboxes, by id."""
    labels = required_labels()
    await CONNECTION.open()
    import ray

    listed: list[dict[str, Any]] = await CONNECTION.ask(ray.nodes)
    return {
        node["NodeID"]: Machine(
            node["NodeID"], f"{node['NodeName']} ({node['NodeID'][:8]})", node["Resources"]
        )
        for node in listed
        if node["Alive"] and node["Resources"].get("CPU") and labels.items() <= node["Labels"].items()
    }
