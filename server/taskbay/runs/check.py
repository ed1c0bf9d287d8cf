"""Whether a task is sound: its reference solution earns the full reward, and doing nothing does not."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from taskbay.bay import Bay
from taskbay.episodes.views import EpisodeView
from taskbay.model import describe

FULL_REWARD = 1 - 1e-9


@dataclass(frozen=True)
class Soundness:
    task: str
    gold: float | None
    """The lowest over the repeats, or None if one had no score."""
    noop: float | None
    """The highest."""
    ok: bool
    reason: str | None


@dataclass(frozen=True)
class _Play:
    reward: float | None
    reason: str | None


async def check_task(bay: Bay, ref: str, repeat: int = 1, logs: Path | None = None) -> Soundness:
    """With `logs`, each play's files are saved there, the grader's full output among them."""
    golds = [await _play(bay, ref, "gold", number, logs) for number in range(repeat)]
    noops = [await _play(bay, ref, "noop", number, logs) for number in range(repeat)]
    gold = min(golds, key=lambda play: -float("inf") if play.reward is None else play.reward)
    noop = max(noops, key=lambda play: float("inf") if play.reward is None else play.reward)
    faults = [_flakiness("the reference solution", golds), _flakiness("doing nothing", noops)]
    if gold.reward is None or gold.reward < FULL_REWARD:
        faults.append(_fault("the reference solution", gold))
    is_told_already = noop.reward is None and noop == gold
    if (noop.reward is None or noop.reward >= FULL_REWARD) and not is_told_already:
        faults.append(_fault("doing nothing", noop))
    reason = "; ".join(filter(None, faults)) or None
    return Soundness(ref, gold.reward, noop.reward, reason is None, reason)


async def _play(bay: Bay, ref: str, kind: str, number: int, logs: Path | None) -> _Play:
    try:
        view = await (bay.solve if kind == "gold" else bay.do_nothing)(ref)
        if logs:
            await _save_files(bay, view, logs / quote(ref, safe="") / f"{kind}-{number + 1}")
    except Exception as error:
        return _Play(None, describe(error))
    return _Play(view.reward, view.reason)


async def _save_files(bay: Bay, view: EpisodeView, folder: Path) -> None:
    for name, data in (await bay.all_episode_files(view.episode)).items():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / name.removeprefix("private/").replace("/", "_")).write_bytes(data)


def _flakiness(what: str, plays: Sequence[_Play]) -> str | None:
    rewards = [play.reward for play in plays]
    return f"flaky: {what} earned {', '.join(map(str, rewards))}" if len(set(rewards)) > 1 else None


def _fault(what: str, play: _Play) -> str:
    earned = "got no score" if play.reward is None else f"earned {play.reward:g}"
    return f"{what} {earned}" + (f": {play.reason}" if play.reason else "")
