"""How one task is played. Over the defaults go its limits, then its `rollout_args`, then the flags."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field, FiniteFloat, ValidationError

from taskbay.catalog.views import TaskView
from taskbay.llm.cap import Cap
from taskbay.model import InputError, JsonObject, Limits, Task, explain, suggest

Protocol = Literal["tools", "text", "mcp", "harness"]

TEXT_STEPS = 5
QUERY_STEPS = 30
SANDBOX_STEPS = 250
_SAMPLING = {"temperature", "top_p", "top_k", "max_tokens", "reasoning_effort", "stop"}
_OURS_TO_SET = {"model", "messages", "tools", "n", "stream"}


class Settings(Limits):
    """None is "not set here". A sampling setting that stays so is left to the endpoint."""

    system_prompt: str | None = None
    """In place of the task's own."""
    temperature: FiniteFloat | None = Field(default=None, ge=0)
    """A sampling setting, as are the next five. Each is sent only if it is set, and a 0 is sent as 0."""
    top_p: FiniteFloat | None = Field(default=None, ge=0, le=1)
    """Samples from the likeliest tokens that add up to this probability."""
    top_k: int | None = None
    """Samples from so many of the likeliest tokens. Not every endpoint takes it."""
    max_tokens: int | None = Field(default=None, ge=1)
    """For each reply. Without it, a model that never stops looks like an endpoint that hangs."""
    reasoning_effort: str | None = None
    """As the endpoint names it, such as `low` or `high`."""
    stop: str | list[str] | None = None
    """One text or several that end a reply. Under the text protocol, they may be the closing tags."""
    seed: int | None = None
    """Sample N gets this seed plus N."""
    logprobs: bool | int | None = None
    """Asks for each token's logprob. A number also asks for so many alternatives."""
    token_ids: bool | None = None
    """Asks for the token ids of each prompt and reply."""
    extra_body: JsonObject | None = None
    """More fields for each request, as the endpoint names them. The tables of all levels are merged."""
    max_episode_tokens: int | None = Field(default=None, ge=0)
    """In and out, over all of an episode's calls. 0 is no limit."""
    max_episode_cost: FiniteFloat | None = Field(default=None, ge=0)
    """In US dollars, over all of an episode's calls. 0 is no limit."""

    @classmethod
    def parse(cls, given: Mapping[str, Any], where: str) -> "Settings":
        """Takes Trinity-RFT's names too. Its `n` is a number of episodes, which is not a request's to set."""
        values = {name: value for name, value in given.items() if name != "n" and value is not None}
        if "max_env_steps" in values:
            values["max_steps"] = values.pop("max_env_steps")
        for name in values.keys() - cls.model_fields.keys():
            raise InputError(f"{where}: unknown rollout setting {name!r}. {suggest(name, cls.model_fields)}")
        try:
            settings = cls.model_validate(values)
        except ValidationError as error:
            raise InputError(f"{where}: bad rollout setting {explain(error)}") from error
        for name in _OURS_TO_SET.intersection(settings.extra_body or ()):
            raise InputError(f"{where}: extra_body must not set {name!r}")
        return settings

    def for_task(self, task: Task | TaskView, protocol: Protocol, default_minutes: float = 60) -> "Settings":
        """These settings, laid over all that the task and the defaults say."""
        steps = {"tools": QUERY_STEPS, "text": TEXT_STEPS, "mcp": 0, "harness": 0}[protocol]
        if steps and task.needs_sandbox:
            steps = SANDBOX_STEPS
        defaults = Limits(max_steps=steps, timeout_minutes=default_minutes, auto_submit=False)
        merged: dict[str, Any] = {}
        for layer in (defaults, task.limits, Settings.parse(task.rollout_args, task.ref), self):
            values = layer.model_dump(exclude_none=True)
            merged |= {**values, "extra_body": merged.get("extra_body", {}) | values.get("extra_body", {})}
        return Settings(**merged)

    @property
    def cap(self) -> Cap:
        return Cap(self.max_episode_tokens, self.max_episode_cost)

    def require_price(self, is_priced: bool, model: str) -> None:
        if self.max_episode_cost and not is_priced:
            raise InputError(f"a limit on an episode's cost needs the price of {model}: give --price")

    def request_fields(self, sample: int) -> JsonObject:
        fields: JsonObject = self.model_dump(include=_SAMPLING, exclude_none=True)
        if self.seed is not None:
            fields["seed"] = self.seed + sample  # Or all samples of a task would be the same.
        if self.logprobs is not None and self.logprobs is not False:
            fields["logprobs"] = True
            if self.logprobs is not True and self.logprobs > 0:
                fields["top_logprobs"] = self.logprobs
        if self.token_ids:
            fields["return_token_ids"] = True
        return {**(self.extra_body or {}), **fields}
