"""An episode under a trainer that runs a reply's tool calls all at once, and generates at its own pace."""

import asyncio
from collections.abc import Mapping
from typing import Any

from taskbay.training import ToolEnv


class Rollout:
    """Its calls run in the order in which they were written, and its clock runs only during them.

    The rest of the time goes to other samples and to updates of the weights, which must not cost a reward.
    """

    def __init__(self, env: ToolEnv) -> None:
        self.env = env
        self._turn = asyncio.Lock()

    async def start(self, task: str, run: str | None = None, step: int | None = None) -> None:
        await self.env.areset(task, run=run, step=step)
        await self.env.apause()

    async def call(self, name: str, /, **arguments: Any) -> str:
        return await self.call_tool(name, arguments)

    async def call_tool(self, name: str, arguments: Mapping[str, Any] | str | None) -> str:
        async with self._turn:
            await self.env.aresume()
            text = await self.env.acall_tool(name, arguments)
            await self.env.apause()
        return text

    async def finish(self, last_words: str | None = None) -> float | None:
        """Ends it with its due reward. If a timeout cut its start short, it is Unscored."""
        if self.env.episode is None:
            await self.env.aclose()
            return None
        return await self.env.afinish(last_words)
