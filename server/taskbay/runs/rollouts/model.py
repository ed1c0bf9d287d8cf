"""A model as the agent, by tool calls or by the text protocol."""

import json
from dataclasses import dataclass, field, replace

import anyio

from taskbay.episodes.tools import agent_tools
from taskbay.model import JsonObject, ToolError
from taskbay.runs.reports.transcripts import TRANSCRIPT, as_function, first_messages
from taskbay.runs.rollouts import text
from taskbay.runs.rollouts.attempt import Agent, Attempt
from taskbay.runs.rollouts.endpoint import Endpoint, EndpointError, ModelError
from taskbay.runs.rollouts.replies import EMPTY, Call, Reply
from taskbay.runs.rollouts.settings import Protocol
from taskbay.runs.rollouts.tags import follows_reasoning, restore_closing_tag, visible

MAX_IDLE_REPLIES = 3
_OVER = "the episode was over"
_REMINDER = "Your reply called no tool. Go on with the tools or, if you have finished, call `submit`."
_CUT_REMINDER = "Your reply reached the token limit before it called a tool. Be briefer, and call one."


@dataclass
class _Chat:
    endpoint: Endpoint
    attempt: Attempt
    messages: list[JsonObject] = field(default_factory=list)
    tools: list[JsonObject] = field(default_factory=list)
    replies: list[JsonObject] = field(default_factory=list)
    """The facts of each assistant message, in order."""
    starts_in_reasoning: bool = False
    """Whether the model's template has been seen to open its reasoning for it."""

    async def ask(self) -> Reply:
        attempt = self.attempt
        request: JsonObject = {
            **attempt.settings.request_fields(attempt.sample),
            "messages": [*self.messages],
        }
        if self.tools:
            request["tools"] = [*self.tools]
        asked_at = anyio.current_time()
        try:
            reply = await self.endpoint.ask(
                request, len(self.replies), lambda why: setattr(attempt, "excuse", why)
            )
        except anyio.get_cancelled_exc_class():
            # An endpoint that hangs would give a final 0 to every task with a short time limit.
            silence = (anyio.current_time() - max(asked_at, self.endpoint.answered_at or asked_at)) / 60
            if 0 < (attempt.settings.timeout_minutes or 0) < 2 * silence:
                attempt.excuse = attempt.excuse or "the endpoint answered no one for over half of the time"
            raise
        attempt.excuse = None
        restored = restore_closing_tag(reply.text, reply.possible_stops(request.get("stop")))
        if attempt.view.notes.get("protocol") == "text" and restored != reply.text:
            reply = replace(reply, text=restored, message={**reply.message, "content": restored})
        self.messages.append(reply.message)
        self.replies.append(reply.facts)
        if follows_reasoning(reply.text):
            self.starts_in_reasoning = True
        elif self.starts_in_reasoning and reply.was_cut:
            return replace(reply, text="")
        return reply

    def tell(self, content: str, call: Call | None = None) -> None:
        role: JsonObject = {"role": "tool", "tool_call_id": call.id} if call else {"role": "user"}
        self.messages.append({**role, "content": content if content.strip() else EMPTY})

    async def save(self) -> None:
        """Also called before a submit, since a stored submission is never played again."""
        notes: JsonObject = {"turns": len(self.replies)}
        for name in ("prompt_tokens", "completion_tokens"):
            if counts := [count for facts in self.replies if isinstance(count := facts.get(name), int)]:
                notes[name] = sum(counts)
        transcript = json.dumps({"messages": self.messages, "tools": self.tools, "replies": self.replies})
        with anyio.CancelScope(shield=True):
            await self.attempt.bay.annotate_episode(
                self.attempt.view.episode, notes, {TRANSCRIPT: transcript.encode()}
            )


class ModelAgent(Agent):
    def __init__(self, endpoint: Endpoint, protocol: Protocol) -> None:
        self.name = endpoint.model
        self.protocol = protocol
        self.identity = {"model": endpoint.model, "protocol": protocol}
        self._endpoint = endpoint

    async def play(self, attempt: Attempt) -> str:
        chat = _Chat(self._endpoint, attempt)
        play = _play_by_text if self.protocol == "text" else _play_by_tools
        try:
            return await play(chat)
        except ModelError as error:
            return str(error)
        except EndpointError as error:
            if error.is_fatal:
                self.obstacle = str(error)
            raise
        finally:
            await chat.save()


async def _play_by_text(chat: _Chat) -> str:
    bay, view, turns = chat.attempt.bay, chat.attempt.view, chat.attempt.settings.max_steps or 0
    chat.messages = text.opening(bay, view, turns)
    dialogue = text.Dialogue(view, turns)
    while not dialogue.view.is_over:
        reply = await chat.ask()
        await chat.save()
        dialogue = await text.take_turn(bay, dialogue, reply.text)
        chat.tell(dialogue.observation)
    return _OVER


async def _play_by_tools(chat: _Chat) -> str:
    view, steps = chat.attempt.view, chat.attempt.settings.max_steps
    chat.messages = first_messages(view.system_prompt, view.prompt)
    specs = agent_tools(view)
    if len(specs) > 1:  # With nothing but submit, the reply is the answer.
        chat.tools = list(map(as_function, specs))
    idle = 0
    # One reply more than there are steps, for the submit.
    while not steps or len(chat.replies) <= steps:
        reply = await chat.ask()
        if not (reply.calls or chat.tools):
            await chat.save()
            told = await _use(chat.attempt, "submit", {"answer": visible(reply.text)})
            if await _is_over(chat.attempt):
                return _OVER
            chat.tell(told)
            continue
        for call in reply.calls:
            if call.tool == "submit":
                await chat.save()
            chat.tell(await _result(chat.attempt, call), call)
            if await _is_over(chat.attempt):
                return _OVER
        idle = 0 if reply.calls else idle + 1
        if idle == MAX_IDLE_REPLIES:
            return f"the model called no tool in {idle} replies in a row"
        if idle:
            chat.tell(_CUT_REMINDER if reply.was_cut else _REMINDER)
    return f"the limit of {steps} steps was reached"


async def _result(attempt: Attempt, call: Call) -> str:
    if call.arguments is None:
        return f"Error: the arguments must be one JSON object. They began: {call.written[:200]}"
    return await _use(attempt, call.tool, call.arguments)


async def _use(attempt: Attempt, tool: str, arguments: JsonObject) -> str:
    try:
        return await attempt.bay.call_tool(attempt.view.episode, tool, arguments)
    except ToolError as error:
        return str(error)


async def _is_over(attempt: Attempt) -> bool:
    return (await attempt.bay.view_episode(attempt.view.episode)).status != "running"
