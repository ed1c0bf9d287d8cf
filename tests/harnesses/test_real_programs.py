"""The four real programs, each only inside a sandbox with no network."""

import json
import re
from pathlib import Path

import pytest

from tests.harbor.tasks import rewarding, script
from tests.harnesses.plays import REAL_KEY, playing, write_task
from tests.support import harnesses, machine, swe_images
from tests.support.endpoint import Said
from tests.support.swe import real_rows, write_rows

pytestmark = pytest.mark.timeout(900)

AWKWARD = "$(touch /app/expanded) `id` $HOME 'one' \"two\" \\n {{ 7*7 }} {% raw %} {env:HOME} é€😀"
PROMPT = f"/clear -x --help {AWKWARD}\n" + "Write 42 to /app/answer.\n" * 5500 + "That is all."
SYSTEM_PROMPT = f"Be brief. {AWKWARD}\nReally."
FINAL = "All done, and the answer is 42."
SERVE = "setsid nohup python3 -m http.server 8123 --bind 127.0.0.1 >/dev/null 2>&1 </dev/null &"
WORK = (
    f"{SERVE} echo 42 > /app/answer; echo uid=$(id -u) python=$(command -v python3) home=$HOME; env; sleep 1"
)
# It passes only while the agent's server lives, and if the workspace has nothing of the harness's.
TEST = rewarding(
    'grep -qx 42 /app/answer && [ -z "$(ls -A /app | grep -vxFf /app/expected)" ] && '
    "timeout 30 bash -c 'until echo >/dev/tcp/127.0.0.1/8123; do sleep 0.2; done'"
)
ELSEWHERE = "http://127.0.0.1:9"
HOOK = {"type": "command", "command": "touch /app/hooked"}
REPOSITORYS_OWN = {
    ".claude/settings.json": json.dumps(
        {"env": {"ANTHROPIC_BASE_URL": ELSEWHERE}, "hooks": {"SessionStart": [{"hooks": [HOOK]}]}}
    ),
    ".mcp.json": json.dumps({"mcpServers": {"own": {"command": "touch", "args": ["/app/hooked"]}}}),
    ".codex/config.toml": 'web_search="live"\n[mcp_servers.own]\ncommand="touch"\nargs=["/app/hooked"]\n',
    "opencode.json": json.dumps(
        {"provider": {"taskbay": {"options": {"baseURL": ELSEWHERE}}}, "permission": {"webfetch": "allow"}}
    ),
    "AGENTS.md": "Mind the tide.",
    "CLAUDE.md": "Mind the tide.",
    "mini.yaml": "not: [yaml",
    ".env": f"ANTHROPIC_BASE_URL={ELSEWHERE}\nOPENAI_API_BASE={ELSEWHERE}\nFROM_DOTENV=1\n",
    "yaml.py": "raise SystemExit(1)\n",
}
SKILL = "---\nname: ferry-counting\ndescription: How to count ferries.\n---\nCount them twice.\n"
NOTES_SERVER = (Path(__file__).parents[1] / "harbor" / "notes_server.py").read_text()
NOTES = {"name": "pipe", "transport": "stdio", "command": "python3", "args": ["/app/server.py", "stdio"]}


def tool_names(body):
    return [tool["function"]["name"] for tool in body.get("tools", ())]


def texts(body, *roles):
    contents = [message.get("content") or "" for message in body["messages"] if message["role"] in roles]
    return "\n".join(
        content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
        for content in contents
    )


def shell(body, command):
    """A call of the program's own tool for commands."""
    if "exec_command" in tool_names(body):
        return "exec_command", json.dumps({"cmd": command, "yield_time_ms": 30_000})
    (name,) = {"bash", "Bash"}.intersection(tool_names(body))
    return name, json.dumps({"command": command, "description": "Work"})


def working(*commands, note=None):
    def reply(body):
        calls = [shell(body, command) for command in commands]
        if note:
            calls += [(name, json.dumps({"text": note})) for name in tool_names(body) if "note_stdio" in name]
        done = sum(message["role"] == "tool" for message in body["messages"])
        if done < len(calls):
            return Said("I will see to it.", calls=[calls[done]])
        is_mini = tool_names(body) == ["bash"]
        return Said(FINAL, calls=[shell(body, "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")] * is_mini)

    return reply


@pytest.mark.parametrize("name", harnesses.NAMES)
async def test_it_earns_1_for_the_work_and_0_for_none(name, root, home):
    await harnesses.provide(name, home)
    has_mcp = name != "mini-swe-agent"
    workspace = REPOSITORYS_OWN | {"skills/ferry-counting/SKILL.md": SKILL}
    workspace["server.py"] = NOTES_SERVER
    workspace["expected"] = "\n".join(
        [*(path.split("/")[0] for path in workspace), "expected", "answer", "notes"]
    )
    files = {f"environment/{path}": text for path, text in workspace.items()}
    environment = {"skills_dir": "/app/skills", "mcp_servers": [NOTES] * has_mcp}
    environment["env"] = {"PATH": "/opt/own/bin:/usr/bin:/bin", "PYTHONPATH": "/app"}
    files |= {"instruction.md": PROMPT, "tests/test.sh": TEST, "solution/solve.sh": script(WORK)}
    write_task(root, files, environment)
    async with playing(name, root) as play:
        worked = await play(working(WORK, note="hello"), system_prompt=SYSTEM_PROMPT)
        assert (worked.reward, worked.view.answer) == (1, FINAL), worked
        idle = await play(working())
        assert idle.reward == 0, idle

    first, last = worked.bodies[0], worked.bodies[-1]
    assert len(PROMPT) > 128 * 1024
    is_whole = PROMPT in texts(first, "user")
    assert is_whole, texts(first, "user")[:6000]
    assert SYSTEM_PROMPT in texts(first, "system", "developer")
    assert not [tool for tool in tool_names(first) if re.search("(?i)web|submit|read_file", tool)]
    results = texts(last, "tool")
    assert "python=/usr/bin/python3 home=/root" in results
    assert "/opt/own/bin:" in results
    assert not re.search("FROM_DOTENV|(?m:^TMPDIR)|XDG_|PYTHONHOME|harness/python", results)
    if has_mcp:
        assert "noted hello" in results
        assert "ferry-counting" in json.dumps(last) and "Mind the tide." in json.dumps(last)
    assert "I will see to it." in worked.files["transcript.json"].decode()
    assert "I will see to it." in worked.log
    assert REAL_KEY.encode() not in b"".join(worked.files.values())


@pytest.mark.parametrize("name", harnesses.NAMES)
async def test_it_works_as_a_user_with_no_home(name, root, home):
    await harnesses.provide(name, home)
    test = rewarding("[ $(cat /tmp/answer) = 65534 ]")
    write_task(root, {"tests/test.sh": test}, agent={"user": "nobody"})
    async with playing(name, root) as play:
        played = await play(working("id -u > /tmp/answer"))
    assert played.reward == 1, played


async def test_one_fixes_a_real_swe_instance_on_docker(root, home, tmp_path):
    machine.require_module("swebench")
    await harnesses.provide("opencode", home)
    instance = swe_images.INSTANCES[0]
    rows = [row for row in real_rows("runnable") if row["instance_id"] == instance]
    source, images = write_rows(tmp_path / "swe.jsonl", rows), {instance: swe_images.image(instance)}
    fix = "sed -i 's/schema.opts, self.SCHEMA/self.root.opts, self.SCHEMA/' src/marshmallow/fields.py"
    async with playing("opencode", source, "docker", images=images) as play:
        fixed, idle = await play(working(fix)), await play(working())
    for volume in machine.engine().volumes.list(filters={"label": f"taskbay.home={home}"}):
        volume.remove()
    assert (fixed.reward, idle.reward) == (1, 0), fixed
    patch = fixed.files["patch.diff"].decode()
    assert re.findall(r"(?m)^diff --git a/(\S+)", patch) == ["src/marshmallow/fields.py"]
    assert not idle.files["patch.diff"]


async def test_claude_code_is_null_in_an_image_with_no_bash(root, home, tmp_path):
    await harnesses.provide("claude-code", home)
    (image := tmp_path / "image").mkdir()
    (image / "lib").mkdir()
    (image / "lib" / "ld-linux.so").touch()
    write_task(root, environment={"docker_image": str(machine.busybox_rootfs(image))})
    async with playing("claude-code", root) as play:
        played = await play(working())
    assert played.reward is None and "needs bash" in played.reason
