"""OpenEnv: `create_app(gym)` serves a gym's tasks, and `GymSessions(gym)` gives them to its harnesses.

A reward is None until the episode is done, and then None means Unscored. OpenEnv's `CollectRunner` leaves
such a sample out and counts it in `num_failed`. A client of the server must mask it itself.
"""

import random
from collections.abc import Mapping
from functools import partial
from typing import Any

from openenv.core import env_server
from openenv.core.env_server import Environment, Observation, State
from openenv.core.env_server.mcp_types import (
    CallToolAction,
    CallToolObservation,
    ListToolsAction,
    ListToolsObservation,
    Tool,
)
from openenv.core.harness import ResourceSession, ResourceSessionFactory, ToolResult, VerifyResult

from taskbay.integrations.gyms import rows
from taskbay.integrations.rollout import Rollout
from taskbay.model import InputError
from taskbay.training import Gym
from taskbay.training.wire import blocking

FINISH = "taskbay/finish"
"""A client calls this to get the reward of a rollout with no submit. `text` is the model's last reply."""
Row = dict[str, Any]


def dataset(gym: Gym, *, limits: Mapping[str, Any] | None = None, **choice: Any) -> list[Row]:
    """Each task's ref as `task`, its first messages as `prompt`, and its `facets`."""
    found = rows(gym, limits, **choice)
    return [{"task": row["ref"], "prompt": row["messages"], "facets": row["facets"]} for row in found]


def create_app(
    gym: Gym, *, limits: Mapping[str, Any] | None = None, max_concurrent_envs: int = 256, **choice: Any
) -> Any:
    """An ASGI app. `limits` are those of `gym.tool_env`, and `choice` the arguments of `gym.choose`.

    Its splits are `all`, `train` and `test`, or else the one that `choice` names. It asks for no token.
    """
    found = dataset(gym, limits=limits, **choice)
    splits = {choice.get("split") or "all": found}
    if "all" in splits:
        held_out = set(gym.choose(split="test"))
        splits["train"] = [row for row in found if row["task"] not in held_out]
        splits["test"] = [row for row in found if row["task"] in held_out]
    return env_server.create_app(
        partial(GymEnvironment, gym, splits, limits),
        CallToolAction,
        CallToolObservation,
        env_name="taskbay",
        max_concurrent_envs=max_concurrent_envs,
        reset_observation_cls=Opening,
    )


class GymSession(ResourceSession):
    """One episode. If it is closed before `verify`, its harness has failed, and it gets no reward."""

    def __init__(self, gym: Gym, task: str, limits: Mapping[str, Any]) -> None:
        self.env = gym.tool_env(**limits)
        self._rollout = Rollout(self.env)
        blocking(self._rollout.start)(task)

    def initial_messages(self) -> list[Row]:
        return list(self.env.messages)

    def list_tools(self) -> list[Tool]:
        functions = (tool["function"] for tool in self.env.tools)
        return [
            Tool(name=each["name"], description=each["description"] or "", input_schema=each["parameters"])
            for each in functions
        ]

    def call_tool(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        text = blocking(self._rollout.call_tool)(name, arguments)
        return ToolResult(data=text, done=self.env.done)

    def verify(self, transcript: list[Row], final_state: Any = None) -> VerifyResult:
        last = transcript[-1] if transcript else {}
        is_plain_reply = last.get("role") == "assistant" and not last.get("tool_calls")
        reward = self.env.finish(last.get("content") if is_plain_reply else None)
        return VerifyResult(reward, True, {"unscored": float(reward is None)}, self.outcome())

    def outcome(self) -> Row:
        is_unscored = self.env.done and self.env.reward is None
        return {"episode": self.env.episode, "unscored": is_unscored, "reason": self.env.reason}

    def close(self) -> None:
        self.env.close()


class GymSessions(ResourceSessionFactory[GymSession]):
    """For `CollectRunner` and its like. A task is a ref, or a row of `dataset`."""

    def __init__(self, gym: Gym, *, limits: Mapping[str, Any] | None = None) -> None:
        self._gym, self._limits = gym, dict(limits or {})
        gym.tool_env(**self._limits)  # A runner would take a bad limit for a failure of each rollout.

    def create(self, task: Any, seed: int | None = None, episode_id: str | None = None) -> GymSession:
        ref = task.get("task") if isinstance(task, Mapping) else task
        if not isinstance(ref, str):
            raise InputError("a task must be a ref or a row of dataset(gym), and each episode needs one")
        return GymSession(self._gym, ref, self._limits)


class Opening(Observation):
    task: str
    messages: list[Row]
    tools: list[Tool]


class GymEnvironment(Environment[CallToolAction | ListToolsAction, Observation, State]):
    """One client's episodes. Each observation's metadata has `episode`, `unscored` and `reason`."""

    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self, gym: Gym, splits: dict[str, list[Row]], limits: Mapping[str, Any] | None) -> None:
        super().__init__()
        self._gym, self._splits, self._limits = gym, splits, dict(limits or {})
        self._session: GymSession | None = None
        self._step_count = 0

    def reset(self, seed: int | None = None, episode_id: str | None = None, **asked: Any) -> Opening:
        """Starts `task`, or else the one at `index` of `split`, or else one that `seed` picks from it.

        `run` and `step` label the episode.
        """
        labels = {name: asked.pop(name) for name in ("run", "step") if name in asked}
        if unknown := asked.keys() - {"task", "split", "index"}:
            raise InputError(f"reset takes task, split, index, seed, run and step, not {min(unknown)!r}")
        task = self._choose(seed, **asked)
        self.close()
        self._session = session = GymSession(self._gym, task, self._limits | labels)
        opening = {"task": task, "messages": session.initial_messages(), "tools": session.list_tools()}
        return Opening(**opening, **_standing(session))

    def _choose(
        self, seed: int | None, task: str | None = None, split: str | None = None, index: int | None = None
    ) -> str:
        split = next(iter(self._splits)) if split is None else split
        if task is not None:
            if not any(row["task"] == task for row in self.list_tasks(split)):
                raise InputError(f"the split {split} has no task {task!r}")
            return task
        if index is None:
            index = random.Random(seed).randrange(self.num_tasks(split) or 1)
        return str(self.get_task(split, index)["task"])

    def step(self, action: Any, timeout_s: float | None = None, **others: Any) -> Observation:
        if not (session := self._session):
            raise InputError("no episode is under way: call reset, over the WebSocket that the steps take")
        if isinstance(action, ListToolsAction):
            return ListToolsObservation(tools=session.list_tools(), **_standing(session))
        self._step_count += 1
        if action.tool_name == FINISH:
            session.env.finish(action.arguments.get("text"))
            result = "The episode is over."
        else:
            result = session.call_tool(action.tool_name, action.arguments).data
        return CallToolObservation(tool_name=action.tool_name, result=result, **_standing(session))

    @property
    def state(self) -> State:
        return State(episode_id=self._session and self._session.env.episode, step_count=self._step_count)

    def close(self) -> None:
        """A client that stops at a limit of its own just leaves, so an episode with steps gets its due."""
        if self._session:
            if self._step_count:
                self._session.env.give_up()
            self._session.close()
        self._session, self._step_count = None, 0

    def list_splits(self) -> list[str]:
        return list(self._splits)

    def list_tasks(self, split: str) -> list[Row]:
        if split not in self._splits:
            raise IndexError(f"no split {split!r}: there are {', '.join(self._splits)}")  # OpenEnv's 400.
        return self._splits[split]

    def num_tasks(self, split: str) -> int:
        return len(self.list_tasks(split))

    def get_task(self, split: str, index: int) -> Row:
        if not 0 <= index < self.num_tasks(split):
            raise IndexError(f"the split {split} has {self.num_tasks(split)} tasks, and none at {index}")
        return self.list_tasks(split)[index]

    def get_task_range(self, split: str, start: int | None = None, stop: int | None = None) -> list[Row]:
        return self.list_tasks(split)[start:stop]


def _standing(session: GymSession) -> Row:
    return {"done": session.env.done, "reward": session.env.reward, "metadata": session.outcome()}
