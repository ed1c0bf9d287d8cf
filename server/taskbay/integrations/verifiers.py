"""verifiers: a taskset with its own harness and environment, as `vf-eval taskbay-verifiers`.

An Unscored sample is a trace with an error, which verifiers leaves out of its means, and prime-rl out of
its group. The metric `unscored` tells these from other errors.
"""

from collections.abc import Iterator
from typing import Any

import verifiers.v1 as vf
from openai import APIStatusError, AsyncOpenAI
from pydantic import PrivateAttr, field_validator
from verifiers.v1.harnesses.utils.compaction import is_context_overflow

from taskbay.integrations.gyms import open_gym, rows
from taskbay.integrations.rollout import Rollout


class GymTaskConfig(vf.TaskConfig):
    gym: dict[str, Any] = {}
    """The server's `url`, or else `source` and the settings of `Gym`. The token is TASKBAY_TOKEN."""
    limits: dict[str, Any] = {}
    """The arguments of `gym.tool_env`, such as `max_env_steps`, `auto_submit` and the label `run`."""

    @field_validator("gym")
    @classmethod
    def _has_no_token(cls, gym: dict[str, Any]) -> dict[str, Any]:
        if "token" in gym:
            raise ValueError("verifiers saves its configuration with the results: set TASKBAY_TOKEN instead")
        return gym


class GymTasksetConfig(vf.TasksetConfig):
    choice: dict[str, Any] = {}
    """The arguments of `gym.choose`, such as `split`, `shuffle` and `weights`."""
    task: GymTaskConfig = GymTaskConfig()


class GymState(vf.State):
    _rollout: Rollout | None = PrivateAttr(None)


class GymTask(vf.Task[vf.TaskData, GymState, GymTaskConfig]):
    """Its `id` is the task's ref."""

    @property
    def key(self) -> str:
        return str(self.data.id)

    async def setup(self, trace: vf.Trace, runtime: vf.Runtime) -> None:
        if not isinstance(harness := trace.agent.config.harness, GymHarnessConfig):
            raise vf.TaskError(f"the harness {harness.id} cannot reach the task's tools: leave it unset")
        rollout = trace.state._rollout = Rollout(open_gym(self.config.gym).tool_env(**self.config.limits))
        await rollout.start(self.data.id)

    async def finalize(self, trace: vf.Trace, runtime: vf.Runtime) -> None:
        """Not in the reward, where a timeout would leave a sound-looking trace with a reward of 0."""
        said = trace.assistant_messages
        last_words = said[-1].content if said and not said[-1].tool_calls else None
        rollout = trace.state._rollout
        reward = await rollout.finish(last_words)
        # On the trace, so that `vf-replay`, which has no episode, finds it too.
        trace.info["taskbay"] = {
            "episode": rollout.env.episode,
            "reward": reward,
            "reason": rollout.env.reason,
        }

    @vf.metric
    async def unscored(self, trace: vf.Trace) -> float:
        return float(trace.info.get("taskbay", {}).get("reward") is None)

    @vf.reward
    async def taskbay(self, trace: vf.Trace) -> float:
        outcome = trace.info.get("taskbay", {"reason": "grading did not end in time"})
        if outcome.get("reward") is None:
            raise vf.TaskError(f"Unscored: {outcome.get('reason')}")
        return float(outcome["reward"])


class GymTaskset(vf.Taskset[GymTask, GymTasksetConfig]):
    def load(self) -> Iterator[GymTask]:
        config = self.config.task
        for row in rows(open_gym(config.gym), config.limits, **self.config.choice):
            text = {message["role"]: message["content"] for message in row["messages"]}
            ref = row["ref"]
            data = vf.TaskData(id=ref, name=ref, prompt=text["user"], system_prompt=text.get("system"))
            yield GymTask(data, config)


class GymHarnessConfig(vf.HarnessConfig):
    pass


class GymHarness(vf.Harness[GymHarnessConfig]):
    """The tool loop. It runs in this process, since all of the model's work happens in the gym."""

    APPENDS_SYSTEM_PROMPT = True
    EXECUTES_CODE = False
    NEEDS_CONTAINER = False

    async def launch(
        self,
        ctx: vf.ModelContext,
        trace: vf.Trace,
        runtime: vf.Runtime,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: vf.TaskData,
    ) -> vf.ProgramResult:
        system, prompt = self.resolve_text_prompt(data)
        messages = [{"role": "system", "content": system}] if system else []
        messages.append({"role": "user", "content": prompt})
        async with AsyncOpenAI(base_url=endpoint, api_key=secret, timeout=None) as client:
            try:
                await _converse(client, ctx.model, messages, trace.state._rollout)
            except APIStatusError as error:
                if not is_context_overflow(error):  # That is the policy's failure, and gets its due reward.
                    raise
        return vf.ProgramResult(exit_code=0, stdout="", stderr="")

    async def cleanup(self, trace: vf.Trace, runtime: vf.Runtime) -> None:
        """The only hook that verifiers calls however a rollout ends."""
        if rollout := trace.state._rollout:
            await rollout.env.aclose()


async def _converse(client: AsyncOpenAI, model: str, messages: list[Any], rollout: Rollout) -> None:
    tools: Any = rollout.env.tools
    while not rollout.env.done:
        completion = await client.chat.completions.create(model=model, messages=messages, tools=tools)
        reply: Any = completion.choices[0].message
        if not reply.tool_calls:
            return
        messages.append(reply.model_dump(exclude_none=True))
        for call in reply.tool_calls:
            text = await rollout.call_tool(call.function.name, call.function.arguments)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": text})


class GymEnvConfig(vf.SingleAgentEnvConfig):
    agent: vf.AgentConfig = vf.AgentConfig(runtime=vf.SubprocessConfig())
    """By default verifiers would rent a sandbox for each rollout, which nothing would use."""


class GymEnv(vf.SingleAgentEnv, vf.Env[GymEnvConfig]):
    pass
