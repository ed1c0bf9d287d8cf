"""A harness from outside, in a few lines of Python. It runs each reply that starts with `$ `."""

from dataclasses import dataclass

from taskbay.runs.harnesses.base import Harness, Launch

PROGRAM = """
import json, os, subprocess, sys, urllib.request
url, key = os.environ["TINY_URL"], os.environ["TINY_KEY"]
print("started with", key, flush=True)
messages = [{"role": "user", "content": sys.stdin.read()}]
extra = json.loads(os.environ.get("TINY_EXTRA", "{}"))
while True:
    body = json.dumps({"model": "any", "messages": messages, **extra}).encode()
    request = urllib.request.Request(url, body, {"Authorization": "Bearer " + key})
    text = json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]
    if not text.startswith("$ "):
        break
    output = subprocess.run(text[2:], shell=True, stdout=subprocess.PIPE, text=True).stdout
    messages += [{"role": "assistant", "content": text}, {"role": "user", "content": output}]
"""


@dataclass(frozen=True)
class Script:
    def obstacle(self):
        return None

    async def install(self, folder):
        (folder / "tiny.py").write_text(PROGRAM)
        (folder / "tiny.py").chmod(0o600)


def launch(turn):
    variables = {"TINY_URL": f"{turn.gateway_url}/v1/chat/completions", "TINY_KEY": turn.token}
    variables |= {"TINY_MCP": turn.mcp_url or "", "TINY_SYSTEM": turn.system_prompt or ""}
    return Launch(f"python3 {turn.installed}/tiny.py", variables)


HARNESS = Harness("1.0.0", lambda version, platform: [Script()] * (platform.libc == "glibc"), launch)
