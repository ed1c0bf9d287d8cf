"""The 18 features and 3 histograms of a piece, rounded as the reference figures were."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import combinations, pairwise, product
from statistics import StatisticsError, correlation, pstdev
from statistics import mean as exact_mean

from taskbay.grading.faults import Fault, GradingError

from .tune import Midi, Note, RefusedTuneError

# A few characters can ask for a chord of any size or length. These allow 3 hours of 13 voices.
MAX_SLICES = 50_000
MAX_NOTE_PAIRS = 5_000_000

_DRUMS = 9
_GAP_SYMBOLS = 16
_SMOOTHING = 0.4
_PARTS = 16
_PARTIALS = range(1, 7)
# Krumhansl and Kessler's key profiles, and the scales, by whether the key is minor.
_TEMPLATES = {
    False: (6.35, 2.23, 3.48, 2.33, 4.38, 4.09, 2.52, 5.19, 2.39, 3.66, 2.29, 2.88),
    True: (6.33, 2.68, 3.52, 5.38, 2.60, 3.53, 2.54, 4.75, 3.98, 2.69, 3.34, 3.17),
}
_SCALES = {False: (0, 2, 4, 5, 7, 9, 11), True: (0, 2, 3, 5, 7, 8, 10)}
# Each pitch class on a spiral of fifths.
_SPIRAL = [
    (math.sin(turn * math.pi / 2), math.cos(turn * math.pi / 2), 0.4 * turn)
    for turn in (7 * pitch_class % 12 - 12 for pitch_class in range(12))
]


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
            for index in range(math.ceil(note.onset / step), last_tick // step + 1):
                sounding = slices.setdefault(index, [])
                sounding.append(note)
                pairs += len(sounding)
                if len(slices) > MAX_SLICES or pairs > MAX_NOTE_PAIRS:
                    raise RefusedTuneError("the tune is too long or too dense to measure")
        return [slices[index] for index in sorted(slices)]


def mean(values: Iterable[float]) -> float:
    """Exact, because a running sum can land on the other side of a rounding tie. 0 of nothing."""
    return exact_mean(list(values) or [0])


def measure(piece: Piece) -> dict[str, float]:
    count = len(piece.notes)
    pitches = [note.pitch for note in piece.notes]
    voices = [len(notes) for notes in piece.slices]
    length_counts = Counter(round(length, 2) for length in piece.lengths).values()
    chords = [notes for notes in piece.slices if len(notes) > 1]
    roughness = sorted(map(_roughness, chords)) or [0.0]
    harmonicity = cache(_harmonicity)
    key_fit, tonic, minor = _best_key(piece.profile(piece.notes))
    return {
        "note_len_entropy": round(sum(n / count * math.log2(count / n) for n in length_counts), 3),
        "ioi_mean": round(mean(piece.gaps), 3),
        "note_density": round(count / piece.beats, 3) if piece.beats else 0,
        "qualified_note_rate": round(sum(length >= 0.25 for length in piece.lengths) / count, 4),
        "rhythm_surprisal": round(_surprisal(piece), 3),
        "n_chan": len({note.channel for note in piece.notes}),
        "polyphony_rate": round(mean(int(sounding > 1) for sounding in voices), 3),
        "polyphony_mean": round(mean(voices), 2),
        "roughness_p90": round(roughness[int(0.9 * len(roughness))], 4),
        "harmonicity_mean": round(mean(harmonicity(*(note.pitch for note in notes)) for notes in chords), 4),
        "key_certainty": round(key_fit, 3),
        "local_key_certainty": round(_local_key_fit(piece), 3),
        "pitch_in_scale": round(sum((pitch - tonic) % 12 in _SCALES[minor] for pitch in pitches) / count, 4),
        "pitch_min": min(pitches),
        "pitch_range": max(pitches) - min(pitches),
        "voice_leading_cost": round(_voice_leading(piece), 3),
        "self_similarity": round(_self_similarity(piece.top_line), 3),
        "tension_peaks": _tension_peaks(piece),
    }


def histograms(piece: Piece) -> dict[str, list[float]]:
    totals: dict[str, Sequence[float]] = {
        "pitch_classes": piece.profile(piece.notes),
        "intervals": _bins((abs(later - earlier) for earlier, later in pairwise(piece.top_line)), 13),
        "lengths": _bins((round(2 * length) for length in piece.lengths), 8),
    }
    return {name: [round(part / (sum(bins) or 1), 4) for part in bins] for name, bins in totals.items()}


def _bins(values: Iterable[int], size: int) -> list[int]:
    counts = Counter(min(value, size - 1) for value in values)
    return [counts[index] for index in range(size)]


def _surprisal(piece: Piece) -> float:
    """Mean bits per gap under the piece's own trigram model."""
    if len(piece.top_line) <= 12 or len(piece.gaps) <= 12:
        return 0
    symbols = tuple(min(_GAP_SYMBOLS - 1, round(4 * gap)) for gap in piece.gaps)
    endings = [
        [symbols[end - size : end] for size in range(1, min(3, end) + 1)]
        for end in range(1, len(symbols) + 1)
    ]
    grams = Counter(gram for ending in endings for gram in ending)
    contexts = Counter(gram[:-1] for ending in endings for gram in ending)
    bits = []
    for ending in endings:
        chance, *longer = (
            (grams[gram] + _SMOOTHING) / (contexts[gram[:-1]] + _SMOOTHING * _GAP_SYMBOLS) for gram in ending
        )
        for estimate in longer:
            chance = 0.7 * estimate + 0.3 * chance
        bits.append(-math.log2(chance))
    return mean(bits)


def _voice_leading(piece: Piece) -> float:
    notes = sorted(piece.notes, key=lambda note: (note.channel, note.onset, note.pitch))
    return mean(
        abs(b.pitch - a.pitch) for a, b in pairwise(notes) if a.channel == b.channel and a.onset != b.onset
    )


def _self_similarity(top_line: list[int]) -> float:
    if len(top_line) <= 24:
        return 0
    size = len(top_line) // _PARTS
    runs = (top_line[part * size : (part + 1) * size] for part in range(_PARTS))
    shares = [[count / size for count in _bins((pitch % 12 for pitch in run), 12)] for run in runs]
    return mean(sum(map(min, one, other)) for one, other in combinations(shares, 2))


def _local_key_fit(piece: Piece) -> float:
    windows = defaultdict(list)
    for note in piece.notes:
        windows[note.onset // (8 * piece.beat)].append(note)
    profiles = filter(any, map(piece.profile, windows.values()))
    return mean(_best_key(profile)[0] for profile in profiles)


def _tension_peaks(piece: Piece) -> int:
    """Every slice of a plateau counts, so the order of the sums here is part of the result."""
    if len(piece.slices) <= 8:
        return 0
    home = _centre(piece.notes, piece.lengths)
    centres = (_centre(notes, [note.velocity / 127 for note in notes]) for notes in piece.slices)
    strains = [math.dist(centre, home) for centre in centres]
    threshold = mean(strains) + pstdev(strains)
    around = zip(strains, strains[1:], strains[2:], strict=False)
    return sum(strain > threshold and before <= strain >= after for before, strain, after in around)


def _centre(notes: Sequence[Note], weights: Sequence[float]) -> tuple[float, float, float]:
    x = y = z = total = 0.0
    for note, weight in zip(notes, weights, strict=True):
        point = _SPIRAL[note.pitch % 12]
        x, y, z, total = x + point[0] * weight, y + point[1] * weight, z + point[2] * weight, total + weight
    return (x / total, y / total, z / total) if total else (0, 0, 0)


def _best_key(profile: list[float]) -> tuple[float, int, bool]:
    """The fit, the tonic, and whether it is minor."""
    try:
        return max(
            (correlation(profile, template[-tonic:] + template[:-tonic]), tonic, minor)
            for (minor, template), tonic in product(_TEMPLATES.items(), range(12))
        )
    except StatisticsError:  # A flat profile fits every key alike, and ties go to the last.
        return 0.0, 11, True


def _roughness(chord: Sequence[Note]) -> float:
    within = sum(note.velocity**2 * _beating(note.pitch, note.pitch) / 2 for note in chord)
    between = sum(a.velocity * b.velocity * _beating(a.pitch, b.pitch) for a, b in combinations(chord, 2))
    amplitude = sum(note.velocity for note in chord) * sum(1 / partial for partial in _PARTIALS)
    return (within + between) / amplitude**2


@cache
def _beating(pitch: int, other: int) -> float:
    """Sethares's dissonance between the partials of two notes of velocity 1."""
    total = 0.0
    for first, second in product(_PARTIALS, repeat=2):
        low, high = sorted((first * _hertz(pitch), second * _hertz(other)))
        distance = 0.24 * (high - low) / (0.0207 * low + 18.96)
        total += (math.exp(-3.51 * distance) - math.exp(-5.75 * distance)) / (first * second)
    return total


def _harmonicity(*pitches: int) -> float:
    roots = range(min(pitches) - 24, min(pitches) + 1)
    best = max(sum(_partial_fit(pitch - root) for pitch in pitches) for root in roots)
    return best / sum(1 / math.sqrt(rank) for rank in range(1, len(pitches) + 1))


@cache
def _partial_fit(semitones: int) -> float:
    ratio = math.pow(2, semitones / 12)
    partial = round(ratio)
    mistuning = abs(ratio - partial) / partial
    return (1 - mistuning / 0.03) / math.sqrt(partial) if partial <= 8 and mistuning < 0.03 else 0.0


def _hertz(pitch: int) -> float:
    return 440 * math.pow(2, (pitch - 69) / 12)
