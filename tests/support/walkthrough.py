"""Runs the shell script on stdin beside a scripted model at localhost:8000. It is for a network namespace.

The script must end by serving on port 8080, and is stopped once the explorer has shown its runs.
"""

import json
import os
import re
import signal
import subprocess
import sys

import anyio
import httpx2

from taskbay.surfaces import http
from tests.support.endpoint import Endpoint, Said
from tests.support.runs import QUESTIONS

PRIMES = "seq 2 99 | factor | awk 'NF == 2 { print $2 }' > /app/primes.txt"


def reply(body):
    tools = {tool["function"]["name"] for tool in body.get("tools", ())}
    has_worked = any(message["role"] == "tool" for message in body["messages"])
    if "run_sql" in tools:
        gold = next(row["SQL"] for row in QUESTIONS if row["question"] in body["messages"][1]["content"])
        return Said(calls=[("submit", json.dumps({"answer": gold}))])
    if (shells := tools & {"bash", "Bash"}) and not has_worked:
        return Said("I will list the primes.", calls=[(shells.pop(), json.dumps({"command": PRIMES}))])
    return Said("They are written.", calls=[("submit", "{}")] * ("submit" in tools))


async def play(script):
    shell = await anyio.open_process(
        ["bash", "-ec", script], stdin=subprocess.DEVNULL, stderr=subprocess.STDOUT, start_new_session=True
    )
    async with shell:
        output = b""
        while not (link := re.search(rb"http://127.0.0.1:8080/\?token=\S+(?=\s)", output)):
            output += (chunk := await shell.stdout.receive())
            os.write(1, chunk)
        async with httpx2.AsyncClient(follow_redirects=True, timeout=120) as browser:
            (await browser.get(link[0].decode())).raise_for_status()
            print((await browser.get("http://127.0.0.1:8080/runs")).text)
        os.killpg(shell.pid, signal.SIGINT)


async def main():
    with http.listen("127.0.0.1", 8000) as listener:
        async with http.listening(Endpoint(reply), listener):
            await play(sys.stdin.read())


if __name__ == "__main__":
    anyio.run(main)
