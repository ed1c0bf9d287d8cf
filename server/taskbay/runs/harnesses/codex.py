"""OpenAI's Codex."""

import shlex
from typing import Any

import tomli_w

from taskbay.runs.harnesses.base import LONG_WAIT_MS, MCP_NAME, Harness, Launch, Turn
from taskbay.runs.harnesses.packages import Npm
from taskbay.runs.harnesses.platforms import Platform

_FEATURES_OFF = (
    "apps",
    "browser_use",
    "computer_use",
    "daemon_auto_start",
    "daemon_updates",
    "image_generation",
    "plugins",
    "remote_plugin",
    "skill_mcp_dependency_install",
)
# With its home in the temporary folder it makes no `apply_patch` command. So it, alone, is told of another.
_SCRIPT = """\
if [ -z "$TMPDIR" ]; then
    export TMPDIR={folder}/tmp && mkdir "$TMPDIR"
    printf '[shell_environment_policy]\\nexclude = ["TMPDIR"]\\n' >>"$CODEX_HOME/config.toml"
fi
{installed}/codex/vendor/*/bin/codex exec --json --skip-git-repo-check \\
    --dangerously-bypass-approvals-and-sandbox -"""


def _packages(version: str, platform: Platform) -> list[Npm]:
    """It is linked statically."""
    cpu = platform.npm_cpu
    return [Npm("@openai/codex", f"{version}-linux-{cpu}", "codex")] if cpu else []


def _launch(turn: Turn) -> Launch:
    headers = {"Authorization": f"Bearer {turn.token}"}
    provider = {"name": "taskbay", "base_url": f"{turn.gateway_url}/v1", "wire_api": "responses"}
    provider_options = {"http_headers": headers, "stream_idle_timeout_ms": LONG_WAIT_MS}
    config: dict[str, Any] = {
        "model": turn.model,
        "model_provider": "taskbay",
        "model_providers": {"taskbay": provider | provider_options},
        "web_search": "disabled",
        "check_for_update_on_startup": False,
        "analytics": {"enabled": False},
        "feedback": {"enabled": False},
        "features": dict.fromkeys(_FEATURES_OFF, False),
        "allow_login_shell": False,  # /etc/profile would drop the image's PATH.
    }
    if turn.system_prompt:
        config["developer_instructions"] = turn.system_prompt
    if turn.mcp_url:
        waits = dict.fromkeys(("startup_timeout_sec", "tool_timeout_sec"), LONG_WAIT_MS // 1000)
        server = {"url": turn.mcp_url, "http_headers": headers, "required": True, **waits}
        config["mcp_servers"] = {MCP_NAME: server}
    script = _SCRIPT.format(folder=shlex.quote(turn.folder), installed=shlex.quote(turn.installed))
    return Launch(
        script, {"CODEX_HOME": f"{turn.folder}/codex"}, {"codex/config.toml": tomli_w.dumps(config)}
    )


HARNESS = Harness("0.177.3", _packages, _launch, skills_folder="codex/skills")
