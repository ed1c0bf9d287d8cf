"""The model gateways of a server's episodes: each is open while its episode runs, and saved with it."""

from collections.abc import Callable
from functools import partial
from weakref import WeakValueDictionary

import anyio

from taskbay.bay import Bay
from taskbay.llm import Json
from taskbay.llm.cap import Cap
from taskbay.llm.client import ModelClient
from taskbay.llm.faults import ProviderError
from taskbay.llm.gateway.gateway import Gateway
from taskbay.llm.recording import Recording
from taskbay.model import InputError, JsonObject, Limits, printable
from taskbay.runs.rollouts.settings import Settings

OnSettled = Callable[[ProviderError | None], None]


class Gateways:
    def __init__(self, bay: Bay, client: ModelClient) -> None:
        self.client = client
        self._bay = bay
        # Its live episode keeps a gateway alive, so none is left behind however that ends.
        self._open = WeakValueDictionary[str, Gateway]()

    def __contains__(self, episode: str) -> bool:
        return episode in self._open

    async def settings_for(self, task: str, given: JsonObject) -> Settings:
        """Of an operator's `start_episode`, laid over the task's own."""
        for name in given.keys() & {*Limits.model_fields, "system_prompt"}:
            raise InputError(f"gateway: {name} is not a setting of the model's calls")
        settings = Settings.parse(given, "gateway").for_task(await self._bay.get_task(task), "mcp")
        settings.require_price(self.client.has_price, self.client.model)
        return settings

    def open(
        self,
        episode: str,
        sampling: Json,
        cap: Cap,
        recording: Recording | None = None,
        on_settled: OnSettled = lambda outage: None,
    ) -> Gateway:
        """`on_settled` hears of the outage that the agent was left with, whenever its work is handed in."""
        expire = partial(self._bay.expire_episode, episode)

        def prompt() -> str:
            view = self._bay.live_episode(episode)
            return printable(view.prompt) if view else ""

        gateway = Gateway(self.client, sampling, cap, recording or Recording(), expire, prompt)
        self._open[episode] = gateway

        async def settle() -> None:
            outage = await gateway.settle()
            on_settled(outage)
            view = self._bay.live_episode(episode)
            if outage or (view and view.notes.get("outage")):  # An earlier step may have noted one.
                reason = f"the model's endpoint failed: {outage}" if outage else None
                await self._bay.annotate_episode(episode, {"outage": reason})
            await self._save(episode, gateway)

        self._bay.before_hand_in(episode, settle)
        return gateway

    def fork(self, parent: str, episode: str) -> None:
        if earlier := self._open.get(parent):
            self.open(episode, earlier.sampling, earlier.cap).continue_from(earlier)

    async def find(self, episode: str | None) -> Gateway | None:
        """That of an episode which is running. It waits for a start, and for a step that is being graded."""
        view = self._bay.live_episode(episode) if episode and episode in self._open else None
        if view and view.status != "running":
            view = await self._bay.view_episode(view.episode, None)
        return self._open.get(view.episode) if view and view.status == "running" else None

    async def close(self, episode: str, grace_seconds: float = 0) -> None:
        """Its key stops working. What is in doubt is still settled when the work is handed in."""
        if gateway := self._open.pop(episode, None):
            with anyio.CancelScope(shield=True):
                await gateway.stop_calls(grace_seconds)
                await self._save(episode, gateway)

    async def close_all(self) -> None:
        for episode in list(self._open):
            if self._bay.live_episode(episode):
                await self.close(episode)

    async def _save(self, episode: str, gateway: Gateway) -> None:
        recording = gateway.recording
        if gateway.was_used:
            await self._bay.annotate_episode(episode, recording.notes(), recording.files())
