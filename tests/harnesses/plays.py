"""Runs of a harness inside this process, against a scripted endpoint."""

from contextlib import asynccontextmanager

from taskbay.bay import Bay
from taskbay.cli.agents.harness import HarnessOptions
from taskbay.cli.endpoint import EndpointOptions
from taskbay.runs.rollouts.run import open_run
from taskbay.runs.rollouts.settings import Settings
from tests.harbor import tasks
from tests.support import machine
from tests.support.endpoint import serving_endpoint

REAL_KEY = "sk-the-real-key-of-the-endpoint"


def write_task(root, files=None, environment=None, **config):
    """With no network, on an image that needs no engine."""
    image = {"docker_image": str(machine.base_rootfs())}
    return tasks.write_task(root, files, image | (environment or {}), **config)


class Played:
    def __init__(self, view, files, bodies):
        self.view, self.files, self.bodies = view, files, bodies
        self.reward, self.reason = view.reward, view.reason
        self.log = files.get("agent.log", b"").decode(errors="replace")

    def __repr__(self):
        return f"{self.reward}: {self.reason}\n{self.log[-3000:]}"


@asynccontextmanager
async def playing(harness, source, sandbox="oci", **settings):
    """Gives a function that plays the one task of `source` once more, with a script and a run's settings."""
    async with Bay.open(source, sandbox=sandbox, **settings) as bay, serving_endpoint(None) as endpoint:
        (task,) = await bay.task_refs()
        options = EndpointOptions("scripted", endpoint.base_url)

        async def play(script, **flags):
            endpoint.script, endpoint.bodies, ended = script, [], []
            async with (
                HarnessOptions(harness).open(bay, options, [task]) as agent,
                open_run(bay, agent, Settings(**flags), fresh=True) as run,
            ):
                await run.play([(task, 0)], 1, ended.append)
            episode = ended[0].episode
            return Played(
                await bay.get_episode(episode), await bay.all_episode_files(episode), endpoint.bodies
            )

        yield play


async def play(harness, source, script, sandbox="oci", **flags):
    async with playing(harness, source, sandbox) as play_once:
        return await play_once(script, **flags)
