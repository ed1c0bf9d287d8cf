"""A format of one's own: rows of `{"riddle": ..., "solution": ...}`, answered in text."""

from collections.abc import Iterator
from pathlib import Path

from taskbay.adapters.base import Adapter, Options, Player, Source
from taskbay.adapters.rows import RowFile, peek_rows, read_rows
from taskbay.model import BadRow, Key, Outcome, Scored, Submission, Task
from taskbay.sandboxes.lease import Lease

FIELDS = ("riddle", "solution")


class QuizKey(Key):
    solution: str


class QuizAdapter(Adapter[QuizKey]):
    format = "quiz"
    reward_design = "1 if the answer is the riddle's solution, else 0."

    def __init__(self, source: Source, options: Options) -> None:
        super().__init__(source, options)
        self._rows = RowFile(source.path)

    @classmethod
    def detect(cls, path: Path) -> bool:
        return path.is_file() and any(row.keys() >= set(FIELDS) for row in peek_rows(path))

    def scan(self) -> Iterator[Task | BadRow]:
        for row in read_rows(self.source.path):
            if isinstance(row, BadRow):
                yield row
            elif bad := [name for name in FIELDS if not isinstance(row.fields.get(name), str)]:
                yield BadRow(file=str(self.source.path), position=row.position, cause=f"{bad[0]}: not text")
            else:
                riddle = row.fields["riddle"]
                prompt = f"{riddle}\n\nSubmit the answer alone."
                yield Task(id=str(row.position), title=riddle[:80], brief=riddle, prompt=prompt)

    def key(self, task: Task) -> QuizKey:
        return QuizKey(solution=self._rows[int(task.id)]["solution"])

    def grading(self, task: Task) -> str:
        return "The answer must equal the hidden solution, apart from case and surrounding spaces."

    async def grade(self, task: Task, key: QuizKey, submission: Submission, lease: Lease) -> Outcome:
        answer = (submission.answer or "").strip().casefold()
        return Scored(reward=float(answer == key.solution.strip().casefold()))

    async def solve(self, task: Task, key: QuizKey, player: Player) -> str:
        return key.solution
