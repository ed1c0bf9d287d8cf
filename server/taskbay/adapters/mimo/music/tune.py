"""From a reply to notes: finding its ABC tune, playing that through `abc2midi`, and reading the MIDI file.

abc2midi can write values outside the standard's ranges. The published grader scores such files,
and MIDI libraries refuse them.
"""

import re
import shutil
import signal
import struct
import subprocess
import tempfile
from collections import defaultdict, deque
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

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
MAX_NOTES = 200_000

_NOTE_OFF, _NOTE_ON, _PROGRAM, _PRESSURE = 0x8, 0x9, 0xC, 0xD
_META, _EXCLUSIVE = 0xFF, (0xF0, 0xF7)


class RefusedTuneError(Exception):
    """The tune breaks a rule that upstream does not have."""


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


class Note(NamedTuple):
    onset: int
    duration: int
    channel: int
    pitch: int
    velocity: int


class Midi(NamedTuple):
    ticks_per_beat: int
    notes: list[Note]
    """Sorted."""
    programs: dict[int, set[int]]
    """The instruments that each channel is given."""


def read_midi(data: bytes) -> Midi:
    try:
        magic, header_size, _, track_count, ticks_per_beat = struct.unpack_from(">4sIHHh", data)
        if magic != b"MThd" or ticks_per_beat <= 0:
            raise ValueError("bad header")
        music = Midi(ticks_per_beat, [], defaultdict(set))
        position = 8 + header_size
        for _ in range(track_count):
            magic, size = struct.unpack_from(">4sI", data, position)
            if magic != b"MTrk":
                raise ValueError("not a track")
            position += 8 + size
            _add_track(music, data[position - size : position])
    except (IndexError, ValueError, struct.error):
        raise GradingError("abc2midi made a MIDI file that cannot be read") from None
    music.notes.sort()
    return music


def _add_track(music: Midi, track: bytes) -> None:
    sounding = defaultdict[tuple[int, int], deque[tuple[int, int]]](deque)
    for tick, kind, channel, values in _events(track):
        if kind == _PROGRAM:
            music.programs[channel].add(values[0])
        elif kind == _NOTE_ON and values[1]:
            sounding[channel, values[0]].append((tick, values[1]))
        elif kind in (_NOTE_ON, _NOTE_OFF) and (started := sounding[channel, values[0]]):
            onset, velocity = started.popleft()
            music.notes.append(Note(onset, tick - onset, channel, values[0], velocity))
    if len(music.notes) > MAX_NOTES:
        raise RefusedTuneError(f"the tune has over {MAX_NOTES:,} notes")


def _events(track: bytes) -> Iterator[tuple[int, int, int, bytes]]:
    """The tick, kind, channel and data of each channel event."""
    position = tick = running = 0
    while position < len(track):
        delta, position = _quantity(track, position)
        tick += delta
        status = running
        if track[position] & 0x80:
            status = track[position]
            position += 1
        if status == _META or status in _EXCLUSIVE:
            if status == _META:
                position += 1  # Its type.
            size, position = _quantity(track, position)
        elif status:
            running = status
            size = 1 if status >> 4 in (_PROGRAM, _PRESSURE) else 2
            yield tick, status >> 4, status & 0xF, track[position : position + size]
        else:
            raise ValueError("data with no status")
        position += size


def _quantity(track: bytes, start: int) -> tuple[int, int]:
    """A number of variable length, and the position after it."""
    value = 0
    for position in range(start, start + 5):
        value = value << 7 | track[position] & 0x7F
        if not track[position] & 0x80:
            return value, position + 1
    raise ValueError("endless number")
