"""GRPO with TRL: `GymTrainer(model, gym=gym, train_dataset=dataset(gym)).train()`."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from datasets import Dataset
from trl import GRPOTrainer

from taskbay.integrations import gyms
from taskbay.integrations.rollout import Rollout
from taskbay.model import InputError
from taskbay.training import Gym

T = TypeVar("T")
Row = dict[str, Any]


def dataset(gym: Gym, **choice: Any) -> Dataset:
    """Each task's ref as `task` and its first messages as `prompt`. It takes the arguments of `gym.rows`."""
    rows = gyms.rows(gym, **choice)
    return Dataset.from_list([{"task": row["ref"], "prompt": row["messages"]} for row in rows])


class GymTrainer(GRPOTrainer):  # type: ignore[misc]
    """A `GRPOTrainer` whose environments and first reward are a gym's. It takes that class's arguments too.

    `limits` are those of `gym.tool_env`. Further `reward_funcs` come after the gym's in `reward_weights`.
    An Unscored sample has no part in any reward's mean or in the loss. `taskbay/unscored` is their share.
    Episodes are labelled with the step and `run_name`, or else the name of `output_dir`.
    """

    environment_factories: dict[str, type["_Environment"]]
    _environment_pool: dict[str, list["_Environment"]]
    _env_tools: dict[str, list[Any]]

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = (),
        *,
        gym: Gym,
        limits: Mapping[str, Any] | None = None,
        **arguments: Any,
    ) -> None:
        self._gym, self._limits = gym, dict(limits or {})
        gym.tool_env(**self._limits)  # A bad limit is told before the model is loaded.
        others = reward_funcs if isinstance(reward_funcs, list | tuple) else [reward_funcs]
        # TRL looks at its factories only now. It must find a tool, or it would parse no calls.
        factories = {"": _environment_class(["submit"])}
        super().__init__(model, [taskbay, *others], environment_factory=factories, **arguments)

    def _generate_and_score_completions(self, inputs: list[Row]) -> dict[str, Any]:
        if "task" not in inputs[0]:
            raise InputError("the dataset needs a column `task` of refs, and remove_unused_columns=False")
        run = self.args.run_name or Path(self.args.output_dir).resolve().name
        run += "" if self.model.training else "-eval"
        rollouts = [Rollout(self._gym.tool_env(**self._limits)) for _ in inputs]
        pairs = list(zip(inputs, rollouts, strict=True))
        try:
            # TRL would start them one at a time, and never close them.
            self._run_all(rollout.start(row["task"], run, self.state.global_step) for row, rollout in pairs)
            self.environment_factories, self._environment_pool, self._env_tools = {}, {}, {}
            rows = [
                {**row, "environment": self._add_tool_set(rollout.env.tools), "rollout": rollout}
                for row, rollout in pairs
            ]
            batch: dict[str, Any] = super()._generate_and_score_completions(rows)
        finally:
            self._run_all(rollout.env.aclose() for rollout in rollouts)
        # An advantage of 0 would leave a sample in the KL and entropy terms, and in the count of tokens.
        mask = batch["completion_mask"]
        mask[[rollout.env.reward is None for rollout in rollouts]] = 0
        batch["num_items_in_batch"] = self.accelerator.gather((mask * batch["tool_mask"]).sum()).sum()
        return batch

    def _add_tool_set(self, tools: list[dict[str, Any]]) -> str:
        """Gives the name of its environment. Some tasks' tools are known only once their sandbox runs."""
        name = json.dumps(tools)
        if name not in self._env_tools:
            self.environment_factories[name] = _environment_class(tool["function"]["name"] for tool in tools)
            self._environment_pool[name] = []
            # TRL would derive schemas from type hints, which cannot express most of JSON Schema.
            self._env_tools[name] = [*self._standalone_tools, *tools]
        return name

    def _calculate_rewards(self, *arguments: Any) -> Any:
        rewards = super()._calculate_rewards(*arguments)
        # TRL takes None for 0 if any other reward function gives a number.
        rewards[rewards[:, 0].isnan()] = float("nan")
        return rewards

    def _run_all(self, calls: Iterable[Awaitable[object]]) -> None:
        asyncio.run_coroutine_threadsafe(_gather(calls), self.async_loop).result()


async def taskbay(
    rollout: Sequence[Rollout],
    completions: Sequence[list[dict[str, Any]]],
    log_metric: Callable[[str, float], None],
    log_extra: Callable[[str, list[Any]], None],
    **others: Any,
) -> list[float | None]:
    """The reward function, which TRL logs by its name. It ends the episodes that have no submit."""
    envs = [each.env for each in rollout]
    rewards = await _gather(
        env.afinish(_last_words(messages[-1])) for env, messages in zip(envs, completions, strict=True)
    )
    for reward in rewards:
        log_metric("taskbay/unscored", float(reward is None))
    log_extra("episode", [env.episode for env in envs])
    return rewards


def _last_words(message: dict[str, Any]) -> str | None:
    is_plain_reply = message.get("role") == "assistant" and not message.get("tool_calls")
    return message.get("content") if is_plain_reply else None


class _Environment:
    def reset(self, rollout: Rollout, **row: Any) -> None:
        self.rollout = rollout


def _environment_class(tools: Iterable[str]) -> type[_Environment]:
    """TRL takes a class's public methods for its tools, and calls each by its `__name__`."""
    # Numbered, since a task's tool may be called `reset`, or start with an underscore.
    methods = {f"tool_{number}": _method(name) for number, name in enumerate(tools)}
    return type("Environment", (_Environment,), methods)


def _method(name: str) -> Callable[..., Awaitable[str]]:
    async def method(self: _Environment, /, **arguments: Any) -> str:
        return await self.rollout.call(name, **arguments)

    method.__name__ = name
    return method


async def _gather(calls: Iterable[Awaitable[T]]) -> list[T]:
    return await asyncio.gather(*calls)
