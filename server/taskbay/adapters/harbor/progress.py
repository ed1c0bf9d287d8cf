"""How far an episode has come, which is what a submission stores, and the run that it amounts to."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, Field

from taskbay.adapters.harbor.folder import Step
from taskbay.grading.faults import Fault, Run
from taskbay.grading.reward_script import rewards
from taskbay.grading.reward_script.rewards import Metrics
from taskbay.model import Frozen, Submission

OWN_TESTS = "private/image-tests.tar"


class Collected(Frozen):
    path: str
    is_folder: bool
    file: str
    """The name of its archive among the submission's files."""


class StepResult(Frozen):
    name: str | None
    metrics: Metrics | None = {}
    """Empty if the step got no reward. The first release stored None where that was not the agent's fault."""
    raw_metrics: Metrics | None = None
    test_seconds: float = 0
    fault: str | None = None
    """The name of the `Fault` that ended the task here."""
    usable_seconds: float = 0


class Progress(BaseModel):
    results: list[StepResult] = []
    notes: list[str] = []
    pending: int | None = None
    """The step that has yet to be graded."""
    artifacts: list[Collected] = []
    """Those of the latest step."""
    download_failed: bool = False
    own_processes: list[str] = []
    files: dict[str, bytes] = Field(default={}, exclude=True)

    @classmethod
    def of(cls, submission: Submission) -> "Progress":
        return cls.model_validate({**submission.state, "files": submission.files})

    def as_submission(self, answer: str | None, held: tuple[str, ...] = ()) -> Submission:
        return Submission(answer, self.files, self.model_dump(mode="json"), held)

    def record(self, steps: Sequence[Step], run: Run) -> None:
        """For the next step. If it failed, the rest count as 0, so that wrecking cannot raise the mean."""
        step, *rest = steps[len(self.results) :]
        if self.download_failed and step.separate and run.fault is Fault.WRONG_ANSWER:
            run = replace(run, failure=Fault.NO_VERDICT)  # The verifier has not seen all of the work.
        fault = run.failure.name if run.failure else None
        self.results.append(
            StepResult(name=step.name, fault=fault, usable_seconds=run.usable_seconds, **run.info)
        )
        if run.failure:
            self.results += [StepResult(name=later.name) for later in rest]
        if run.reason:
            self.notes.append(f"step {step.name}: {run.reason}" if step.name else run.reason)
        for name, data in run.files.items():
            self.keep_log(step, name.removeprefix("private/"), data)

    def keep_log(self, step: Step, name: str, data: bytes) -> None:
        if data:
            self.files[f"private/{step.name}/{name}" if step.name else f"private/{name}"] = data

    def misses_min_reward(self, step: Step) -> bool:
        """Judged by the latest result."""
        metrics = self.results[-1].metrics or {}
        misses = any(metrics.get(key, -math.inf) < minimum for key, minimum in step.thresholds.items())
        if misses:
            self.notes.append(f"step {step.name} fell short of its min_reward, which ends the task")
        return misses

    def total(self, strategy: str, reward_key: str | None) -> Run:
        """After a failed step, the reward is what the task earns if the agent is to blame."""
        results, reason = self.results, "; ".join(self.notes) or None
        logs = {name: data for name, data in self.files.items() if name.endswith(".txt")}
        info: dict[str, Any] = {
            "metrics": rewards.combine([result.metrics or {} for result in results], strategy),
            "raw_reward": self._raw_reward(strategy, reward_key),
            "test_seconds": round(sum(result.test_seconds for result in results), 3),
        }
        if results[0].name:
            info["steps"] = {result.name: result.metrics for result in results}
        counted = rewards.combine([{} if it.fault else it.metrics or {} for it in results], strategy)
        reward = rewards.headline(counted, reward_key)
        if reward is None:
            return Run(0, rewards.missing_key_reason(counted, reward_key), Fault.UNGRADABLE, info, logs)
        for result in results:
            if result.metrics is None:
                return Run(0, reason, Fault.UNGRADABLE, info, logs)
            if result.fault:
                return Run(reward, reason, Fault[result.fault], info, logs, result.usable_seconds)
        return Run(reward, reason, None, info, logs)

    def _raw_reward(self, strategy: str, reward_key: str | None) -> float | None:
        """Harbor leaves a step with no reward out of the mean."""
        results = self.results[-1:] if strategy == "final" else self.results
        graded = [result.raw_metrics for result in results if result.raw_metrics]
        return rewards.headline(rewards.combine(graded, strategy), reward_key) if graded else None
