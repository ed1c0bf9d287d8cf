"""Playing the tasks of `tests.support.mimo` as an MCP client does."""

from mcp import Client

from taskbay.adapters.mimo.options import MimoOptions
from taskbay.adapters.mimo.webdev import render
from taskbay.bay import Bay
from taskbay.surfaces.agent import agent_server
from taskbay.surfaces.operator import operator_server
from tests.support import machine
from tests.support.mimo_image import mimo_image


def require_browser():
    """All that a webdev task needs besides its judge."""
    for module in ("playwright", "PIL", "nicegui"):
        machine.require_module(module)
    machine.require(render.program(MimoOptions()), "Chromium")


def open_bay(release, *tasks, **options):
    """On Docker, with the stand-in image for `tasks`."""
    return Bay.open(release, sandbox="docker", images=dict.fromkeys(tasks, mimo_image()), options=options)


def bash(command):
    return "bash", {"command": command}


async def play(bay, task, *calls, answer=None):
    """The operator starts an episode; the agent makes `calls` and submits. Gives outcome and results."""
    async with Client(operator_server(bay)) as operator:
        started = (await operator.call_tool("start_episode", {"task": task})).structured_content
        view = await bay.episodes.live[started["episode"]].wait(None, "starting")
        assert view.status == "running", view.reason
        async with Client(agent_server(bay, view.episode)) as agent:
            results = [(await agent.call_tool(*call)).content[0].text for call in calls]
            await agent.call_tool("submit", {} if answer is None else {"answer": answer})
        await bay.view_episode(view.episode, None)
        outcome = await operator.call_tool("get_episode", {"episode": view.episode})
        return outcome.structured_content, results
