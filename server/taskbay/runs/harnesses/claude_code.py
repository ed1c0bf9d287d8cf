"""Anthropic's Claude Code."""

import json
import shlex

from taskbay.runs.harnesses.base import LONG_WAIT_MS, MCP_NAME, Harness, Launch, Turn
from taskbay.runs.harnesses.packages import Npm
from taskbay.runs.harnesses.platforms import Platform

_SWITCHED_ON = (
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
    "CLAUDE_CODE_DISABLE_EXPERIMENTAL_BETAS",
    "CLAUDE_CODE_DISABLE_AUTO_MEMORY",
    "DISABLE_AUTOUPDATER",
    "DISABLE_TELEMETRY",
    "DISABLE_ERROR_REPORTING",
    "IS_SANDBOX",  # Or it refuses to run as root.
)
_MODEL_VARIABLES = (
    "ANTHROPIC_DEFAULT_OPUS_MODEL",
    "ANTHROPIC_DEFAULT_SONNET_MODEL",
    "ANTHROPIC_DEFAULT_HAIKU_MODEL",
    "CLAUDE_CODE_SUBAGENT_MODEL",
)
# With no bash it would start, and fail at every command.
# It reads a repository's instructions only together with its settings, so they become the user's.
_PREPARE = """\
command -v bash >/dev/null || { echo "Claude Code needs bash in the image"; exit 127; }
mkdir -p "$CLAUDE_CONFIG_DIR"
[ ! -f CLAUDE.md ] || cp CLAUDE.md "$CLAUDE_CONFIG_DIR"
"""


def _packages(version: str, platform: Platform) -> list[Npm]:
    if not (platform.npm_cpu and platform.libc):
        return []
    suffix = "-musl" if platform.libc == "musl" else ""
    return [Npm(f"@anthropic-ai/claude-code-linux-{platform.npm_cpu}{suffix}", version, "claude")]


def _launch(turn: Turn) -> Launch:
    server = {"type": "http", "url": turn.mcp_url, "headers": {"Authorization": f"Bearer {turn.token}"}}
    files = {"mcp.json": json.dumps({"mcpServers": {MCP_NAME: server} if turn.mcp_url else {}})}
    # Or a prompt that starts with a slash is run as a command. It also puts off the list of skills.
    prompt = {"type": "user", "client_composed": turn.prompt.lstrip().startswith("/")}
    files["prompt.jsonl"] = json.dumps(prompt | {"message": {"role": "user", "content": turn.prompt}}) + "\n"
    words = [f"{turn.installed}/claude/claude", "--print", "--verbose", "--output-format=stream-json"]
    words.append("--input-format=stream-json")
    words += [
        f"--model={turn.model}",
        "--dangerously-skip-permissions",
        "--disallowed-tools=WebSearch,WebFetch",
    ]
    # The repository's own settings and MCP servers are not read.
    words += ["--setting-sources=user", "--strict-mcp-config", f"--mcp-config={turn.folder}/mcp.json"]
    if turn.system_prompt:
        files["system.md"] = turn.system_prompt
        words.append(f"--append-system-prompt-file={turn.folder}/system.md")
    variables = {
        **dict.fromkeys(_SWITCHED_ON, "1"),
        **dict.fromkeys(_MODEL_VARIABLES, turn.model),
        **dict.fromkeys(("API_TIMEOUT_MS", "MCP_TIMEOUT", "MCP_TOOL_TIMEOUT"), str(LONG_WAIT_MS)),
        "ANTHROPIC_BASE_URL": turn.gateway_url,
        "ANTHROPIC_API_KEY": turn.token,
        "ANTHROPIC_AUTH_TOKEN": "",
        "CLAUDE_CONFIG_DIR": f"{turn.folder}/claude",
        "CLAUDE_CODE_TMPDIR": turn.folder,
        "MCP_CONNECTION_NONBLOCKING": "false",  # Or it may start without the task's tools.
    }
    script = f"{_PREPARE}{shlex.join(words)} <{shlex.quote(turn.folder)}/prompt.jsonl"
    return Launch(script, variables, files)


HARNESS = Harness("2.1.358", _packages, _launch, skills_folder="claude/skills")
