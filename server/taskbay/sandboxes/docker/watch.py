"""Tells an engine's restart, which no agent can cause, from an agent stopping its own container."""

import threading
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from docker import APIClient


class EngineWatch:
    """An idle connection to the engine: a subscription to events that never come."""

    def __init__(self, api: "APIClient") -> None:
        self.has_stopped = False
        self._events = api.events(filters={"label": "taskbay.watch"})
        threading.Thread(target=self._hold, name="docker events", daemon=True).start()

    def close(self) -> None:
        # The SDK reaches for a socket that the thread may just have lost.
        with suppress(OSError, AttributeError):
            self._events.close()

    def _hold(self) -> None:
        from docker.errors import APIError

        try:
            for _ in self._events:
                pass
        except APIError:
            return  # A proxy that forbids events says nothing about the engine.
        except Exception:  # Which one depends on the transport, and on who closed it.
            pass
        self.has_stopped = True
