"""Answering a request for a page: signing in, the routes, and what every response has in common.

That is a link with `?token=`, the form, or a bearer header. Another server on the same host gets the cookie
too, and could read the pages with it.
"""

import hashlib
import secrets
from collections.abc import Awaitable, Callable
from functools import partial
from http import HTTPStatus
from urllib.parse import quote, urlencode

from cachetools import LRUCache
from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.types import Receive, Scope, Send

from taskbay.bay import Bay
from taskbay.model import InfraError, InputError, NotFoundError, describe
from taskbay.surfaces.access import Access, bearer
from taskbay.surfaces.explorer import (
    comparison,
    episode_list,
    episode_pages,
    file_pages,
    model_calls,
    task_pages,
)
from taskbay.surfaces.explorer.pages import ASSETS, Address, Page, render
from taskbay.surfaces.explorer.run_pages import RunPages
from taskbay.surfaces.explorer.wording import for_people

_PAGES: dict[str, Callable[[Bay, Address], Awaitable[Page | Response]]] = {
    "/": task_pages.tasksets,
    "/tasks": task_pages.tasks,
    "/random": task_pages.random_task,
    "/task": task_pages.overview,
    "/task/prompt": partial(task_pages.tab, template="prompt"),
    "/task/files": file_pages.files,
    "/task/file": file_pages.file,
    "/task/raw": file_pages.raw_file,
    "/task/tables": file_pages.tables,
    "/task/table": file_pages.table,
    "/task/systems": partial(task_pages.tab, template="systems"),
    "/task/episodes": task_pages.task_episodes,
    "/episodes": episode_list.listing,
    "/episode": episode_pages.episode,
    "/episode/step": episode_pages.whole_step,
    "/episode/raw": episode_pages.raw_file,
    "/episode/log": episode_pages.whole_log,
    "/episode/messages": model_calls.page,
    "/episode/message": model_calls.whole_message,
    "/compare": comparison.page,
    "/compare/episodes": episode_pages.side_by_side,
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
_MAX_FORM_BYTES = 16_384
_MAX_SESSIONS = 1000


class Explorer:
    def __init__(self, bay: Bay, access: Access) -> None:
        self._bay = bay
        self._access = access
        # Browsers send a host's cookies to all its ports, so a session opens the pages and nothing else.
        self._sessions: LRUCache[bytes, bool] = LRUCache(_MAX_SESSIONS)
        runs = RunPages(bay)
        self._pages = {
            **_PAGES,
            "/runs": runs.listing,
            "/run": runs.run,
            "/run/tasks": runs.tasks,
            "/run/facets": runs.facets,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            response = await self._rendered(request, await self._answer(request))
        except Exception as error:
            status = next(status for kind, status in _STATUSES if isinstance(error, kind))
            response = await self._rendered(request, _problem(status, for_people(describe(error))))
        for name, value in _HEADERS.items():
            response.headers.setdefault(name, value)
        await response(scope, receive, send)

    async def _answer(self, request: Request) -> Page | Response:
        path = request.scope["path"].rstrip("/") or "/"
        if asset := ASSETS.get(path):
            return asset
        if stop := await self._check_access(request):
            return stop
        if request.method not in ("GET", "HEAD"):
            return _problem(405, "The explorer is read-only. MCP clients connect to /mcp.")
        if path not in self._pages:
            return _problem(404, "There is no page at this address.")
        return await self._pages[path](self._bay, Address(request))

    async def _rendered(self, request: Request, answer: Page | Response) -> Response:
        if isinstance(answer, Response):
            return answer
        return await render(answer, request, has_session=self._has_session(request))

    def _has_session(self, request: Request) -> bool:
        return self._sessions.get(_session_key(request), False)

    async def _check_access(self, request: Request) -> Page | Response | None:
        """What to answer in place of the page, if anything. The operator's token buys a cookie."""
        if request.method == "POST" and request.scope["path"] == "/sign-out":
            self._sessions.pop(_session_key(request), None)
            response = RedirectResponse("/", 303)
            response.delete_cookie(_cookie(request))
            return response
        token = request.query_params.get("token")
        if request.method == "POST":
            token = await _posted_token(request)
        if token is not None:
            if self._access.is_operator(token.strip()):
                return self._sign_in(request)
            return Page("sign_in", 401, refused=True)
        header_token = bearer(request.headers.get("authorization", ""))
        if self._has_session(request) or self._access.is_operator(header_token):
            return None
        return Page("sign_in", 401, refused=False)

    def _sign_in(self, request: Request) -> Response:
        query = urlencode([pair for pair in request.query_params.multi_items() if pair[0] != "token"])
        path = "/" + quote(request.scope["path"].lstrip("/"))  # Two slashes would name another host.
        response = RedirectResponse(f"{path}?{query}" if query else path, 303)
        if self._access.operator_token is not None:
            # Or the cookie that this one replaces would outlive signing out.
            self._sessions.pop(_session_key(request), None)
            session = secrets.token_urlsafe(32)
            self._sessions[_hashed(session)] = True
            secure = request.scope["scheme"] == "https"
            response.set_cookie(_cookie(request), session, httponly=True, samesite="lax", secure=secure)
        return response


def _problem(status: int, message: str) -> Page:
    return Page("problem", status, status=HTTPStatus(status), message=message)


def _cookie(request: Request) -> str:
    """Named by port, so that signing in to one server does not sign out of another."""
    return f"taskbay-{request.scope['server'][1]}"


def _session_key(request: Request) -> bytes:
    return _hashed(request.cookies.get(_cookie(request), ""))


def _hashed(session: str) -> bytes:
    """So that the time which a look-up takes tells nothing of a session."""
    return hashlib.sha256(session.encode()).digest()


async def _posted_token(request: Request) -> str | None:
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > _MAX_FORM_BYTES:
            return None
    return QueryParams(body).get("token")
