"""The inside of a child process that works on what nobody trusts, and may be killed at any moment.

It reads requests from stdin and writes replies to stdout, each a pickle behind its length. A reply may hold
only plain data. `parent` is the other end: it is apart because its imports would double a child's start-up.
"""

import os
import pickle
import struct
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

HEADER = struct.Struct("<I")

_WATCH_SECONDS = 0.1
# Runs a file without importing its package. The working folder may be an agent's, so it leaves the path.
_START = """import sys
sys.path = [*filter(None, sys.path), sys.argv[1]]
from importlib.machinery import SourceFileLoader
__file__ = sys.argv[2]
exec(SourceFileLoader(__name__, __file__).get_code(__name__))"""

_output = sys.stdout
_alarms: list["Alarm"] = []
_alarms_lock = threading.Lock()


def command(file: str, *arguments: str, isolated: bool = False) -> list[str]:
    """Runs `file` as a child of this process. If `isolated`, it sees no installed package but this."""
    packages = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    flags = ["-I", "-S"] if isolated else []
    return [sys.executable, *flags, "-c", _START, packages, file, *arguments, str(os.getpid())]


def frame(message: object) -> bytes:
    body = pickle.dumps(message)
    return HEADER.pack(len(body)) + body


def send(message: object) -> None:
    _output.buffer.write(frame(message))
    _output.buffer.flush()


def receive() -> Any:
    """The next request. Exits if the parent has no more."""
    if not (header := sys.stdin.buffer.read(HEADER.size)):
        sys.exit()
    return pickle.loads(sys.stdin.buffer.read(*HEADER.unpack(header)))


def serve(reply_to: Callable[[Any], object], memory_mb: int) -> None:
    """Replies to each request. What needs over `memory_mb` gets a `MemoryError`, on Linux."""
    sys.stdout = sys.stderr  # So that a library's `print` spoils no reply.
    watch()
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_DATA, (memory_mb * 2**20,) * 2)
    # If the host runs out of memory first, Linux should kill the largest child and not the server.
    with suppress(OSError), open("/proc/self/oom_score_adj", "r+b", buffering=0) as score:
        score.write(b"1000")
    while True:
        send(reply_to(receive()))


class Alarm:
    """Calls `action` once if a `with` block takes over `seconds` by `clock`, such as `time.process_time`.

    It runs in another thread, as C code cannot be interrupted. The block does not end while it runs.
    """

    def __init__(self, clock: Callable[[], float], seconds: float, action: Callable[[], None]) -> None:
        self.clock, self.deadline, self.action = clock, clock() + seconds, action

    def __enter__(self) -> None:
        _alarms.append(self)

    def __exit__(self, *_: object) -> None:
        with _alarms_lock:
            _alarms.remove(self)


def watch(clean_up: Callable[[], None] = lambda: None) -> None:
    """Starts the thread that rings alarms. Once the parent is gone, it cleans up and ends this process."""
    threading.Thread(target=_watch, args=[int(sys.argv[-1]), clean_up], daemon=True).start()


def _watch(parent: int, clean_up: Callable[[], None]) -> None:
    while True:
        try:
            time.sleep(_WATCH_SECONDS)
            if os.getppid() != parent and sys.platform != "win32":
                clean_up()
                os._exit(1)
            with _alarms_lock:
                for alarm in _alarms:
                    if alarm.clock() > alarm.deadline:
                        alarm.action()
                        alarm.deadline = float("inf")
        except MemoryError:  # The request has taken it all, and is about to fail.
            continue
