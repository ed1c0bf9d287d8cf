"""The explorer's routes, and what every response has in common."""

from collections.abc import Awaitable, Callable
from http import HTTPStatus

from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from taskbay.bay import Bay
from taskbay.model import InfraError, InputError, NotFoundError, describe
from taskbay.surfaces.access import Access
from taskbay.surfaces.explorer.gate import Gate
from taskbay.surfaces.explorer.pages import browse, episodes, messages, task
from taskbay.surfaces.explorer.pages.runs import RunPages
from taskbay.surfaces.explorer.rendering import ASSETS, Page, render

_PAGES: dict[str, Callable[[Bay, QueryParams], Awaitable[Page | Response]]] = {
    "/": browse.tasksets,
    "/tasks": browse.tasks,
    "/random": browse.random_task,
    "/task": task.overview,
    "/task/prompt": task.prompt,
    "/task/files": task.files,
    "/task/file": task.file,
    "/task/raw": task.raw_file,
    "/task/tables": task.tables,
    "/task/table": task.table,
    "/task/systems": task.systems,
    "/task/episodes": task.episodes,
    "/episodes": episodes.listing,
    "/episode": episodes.episode,
    "/episode/step": episodes.whole_step,
    "/episode/raw": episodes.raw_file,
    "/episode/messages": messages.messages,
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    # Under no-referrer, browsers send the sign-in form with `Origin: null`, which the server refuses.
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_STATUSES = [(NotFoundError, 404), (InputError, 400), (InfraError, 503), (Exception, 500)]


class Explorer:
    def __init__(self, bay: Bay, access: Access) -> None:
        self._bay = bay
        self._gate = Gate(access)
        runs = RunPages()
        self._pages = {**_PAGES, "/runs": runs.listing, "/run": runs.run}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            response = await self._rendered(request, await self._answer(request))
        except Exception as error:
            status = next(status for kind, status in _STATUSES if isinstance(error, kind))
            response = await self._rendered(request, _problem(status, describe(error)))
        for name, value in _HEADERS.items():
            response.headers.setdefault(name, value)
        await response(scope, receive, send)

    async def _answer(self, request: Request) -> Page | Response:
        path = request.scope["path"].rstrip("/") or "/"
        if asset := ASSETS.get(path):
            return asset
        if stop := await self._gate.check(request):
            return stop
        if request.method not in ("GET", "HEAD"):
            return _problem(405, "The explorer is read-only. MCP clients connect to /mcp.", Allow="GET, HEAD")
        if path not in self._pages:
            return _problem(404, "There is no page at this address.")
        return await self._pages[path](self._bay, request.query_params)

    async def _rendered(self, request: Request, answer: Page | Response) -> Response:
        if isinstance(answer, Response):
            return answer
        return await render(answer, request, has_session=self._gate.has_session(request))


def _problem(status: int, message: str, **headers: str) -> Page:
    return Page("problem", {"status": HTTPStatus(status), "message": message}, status, headers)
