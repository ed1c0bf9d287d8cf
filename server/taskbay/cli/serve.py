"""`taskbay serve`."""

import json
import logging
import os
import re
import secrets
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass
from typing import Annotated, Literal

import anyio
from typer import Option

from taskbay.bay import Bay
from taskbay.cli.endpoint import EndpointOptions
from taskbay.cli.logs import json_logs
from taskbay.cli.options import AsJson, Sources
from taskbay.cli.output import emit, note, reward_text
from taskbay.episodes.manager import Capacity
from taskbay.model import InputError
from taskbay.surfaces.access import Access
from taskbay.surfaces.agent import agent_server
from taskbay.surfaces.operator import operator_server
from taskbay.surfaces.stdio import Stdio

log = logging.getLogger(__name__)
_DEFAULTS = Capacity()
Opening = AbstractAsyncContextManager[Bay]


@dataclass(frozen=True)
class CapacityOptions:
    max_sandboxes: Annotated[int, Option(min=1, help="Episodes that hold sandboxes at once.")] = (
        _DEFAULTS.max_sandboxes
    )
    max_queued: Annotated[int, Option(min=0, help="Starts that may wait for one.")] = _DEFAULTS.max_queued
    idle_minutes: Annotated[
        float, Option(min=0, help="When an idle episode with no time limit expires. 0 is never.")
    ] = _DEFAULTS.idle_minutes
    warm: Annotated[int, Option(min=0, help="Sandboxes kept ready for each task in use.")] = 0


@dataclass(frozen=True)
class HttpOptions:
    http: Annotated[str | None, Option(metavar="[HOST:]PORT", help="Serve HTTP. Port 0 is any.")] = None
    no_auth: Annotated[bool, Option("--no-auth", help="Ask no operator token. Loopback only.")] = False
    allow_host: Annotated[
        list[str] | None, Option(metavar="NAME", help="Also answer to this host name. Repeatable.")
    ] = None


async def serve(
    sources: Sources,
    room: CapacityOptions,
    web: HttpOptions,
    endpoint: EndpointOptions,
    task: Annotated[str | None, Option(metavar="REF", help="Serve the agent's view of one episode.")] = None,
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"],
        Option(help="Of the JSON log on stderr. `info` has a line for each episode."),
    ] = "info",
    as_json: AsJson = False,
) -> int:
    """Serve tasks over MCP, on stdio unless --http is given.

    With --http and --model, an episode may ask for a gateway: its agent calls that model there, in any of
    the three APIs, and the calls are kept with the episode.

    Example: taskbay serve bird=./bird/dev --http 8000
    """
    opening = sources.open(**vars(room))
    if web.http is not None:
        return await _serve_http(opening, web, endpoint, task, log_level, as_json)
    if web.no_auth or web.allow_host:
        raise InputError("--no-auth and --allow-host go with --http")
    if endpoint != EndpointOptions():
        raise InputError("--model and its endpoint's options go with --http")
    # With --task it is the agent that reads stderr, so it gets no news of other episodes.
    with json_logs("warning" if task and log_level != "error" else log_level):
        return await _serve_stdio(opening, task)


async def _serve_stdio(opening: Opening, task: str | None) -> int:
    stdio = Stdio()
    async with opening as bay:
        if task is None:
            await stdio.serve(operator_server(bay))
            return 0
        episode = await _start(bay, task)
        await stdio.serve(agent_server(bay, episode))
        view = await bay.end_episode(episode)
    outcome = view.status if view.reward is None else f"reward {reward_text(view.reward)}"
    note(f"{view.task}, episode {episode}: {outcome}" + (f" ({view.reason})" if view.reason else ""))
    return int(view.status == "unscored")


async def _serve_http(
    opening: Opening, web: HttpOptions, endpoint: EndpointOptions, task: str | None, level: str, as_json: bool
) -> int:
    from taskbay.surfaces import http

    host, _, port = str(web.http).rpartition(":")
    host = host.strip("[]") or "127.0.0.1"
    if not port.isdecimal():
        raise InputError(f"--http takes [HOST:]PORT, such as 8000 or 0.0.0.0:8000, and not {web.http!r}")
    chosen = _chosen_token()
    token = None if web.no_auth else chosen or secrets.token_urlsafe(24)
    access = Access(host, token, web.allow_host or ())
    if endpoint != EndpointOptions() and not endpoint.model:
        raise InputError("the endpoint's options go with --model NAME")
    with json_logs(level, filter(None, [chosen, token])), http.listen(host, int(port)) as listener:
        async with AsyncExitStack() as stack:
            client = await stack.enter_async_context(endpoint.open_client()) if endpoint.model else None
            bay, gateways = await stack.enter_async_context(opening), None
            if client:
                from taskbay.runs.rollouts.gateways import Gateways

                gateways = Gateways(bay, client)
            serving = http.serving(bay, listener, access, prompt_tool=True, gateways=gateways)
            base = await stack.enter_async_context(serving)
            url = base + http.OPERATOR_PATH
            told = None if chosen else token
            ready = {"url": url, "token": told}
            explorer = f"{base}/?token={told}" if told else f"{base}/"
            config = _client_config(url, "${TASKBAY_TOKEN}" if token and not told else told)
            greeting = [f"MCP:      {url}", f"Explorer: {explorer}", config]
            if task is not None:
                episode = await _start(bay, task)
                url, token = base + http.AGENT_PATH, access.agent_token(episode)
                ready |= {"episode": episode, "agent_url": url, "agent_token": token}
                greeting.append(f"For the agent of episode {episode}:\n{_client_config(url, token)}")
                if gateways:
                    settings = await gateways.settings_for(task, {})
                    gateways.open(episode, settings.request_fields(0), settings.cap)
                    ready |= {"gateway_url": f"{base}{http.GATEWAY_PATH}/v1", "gateway_key": token}
                    greeting.append(f"Its model, with that token as the key: {ready['gateway_url']}")
            if as_json:
                emit(ready, "", as_json)
            else:
                note("\n".join(greeting))
            log.info("serving", extra={"facts": {"url": ready["url"], "server": bay.server_id}})
            await anyio.sleep_forever()
    return 0


def _chosen_token() -> str | None:
    # Taken out of the environment, so that no process that we start inherits it.
    token = os.environ.pop("TASKBAY_TOKEN", None)
    if token is not None and not re.fullmatch(r"[!-~]([ -~]*[!-~])?", token):
        raise InputError("TASKBAY_TOKEN must be printable ASCII, not empty, with no space at either end")
    return token


async def _start(bay: Bay, task: str) -> str:
    """Does not wait for the sandbox, since clients allow a server only seconds to start."""
    view = await bay.get_task(task)
    if not view.runnable:
        raise InputError(f"{view.ref} cannot run here: {view.why_not}")
    return (await bay.start_episode(task, wait_seconds=0)).episode


def _client_config(url: str, token: str | None) -> str:
    headers = {"headers": {"Authorization": f"Bearer {token}"}} if token else {}
    return json.dumps({"mcpServers": {"taskbay": {"type": "http", "url": url, **headers}}}, indent=2)
