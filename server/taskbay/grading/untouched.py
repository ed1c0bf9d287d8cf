"""Controls for a grader that decides outside an episode. Exported tasks carry a copy."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from taskbay.grading.faults import Run


@dataclass(frozen=True)
class UntouchedOnly:
    """There is no reference solution, and `play` grades something that holds nothing of the agent's."""

    play: Callable[[], Awaitable[Run]]

    async def reference(self, *, fresh: bool) -> None:
        return None

    async def untouched(self, *, fresh: bool) -> Run:
        return await self.play()
