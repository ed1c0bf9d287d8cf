"""`taskbay demo`."""

import json
import os
import sys
from dataclasses import dataclass
from typing import Annotated, Any

from mcp import Client, StdioServerParameters
from mcp_types import TextContent
from rich.console import Console
from rich.text import Text
from typer import Option

from taskbay import demo as bundled
from taskbay.catalog.config import home_folder
from taskbay.cli.options import AsJson
from taskbay.cli.output import emit, harmless, reward_text
from taskbay.model import InfraError
from taskbay.sandboxes.base import Tenant
from taskbay.sandboxes.providers import make_provider

_LINES_SHOWN = 6


async def demo(
    sandbox: Annotated[str, Option(help="Where the coding tasks run.")] = "local", as_json: AsJson = False
) -> int:
    """Play right and wrong solutions to the bundled tasks through a real MCP client.

    It needs no Docker, network or key.
    """
    arguments = ["-m", "taskbay", "serve", "--sandbox", sandbox, "--log-level", "warning", *bundled.SOURCES]
    server = StdioServerParameters(command=sys.executable, args=arguments, env=dict(os.environ))
    console = Console(stderr=as_json, highlight=False, markup=False, emoji=False)
    if not make_provider(sandbox, Tenant(home_folder(), "demo")).isolates:
        console.print(f"The coding tasks use the `{sandbox}` sandbox, which has no isolation.", style="dim")
        console.print("Only taskbay's own scripted solutions run in it.", style="dim")
    surprises = 0
    async with Client(server) as client:
        player = _Player(client, console)
        await player.look_around()
        for taskset, folder in bundled.FOLDERS.items():
            plays = json.loads((folder / "plays.json").read_text(encoding="utf-8"))
            if obstacle := await player.obstacle(f"{taskset}/{plays[0]['task']}"):
                console.print(f"\n{taskset} is skipped: {obstacle}", style="yellow")
                continue
            for play in plays:
                task = f"{taskset}/{play['task']}"
                outcome = await player.play(task, play["about"], play["calls"])
                surprises += outcome["reward"] != play["reward"]
                if as_json:
                    emit({"task": task, "about": play["about"], **outcome}, "", as_json)
    console.print()
    if surprises:
        console.print(f"{surprises} plays did not earn the reward that they should.", style="bold red")
    else:
        console.print("Every play earned the reward that it should.", style="bold green")
        console.print("To browse these episodes: taskbay serve --sandbox local --http 8000")
    return int(surprises > 0)


@dataclass
class _Player:
    client: Client
    console: Console

    async def look_around(self) -> None:
        self.console.print("\nFind a task, and read how it is graded", style="bold")
        for taskset in (await self._ask("list_tasksets"))["tasksets"]:
            self._show(f"{taskset['name']}: {taskset['count']} tasks. {taskset['reward_design']}")
        hits = await self._ask("search_tasks", taskset=next(iter(bundled.FOLDERS)), limit=3)
        self._show("\n".join(f"{hit['ref']}  {hit['title']}" for hit in hits["tasks"]))
        await self._work("get_grading", task=hits["tasks"][0]["ref"])
        tables = (await self._ask("list_tables", task=hits["tasks"][0]["ref"]))["tables"]
        self._show(", ".join(f"{table['name']} ({table['rows']} rows)" for table in tables))

    async def obstacle(self, task: str) -> str | None:
        view = (await self.client.call_tool("get_task", {"task": task})).structured_content
        return str(view["why_not"]) if view and not view["runnable"] else None

    async def play(self, task: str, about: str, calls: list[dict[str, Any]]) -> dict[str, Any]:
        self.console.print(f"\n{about}", style="bold")
        self._show((await self._ask("get_task", task=task))["title"])
        state = await self._ask("start_episode", task=task)
        episode = state["episode"]
        for call in calls[:-1]:
            await self._work(call["tool"], episode=episode, **call["arguments"])
        state = await self._ask("submit", episode=episode, **calls[-1]["arguments"])
        while state["status"] in ("starting", "grading"):
            state = await self._ask("get_episode", episode=episode, wait_seconds=45)
        style = "bold green" if state["reward"] else "bold red"
        self.console.print(Text(f"    reward {reward_text(state['reward'])}", style), state["reason"] or "")
        return {name: state[name] for name in ("episode", "reward", "reason", "info")}

    async def _ask(self, tool: str, **arguments: Any) -> dict[str, Any]:
        text, fields = await self._call(tool, arguments)
        if fields is None:
            raise InfraError(f"{tool} failed: {text}")
        return fields

    async def _work(self, tool: str, **arguments: Any) -> None:
        self._show((await self._call(tool, arguments))[0])

    async def _call(self, tool: str, arguments: dict[str, Any]) -> tuple[str, dict[str, Any] | None]:
        shown = " ".join(
            f"{name}={json.dumps(value)}" for name, value in arguments.items() if name != "episode"
        )
        self.console.print(Text.assemble((f"  > {tool} ", "cyan"), shown), no_wrap=True, overflow="ellipsis")
        result = await self.client.call_tool(tool, arguments)
        text = "\n".join(part.text for part in result.content if isinstance(part, TextContent))
        return text, result.structured_content

    def _show(self, text: str) -> None:
        lines = [line for line in harmless(text).splitlines() if line.strip()]
        if len(lines) > _LINES_SHOWN:
            lines[_LINES_SHOWN - 3 : -2] = ["..."]
        for line in lines:
            self.console.print(f"    {line}", style="dim", no_wrap=True, overflow="ellipsis")
