"""An episode under a trainer that runs a reply's tool calls all at once, and generates at its own pace."""

import asyncio
from typing import Any

from taskbay.training import ToolEnv


class Rollout:
    """Its calls run in the order in which they were written, and its clock runs only during them.

    The rest of the time goes to other samples and to updates of the weights, which must not cost a reward.
    """

    def __init__(self, env: ToolEnv) -> None:
        self.env = env
        self._turn = asyncio.Lock()

    async def start(self, task: str, run: str, step: int) -> None:
        await self.env.areset(task, run=run, step=step)
        await self.env.apause()

    async def call(self, name: str, /, **arguments: Any) -> str:
        async with self._turn:
            await self.env.aresume()
            text = await self.env.acall_tool(name, arguments)
            await self.env.apause()
        return text
