"""An OpenAI-compatible endpoint. The one layer that retries, which also tells whose fault a failure is."""

import json
import random
import re
import ssl
from collections.abc import Callable
from typing import Any

import anyio
import httpx2

from taskbay.model import InfraError, InputError, JsonObject, printable
from taskbay.runs.rollouts.replies import Reply, read_reply

OPENAI_URL = "https://api.openai.com/v1"
TRIES = 5
FIRST_PAUSE_SECONDS = 1.0
MAX_REPLY_BYTES = 128 * 2**20
"""Once unpacked. A long reply with 20 alternatives to each token takes about half of it."""
_MAX_ERROR_BYTES = 2**20
_MAX_PAUSE_SECONDS = 60
_JSON = {"Content-Type": "application/json"}
# Fields that a server may refuse, with what it then says. OpenAI's reasoning models want the first under
# another name, and only some servers know the second.
_REFUSABLE = {"max_tokens": "max_completion_tokens", "return_token_ids": "return_token_ids"}
_TRANSIENT = (408, 409, 425, 429)
_OVERFLOW = re.compile(
    r"context[ _](length|size|window)|maximum model length|(prompt|input) is too long|above_max_length"
    r"|exceeds the maximum number of tokens|`inputs` tokens \+ `max_new_tokens`",
    re.IGNORECASE,
)
_MALFORMED = re.compile(
    r"tool_use_failed|(failed to parse|error parsing) (tool call|input at pos)"
    r"|model produced output that does not",
    re.IGNORECASE,
)
_FILTERED = re.compile(r"content_filter|content_policy|invalid_prompt")


class HopelessError(InfraError):
    """The endpoint failed, and so will every other request."""


class ModelError(Exception):
    """The endpoint cannot go on because of what the model wrote or brought into its context."""


class _TryAgainError(Exception):
    def __init__(self, cause: str, pause: float | None = None) -> None:
        super().__init__(cause)
        self.pause = pause


class Endpoint:
    def __init__(self, model: str, base_url: str, key: str | None, timeout_seconds: float) -> None:
        try:
            base = httpx2.URL(base_url)
            is_valid = base.scheme in ("http", "https") and base.host and (base.port or 0) < 2**16
        except httpx2.InvalidURL:
            is_valid = False
        if not is_valid:
            raise InputError("the base URL must look like http://localhost:8000/v1")
        if key and not re.fullmatch(r"[!-~]+", key):
            raise InputError("the API key must be printable ASCII, with no spaces")
        self.model = model
        self._url = base.copy_with(path=base.path.rstrip("/") + "/chat/completions")
        self.address = f"{base.scheme}://{base.netloc.decode()}{self._url.path}"
        """Without the credentials that a URL may hold."""
        self.answered_at: float | None = None
        """The time of its last reply to anyone, on the event loop's clock."""
        self._key = key
        credentials = (key, base.password, *base.params.values())
        self._secrets = [text for text in credentials if text and len(text) > 7]
        self._timeout_seconds = timeout_seconds
        self._refused: set[str] = set()
        self._client = httpx2.AsyncClient(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx2.Timeout(None, connect=15),
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=None),
            # Plain HTTP gets a context that trusts no one, as certificates are slow to load.
            verify=base.scheme == "https" or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
            trust_env=base.host not in ("localhost", "127.0.0.1", "::1"),  # A proxy cannot reach those.
        )

    async def ask(self, request: JsonObject, turn: int, on_failure: Callable[[str], None]) -> Reply:
        """`turn` counts the model's earlier replies. `on_failure` hears of each try that is repeated."""
        for retry in range(TRIES - 1):
            try:
                return await self._try(request, turn)
            except _TryAgainError as failure:
                on_failure(f"the endpoint failed: {failure}")
                backoff = FIRST_PAUSE_SECONDS * 2**retry * random.uniform(0.5, 1)
                pause = backoff if failure.pause is None else failure.pause
            await anyio.sleep(min(pause, _MAX_PAUSE_SECONDS))
        try:
            return await self._try(request, turn)
        except _TryAgainError as failure:
            raise InfraError(f"the endpoint failed {TRIES} times: {failure}") from None

    async def aclose(self) -> None:
        with anyio.CancelScope(shield=True):
            await self._client.aclose()

    async def _try(self, request: JsonObject, turn: int) -> Reply:
        body = {"model": self.model, **request, "n": 1}
        if "max_tokens" in self._refused.intersection(body):
            body["max_completion_tokens"] = body.pop("max_tokens")
        if "return_token_ids" in self._refused:
            body.pop("return_token_ids", None)
        content = printable(json.dumps(body, ensure_ascii=False)).encode()
        try:
            with anyio.fail_after(self._timeout_seconds):
                async with self._client.stream("POST", self._url, content=content, headers=_JSON) as response:
                    text = await _read_body(response)
        except TimeoutError:
            raise _TryAgainError(f"no reply in {self._timeout_seconds:g} s") from None
        except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError) as error:
            cause = f"no connection to {self.address} ({self._quote(str(error) or 'timed out')})"
            if self.answered_at is not None:
                raise _TryAgainError(cause) from None
            raise HopelessError(f"{cause}: check --base-url, and that the server is up") from None
        except httpx2.HTTPError as error:
            raise _TryAgainError(f"the connection broke ({type(error).__name__})") from None
        if response.is_success and (reply := read_reply(text, turn)):
            self.answered_at = anyio.current_time()
            return reply
        raise self._fault(response, text, body, turn)

    def _fault(self, response: httpx2.Response, text: str, body: JsonObject, turn: int) -> Exception:
        status, (message, code) = response.status_code, _complaint(text)
        cause, said = f"HTTP {status}: {self._quote(message)}".rstrip(": "), f"{code} {message}"
        if status == 401 or (status == 403 and self.answered_at is None):
            remedy = "check the key" if self._key else "it needs a key"
            return HopelessError(f"the endpoint refused ({cause}): {remedy} (see --api-key-env)")
        if status in (404, 405) or response.is_redirect:
            remedy = "check --model, and --base-url, which mostly ends in /v1"
            return HopelessError(f"{self.address} answered {cause}: {remedy}")
        if status == 402 or "insufficient_quota" in code:
            return HopelessError(f"the endpoint wants payment ({cause})")
        if status not in _TRANSIENT and (fault := _model_fault(status, said, cause, turn)):
            return fault
        if status >= 500 or status in _TRANSIENT:
            wait = response.headers.get("retry-after", "")
            return _TryAgainError(cause, float(wait) if wait.isdecimal() else None)
        if response.is_success:
            if self.answered_at is None and "html" in response.headers.get("content-type", ""):
                return HopelessError(f"{self.address} is a web page: check --base-url")
            return _TryAgainError(f"its answer was not a chat completion ({cause})")
        for field, hint in _REFUSABLE.items():
            if field in body and hint in message:
                self._refused.add(field)
                return _TryAgainError(cause, 0)
        if "tools" in body and self.answered_at is None and "tool" in message.lower():
            cause += ". For a model without tool calls, use --protocol text"
        is_unknown = re.search(r"(invalid|unknown|not a valid) model|model_not_found", said, re.IGNORECASE)
        kind = HopelessError if is_unknown else InfraError
        return kind(f"the endpoint refused the request: {cause}")

    def _quote(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[key]")
        # OpenAI repeats both ends of a wrong key around asterisks.
        return re.sub(r"\S*\*{4}\S*", "[key]", " ".join(printable(text[:2000]).split()))[:300]


async def _read_body(response: httpx2.Response) -> str:
    """Of an error, only the start."""
    data = bytearray()
    async for chunk in response.aiter_bytes():
        data += chunk
        if not response.is_success and len(data) > _MAX_ERROR_BYTES:
            break
        if len(data) > MAX_REPLY_BYTES:
            data.clear()  # The error's traceback would keep it.
            raise InfraError(f"the endpoint's answer went on for over {MAX_REPLY_BYTES // 2**20} MB")
    return data.decode(errors="replace")


def _model_fault(status: int, said: str, cause: str, turn: int) -> Exception | None:
    if _MALFORMED.search(said):
        return ModelError("the endpoint could not parse the model's tool call")
    # A 500 about the context comes from a server whose other requests have used it up.
    if status == 413 or (status < 500 and _OVERFLOW.search(said)):
        if turn:
            return ModelError("the model's context was full")
        return InfraError(f"the task's prompt, with max_tokens, does not fit the model's context: {cause}")
    if turn and _FILTERED.search(said):
        return ModelError("the endpoint's content filter refused the conversation")
    return None


def _complaint(body: str) -> tuple[str, str]:
    """An error's message and code."""
    try:
        found: Any = json.loads(body)
    except (ValueError, RecursionError):
        return "" if body.lstrip().startswith("<") else body, ""
    found = found[0] if isinstance(found, list) and found else found
    if isinstance(found, dict) and "choices" in found and "error" not in found:
        return "", ""  # What the model wrote must not pass for the server's complaint.
    error = (found.get("error") or found.get("detail") or found) if isinstance(found, dict) else found
    if isinstance(error, dict):
        return str(error.get("message") or error), f"{error.get('code')} {error.get('type')}"
    return str(error), ""
