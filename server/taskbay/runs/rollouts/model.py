"""A model as the agent, by tool calls or by the text protocol."""

import time
from functools import partial

import anyio

from taskbay.episodes.tools import agent_tools
from taskbay.grading.reasoning import visible
from taskbay.llm.cap import Meter
from taskbay.llm.client import ModelClient
from taskbay.llm.faults import CallError, HopelessError, ModelError
from taskbay.llm.replies import EMPTY, Call, Reply
from taskbay.model import JsonObject, ToolError
from taskbay.runs.reports.transcripts import as_function, first_messages
from taskbay.runs.rollouts import text, tool_calls
from taskbay.runs.rollouts.run import Agent, Attempt
from taskbay.runs.rollouts.settings import Protocol

_OVER = "the episode was over"
_CUT_REMINDER = "Your reply reached the token limit before it called a tool. Be briefer, and call one."


class ModelAgent(Agent):
    def __init__(self, client: ModelClient, protocol: Protocol) -> None:
        self.name = client.model
        self.protocol = protocol
        self.identity = {"model": client.model, "protocol": protocol}
        if client.api != "chat":
            self.identity["api"] = client.api
        self.is_priced = client.has_price
        self._client = client

    async def play(self, attempt: Attempt) -> str:
        attempt.settings.require_price(self.is_priced, self.name)
        chat = _Chat(self._client, attempt)
        try:
            return await (chat.play_by_text() if self.protocol == "text" else chat.play_by_tools())
        except ModelError as error:
            return str(error)
        except HopelessError as error:
            self.obstacle = str(error)
            raise
        finally:
            await chat.save()


class _Chat:
    def __init__(self, client: ModelClient, attempt: Attempt) -> None:
        self.client, self.attempt = client, attempt
        self.bay, self.view, self.settings = attempt.bay, attempt.view, attempt.settings
        self.messages: list[JsonObject] = []
        self.tools: list[JsonObject] = []
        self.recording = attempt.recording
        self.meter = Meter(client, self.recording)
        self.turns = 0
        self.starts_in_reasoning = False
        """Whether the model's template has been seen to open its reasoning for it."""

    async def play_by_text(self) -> str:
        dialogue = text.Dialogue(self.view, self.settings.max_steps or 0)
        is_prompt_chosen = bool(self.settings.system_prompt)
        self.messages = text.opening(
            self.bay, self.view.task, self.view, dialogue.max_turns, is_prompt_chosen
        )
        while not dialogue.view.is_over:
            reply = await self.ask(restore_tag=True)
            await self.save()
            dialogue = await text.take_turn(self.bay, dialogue, reply.text)
            self.tell(dialogue.observation)
        return _OVER

    async def play_by_tools(self) -> str:
        self.messages = first_messages(self.view.system_prompt, self.view.prompt)
        if not tool_calls.is_answered_by_reply(self.view):
            self.tools = list(map(as_function, agent_tools(self.view)))
        idle, steps = 0, self.settings.max_steps
        # One reply more than there are steps, for the submit.
        while not steps or self.turns <= steps:
            reply = await self.ask()
            if not (reply.calls or self.tools):
                told = await self.use("submit", {"answer": visible(reply.text)})
                if await self.is_over():
                    return _OVER
                self.tell(told)
                continue
            for call in reply.calls:
                if call.arguments is None:
                    told = tool_calls.reject_malformed(self.bay, self.view.episode, call.tool, call.written)
                else:
                    told = await self.use(call.tool, call.arguments)
                self.tell(told, call)
                if await self.is_over():
                    return _OVER
            idle = 0 if reply.calls else idle + 1
            if reason := tool_calls.idle_ending(idle):
                return reason
            if idle:
                self.tell(_CUT_REMINDER if reply.was_cut else tool_calls.NO_CALL_REMINDER)
        return f"the limit of {steps} steps was reached"

    async def ask(self, *, restore_tag: bool = False) -> Reply:
        if reason := self.settings.cap.reached(*self.meter.used()):
            raise ModelError(reason)
        await self.recording.before_call()
        attempt, asked_at = self.attempt, anyio.current_time()
        request: JsonObject = {**self.settings.request_fields(attempt.sample), "messages": [*self.messages]}
        if self.tools:
            request["tools"] = [*self.tools]
        try:
            reply = await self.client.complete(request, on_failure=partial(setattr, attempt, "outage"))
        except CallError as error:
            self.recording.add(request, None, {"error": str(error), "time": time.time()})
            raise
        except anyio.get_cancelled_exc_class():
            # An endpoint that hangs would give a final 0 to every task with a short time limit.
            silence = (anyio.current_time() - max(asked_at, self.client.answered_at or asked_at)) / 60
            if 0 < (self.settings.timeout_minutes or 0) < 2 * silence:
                attempt.outage = attempt.outage or "the endpoint answered no one for over half of the time"
            raise
        attempt.outage = None
        if restore_tag:
            reply.content = text.restore_closing_tag(reply.text, reply.possible_stops(request.get("stop")))
        self.messages.append(self.meter.add_reply(request, reply))
        self.turns += 1
        if text.follows_reasoning(reply.text):
            self.starts_in_reasoning = True
        elif self.starts_in_reasoning and reply.was_cut:
            reply.content = ""
        return reply

    async def use(self, tool: str, arguments: JsonObject) -> str:
        if tool == "submit":
            await self.save()
        try:
            return await self.bay.call_tool(self.view.episode, tool, arguments)
        except ToolError as error:
            return str(error)

    async def is_over(self) -> bool:
        return (await self.bay.view_episode(self.view.episode)).status != "running"

    def tell(self, content: str, call: Call | None = None) -> None:
        role: JsonObject = {"role": "tool", "tool_call_id": call.id} if call else {"role": "user"}
        self.messages.append({**role, "content": content if content.strip() else EMPTY})

    async def save(self) -> None:
        """Also called before a submit, since a stored submission is never played again."""
        self.recording.end_with({"messages": self.messages, "tools": self.tools})
        with anyio.CancelScope(shield=True):
            await self.bay.annotate_episode(self.view.episode, self.recording.notes(), self.recording.files())
