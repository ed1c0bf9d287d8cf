"""Reads which server a TLS client asks for. OpenSSL does the parsing, and no handshake is made."""

import ssl
from functools import cache

from anyio.abc import ByteReceiveStream

HANDSHAKE = b"\x16"
ACCESS_DENIED = b"\x15\x03\x03\x00\x02\x02\x31"
"""A fatal alert."""
MAX_HELLO_BYTES = 64 * 1024


class _Listener(ssl.SSLObject):
    has_heard = False
    server_name: str | None = None


@cache
def _context() -> ssl.SSLContext:
    def note_name(listener: _Listener, name: str | None, context: ssl.SSLContext) -> int:
        listener.has_heard, listener.server_name = True, name
        return ssl.ALERT_DESCRIPTION_ACCESS_DENIED

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.sslobject_class = _Listener
    context.sni_callback = note_name  # type: ignore[assignment]
    return context


async def read_hello(client: ByteReceiveStream, data: bytes) -> tuple[str | None, bytes]:
    """The server name, if any, and all that was read, starting with `data`. Raises `ValueError`."""
    incoming = ssl.MemoryBIO()
    listener = _context().wrap_bio(incoming, ssl.MemoryBIO(), server_side=True)
    assert isinstance(listener, _Listener)
    incoming.write(data)
    while len(data) <= MAX_HELLO_BYTES:
        try:
            listener.do_handshake()
        except ssl.SSLWantReadError:
            incoming.write(more := await client.receive())
            data += more
        except ssl.SSLError:
            break
    if not listener.has_heard:
        raise ValueError("it is no greeting of TLS 1.2 or later")
    return listener.server_name, data
