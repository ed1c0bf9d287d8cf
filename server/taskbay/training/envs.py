"""`ToolEnv`, for native tool calling, and `TextEnv`, for the text protocol."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from taskbay.model import InputError
from taskbay.training.base_env import Env
from taskbay.training.wire import blocking


class ToolEnv(Env):
    """`tools` are in OpenAI's form, and `messages` are the first ones. Calls may run side by side.

    Whatever a model writes gives text for it to read, never an exception.
    """

    protocol = "tools"

    async def acall(self, name: str, /, **arguments: Any) -> str:
        """Calls one of `tools`. A failure is text that starts with `Error`."""
        return await self.acall_tool(name, arguments)

    call = blocking(acall)

    async def acall_tool(self, name: str, arguments: Mapping[str, Any] | str | None) -> str:
        """As `call`, with the arguments as the model wrote them: JSON text, or what that was parsed into."""
        return str((await self._move("call", _written(arguments), tool=str(name)[:256]))["text"])

    call_tool = blocking(acall_tool)

    async def areply(self, text: str | None) -> str:
        """Takes a reply that called no tool, as `taskbay run` does, and gives the next user message.

        If the only tool is submit, the reply is the answer. If not, the third in a row ends the episode.
        """
        return str((await self._move("reply", _text(text or "")))["text"])

    reply = blocking(areply)

    async def afinish(self, text: str | None = None) -> float | None:
        """For the end of a rollout: `reply` with the model's last words, then `give_up`. Gives the reward."""
        await self._move("finish", _text(text or ""))
        return self.reward

    finish = blocking(afinish)


class Step(NamedTuple):
    observation: str
    reward: float | None
    """0.0 until `done`. Then None means Unscored: mask the sample, and do not take it for a 0."""
    done: bool
    info: dict[str, Any]


class TextEnv(Env):
    """`messages` is the conversation so far, ready for a chat template.

    If an episode cannot start, it is the first `step` that says so, since loops take their reward from there.
    """

    protocol = "text"

    async def _begin(self, start: dict[str, Any]) -> None:
        await super()._begin(start)
        self.done = False

    async def astep(self, reply: str, *, trimmed: bool = False) -> Step:
        """Takes the model's whole reply. `trimmed` says that a stop string has cost it its closing tag."""
        if self.done:
            raise InputError("no episode is under way: call reset")
        state = await self._move("trimmed_turn" if trimmed else "turn", _text(reply))
        self.messages.append({"role": "assistant", "content": state.get("written") or reply})
        if self._is_open:
            self.messages.append({"role": "user", "content": state["text"]})
            return Step(state["text"], 0.0, False, {})
        self.done = True
        info = {**self.info, "episode": self.episode, "reason": self.reason}
        return Step(state["text"], self.reward, True, info)

    step = blocking(astep)


def _text(reply: object) -> str:
    if not isinstance(reply, str):
        raise InputError(f"a reply must be text, not {type(reply).__name__}")
    return reply


def _written(arguments: object) -> str:
    """As JSON, or as other text for the host to refuse."""
    if arguments is None or isinstance(arguments, str):
        return arguments or ""
    try:
        plain = dict(arguments) if isinstance(arguments, Mapping) else arguments
        return json.dumps(plain, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError):
        return "(a value that JSON cannot hold)"
