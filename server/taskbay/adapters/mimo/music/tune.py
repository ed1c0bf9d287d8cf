"""Finding the ABC tune in a reply, and playing it through `abc2midi`."""

import re
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

from taskbay.grading.faults import Fault, GradingError

CPU_SECONDS = 60
# abc2midi never waits for anything, so only a busy or frozen machine makes it this late.
WALL_SECONDS = 300
SOUND_TUNE = "X:1\nK:C\nC\n"
MAX_TUNE_CHARS = 1_000_000

_FENCE = "```"
_OPENER = re.compile(r"```(?:abc|ABC)?[^\S\n]*\n")
_MARK = re.compile(r"X\s*:\s*\d")
# The two directives that open a file. `ptstress` may be followed by numbers instead of a name.
_OPENS_FILE = re.compile(r"abc-include|ptstress(?![ \t0-9.]+(?:]|\r?$))", re.IGNORECASE | re.MULTILINE)
# No core dump, 8 MB a file, 1 GB of memory, and an end even if the server is killed first.
_LIMITED = """ulimit -c 0; ulimit -f 16384; ulimit -v 1048576 2>&-; ulimit -S -t "$0"
exec "$1" tune.abc -o tune.mid </dev/null >log 2>&1"""
_OUTSIDE_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT)


class RefusedTuneError(Exception):
    """The tune breaks a rule that upstream does not have."""


def obstacle() -> str | None:
    if shutil.which("abc2midi"):
        return None
    return "needs the program abc2midi: run `apt-get install abcmidi` or `brew install abcmidi`"


def find(reply: str) -> str:
    """The first fenced block that holds a tune, else all from the last tune mark on."""
    position = 0
    while (opener := _OPENER.search(reply, position)) and (end := reply.find(_FENCE, opener.end())) >= 0:
        if _MARK.search(reply, opener.end(), end):
            return reply[opener.end() : end].strip()
        position = end + len(_FENCE)
    start = max((mark.start() for mark in _MARK.finditer(reply)), default=None)
    if start is None:
        raise GradingError("the answer holds no ABC tune: none of it starts with X:1", Fault.WRONG_ANSWER)
    return reply[start:].strip()


def render(tune: str) -> tuple[bytes, str]:
    """The MIDI file, and what abc2midi printed. Raises `GradingError` if it gives none."""
    if len(tune) > MAX_TUNE_CHARS:
        raise RefusedTuneError(f"the tune has over {MAX_TUNE_CHARS:,} characters")
    if _OPENS_FILE.search(tune):
        raise RefusedTuneError("the tune asks abc2midi to read a file")
    with tempfile.TemporaryDirectory(prefix="taskbay-music-") as folder:
        midi, log = Path(folder, "tune.mid"), Path(folder, "log")
        Path(folder, "tune.abc").write_bytes(tune.encode(errors="replace"))
        command = ["/bin/sh", "-c", _LIMITED, str(CPU_SECONDS), shutil.which("abc2midi") or "abc2midi"]
        try:
            ending_signal = -subprocess.call(command, cwd=folder, env={}, timeout=WALL_SECONDS)
        except subprocess.TimeoutExpired:
            raise GradingError(f"abc2midi did not finish in {WALL_SECONDS} s", Fault.STARVED) from None
        if not shutil.disk_usage(folder).free:
            raise GradingError("the server's temporary folder is full", Fault.MACHINERY)
        if ending_signal == signal.SIGXCPU:
            raise GradingError(f"abc2midi did not finish in {CPU_SECONDS} s", Fault.TIMED_OUT)
        if ending_signal in _OUTSIDE_SIGNALS:
            raise GradingError("abc2midi was killed from outside", Fault.MACHINERY)
        if ending_signal > 0:
            raise GradingError(f"abc2midi crashed (signal {ending_signal})")
        if not midi.exists():
            raise GradingError("abc2midi made no MIDI file")
        return midi.read_bytes(), log.read_bytes().decode(errors="replace")
