"""Signing in: the operator's token, given once, is exchanged for a cookie."""

import hmac
import secrets
from urllib.parse import quote, urlencode

from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from taskbay.surfaces.access import Access, bearer
from taskbay.surfaces.explorer.rendering import Page

_MAX_FORM_BYTES = 16_384


class Gate:
    def __init__(self, access: Access) -> None:
        self._access = access
        # Browsers send a host's cookies to all its ports, so this opens the pages and nothing else.
        self._session = secrets.token_urlsafe(32)

    def has_session(self, request: Request) -> bool:
        return hmac.compare_digest(request.cookies.get(_cookie(request), "").encode(), self._session.encode())

    async def check(self, request: Request) -> Page | Response | None:
        """What to answer in place of the page that was asked for, if anything."""
        if request.method == "POST" and request.scope["path"] == "/sign-out":
            response = RedirectResponse("/", 303)
            response.delete_cookie(_cookie(request))
            return response
        token = request.query_params.get("token")
        if request.method == "POST":
            token = await _posted_token(request)
        if token is not None:
            return self._sign_in(request) if self._access.is_operator(token.strip()) else _form(refused=True)
        header_token = bearer(request.headers.get("authorization", ""))
        if self.has_session(request) or self._access.is_operator(header_token):
            return None
        return _form(refused=False)

    def _sign_in(self, request: Request) -> Response:
        query = urlencode([pair for pair in request.query_params.multi_items() if pair[0] != "token"])
        path = "/" + quote(request.scope["path"].lstrip("/"))  # Two slashes would name another host.
        response = RedirectResponse(f"{path}?{query}" if query else path, 303)
        if self._access.operator_token is not None:
            is_https = request.scope["scheme"] == "https"
            response.set_cookie(
                _cookie(request), self._session, httponly=True, samesite="lax", secure=is_https
            )
        return response


def _cookie(request: Request) -> str:
    """Named by port, so that signing in to one server does not sign out of another."""
    return f"taskbay-{request.scope['server'][1]}"


def _form(*, refused: bool) -> Page:
    return Page("sign_in", {"refused": refused}, 401, {"WWW-Authenticate": "Bearer"})


async def _posted_token(request: Request) -> str | None:
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > _MAX_FORM_BYTES:
            return None
    return QueryParams(body).get("token")
