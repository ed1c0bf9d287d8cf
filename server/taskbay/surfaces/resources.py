"""The operator's MCP resources: raw bytes, and the whole of what a tool result has to cut."""

import base64
import mimetypes
import re
from typing import Any
from urllib.parse import quote, unquote

import mcp_types as types
from mcp.shared.exceptions import MCPError

from taskbay.bay import Bay
from taskbay.model import InputError, NotFoundError, describe, printable
from taskbay.surfaces.toolbox import Context

TEMPLATES = {
    "taskbay://tasks/{task}": "A task as get_task gives it, uncut.",
    "taskbay://tasks/{task}/grading": "A task's grading text, uncut.",
    "taskbay://tasks/{task}/files/{+path}": "The bytes of a file in a task's workspace.",
    "taskbay://episodes/{episode}": "An episode with its prompt and every step, uncut.",
    "taskbay://episodes/{episode}/files/{+path}": "A file kept with an episode: its patch, a screenshot.",
}
_URI = re.compile(r"taskbay://(tasks|episodes)/(.+?)(?:/(grading)|/files/(.+))?", re.DOTALL)
_Contents = types.TextResourceContents | types.BlobResourceContents


def task_uri(task: str) -> str:
    return f"taskbay://tasks/{quote(task, safe='')}"


def file_uri(task: str, path: str) -> str:
    return f"{task_uri(task)}/files/{quote(path)}"


def whole_episode(episode: str) -> str:
    return f"the whole is the resource taskbay://episodes/{episode}"


def handlers(bay: Bay) -> dict[str, Any]:
    async def list_templates(context: Context, params: object) -> types.ListResourceTemplatesResult:
        templates = [
            types.ResourceTemplate(uri_template=uri, name=uri.removeprefix("taskbay://"), description=about)
            for uri, about in TEMPLATES.items()
        ]
        return types.ListResourceTemplatesResult(resource_templates=templates)

    async def read(context: Context, params: types.ReadResourceRequestParams) -> types.ReadResourceResult:
        try:
            return types.ReadResourceResult(contents=[await _contents(bay, params.uri)])
        except Exception as error:
            code = types.INVALID_PARAMS if isinstance(error, InputError) else types.INTERNAL_ERROR
            raise MCPError(code=code, message=printable(describe(error)), data={"uri": params.uri}) from None

    return {"on_list_resource_templates": list_templates, "on_read_resource": read}


async def _contents(bay: Bay, uri: str) -> _Contents:
    if not (match := _URI.fullmatch(uri)):
        raise NotFoundError(f"no such resource. The forms are {', '.join(TEMPLATES)}")
    kind, name, grading, path = (part and unquote(part) for part in match.groups())
    if path:
        read_file = bay.read_task_bytes if kind == "tasks" else bay.read_episode_file
        data = await read_file(name, path)
        media = mimetypes.guess_type(path)[0] or "application/octet-stream"
        return types.BlobResourceContents(uri=uri, mime_type=media, blob=base64.b64encode(data).decode())
    if grading:
        text = await bay.get_grading(name)
        return types.TextResourceContents(uri=uri, mime_type="text/markdown", text=text)
    view = await bay.get_task(name) if kind == "tasks" else await bay.get_episode(name)
    return types.TextResourceContents(uri=uri, mime_type="application/json", text=view.model_dump_json())
