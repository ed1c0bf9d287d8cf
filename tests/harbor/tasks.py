"""Writes small Harbor tasks, and plays them."""

from pathlib import Path

import tomli_w

from taskbay.bay import Bay
from tests.support import machine


def script(body):
    return f"#!/bin/bash\n{body}\n"


def rewarding(condition):
    return script(f"if {condition}; then echo 1; else echo 0; fi > /logs/verifier/reward.txt")


def dockerfile(*lines):
    return "\n".join([f"FROM {machine.BASE_IMAGE}", *lines, ""])


ANSWERED = "grep -qx 42 /app/answer"
ANSWER = "echo 42 > /app/answer"
DEFAULT_FILES = {
    "instruction.md": "Write 42 to /app/answer.\n",
    "tests/test.sh": rewarding(ANSWERED),
    "solution/solve.sh": script(ANSWER),
}


def write_task(root, files=None, environment=None, **config):
    """`files` maps a path to text, bytes, a `Path` to link to, or None to leave a default out."""
    settings = {"docker_image": machine.BASE_IMAGE, "workdir": "/app", "network_mode": "no-network"}
    if "environment/Dockerfile" in (files or {}):
        del settings["docker_image"]
    settings = {key: value for key, value in (settings | (environment or {})).items() if value is not None}
    config_file = {"task.toml": tomli_w.dumps({**config, "environment": settings})}
    for name, content in (config_file | DEFAULT_FILES | (files or {})).items():
        if content is not None:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Path):
            (root / name).symlink_to(content)
        elif content is not None:
            (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def busybox_environment(folder):
    """For bubblewrap, with the `bash` that the scripts name."""
    machine.require_program("bwrap")
    image = machine.busybox_rootfs(folder)
    (image / "bin/bash").write_text('#!/bin/sh\nexec /bin/sh "$@"\n')
    (image / "bin/bash").chmod(0o755)
    return {"docker_image": str(image)}


def serve(source, **options):
    return Bay.open(source, sandbox="docker", options=options)


async def play(bay, *commands, task="task"):
    view = await bay.start_episode(task)
    assert view.status == "running", view.reason
    for command in commands:
        await bay.call(view.episode, "bash", command=command)
    return await bay.submit(view.episode)


async def outcome(root, *commands, **options):
    async with serve(root, **options) as bay:
        return await play(bay, *commands)


def write_steps(root, *steps, files=None, **config):
    """Each step asks for a file of its own name."""
    own = {"instruction.md": None, "tests/test.sh": rewarding("[ -e /app/$(cat /tests/wanted) ]")}
    for step in steps:
        name = step["name"]
        own[f"steps/{name}/instruction.md"] = f"Make the file {name}."
        own[f"steps/{name}/tests/wanted"] = name
        own[f"steps/{name}/solution/solve.sh"] = script(f"touch /app/{name}")
    return write_task(root, own | (files or {}), steps=list(steps), **config)


async def play_steps(bay, *commands):
    episode = (await bay.start_episode("task")).episode
    for command in commands:
        await bay.call(episode, "bash", command=command)
        view = await bay.submit(episode)
    return view
