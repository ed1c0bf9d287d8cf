"""An episode whose submission is the patch of all that the agent changed."""

from collections.abc import Sequence

from taskbay.adapters.base import Session
from taskbay.grading.patches.repository import PATCH, Repository
from taskbay.model import Submission


class PatchSession(Session):
    def __init__(self, repository: Repository, wanted: Sequence[str] = ()) -> None:
        self.sandbox = repository.sandbox
        self._repository = repository
        self._wanted = wanted

    async def collect(self, answer: str | None) -> Submission:
        return Submission(answer=answer, files={PATCH: await self._repository.capture(self._wanted)})
