"""The most that a run may spend on its model and its judge."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import anyio

from taskbay.episodes.views import EpisodeSummary
from taskbay.llm.recording import Recording


@dataclass
class Budget:
    """In US dollars. No call starts once the limit is reached, so only those under way can go past it."""

    limit: float | None
    spent: float = 0
    has_unpriced_call: bool = False
    has_unpriced_judge: bool = False

    @property
    def is_spent(self) -> bool:
        return self.limit is not None and self.spent >= self.limit

    @property
    def obstacle(self) -> str | None:
        if self.limit is None:
            return None
        if self.is_spent:
            return f"${self.spent:.4f} is spent, and --max-cost is ${self.limit:g}"
        if self.has_unpriced_call:
            return "an answer came with no token counts or no price, so --max-cost cannot be kept"
        if self.has_unpriced_judge:
            return "the judge has no known price, so --max-cost cannot be kept: set the option judge_price"
        return None

    def charge(self, cost: float | None) -> None:
        self.spent += cost or 0
        self.has_unpriced_call |= cost is None

    def charge_judge(self, graded: EpisodeSummary, earlier: EpisodeSummary | None = None) -> None:
        """A regrade's usage includes that of `earlier`, which has been charged."""
        usage, before = graded.info.get("judge_usage"), earlier and earlier.info.get("judge_usage")
        if usage != before:
            self.spent += max(0, (_cost(usage) or 0) - (_cost(before) or 0))
            was_priced = before is None or _cost(before) is not None
            self.has_unpriced_judge |= was_priced and _cost(usage) is None

    @contextmanager
    def metering(
        self, recording: Recording, save: Callable[[], Awaitable[None]]
    ) -> Iterator[anyio.CancelScope]:
        """The scope is cancelled when its agent wants a call that there is no money for."""

        async def before_call() -> None:
            if recording.cost is not None:
                await save()  # Or a run that is killed would forget what its open episodes have cost.
            if self.obstacle:
                scope.cancel()
                await anyio.sleep_forever()

        with anyio.CancelScope() as scope:
            recording.before_call, recording.on_call = before_call, self.charge
            yield scope


def _cost(usage: object) -> float | None:
    return usage.get("cost") if isinstance(usage, dict) else None
