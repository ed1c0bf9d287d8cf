"""From a reply to its reward."""

import math
import re

from taskbay.grading.faults import GradingError, Run

from . import features, midi, reference, tune
from .piece import Piece

TOO_MANY_BAR_WARNINGS = 10

_BAR_WARNING = re.compile(r"Bar \d+ has")


def score(answer: str) -> Run:
    """Blocks."""
    try:
        text = tune.find(answer)
        midi_file, log = tune.render(text)
        music = midi.read(midi_file)
        piece = Piece(music)
    except tune.RefusedTuneError as error:
        return Run(0, str(error), info={"raw_reward": None})
    except GradingError as error:
        return error.as_run()
    human = reference.load()
    values = features.measure(piece)
    groups = human.group_marks(values)
    likeness = human.likeness(features.histograms(piece))
    quality = human.quality(groups, likeness)
    failed = _failed_gates(text, log, music)
    info = {
        "quality": quality,
        "groups": {name: round(mark, 3) for name, mark in groups.items()},
        "histogram_likeness": round(likeness, 3),
        "features": values,
        "failed_gates": list(failed),
    }
    return Run(0 if failed else quality, "; ".join(failed.values()) or None, info=info)


def _failed_gates(text: str, log: str, music: midi.Midi) -> dict[str, str]:
    """Why each failed gate failed."""
    failed = {}
    if errors := [line for line in log.splitlines() if line.startswith("Error")]:
        failed["notation"] = f"abc2midi reports: {errors[0][:200]}"
    if (warnings := len(_BAR_WARNING.findall(log))) >= TOO_MANY_BAR_WARNINGS:
        failed["bar_lengths"] = f"{warnings} bars have the wrong length"
    if not all(line.strip() for line in text.split("\n")[:-1]):
        failed["blank_line"] = "the tune holds a blank line"
    if any(len(programs) > 1 for programs in music.programs.values()):
        failed["instruments"] = "a MIDI channel is given more than one instrument"
    return failed


def grading_text() -> str:
    human = reference.load()
    rows = "\n".join(
        f"| {feature.group} | `{name}` | {feature.about} | {_full_marks(feature)} "
        f"| {reference.FEATURE_SHARE * human.weights[feature.group] / len(human.group(feature.group)):.1%} |"
        for name, feature in human.features.items()
    )
    return f"""\
The answer's ABC tune (the first fenced block with an `X:` line) is turned into MIDI by `abc2midi`.
The reward, from 0 to 1, says how near its statistics lie to those of 3,980 human pieces. It measures
neither musical merit nor obedience: the brief's key, tempo, meter and length are never checked.

The reward is 0 if any of these holds:
- The tune gives no pitched note, asks to read a file, or hangs or crashes `abc2midi`.
- `abc2midi` reports an error, or {TOO_MANY_BAR_WARNINGS} or more bars of the wrong length.
- The tune holds a blank line.
- A MIDI channel is given more than one instrument.

Otherwise each feature earns its share in full inside the human range, and less the further outside.

| Group | Feature | Measures | Human range | Share |
|---|---|---|---|---|
{rows}

The other {reference.HISTOGRAM_SHARE:.0%} is the likeness of three histograms to the human mean: pitch
classes, steps of the top line, and note lengths. The reference figures are the Xiaomi MiMo team's.
"""


def _full_marks(feature: reference.Feature) -> str:
    _, low, high, _ = feature.corners
    return f"{low:g} or more" if math.isinf(high) else f"{low:g} to {high:g}"
