"""HTTP to one endpoint, through its provider's SDK: one try, a bounded answer, and no credential astray."""

import json
import re
import ssl
from collections.abc import AsyncIterator, Awaitable, Mapping
from functools import partial
from typing import Any, TypeVar, cast

import anyio
import httpx2
from cachetools import LRUCache
from pydantic_core import to_json

from taskbay.llm import VALID_KEY, Api, Json
from taskbay.llm.faults import Answer, NoConnectionError, ProviderError, TryAgainError
from taskbay.model import InputError, printable

ResultT = TypeVar("ResultT")

_MAX_ERROR_BYTES = 2**20
_MAX_REDIRECTS = 20
_ANTHROPIC_HOST = "api.anthropic.com"
# They describe one hop, or the bytes before they were unpacked.
_HOP_HEADERS = {"content-length", "content-encoding", "transfer-encoding", "connection", "keep-alive"}
_OURS_TO_SET = {"authorization", "x-api-key", "host", "accept-encoding", "content-type", *_HOP_HEADERS}


class TooLongError(ProviderError):
    """An answer went on past its limit."""


class _Http(httpx2.AsyncClient):
    """Left to themselves, httpx reads a redirect's body whole, and the SDKs an error's."""

    follows_redirects = False

    async def send(self, request: httpx2.Request, **_: Any) -> httpx2.Response:
        for _hop in range(_MAX_REDIRECTS):
            response = await super().send(request, stream=True, follow_redirects=False)
            if response.is_success:
                return response
            body = bytearray()
            try:
                if response.next_request and self.follows_redirects:
                    request = response.next_request
                    if "authorization" not in request.headers:  # httpx drops it on the way to another host.
                        request.headers.pop("x-api-key", None)
                    continue
                async for data in response.aiter_bytes():
                    body += data
                    if len(body) > _MAX_ERROR_BYTES:
                        break
            finally:
                await _close(response)
            headers = _lasting(response.headers)
            return httpx2.Response(
                response.status_code, headers=headers, content=bytes(body), request=request
            )
        raise httpx2.TooManyRedirects("too many redirects", request=request)


class Connection:
    def __init__(self, base_url: str, key: str | None, api: Api, *, redirects: bool) -> None:
        try:
            base = httpx2.URL(base_url)
            is_valid = base.scheme in ("http", "https") and base.host and (base.port or 0) < 2**16
        except httpx2.InvalidURL:
            is_valid = False
        if not is_valid:
            raise InputError("the base URL must look like http://localhost:8000/v1")
        if key and not VALID_KEY.fullmatch(key):
            raise InputError("the API key must be printable ASCII, with no spaces")
        self._base, self._path = base, base.path.rstrip("/")
        if api == "messages" and not self._path.endswith("/v1"):  # Anthropic's base URLs leave it out.
            self._path += "/v1"
        self.host = base.netloc.decode()
        self.address = f"{base.scheme}://{self.host}{self._path}"
        """Without the credentials that a URL may hold."""
        credentials = (key, base.password, *base.params.values())
        self._secrets = [text for text in credentials if text and len(text) > 7]
        self._http = _Http(
            timeout=httpx2.Timeout(None, connect=15),
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=None),
            # What stays on plain HTTP gets a context that trusts no one, as certificates are slow to load.
            verify=base.scheme == "https" or redirects or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
            trust_env=base.host not in ("localhost", "127.0.0.1", "::1"),  # A proxy cannot reach those.
        )
        self._http.follows_redirects = redirects
        self._heads = LRUCache[object, Json](32)
        """Of requests that the SDK has built. It is slow at that, and only their bodies differ."""
        self._open_sdk(key, api)

    def _open_sdk(self, key: str | None, api: Api) -> None:
        given: Json = {"base_url": self.address, "max_retries": 0, "http_client": self._http}
        self._sdk: Any
        if api == "messages":
            import anthropic

            self._sdk = anthropic.AsyncAnthropic(api_key=key or "none", open_telemetry=False, **given)
            omit: object = anthropic.omit
            self._status_error: Any = anthropic.APIStatusError
            self._connection_error: type[Exception] = anthropic.APIConnectionError
            ours = {"anthropic-version": "2023-06-01", "x-api-key": key}
            if key and self._base.host != _ANTHROPIC_HOST:  # vLLM and SGLang read no other.
                ours["authorization"] = f"Bearer {key}"
        else:
            import openai

            self._sdk = openai.AsyncOpenAI(api_key=key or "none", **given)
            omit = openai.omit
            self._status_error, self._connection_error = openai.APIStatusError, openai.APIConnectionError
            ours = {"authorization": key and f"Bearer {key}"}
        # The SDKs' own headers are left out: some come from the environment, meant for another endpoint.
        self._headers: Json = {name.lower(): omit for name in [*self._sdk.default_headers, *ours]}
        self._headers |= {"content-type": "application/json", "accept": "application/json"}
        self._headers |= {"user-agent": self._sdk.user_agent}
        self._headers |= {name: value for name, value in ours.items() if value}

    async def open(
        self,
        path: str,
        body: Json | bytes | None,
        headers: Mapping[str, str],
        seconds: float,
        most_bytes: int,
    ) -> "Response":
        """A POST, or with no body a GET, that must be over in `seconds`. The caller closes what it gives.

        `path` lies under the base URL, or with `../` beside its `/v1`. It may have a query.
        """
        passed_on = {
            name.lower(): value for name, value in headers.items() if name.lower() not in _OURS_TO_SET
        }
        deadline, content = _Deadline(self, seconds), None if body is None else _encode(body)
        kind = path, body is None, *passed_on.items()
        if head := self._heads.get(kind):
            response = await deadline.keep(self._http.send(httpx2.Request(**head, content=content)))
        else:
            response = await deadline.keep(self._send_by_sdk(path, content, passed_on))
            if response.is_success and not self._http.follows_redirects:
                self._heads[kind] = _head(response.request)
        return Response(response, deadline, most_bytes)

    async def _send_by_sdk(self, path: str, content: bytes | None, headers: Json) -> httpx2.Response:
        path, _, query = path.partition("?")
        is_beside = path.startswith("../")
        path = self._path.removesuffix("/v1") + path[2:] if is_beside else self._path + path
        url = self._base.copy_with(path=path)
        url = url.copy_merge_params(query) if query else url
        call = {"cast_to": httpx2.Response, "stream": True, "options": {"headers": self._headers | headers}}
        # The typed methods would walk the whole history.
        send = self._sdk.get if content is None else partial(self._sdk.post, content=content)
        try:
            return cast(httpx2.Response, await send(str(url), **call))
        except self._status_error as error:
            return cast(httpx2.Response, error.response)

    def failure(self, error: Exception) -> Exception:
        """Ours, for an error of the transport. Any other is given back."""
        cause = error.__cause__ if isinstance(error, self._connection_error) else error
        unreached = f"no connection to {self.host}"
        if isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.ProxyError):
            return NoConnectionError(f"{unreached} ({self.quote(str(cause) or 'timed out')})")
        if isinstance(cause, httpx2.TooManyRedirects):
            return TryAgainError("too many redirects: check the base URL")
        if cause is not error or isinstance(cause, httpx2.HTTPError | httpx2.InvalidURL):
            return TryAgainError(f"{unreached}: the connection broke ({type(cause).__name__})")
        return error

    def redact(self, body: bytes) -> bytes:
        for secret in self._secrets:
            body = body.replace(secret.encode(), b"[key]")
        # OpenAI repeats both ends of a wrong key around asterisks.
        return re.sub(rb"[\w-]{0,40}\*{4,}[\w-]*", b"[key]", body) if b"****" in body else body

    def quote(self, text: str) -> str:
        """The start of a server's message, on one line and with no credential in it."""
        redacted = self.redact(printable(text[:4000]).encode()).decode()
        return " ".join(redacted[:2000].split())[:300]

    async def aclose(self) -> None:
        with anyio.CancelScope(shield=True):
            await self._http.aclose()


class _Deadline:
    """Is kept at each read, since a cancel scope cannot stay open while a stream's reader runs."""

    def __init__(self, connection: Connection, seconds: float) -> None:
        self.connection, self._seconds = connection, seconds
        self._at = anyio.current_time() + seconds

    async def keep(self, step: Awaitable[ResultT]) -> ResultT:
        try:
            with anyio.CancelScope(deadline=self._at):
                return await step
        except Exception as error:
            raise self.connection.failure(error) from None
        raise TryAgainError(f"no reply in {self._seconds:g} s")


class Response:
    def __init__(self, response: httpx2.Response, deadline: _Deadline, most_bytes: int) -> None:
        self.status, self.headers = response.status_code, _lasting(response.headers)
        self.is_stream = response.is_success and "text/event-stream" in self.headers.get("content-type", "")
        self._response, self._deadline, self._most_bytes = response, deadline, most_bytes

    async def read(self) -> bytes:
        return b"".join([data async for data in self.pieces()])

    async def pieces(self) -> AsyncIterator[bytes]:
        """The body as it comes, unpacked."""
        pieces, size = self._response.aiter_bytes(), 0
        while (data := await self._deadline.keep(anext(pieces, None))) is not None:
            size += len(data)
            if size > self._most_bytes and self.status < 300:
                raise TooLongError(f"the endpoint's answer went on for over {self._most_bytes // 2**20} MB")
            yield data

    def answer(self, body: bytes) -> Answer:
        return Answer(self.status, self._deadline.connection.redact(body), self.headers)

    async def aclose(self) -> None:
        await _close(self._response)


async def _close(response: httpx2.Response) -> None:
    with anyio.CancelScope(shield=True):
        await response.aclose()


def _head(request: httpx2.Request) -> Json:
    headers = request.headers.copy()
    headers.pop("content-length", None)
    extensions = {"timeout": request.extensions["timeout"]}
    return {"method": request.method, "url": request.url, "headers": headers, "extensions": extensions}


def _lasting(headers: httpx2.Headers) -> dict[str, str]:
    return {name: value for name, value in headers.items() if name not in _HOP_HEADERS}


def _encode(body: Json | bytes) -> bytes:
    if isinstance(body, bytes):
        return body
    try:
        return to_json(body)
    except ValueError:  # A lone surrogate.
        return printable(json.dumps(body, ensure_ascii=False)).encode()
