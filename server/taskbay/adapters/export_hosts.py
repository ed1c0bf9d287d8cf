"""Writes a task set's `allowed_hosts` into a task that has been exported, in Harbor's own fields."""

from pathlib import Path
from typing import Any

import tomli

from taskbay.model import InputError


def allow_hosts(folder: Path, hosts: tuple[str, ...]) -> None:
    """The agent reaches only these. So does a verifier that would be public, and an offline one stays so."""
    import tomli_w

    path = folder / "task.toml"
    try:
        config = tomli.loads(path.read_text(encoding="utf-8"))
        environment, verifier = config.setdefault("environment", {}), config.setdefault("verifier", {})
        if "environment" in verifier:
            if _mode(verifier["environment"]) == "public":
                _list(verifier["environment"], hosts)
        elif "network_mode" not in verifier and _mode(environment) != "public":
            verifier |= {
                key: environment[key] for key in ("network_mode", "allowed_hosts") if key in environment
            }
        _list(environment, hosts)
        if "network_mode" in config.get("agent", {}):
            _list(config["agent"], hosts)
        path.write_text(tomli_w.dumps(config), encoding="utf-8")
    except (OSError, ValueError) as error:
        raise InputError(f"cannot add allowed_hosts to {path}: {error}") from error


def _mode(table: dict[str, Any]) -> str:
    return str(table.get("network_mode", "public"))


def _list(table: dict[str, Any], hosts: tuple[str, ...]) -> None:
    table["network_mode"] = "allowlist"
    table["allowed_hosts"] = list(dict.fromkeys([*table.get("allowed_hosts", ()), *hosts]))
