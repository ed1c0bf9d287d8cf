"""The notes of a MIDI file.

abc2midi can write values outside the standard's ranges. The published grader scores such files,
and MIDI libraries refuse them.
"""

import struct
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import NamedTuple

from taskbay.grading.faults import GradingError

from .tune import RefusedTuneError

MAX_NOTES = 200_000

_NOTE_OFF, _NOTE_ON, _PROGRAM, _PRESSURE = 0x8, 0x9, 0xC, 0xD
_META, _EXCLUSIVE = 0xFF, (0xF0, 0xF7)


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


def read(data: bytes) -> Midi:
    try:
        return _read(data)
    except (IndexError, ValueError, struct.error):
        raise GradingError("abc2midi made a MIDI file that cannot be read") from None


def _read(data: bytes) -> Midi:
    magic, header_size, _, track_count, ticks_per_beat = struct.unpack_from(">4sIHHh", data)
    if magic != b"MThd" or ticks_per_beat <= 0:
        raise ValueError("bad header")
    notes: list[Note] = []
    programs = defaultdict[int, set[int]](set)
    for track in _tracks(data, 8 + header_size, track_count):
        sounding = defaultdict[tuple[int, int], deque[tuple[int, int]]](deque)
        for tick, kind, channel, values in _events(track):
            if kind == _PROGRAM:
                programs[channel].add(values[0])
            elif kind == _NOTE_ON and values[1]:
                sounding[channel, values[0]].append((tick, values[1]))
            elif kind in (_NOTE_ON, _NOTE_OFF) and (started := sounding[channel, values[0]]):
                onset, velocity = started.popleft()
                notes.append(Note(onset, tick - onset, channel, values[0], velocity))
        if len(notes) > MAX_NOTES:
            raise RefusedTuneError(f"the tune has over {MAX_NOTES:,} notes")
    return Midi(ticks_per_beat, sorted(notes), programs)


def _tracks(data: bytes, position: int, count: int) -> Iterator[bytes]:
    for _ in range(count):
        magic, size = struct.unpack_from(">4sI", data, position)
        if magic != b"MTrk":
            raise ValueError("not a track")
        position += 8 + size
        yield data[position - size : position]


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
