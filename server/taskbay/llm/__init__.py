"""The one client for OpenAI-compatible endpoints. What an answer means is for its callers to say."""

import json
import random
import re
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from typing import TypeVar

import anyio

from taskbay.model import InfraError, InputError, printable

ResultT = TypeVar("ResultT")

OPENAI_URL = "https://api.openai.com/v1"
VALID_KEY = re.compile(r"[!-~]+")
TRANSIENT_STATUSES = (408, 409, 425, 429)
# How chat templates open a model's reasoning, and how they close it.
REASONING_MARKS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<reasoning>": "</reasoning>",
    "<seed:think>": "</seed:think>",
    "[think]": "[/think]",
    "◁think▷": "◁/think▷",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|channel|>analysis<|message|>": "<|channel|>final<|message|>",
}
REASONING_MARK = re.compile(
    "|".join(map(re.escape, [*REASONING_MARKS, *REASONING_MARKS.values()])), re.IGNORECASE | re.ASCII
)
_MAX_ERROR_BYTES = 2**20
_MAX_PAUSE_SECONDS = 60
_MAX_REDIRECTS = 20


class TryAgainError(Exception):
    def __init__(self, cause: str, pause: float | None = None) -> None:
        super().__init__(cause)
        self.pause = pause


class NoConnectionError(TryAgainError):
    """The request never left."""


@dataclass(frozen=True)
class Response:
    status: int
    headers: Mapping[str, str]
    body: bytes
    """Of an error, only the start."""

    @property
    def retry_after(self) -> float | None:
        seconds = self.headers.get("retry-after", "")
        return float(seconds) if seconds.isdecimal() else None


class Client:
    def __init__(self, base_url: str, key: str | None, timeout_seconds: float, *, redirects: bool) -> None:
        import httpx2  # Late, to keep the server's start quick.

        try:
            base = httpx2.URL(base_url)
            is_valid = base.scheme in ("http", "https") and base.host and (base.port or 0) < 2**16
        except httpx2.InvalidURL:
            is_valid = False
        if not is_valid:
            raise InputError("the base URL must look like http://localhost:8000/v1")
        if key and not VALID_KEY.fullmatch(key):
            raise InputError("the API key must be printable ASCII, with no spaces")
        self._url = base.copy_with(path=base.path.rstrip("/") + "/chat/completions")
        self.address = f"{base.scheme}://{base.netloc.decode()}{self._url.path}"
        """Without the credentials that a URL may hold."""
        credentials = (key, base.password, *base.params.values())
        self._secrets = [text for text in credentials if text and len(text) > 7]
        self._timeout_seconds = timeout_seconds
        self._follows_redirects = redirects
        authorization = {"Authorization": f"Bearer {key}"} if key else {}
        self._http = httpx2.AsyncClient(
            headers={"Content-Type": "application/json", **authorization},
            timeout=httpx2.Timeout(None, connect=15),
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=None),
            # What stays on plain HTTP gets a context that trusts no one, as certificates are slow to load.
            verify=base.scheme == "https" or redirects or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
            trust_env=base.host not in ("localhost", "127.0.0.1", "::1"),  # A proxy cannot reach those.
        )

    async def post(self, fields: Mapping[str, object], most_bytes: int) -> Response:
        """One try. An answer of over `most_bytes`, once unpacked, raises `InfraError`."""
        import httpx2

        content = printable(json.dumps(fields, ensure_ascii=False)).encode()
        request = self._http.build_request("POST", self._url, content=content)
        unreached = f"no connection to {self._url.netloc.decode()}"
        try:
            with anyio.fail_after(self._timeout_seconds):
                # If httpx followed redirects, it would read their bodies whole.
                for _ in range(_MAX_REDIRECTS):
                    async with aclosing(await self._http.send(request, stream=True)) as response:
                        if response.next_request is None or not self._follows_redirects:
                            body = await _read(response.aiter_bytes(), response.is_success, most_bytes)
                            return Response(response.status_code, response.headers, body)
                        request = response.next_request
        except TimeoutError:
            raise TryAgainError(f"no reply in {self._timeout_seconds:g} s") from None
        except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError) as error:
            raise NoConnectionError(f"{unreached} ({self.quote(str(error) or 'timed out')})") from None
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise TryAgainError(f"{unreached}: the connection broke ({type(error).__name__})") from None
        raise TryAgainError("too many redirects: check the base URL")

    def quote(self, text: str) -> str:
        """The start of a server's message, on one line and with no credential in it."""
        for secret in self._secrets:
            text = text.replace(secret, "[key]")
        # OpenAI repeats both ends of a wrong key around asterisks.
        return re.sub(r"\S*\*{4}\S*", "[key]", " ".join(printable(text[:2000]).split()))[:300]

    async def aclose(self) -> None:
        with anyio.CancelScope(shield=True):
            await self._http.aclose()


async def with_retries(try_once: Callable[[], Awaitable[ResultT]], tries: int, pause: float) -> ResultT:
    """`pause` is the first one, in seconds. The last try's `TryAgainError` is raised."""
    for retry in range(tries - 1):
        try:
            return await try_once()
        except TryAgainError as failure:
            seconds = pause * 2**retry * random.uniform(1, 1.5) if failure.pause is None else failure.pause
        await anyio.sleep(min(seconds, _MAX_PAUSE_SECONDS))
    return await try_once()


def without_refused(fields: Mapping[str, object], refused: set[str]) -> dict[str, object]:
    """OpenAI's reasoning models want `max_tokens` under another name."""
    kept = {name: value for name, value in fields.items() if name not in refused}
    if "max_tokens" in refused.intersection(fields):
        kept["max_completion_tokens"] = fields["max_tokens"]
    return kept


async def _read(chunks: AsyncIterator[bytes], is_success: bool, most_bytes: int) -> bytes:
    data = bytearray()
    async for chunk in chunks:
        data += chunk
        if not is_success and len(data) > _MAX_ERROR_BYTES:
            break
        if len(data) > most_bytes:
            data.clear()  # The error's traceback would keep it.
            raise InfraError(f"the endpoint's answer went on for over {most_bytes // 2**20} MB")
    return bytes(data)
