"""The most that one episode's model may use."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Cap:
    """None and 0 are no limit. The call that passes one is the last."""

    tokens: int | None = None
    cost: float | None = None

    def __bool__(self) -> bool:
        return bool(self.tokens or self.cost)

    def reached(self, tokens: int, cost: float | None) -> str | None:
        """The reason to end the episode, if there is one."""
        if self.tokens and tokens >= self.tokens:
            return f"the limit of {self.tokens:,} tokens was reached"
        if self.cost and (cost or 0) >= self.cost:
            return f"the limit of ${self.cost:g} was reached"
        return None
