"""From a reply to its reward: gates, then marks for lying near the human figures in `reference.toml`."""

import asyncio
import math
import re
import sys
import tomllib  # Not tomli, which an exported task lacks.
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from taskbay.grading.faults import GradingError, Run
from taskbay.grading.procedure import UntouchedOnly, run_with_retries, why_unscored

from . import features, tune
from .features import Piece, mean

FEATURE_SHARE = 0.85
HISTOGRAM_SHARE = 0.15
TOO_MANY_BAR_WARNINGS = 10

_BAR_WARNING = re.compile(r"Bar \d+ has")


@dataclass(frozen=True)
class Feature:
    group: str
    about: str
    rule: Literal["band", "high", "low"]
    human: dict[str, float]

    @property
    def corners(self) -> tuple[float, float, float, float]:
        """Where the mark leaves 0, reaches 1, leaves 1 and is back at 0."""
        at = self.human
        if self.rule == "high":
            return at["p05"], at["p75"], math.inf, math.inf
        if self.rule == "low":
            return at["lo"], at["p05"], at["p25"], at["p95"]
        return 2 * at["p05"] - at["p10"], at["p10"], at["p90"], 2 * at["p95"] - at["p90"]

    def mark(self, value: float) -> float:
        floor, low, high, ceiling = self.corners
        if value < low:
            return max(0, (value - floor) / (low - floor))
        return max(0, (ceiling - value) / (ceiling - high)) if value > high else 1


_HUMAN = tomllib.loads(Path(__file__).with_name("reference.toml").read_text(encoding="utf-8"))
_FEATURES = {name: Feature(**fields) for name, fields in _HUMAN["features"].items()}


def _group(name: str) -> dict[str, Feature]:
    return {key: feature for key, feature in _FEATURES.items() if feature.group == name}


def appraise(piece: Piece) -> dict[str, Any]:
    """Its `quality`, from 0 to 1, and the figures behind that."""
    values, histograms = features.measure(piece), features.histograms(piece)
    groups = {
        name: mean(feature.mark(values[key]) for key, feature in _group(name).items())
        for name in _HUMAN["weights"]
    }
    marks = sum(weight * groups[name] for name, weight in _HUMAN["weights"].items())
    divergence = mean(_jensen_shannon(histograms[name], bins) for name, bins in _HUMAN["histograms"].items())
    likeness = max(0, 1 - 2 * divergence)
    percent = round(100 * (FEATURE_SHARE * marks + HISTOGRAM_SHARE * likeness), 1)
    return {
        "quality": round(percent / 100, 3),
        "groups": {name: round(mark, 3) for name, mark in groups.items()},
        "histogram_likeness": round(likeness, 3),
        "features": values,
    }


def _jensen_shannon(one: Sequence[float], other: Sequence[float]) -> float:
    return sum(
        (p * math.log2(2 * p / (p + q)) + q * math.log2(2 * q / (p + q))) / 2
        for p, q in zip(_distribution(one), _distribution(other), strict=True)
    )


def _distribution(bins: Sequence[float]) -> list[float]:
    raised = [part + 1e-12 for part in bins]
    return [part / sum(raised) for part in raised]


def score(answer: str) -> Run:
    """Blocks."""
    try:
        text = tune.find(answer)
        midi_file, log = tune.render(text)
        music = tune.read_midi(midi_file)
        piece = Piece(music)
    except tune.RefusedTuneError as error:
        return Run(0, str(error), info={"raw_reward": None})
    except GradingError as error:
        return error.as_run()
    failed = _failed_gates(text, log, music)
    info = {**appraise(piece), "failed_gates": list(failed)}
    return Run(0 if failed else info["quality"], "; ".join(failed.values()) or None, info=info)


def _failed_gates(text: str, log: str, music: tune.Midi) -> dict[str, str]:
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
    rows = "\n".join(
        f"| {feature.group} | `{name}` | {feature.about} | {_full_marks(feature)} "
        f"| {FEATURE_SHARE * _HUMAN['weights'][feature.group] / len(_group(feature.group)):.1%} |"
        for name, feature in _FEATURES.items()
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

The other {HISTOGRAM_SHARE:.0%} is the likeness of three histograms to the human mean: pitch
classes, steps of the top line, and note lengths. The reference figures are the Xiaomi MiMo team's.
"""


def _full_marks(feature: Feature) -> str:
    _, low, high, _ = feature.corners
    return f"{low:g} or more" if math.isinf(high) else f"{low:g} to {high:g}"


async def _verify(file: Path) -> None:
    """The verifier of an exported task."""
    answer = file.read_bytes().decode(errors="replace") if file.is_file() else ""
    run = await run_with_retries(partial(asyncio.to_thread, score, answer))
    if why := await why_unscored(run, UntouchedOnly(partial(asyncio.to_thread, score, tune.SOUND_TUNE))):
        sys.exit(f"not scored: {why}")
    Path("/logs/verifier/reward.txt").write_text(f"{run.reward}\n")


if __name__ == "__main__":
    asyncio.run(_verify(Path(sys.argv[1])))
