"""The docker SDK, imported late and called from threads, with its errors turned into ours."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import anyio
import anyio.to_thread

from taskbay.model import InfraError
from taskbay.sandboxes.docker.watch import EngineWatch

if TYPE_CHECKING:
    from docker import APIClient

T = TypeVar("T")
API_SECONDS = 180
PING_SECONDS = 20
# Threads of our own: many starts must not starve the rest of the server.
MAX_CALLS = 24


class EngineDownError(InfraError):
    """The engine does not answer."""


class EngineRefusedError(InfraError):
    def __init__(self, status: int, explanation: str) -> None:
        super().__init__(explanation)
        self.status = status


@contextmanager
def translated() -> Iterator[None]:
    from docker.errors import APIError, DockerException
    from urllib3.exceptions import HTTPError

    try:
        yield
    except APIError as error:
        raise EngineRefusedError(error.status_code or 500, str(error.explanation or error)) from error
    except (DockerException, HTTPError, OSError) as error:
        cause: BaseException = error
        while deeper := cause.__cause__ or cause.__context__:
            cause = deeper
        advice = "start or install Docker, or set DOCKER_HOST"
        if isinstance(cause, PermissionError):
            advice = "add this user to the docker group"
        raise EngineDownError(f"the Docker engine does not answer ({cause}): {advice}") from error


class Engine:
    """Connects when first called, and again after an engine has come back."""

    def __init__(self) -> None:
        self.unremoved: set[str] = set()
        """Handles of closed sandboxes that the engine may still have."""
        self._api: APIClient | None = None
        self._watch: EngineWatch | None = None
        self._connecting = threading.Lock()
        self._threads = anyio.CapacityLimiter(MAX_CALLS)
        self._info: dict[str, Any] = {}

    async def call(self, function: Callable[["APIClient"], T]) -> T:
        """A cancellation waits for the call, so that whatever it makes can be removed."""
        return await anyio.to_thread.run_sync(self.call_here, function, limiter=self._threads)

    async def find(self, function: Callable[["APIClient"], T]) -> T | None:
        """As `call`, with None for something that the engine does not have."""
        try:
            return await self.call(function)
        except EngineRefusedError as error:
            if error.status == 404:
                return None
            raise

    async def info(self) -> dict[str, Any]:
        """What `docker info` said when first asked."""
        self._info = self._info or await self.call(lambda api: api.info())
        return self._info

    async def state(self, container: str) -> dict[str, Any]:
        return dict((await self.call(lambda api: api.inspect_container(container)))["State"])

    def call_here(self, function: Callable[["APIClient"], T]) -> T:
        with translated():
            return function(self._connect())

    def watch(self, api: "APIClient") -> EngineWatch:
        """The one that sees the engine's next stop. For use within `call`."""
        with self._connecting:
            if self._watch is None or self._watch.has_stopped:
                self._watch = EngineWatch(api)
            return self._watch

    def reconnect(self) -> None:
        """Later calls use new connections. Those under way are not disturbed."""
        self._api = None

    def close(self) -> None:
        if self._watch:
            self._watch.close()
        if self._api:
            self._api.close()
            self._api = None

    def _connect(self) -> "APIClient":
        import docker

        with self._connecting:
            if (api := self._api) is None:
                api = docker.from_env(timeout=PING_SECONDS, max_pool_size=MAX_CALLS).api
                if api.base_url.startswith(("http+docker://ssh", "http+docker://localnpipe")):
                    raise InfraError("DOCKER_HOST must be a unix:// or tcp:// address: forward the socket")
                api.timeout = API_SECONDS
                self._api = api
            return api
