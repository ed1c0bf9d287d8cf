"""mini-swe-agent: `GymAgent(model, GymEnvironment(gym=gym), **config).run(ref)` gives `reward` too.

Its models have only a shell, so they reach `run_sql`, `submit` and a task's own tools by the command `tool`.
It trains nothing and has no means: an Unscored sample's `reward` is None, and `summary` leaves it out.
"""

import json
import re
import shlex
from collections.abc import Iterable, Mapping
from contextlib import suppress
from statistics import fmean
from typing import Any

from minisweagent.agents.default import DefaultAgent
from minisweagent.exceptions import InterruptAgentFlow, Submitted
from pydantic import BaseModel

from taskbay.integrations.gyms import open_gym, rows
from taskbay.training import Gym

_DONE = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
_TEXT_ARGUMENTS = {"run_sql": "sql", "submit": "answer"}
_SHELLS_OWN = {"bash", "read_file", "write_file", "edit", "submit"}
_TOOL_COMMAND = re.compile(r"\s*tool\s+([\w.-]+)\s*(.*)", re.DOTALL)
_HEREDOC = re.compile(r"<<-?\s*['\"]?(\w+)['\"]?[ \t]*\n(.*)\n\s*\1", re.DOTALL)
_EXIT_CODE = re.compile(r"^\[exit code (-?\d+)\]\Z", re.MULTILINE)
_CUT_SHORT = ("Error: the command timed out", "Error: the command killed its shell")
_NO_SHELL = f"There is no shell here, and no {_DONE}. End the task with `tool submit ANSWER`."


def dataset(gym: Gym, **choice: Any) -> list[dict[str, str]]:
    """Each task's ref as `instance_id`, and its `problem_statement`. It takes the arguments of `gym.rows`."""
    return [
        {"instance_id": row["ref"], "problem_statement": row["messages"][-1]["content"]}
        for row in rows(gym, **choice)
    ]


def summary(results: Iterable[Mapping[str, Any]]) -> dict[str, float | None]:
    """Of what `GymAgent.run` gave: the scored samples' mean `reward`, and both counts."""
    rewards = [result["reward"] for result in results]
    scored = [reward for reward in rewards if reward is not None]
    mean = fmean(scored) if scored else None
    return {"reward": mean, "scored": len(scored), "unscored": len(rewards) - len(scored)}


class GymEnvironmentConfig(BaseModel, extra="forbid"):
    limits: dict[str, Any] = {}
    """The arguments of `gym.tool_env`."""
    cwd: str = ""
    """By default, the task's own folder."""
    env: dict[str, str] = {}
    timeout: float = 60
    """Of one command, in seconds."""


class GymEnvironment:
    """`gym` is a `Gym`, or settings with `url`, or else with `source` and the settings of `Gym`.

    `GymAgent` starts and ends its episodes. With another agent, run what `reset` gives, then call `finish`.
    """

    def __init__(self, *, gym: Gym | Mapping[str, Any], **config: Any) -> None:
        self.config = GymEnvironmentConfig(**config)
        self.episode = (gym if isinstance(gym, Gym) else open_gym(gym)).tool_env(**self.config.limits)
        self._tools: dict[str, Any] = {}

    def reset(self, task: str) -> str:
        """Starts an episode, and gives its prompt, which tells how to call the tools that a shell lacks."""
        parts = [message["content"] for message in self.episode.reset(task)]
        self._tools = {tool["function"]["name"]: tool["function"] for tool in self.episode.tools}
        for name, tool in self._tools.items():
            if name == "run_sql":
                parts.append(f"The command `tool run_sql QUERY`: {tool['description']}")
            elif name not in _SHELLS_OWN:
                schema = json.dumps(tool["parameters"], ensure_ascii=False)
                parts.append(f"The command `tool {name} JSON`: {tool['description']}\nIts schema: {schema}")
        if self._tools.keys() - _SHELLS_OWN:
            parts.append("A `tool` command must stand alone. No shell reads it, so it needs no quoting.")
        if "bash" not in self._tools:
            parts.append(_NO_SHELL)
        else:
            parts.append("If the task asks for a final answer, end it with `tool submit ANSWER`.")
        return "\n\n".join(parts)

    def execute(
        self, action: dict[str, Any], cwd: str = "", *, timeout: float | None = None
    ) -> dict[str, Any]:
        command, submission = str(action.get("command", "")), None
        found = _TOOL_COMMAND.fullmatch(command)
        if found and found[1] in self._tools:
            name, written = found[1], _unquoted(found[2].strip())
            key = _TEXT_ARGUMENTS.get(name)
            output = _tool_output(self.episode.call_tool(name, {key: written} if key else written))
            submission = written if name == "submit" else None
        elif "bash" in self._tools:
            output = self._run(command, cwd or self.config.cwd, timeout or self.config.timeout)
            first_line, _, rest = output["output"].lstrip().partition("\n")
            if first_line.strip() == _DONE and output["returncode"] == 0:
                submission = rest
                output = _tool_output(self.episode.call("submit", answer=rest or None))
        else:  # It counts as a step, or a model could repeat it for ever.
            self.episode.call("bash", command=command)
            output = _tool_output(f"Error: {_NO_SHELL}")
        if self.episode.done:
            status = "EpisodeOver" if submission is None else "Submitted"
            extra = {"exit_status": status, "submission": submission or ""}
            kind = InterruptAgentFlow if submission is None else Submitted
            raise kind({"role": "exit", "content": submission or status, "extra": extra})
        return output

    def _run(self, command: str, cwd: str, timeout: float) -> dict[str, Any]:
        setup = [f"export {shlex.quote(f'{name}={value}')}" for name, value in self.config.env.items()]
        setup += [f"cd {shlex.quote(cwd)} || exit"] if cwd else []
        text = self.episode.call("bash", command="; ".join([*setup, command]), timeout_seconds=timeout)
        if text.startswith(_CUT_SHORT):
            cause, _, output = text.partition("\n")
            return {"output": output, "returncode": -1, "exception_info": cause.partition(". ")[0]}
        footer = _EXIT_CODE.search(text)
        output, code = (text[: footer.start()], int(footer[1])) if footer else (text, 0)
        return {"output": output, "returncode": code, "exception_info": ""}

    def finish(self) -> float | None:
        """Gives the reward, and first ends an episode with no submit as a limit does."""
        return self.episode.give_up("the agent stopped without a submit")

    def cleanup(self) -> None:
        """Drops an episode that is under way, with no reward."""
        self.episode.close()

    def outcome(self) -> dict[str, Any]:
        return {"episode": self.episode.episode, "reward": self.episode.reward, "reason": self.episode.reason}

    def get_template_vars(self, **others: Any) -> dict[str, Any]:
        """Nothing of this machine, where the model does not work."""
        system = {"system": "Linux", "node": "", "release": "", "version": "", "machine": ""}
        return {**self.config.model_dump(), **system, **others}

    def serialize(self) -> dict[str, Any]:
        config = {"environment": self.config.model_dump(), "environment_type": f"{__name__}.GymEnvironment"}
        return {"info": {"config": config, "taskbay": self.outcome()}}


class GymAgent(DefaultAgent):
    """The default agent, whose task is a ref. What `run` gives also has `reward`, `reason` and `episode`."""

    def run(self, task: str = "", **others: Any) -> dict[str, Any]:
        result = {"exit_status": "EpisodeOver", "submission": ""}
        try:
            prompt = self.env.reset(task)
            if not self.env.episode.done:
                try:
                    result = super().run(prompt, **others)
                except Exception as error:
                    # LiteLLM's, which is slow to import. A full context is the policy's own failure.
                    if type(error).__name__ != "ContextWindowExceededError":
                        raise
                    result = self.messages[-1]["extra"]
            self.env.finish()
        finally:
            self.env.cleanup()
            self.save(self.config.output_path)
        return {**result, **self.env.outcome()}


def _tool_output(text: str) -> dict[str, Any]:
    return {"output": text, "returncode": int(text.startswith("Error")), "exception_info": ""}


def _unquoted(text: str) -> str:
    """Models quote by habit, as one word or as a here-document."""
    if found := _HEREDOC.fullmatch(text):
        return found[2]
    if text.startswith(("'", '"')):
        with suppress(ValueError):
            (text,) = shlex.split(text)
    return text
