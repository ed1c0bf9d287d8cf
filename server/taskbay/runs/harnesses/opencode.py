"""OpenCode."""

import json
import shlex
from typing import Any

from taskbay.runs.harnesses.base import LONG_WAIT_MS, MCP_NAME, Harness, Launch, Turn
from taskbay.runs.harnesses.packages import Npm
from taskbay.runs.harnesses.platforms import Platform

_RIPGREP_VERSION = "1.18.0"
_DISABLED = ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS", "PROJECT_CONFIG", "SHARE")
# Its commands inherit its variables, and these would hide the image's caches and settings from them.
# So its shell is a script that first puts them back as they were.
# It reads a repository's instructions only together with its settings, so they become the user's.
_SCRIPT = """\
real=$(command -v bash || command -v sh)
shell={folder}/${{real##*/}}
{{ echo "#!$real"; echo unset {names}; export -p; echo "exec $real \\"\\$@\\""; }} >"$shell"
chmod +x "$shell"
[ ! -f AGENTS.md ] || cp AGENTS.md {folder}/config/opencode
SHELL=$shell PATH=$PATH:{installed}/ripgrep/bin {assignments} \\
    {installed}/opencode/bin/opencode run --pure --auto --format=json --title=task"""


def _packages(version: str, platform: Platform) -> list[Npm]:
    """Without a ripgrep, it would download one."""
    if not (platform.npm_cpu and platform.libc):
        return []
    name = f"opencode-linux-{platform.npm_cpu}"
    if platform.npm_cpu == "x64":
        name += "-baseline"  # The other needs AVX2, which emulators lack.
    if platform.libc == "musl":
        name += "-musl"
    ripgrep = Npm(f"@vscode/ripgrep-linux-{platform.npm_cpu}", _RIPGREP_VERSION, "ripgrep")
    return [Npm(name, version, "opencode"), ripgrep]


def _launch(turn: Turn) -> Launch:
    options = {"baseURL": f"{turn.gateway_url}/v1", "apiKey": turn.token, "timeout": LONG_WAIT_MS}
    provider = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {turn.model: {}}}
    config: dict[str, Any] = {
        "provider": {"taskbay": provider},
        "enabled_providers": ["taskbay"],
        "model": f"taskbay/{turn.model}",
        "permission": {"webfetch": "deny", "websearch": "deny"},
        "snapshot": False,  # A copy of the workspace at each step, for an undo that no one will ask for.
    }
    files = {}
    if turn.system_prompt:
        files["system.md"] = turn.system_prompt
        config["instructions"] = [f"{turn.folder}/system.md"]
    if turn.mcp_url:
        server = {"type": "remote", "url": turn.mcp_url, "oauth": False, "timeout": LONG_WAIT_MS}
        config["mcp"] = {MCP_NAME: server | {"headers": {"Authorization": f"Bearer {turn.token}"}}}
    files["config/opencode/opencode.json"] = json.dumps(config)
    variables = {
        **{f"OPENCODE_DISABLE_{name}": "1" for name in _DISABLED},
        **{
            f"XDG_{kind.upper()}_HOME": f"{turn.folder}/{kind}"
            for kind in ("config", "data", "cache", "state")
        },
        "HOME": turn.folder,
        "npm_config_offline": "true",  # It installs its plugins' library at every start.
    }
    script = _SCRIPT.format(
        folder=shlex.quote(turn.folder),
        installed=shlex.quote(turn.installed),
        names=" ".join(["SHELL", *variables]),
        assignments=" ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items()),
    )
    return Launch(script, files=files)


HARNESS = Harness("1.19.5", _packages, _launch, skills_folder="config/opencode/skills")
