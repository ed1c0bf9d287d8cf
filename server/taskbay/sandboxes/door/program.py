"""The relay. It runs on any Python 3, by itself, until its stdin ends.

Each request on stdin is one call on a socket, and gets one reply on stdout. So it reads nothing that the
server has not asked for, and a connection that stalls holds up no other.
"""

import itertools
import os
import socket
import struct
import sys
import threading
from contextlib import suppress

# A request's number, its verb (in a reply, 0 or an errno), its socket and the size of what follows.
HEADER = struct.Struct(">QHQL")
LISTEN, ACCEPT, RECEIVE, SEND, SEND_EOF, CLOSE, CONNECT = range(7)
PIECE_BYTES = 128 * 1024
CONNECT_SECONDS = 10
UNKNOWN_ERROR = 0xFFFF

_sockets: "dict[int, socket.socket]" = {}
_names = itertools.count(1)
_replying = threading.Lock()


def _perform(verb: int, name: int, data: bytes) -> bytes:
    if verb == LISTEN:
        _sockets[name] = socket.create_server(("127.0.0.1", int(data)), backlog=1024)
        return b"%d" % _sockets[name].getsockname()[1]
    if verb == ACCEPT:
        return _keep(_sockets[name].accept()[0])
    if verb == CONNECT:
        host, port = data.split()
        return _keep(_connect(host, int(port)))
    if verb == RECEIVE:
        return _sockets[name].recv(PIECE_BYTES)
    if verb == SEND:
        _sockets[name].sendall(data)
    elif verb == SEND_EOF:
        _sockets[name].shutdown(socket.SHUT_WR)
    else:
        # This wakes the calls that wait on it. It is closed when the last of them lets go.
        _sockets.pop(name).shutdown(socket.SHUT_RDWR)
    return b""


def _keep(connection: socket.socket) -> bytes:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    name = next(_names)
    _sockets[name] = connection
    return b"%d" % name


def _connect(host: bytes, port: int) -> socket.socket:
    """No resolver is asked. A container's /etc/hosts is the sandbox's to write, so it may hold anything."""
    lines = []
    with suppress(OSError), open("/etc/hosts", "rb") as file:
        lines = [line.split() for line in file.read(PIECE_BYTES).splitlines()]
    for address in [line[0] for line in lines if host in line[1:]][:2] or [host]:
        with suppress(OSError, ValueError):
            family, _, _, _, place = socket.getaddrinfo(address, port, flags=socket.AI_NUMERICHOST)[0]
            connection = socket.socket(family)
            connection.settimeout(CONNECT_SECONDS)
            connection.connect(place)
            connection.settimeout(None)
            return connection
    raise ConnectionRefusedError


def _answer(number: int, verb: int, name: int, data: bytes) -> None:
    try:
        _reply(number, 0, _perform(verb, name, data))
    except (OSError, KeyError) as error:
        _reply(number, getattr(error, "errno", None) or UNKNOWN_ERROR, b"")


def _reply(number: int, status: int, data: bytes) -> None:
    with _replying:
        sys.stdout.buffer.write(HEADER.pack(number, status, 0, len(data)) + data)
        sys.stdout.buffer.flush()


def _main() -> None:
    threading.stack_size(256 * 1024)
    while len(header := sys.stdin.buffer.read(HEADER.size)) == HEADER.size:
        number, verb, name, size = HEADER.unpack(header)
        request = (number, verb, name, sys.stdin.buffer.read(size))
        if verb in (SEND_EOF, CLOSE):  # These never wait.
            _answer(*request)
            continue
        try:
            threading.Thread(target=_answer, args=request).start()
        except RuntimeError:  # The machine has run out of processes.
            _reply(number, UNKNOWN_ERROR, b"")
    os._exit(0)


if __name__ == "__main__":
    _main()
