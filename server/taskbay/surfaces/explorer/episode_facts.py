"""What an episode's notes and info say. A harness or a grader may have put anything there."""

from collections.abc import Mapping
from typing import Any

from taskbay.bay import Bay
from taskbay.episodes.views import EpisodeSummary, EpisodeView
from taskbay.model import TaskbayError
from taskbay.surfaces.explorer.wording import duration, money

_LIMITS = ("max_steps", "timeout_minutes")
_USAGE = ("turns", "failed_calls", "prompt_tokens", "cached_tokens", "completion_tokens")
# These have a place of their own on the page, or mean nothing to a reader.
_SHOWN_APART = {*_USAGE, "cost", "unpriced_calls", "settings", "refused_hosts", "setup", "wording"}


async def title(bay: Bay, episode: str, task: str) -> str | None:
    """None if the task's ref names another question on this server, or none: servers share a store."""
    try:
        return bay.indexed_task(task).title if (await bay.episode_origin(episode)).is_served else None
    except TaskbayError:
        return None


def settings(view: EpisodeView, sample: int | None) -> dict[str, Any]:
    """As it was played: a run keeps some limits itself, and gives each sample its own seed."""
    used = {**view.limits.model_dump(exclude_none=True), **_mapping(view.notes.get("settings"))}
    if isinstance(seed := used.get("seed"), int):
        used["seed"] = str(seed + (sample or 0))
    return used | {name: "no limit" for name in _LIMITS if used.get(name) == 0}


def usage(record: Mapping[str, Any]) -> dict[str, Any]:
    """The counts and cost in an episode's notes, or in its judge's usage."""
    shown = {name: record[name] for name in _USAGE if record.get(name) is not None}
    return {**shown, "cost": cost(record)} if cost(record) else shown


def cost(record: Mapping[str, Any]) -> str | None:
    """None if no model was called."""
    if isinstance(dollars := record.get("cost"), int | float):
        return f"at least {money(dollars)}" if record.get("unpriced_calls") else money(dollars)
    was_called = any(record.get(name) for name in ("unpriced_calls", "prompt_tokens", "completion_tokens"))
    return "no price" if was_called else None


def call_facts(facts: Mapping[str, Any]) -> list[str]:
    """Of one model call, in a few words each."""
    words = [str(facts["model"])[:60]] if facts.get("model") else []
    for name, word in [("prompt_tokens", "in"), ("cached_tokens", "cached"), ("completion_tokens", "out")]:
        if isinstance(facts.get(name), int):
            words.append(f"{facts[name]:,} {word}")
    if price := cost(facts):
        words.append(price)
    if isinstance(facts.get("seconds"), int | float):
        words.append(duration(facts["seconds"]))
    return words


def judge_usage(episode: EpisodeSummary) -> Mapping[str, Any]:
    return _mapping(episode.info.get("judge_usage"))


def findings(episode: EpisodeSummary) -> list[dict[str, Any]]:
    found = episode.notes.get("audit")
    return (
        [{"check": "", "evidence": each, **_mapping(each)} for each in found]
        if isinstance(found, list)
        else []
    )


def refused_hosts(episode: EpisodeSummary) -> list[str]:
    hosts = episode.info.get("refused_hosts") or episode.notes.get("refused_hosts")
    return list(map(str, hosts)) if isinstance(hosts, list) else []


def other_notes(episode: EpisodeSummary) -> dict[str, Any]:
    apart = _SHOWN_APART | ({"audit"} if findings(episode) else set())
    return {name: value for name, value in episode.notes.items() if name not in apart}


def other_info(episode: EpisodeSummary) -> dict[str, Any]:
    apart = {"judge_usage": judge_usage(episode), "refused_hosts": refused_hosts(episode)}
    return {name: value for name, value in episode.info.items() if not apart.get(name)}


def _mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}
