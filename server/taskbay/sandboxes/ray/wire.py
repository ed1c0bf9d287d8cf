"""What passes between the server and a node. It is pickled here, as Ray cannot carry every string."""

import logging
import pickle
import traceback
from dataclasses import dataclass
from typing import Any

import anyio

from taskbay.model import InfraError, InputError, TaskbayError, sole_cause
from taskbay.sandboxes.base import (
    SandboxBrokenError,
    SandboxFileError,
    SandboxFileMissingError,
    SandboxLostError,
)

log = logging.getLogger(__name__)

Address = tuple[str, ...]
"""Whose method a call is for: one of those below, or a sandbox's handle and maybe a service or stream."""
ACTOR, PROVIDER, UPLOADS = ("actor",), ("provider",), ("uploads",)

# The errors that callers tell apart. A provider's own subclass arrives as the first that it derives from.
_ERRORS: tuple[type[Exception], ...] = (
    SandboxLostError,
    SandboxBrokenError,
    SandboxFileMissingError,
    SandboxFileError,
    InfraError,
    InputError,
    TaskbayError,
    ConnectionRefusedError,
    OSError,
    anyio.EndOfStream,
    anyio.ClosedResourceError,
    anyio.BrokenResourceError,
)


@dataclass(frozen=True)
class Offer:
    """What a node says to a spec."""

    obstacle: str | None
    has_image: bool = False
    image_id: str | None = None


def reply(value: object) -> bytes:
    return pickle.dumps((None, value))


def failure(error: BaseException) -> bytes:
    error = sole_cause(error)
    for kind in _ERRORS:
        if isinstance(error, kind):
            return pickle.dumps((kind, str(error)))
    # Its text may quote a command, and so a `Key`.
    log.error("%s at:\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    return pickle.dumps((InfraError, f"internal error ({type(error).__name__}): see the Ray node's log"))


def outcome(message: bytes) -> Any:
    kind, value = pickle.loads(message)
    if kind:
        raise kind(value)
    return value
