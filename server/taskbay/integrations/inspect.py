"""Inspect: `gym_task(gym)`, and its parts for a task or an agent of your own.

An Unscored sample is `Score.unscored`, which metrics and reducers skip and `unscored_samples` counts.
"""

from collections.abc import Mapping
from typing import Any

from inspect_ai import Task
from inspect_ai.dataset import MemoryDataset, Sample
from inspect_ai.model import ChatMessageAssistant, ChatMessageSystem, ChatMessageUser
from inspect_ai.scorer import Score, Scorer, Target, mean, scorer, stderr
from inspect_ai.solver import Generate, Solver, TaskState, solver
from inspect_ai.tool import Tool, ToolDef, ToolParams, ToolSource
from inspect_ai.util import store

from taskbay.integrations.gyms import rows
from taskbay.integrations.rollout import Rollout
from taskbay.model import InputError
from taskbay.training import Gym

_KEY = "taskbay:sample"
_MESSAGES = {"system": ChatMessageSystem, "user": ChatMessageUser}
_rollouts: dict[str, Rollout] = {}
"""By sample. A sample's store holds only what a log can."""


def gym_task(gym: Gym, *, limits: Mapping[str, Any] | None = None, **choice: Any) -> Task:
    """`limits` are those of `gym.tool_env`, and `choice` the arguments of `gym.choose`.

    Its solver is `generate()`. Change that, or anything else, with `task_with` or on the command line.
    """
    return Task(
        dataset=dataset(gym, limits=limits, **choice),
        setup=start_episode(gym, limits),
        scorer=reward(),
        cleanup=close_episode,
    )


def dataset(gym: Gym, *, limits: Mapping[str, Any] | None = None, **choice: Any) -> MemoryDataset:
    """A sample's id is its task's ref, and its metadata are the facets. It has no target."""
    samples = [
        Sample(
            id=row["ref"],
            input=[_MESSAGES[message["role"]](content=message["content"]) for message in row["messages"]],
            metadata=row["facets"],
        )
        for row in rows(gym, limits, **choice)
    ]
    return MemoryDataset(samples, name="taskbay")


def start_episode(gym: Gym, limits: Mapping[str, Any] | None = None) -> Solver:
    """For a task's `setup`, with `close_episode` as its `cleanup`. It sets the sample's tools."""

    # Inspect logs a solver's arguments, and a gym holds a token.
    @solver(name="start_episode")
    def start() -> Solver:
        async def solve(state: TaskState, generate: Generate) -> TaskState:
            rollout = _rollouts[state.uuid] = Rollout(gym.tool_env(**(limits or {})))
            state.store.set(_KEY, state.uuid)
            await rollout.start(str(state.sample_id))
            state.tools = [_tool(schema["function"], rollout, state) for schema in rollout.env.tools]
            state.completed = rollout.env.done
            return state

        return solve

    return start()


async def close_episode(state: TaskState) -> None:
    if rollout := _rollouts.pop(state.uuid, None):
        await rollout.env.aclose()


class EpisodeTools(ToolSource):
    """The running sample's tools, for an agent: `react(tools=[EpisodeTools()], submit=False)`."""

    async def tools(self) -> list[Tool]:
        rollout = _rollout_of(store().get(_KEY))
        return [_tool(schema["function"], rollout) for schema in rollout.env.tools]


@scorer(metrics=[mean(), stderr()])
def reward() -> Scorer:
    """The episode's reward. It ends one that has no submit, as when a limit has stopped the solver."""

    async def score(state: TaskState, target: Target) -> Score:
        rollout, last = _rollout_of(state.uuid), state.messages[-1]
        is_plain_reply = isinstance(last, ChatMessageAssistant) and not last.tool_calls
        # When the context is full, Inspect puts the provider's error where the reply would be.
        is_reply = is_plain_reply and not (
            state.output.choices and state.output.stop_reason == "model_length"
        )
        value = await rollout.finish(last.text if is_reply else None)
        details = {"explanation": rollout.env.reason, "metadata": {"episode": rollout.env.episode}}
        return Score.unscored(**details) if value is None else Score(value=value, **details)

    return score


def _rollout_of(sample: str | None) -> Rollout:
    if sample not in _rollouts:
        raise InputError(
            "this sample has no episode under way: the task's setup must be start_episode(gym), "
            "and it can be scored only as it runs"
        )
    return _rollouts[sample]


def _tool(function: dict[str, Any], rollout: Rollout, state: TaskState | None = None) -> Tool:
    async def execute(**kwargs: Any) -> str:  # Only under this name does Inspect pass arguments as they are.
        text = await rollout.call_tool(function["name"], kwargs)
        if state and rollout.env.done:
            state.completed = True
        return text

    # Inspect refuses a tool or an argument with no description, and by default any further argument.
    schema = {"additionalProperties": True, **function["parameters"]}
    schema["properties"] = {
        name: {**given, "description": given.get("description") or name}
        for name, value in schema.get("properties", {}).items()
        for given in [value if isinstance(value, dict) else {}]
    }
    description = function["description"] or function["name"]
    parameters = ToolParams.model_validate(schema)
    return ToolDef(execute, function["name"], description, parameters, max_output=0).as_tool()
