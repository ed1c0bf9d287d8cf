"""The views of a piece that its features are measured on."""

from collections.abc import Iterable
from itertools import pairwise
from statistics import mean as exact_mean

from taskbay.grading.faults import Fault, GradingError

from .midi import Midi, Note
from .tune import RefusedTuneError

# A few characters can ask for a chord of any size or length. These allow 3 hours of 13 voices.
MAX_SLICES = 50_000
MAX_NOTE_PAIRS = 5_000_000

_DRUMS = 9


class Piece:
    """Nothing is snapped to a grid: the reference figures include abc2midi's staggered chords."""

    def __init__(self, midi: Midi) -> None:
        self.beat = midi.ticks_per_beat
        self.notes = [note for note in midi.notes if note.channel != _DRUMS]
        if not self.notes:
            raise GradingError("the tune has no pitched note", Fault.WRONG_ANSWER)
        self.beats = max(note.onset + note.duration for note in midi.notes) / self.beat
        self.lengths = [note.duration / self.beat for note in self.notes]
        onsets = sorted({note.onset for note in midi.notes})
        self.gaps = [(later - earlier) / self.beat for earlier, later in pairwise(onsets)]
        highest: dict[int, int] = {}
        for note in self.notes:
            highest[note.onset] = max(note.pitch, highest.get(note.onset, 0))
        self.top_line = list(highest.values())
        self.slices = self._slices()

    def profile(self, notes: Iterable[Note]) -> list[float]:
        """Beats spent on each pitch class."""
        beats = [0.0] * 12
        for note in notes:
            beats[note.pitch % 12] += note.duration / self.beat
        return beats

    def _slices(self) -> list[list[Note]]:
        """What sounds at each half beat, silences left out."""
        step = max(1, self.beat // 2)
        end = max(note.onset + note.duration for note in self.notes)
        slices: dict[int, list[Note]] = {}
        pairs = 0
        for note in self.notes:
            last_tick = min(end, note.onset + max(note.duration, 1) - 1)
            for index in range(-(-note.onset // step), last_tick // step + 1):
                sounding = slices.setdefault(index, [])
                sounding.append(note)
                pairs += len(sounding)
                if len(slices) > MAX_SLICES or pairs > MAX_NOTE_PAIRS:
                    raise RefusedTuneError("the tune is too long or too dense to measure")
        return [slices[index] for index in sorted(slices)]


def mean(values: Iterable[float]) -> float:
    """Exact, because a running sum can land on the other side of a rounding tie. 0 of nothing."""
    return exact_mean(list(values) or [0])
