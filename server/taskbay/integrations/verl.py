"""verl: a dataset, an agent loop for tasks with tools, `compute_score` for one turn, and a sampler."""

import json
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet
import transfer_queue
from omegaconf import OmegaConf
from verl.experimental.agent_loop.tool_agent_loop import AgentState, ToolAgentLoop
from verl.tools.function_tool import FunctionTool
from verl.tools.schemas import OpenAIFunctionToolSchema
from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer, ReplayBufferAsync

from taskbay.integrations import gyms
from taskbay.integrations.rollout import Rollout
from taskbay.model import InputError
from taskbay.training import Gym, compute_score

__all__ = ["AgentLoop", "compute_score", "loop_overrides", "reward_overrides", "sampler", "write_dataset"]

_SAMPLER = (
    f"trainer.v1.sampler.custom_sampler.path=pkg://{__name__}",
    "trainer.v1.sampler.custom_sampler.name=sampler",
    "+trainer.v1.sampler.sampler_kwargs.n=${actor_rollout_ref.rollout.n}",
    "+trainer.v1.sampler.sampler_kwargs.filters=${oc.select:algorithm.filter_groups.enable,false}",
)
_SINGLE_TURN = "Put your final answer between <answer> and </answer>."


def write_dataset(gym: Gym, path: str | Path, *, single_turn: bool = False, **choice: Any) -> None:
    """Writes parquet whose `ground_truth` is each task's ref. It takes the arguments of `gym.rows`.

    The rows are for `AgentLoop` or, with `single_turn`, for verl's own loop and `compute_score`.
    """
    if single_turn:
        choice.setdefault("system_prompt", _SINGLE_TURN)
    rows = [
        {
            "data_source": row["ref"].partition("/")[0],
            "agent_name": "single_turn_agent" if single_turn else "taskbay",
            "prompt": row["messages"],
            "reward_model": {"style": "rule", "ground_truth": row["ref"]},
            "extra_info": {"index": index, "split": choice.get("split") or "train"},
        }
        for index, row in enumerate(gyms.rows(gym, **choice))
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)


def loop_overrides(path: str | Path, **settings: Any) -> list[str]:
    """Writes the file that names `AgentLoop` with these settings, and gives verl's overrides for it."""
    loops = [{"name": "taskbay", "_target_": f"{__name__}.AgentLoop", "gym": settings}]
    OmegaConf.save(OmegaConf.create(json.loads(json.dumps(loops, default=str))), path)
    rollout = "actor_rollout_ref.rollout"
    return [
        f"{rollout}.agent.agent_loop_config_path={_for_hydra(Path(path).resolve())}",
        # By default verl drops all but a reply's first call, and cuts a result to 256 characters.
        f"{rollout}.multi_turn.max_parallel_calls=64",
        f"{rollout}.multi_turn.max_tool_response_length=1000000",
        *_SAMPLER,
    ]


def reward_overrides(**settings: Any) -> list[str]:
    """verl's overrides for `compute_score` with these keyword arguments."""
    function = "reward.custom_reward_function"
    return [
        f"{function}.path=pkg://{__name__}",
        f"{function}.name=compute_score",
        f"+{function}.reward_kwargs={_for_hydra(settings)}",
        *_SAMPLER,
    ]


def _for_hydra(value: Any) -> str:
    """As JSON, but with bare keys."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_for_hydra(item)}" for key, item in value.items()) + "}"
    return json.dumps(value, default=str, ensure_ascii=False)


class AgentLoop(ToolAgentLoop):  # type: ignore[misc]
    """verl's tool loop over one episode. An Unscored one gives no output, which verl leaves out of its group.

    `gym` has `url`, or else `source` and the settings of `Gym`. Its `limits` are those of `gym.tool_env`.
    Episodes are labelled with the step and `trainer.experiment_name`, plus `-eval` for the test split.
    """

    def __init__(self, *arguments: Any, gym: Any, **others: Any) -> None:
        super().__init__(*arguments, **others)
        settings = OmegaConf.to_container(OmegaConf.create(gym), resolve=True)
        limits = settings.pop("limits", {})
        self._rollout = Rollout(gyms.open_gym(settings).tool_env(**limits))
        self._last_words: str | None = None

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> Any:
        if "session_id" not in row:
            raise InputError("only verl's v1 trainer can leave a sample out: set trainer.use_v1=true")
        task, run = row["reward_model"]["ground_truth"], self.config.trainer.experiment_name
        run += "-eval" if row["extra_info"].get("split") == "test" else ""
        async with self._rollout.env as env:
            await self._rollout.start(task, run, int(row["global_steps"]))
            if env.done and env.reward is None:
                return []
            self.tool_schemas = env.tools
            self.tools = {tool.name: tool for tool in map(self._tool, env.tools)}
            output = await super().run(sampling_params, **row)
            reward = await env.afinish(self._last_words)
        if reward is None:
            return []
        output.reward_score = reward
        # Not as `acc`, under which verl's validation counts a missing sample as 0.
        output.extra_fields |= {"episode": env.episode, "reward_extra_info": {"score": reward, "scored": 1.0}}
        return output

    def _tool(self, schema: dict[str, Any]) -> FunctionTool:
        """The model is shown `schema` whole. verl's parsers take one in which each argument has a type."""
        name, parameters = schema["function"]["name"], schema["function"]["parameters"]
        types = {key: {"type": _type(value)} for key, value in parameters.get("properties", {}).items()}
        function = {"name": name, "description": "", "parameters": {"type": "object", "properties": types}}
        plain = OpenAIFunctionToolSchema(type="function", function=function)
        return FunctionTool(name, partial(self._rollout.call, name), plain, is_async=True)

    async def _handle_generating_state(self, data: Any, *arguments: Any, **others: Any) -> Any:
        data.tool_calls = []
        state = await super()._handle_generating_state(data, *arguments, **others)
        is_whole_reply = len(data.response_mask) < self.response_length and not data.tool_calls
        self._last_words = None
        if is_whole_reply:
            self._last_words = self.tokenizer.decode(data.response_ids, skip_special_tokens=True)
        return state

    async def _handle_processing_tools_state(self, data: Any) -> Any:
        written = data.prompt_ids, data.response_mask, data.response_logprobs
        state = await super()._handle_processing_tools_state(data)
        if not self._rollout.env.done:
            return state
        # The reward goes on the last token, and GAE would lose it on one that is not the model's.
        data.prompt_ids, data.response_mask, data.response_logprobs = written
        return AgentState.TERMINATED


def _type(schema: Any) -> str:
    """The first that is not null. Whatever has none is read as JSON."""
    for option in schema.get("anyOf", [schema]) if isinstance(schema, dict) else []:
        kinds = option.get("type", [])
        for kind in [kinds] if isinstance(kinds, str) else kinds:
            if kind != "null":
                return str(kind)
    return "object"


def sampler(*, trainer_mode: str, sampler_kwargs: Any, **settings: Any) -> Any:
    """verl's replay buffer, which also masks what `compute_score` could not score, and logs a count.

    `sampler_kwargs` has the size of a group as `n`, and any further arguments of verl's `ReplayBuffer`.
    """
    further = dict(sampler_kwargs)
    group_size = further.pop("n")
    if further.pop("filters", False) and "filter_groups_metric" not in further:
        raise InputError(
            "verl does not pass algorithm.filter_groups to a custom sampler. Add filter_groups_metric, "
            "train_batch_size and gen_batch_size=1 to trainer.v1.sampler.sampler_kwargs"
        )
    base: Any = ReplayBuffer if trainer_mode == "sync" else ReplayBufferAsync

    class Sampler(base):  # type: ignore[misc]
        def sample(self, global_steps: int, partition_id: str, batch_size: int) -> tuple[Any, dict[str, Any]]:
            batch, metrics = super().sample(
                global_steps=global_steps, partition_id=partition_id, batch_size=batch_size
            )
            kept = _scored_keys(batch)
            if partition_id == "train":
                metrics["taskbay/unscored"] = 1 - len(kept) / (batch_size * group_size)
                # verl gives a group's only sample a baseline of 0, so its reward would be its advantage.
                sizes = Counter(map(_group, kept))
                kept = [key for key in kept if sizes[_group(key)] > 1 or group_size == 1]
                if not kept:
                    raise InputError("no group of this step has two scored samples: see `taskbay report`")
            if dropped := list(set(batch.keys).difference(kept)):
                transfer_queue.kv_clear(dropped, partition_id)
            return batch.select_keys(kept), metrics

    return Sampler(trainer_mode=trainer_mode, sampler_kwargs=sampler_kwargs, **settings, **further)


def _scored_keys(batch: Any) -> list[str]:
    if not batch.keys:
        return []
    fields = transfer_queue.kv_batch_get(batch.keys, batch.partition_id, ["extra_fields"])["extra_fields"]
    infos = (getattr(each, "data", each).get("reward_extra_info", {}) for each in fields)
    return [key for key, info in zip(batch.keys, infos, strict=True) if info.get("scored", 1)]


def _group(key: str) -> str:
    return key.rsplit("_", 2)[0]
