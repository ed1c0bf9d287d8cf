"""SkyRL: a dataset, a SkyRL-gym environment, and a wrapper for the generator, which masks Unscored samples.

The environments are text in and text out, so the model writes calls as Qwen's chat template has them.
"""

import asyncio
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

import skyrl_gym
from skyrl_gym.envs.base_text_env import BaseTextEnv

from taskbay.integrations.gyms import rows
from taskbay.integrations.rollout import Rollout
from taskbay.model import InputError
from taskbay.training import Gym
from taskbay.training.wire import blocking

ENV_CLASS = "taskbay"
Messages = list[dict[str, str]]
_HOW_TO_CALL = (
    "You have these tools:\n<tools>\n{tools}\n</tools>\n"
    'To call one, write:\n<tool_call>\n{{"name": NAME, "arguments": JSON_OBJECT}}\n</tool_call>'
)


def write_dataset(gym: Gym, path: str | Path, **choice: Any) -> None:
    """Writes JSON Lines whose `task` is each task's ref. It takes the arguments of `gym.rows`."""
    found = [
        {
            "data_source": row["ref"].partition("/")[0],
            "env_class": ENV_CLASS,
            "prompt": row["messages"],
            "task": row["ref"],
        }
        for row in rows(gym, **choice)
    ]
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in found))


class GymEnv(BaseTextEnv):
    """One episode, of at most `generator.max_turns` replies. It needs `GymGenerator`."""

    def __init__(self, env_config: Any = None, extras: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        if not extras or "rollout" not in extras:
            raise InputError(
                "SkyRL would train on an Unscored sample as a 0: use GymGenerator(generator, gym)"
            )
        self._task, self.max_turns = extras["task"], extras["max_turns"]
        self._rollout: Rollout = extras["rollout"]

    def init(self, prompt: Messages) -> tuple[Messages, dict[str, Any]]:
        env = self._rollout.env
        blocking(self._rollout.start)(self._task)
        if len(env.tools) > 1:  # With only submit, the reply is the answer.
            how = _HOW_TO_CALL.format(
                tools="\n".join(json.dumps(tool, ensure_ascii=False) for tool in env.tools)
            )
            system = [message["content"] for message in prompt if message["role"] == "system"]
            others = [message for message in prompt if message["role"] != "system"]
            prompt = [{"role": "system", "content": "\n\n".join([*system, how])}, *others]
        return prompt, {"episode": env.episode}

    def step(self, action: str) -> dict[str, Any]:
        env = self._rollout.env
        self.turns += 1
        results = [blocking(self._rollout.call_tool)(*call) for call in _calls(action)]
        told = "\n".join(f"<tool_response>\n{text}\n</tool_response>" for text in results) or env.reply(
            action
        )
        if self.turns >= self.max_turns:
            env.give_up(f"the limit of {self.max_turns} turns was reached")
        return {
            "observations": [] if env.done else [{"role": "user", "content": told}],
            "reward": 0.0 if env.reward is None else env.reward,  # `GymGenerator` masks a last None.
            "done": env.done,
            "metadata": {"episode": env.episode},
        }

    def close(self) -> None:
        """SkyRL closes an episode that is under way when the model's context is full."""
        self._rollout.env.give_up("the model's context was full")


def _calls(reply: str) -> Iterator[tuple[str, Any]]:
    """Those after any reasoning. The closing tag is not needed, as a stop string may have taken it."""
    reasoning, end, rest = reply.partition("</think>")
    text = rest if end else reasoning.partition("<think>")[0]
    while "<tool_call>" in text:
        text = text.partition("<tool_call>")[2].lstrip()
        try:
            call, length = json.JSONDecoder().raw_decode(text)
            name, arguments = call["name"], call.get("arguments")
        except (ValueError, RecursionError, TypeError, KeyError):
            yield "", text  # The gym says what is wrong, and counts a step.
            return
        yield name, arguments
        text = text[length:]


class GymGenerator:
    """Wraps a `SkyRLGymGenerator`. `limits` are those of `gym.tool_env`. Episodes get the step as a label.

    SkyRL needs a number for each sample. An Unscored one gets a loss mask of zeros and the mean of its
    group's scored samples, so it moves no baseline, though it narrows the group's deviation.
    `taskbay/avg_unscored` is their share, and `taskbay/avg_reward` the mean of the rest.
    """

    def __init__(self, generator: Any, gym: Gym, *, limits: Mapping[str, Any] | None = None) -> None:
        self._generator, self._gym, self._limits = generator, gym, dict(limits or {})
        gym.tool_env(**self._limits)  # A bad limit is told before the first step.
        if ENV_CLASS not in skyrl_gym.registry:
            skyrl_gym.register(ENV_CLASS, GymEnv)

    async def generate(self, batch: dict[str, Any], *arguments: Any, **others: Any) -> dict[str, Any]:
        limits = self._limits | self._labels(batch.get("batch_metadata"))
        rollouts = {
            sample: Rollout(self._gym.tool_env(**limits))
            for sample, env_class in enumerate(batch["env_classes"])
            if env_class == ENV_CLASS
        }
        extras = [
            {**row, "rollout": rollouts[sample]} if sample in rollouts else row
            for sample, row in enumerate(batch["env_extras"])
        ]
        try:
            output: dict[str, Any] = await self._generator.generate(
                {**batch, "env_extras": extras}, *arguments, **others
            )
        finally:
            await asyncio.gather(*(rollout.env.aclose() for rollout in rollouts.values()))
        if rollouts:
            self._set_rewards(output, batch, {sample: each.env.reward for sample, each in rollouts.items()})
        return output

    def _labels(self, metadata: Any) -> dict[str, Any]:
        labels = {"step": metadata.global_step} if metadata else {}
        if metadata and metadata.training_phase == "eval" and (run := self._limits.get("run")):
            labels["run"] = f"{run}-eval"
        return labels

    def _set_rewards(
        self, output: dict[str, Any], batch: dict[str, Any], rewards: dict[int, float | None]
    ) -> None:
        ids = batch.get("trajectory_ids")
        group = {
            each: ids[each].instance_id if ids else batch["env_extras"][each]["task"] for each in rewards
        }
        scored = {sample: reward for sample, reward in rewards.items() if reward is not None}
        by_group = defaultdict(list)
        for sample, reward in scored.items():
            by_group[group[sample]].append(reward)
        metrics = {"taskbay/avg_unscored": 1 - len(scored) / len(rewards)}
        if scored:
            metrics["taskbay/avg_reward"] = fmean(scored.values())
        output["rollout_metrics"] = {**(output.get("rollout_metrics") or {}), **metrics}

        sample = 0  # In step-wise training a sample has a row for each turn.
        for row, is_last in enumerate(output.get("is_last_step") or [True] * len(output["rewards"])):
            if sample in scored:
                # One that was graded as it closed has had no step to tell of it.
                is_zeroed = self._generator.generator_cfg.zero_reward_on_non_stop
                if is_last and not (is_zeroed and output["stop_reasons"][row] != "stop"):
                    _set_reward(output, row, scored[sample])
            elif sample in rewards:
                output["loss_masks"][row] = [0] * len(output["loss_masks"][row])
                if is_last:
                    _set_reward(output, row, fmean(by_group[group[sample]] or [*scored.values()] or [0]))
            sample += is_last

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_generator"), name)


def _set_reward(output: dict[str, Any], row: int, reward: float) -> None:
    """A row has one reward, or one for each token."""
    given = output["rewards"][row]
    if not isinstance(given, list):
        output["rewards"][row] = reward
    elif given and sum(given) != reward:
        output["rewards"][row] = [0.0] * (len(given) - 1) + [reward]
