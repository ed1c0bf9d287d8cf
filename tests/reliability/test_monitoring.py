"""Health, metrics and logs."""

import json
import logging
import subprocess
import sys

import anyio
import httpx2
from prometheus_client.parser import text_string_to_metric_families

from taskbay.cli.logs import JsonFormatter
from taskbay.surfaces.access import Access
from tests.support.servers import TASKBAY, ask, http_client, http_server, refused
from tests.support.toy import write_toy


def get(server, path, token=None):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return httpx2.get(server.url.replace("/mcp", path), headers=headers, trust_env=False)


def samples(response):
    families = text_string_to_metric_families(response.text)
    return {
        (sample.name.removeprefix("taskbay_"), *sorted(sample.labels.values())): sample.value
        for family in families
        for sample in family.samples
    }


async def test_metrics_count_episodes_and_calls_for_the_operator_alone(tmp_path, folder_image):
    source = write_toy(tmp_path, {}, {"image": folder_image})
    with http_server(source, "--sandbox", "local", "--max-sandboxes", "1") as server:
        async with http_client(server.url, server.token) as client:
            await ask(client, "grade", task="t0", answer="42")
            started = await ask(client, "start_episode", task="t1")
            await refused(client, "made_up")
            async with http_client(started["agent_url"], started["agent_token"], mode="legacy") as agent:
                await ask(agent, "bash", command="sleep 0.06")
                await refused(agent, "bash")
            async with anyio.create_task_group() as group:
                group.start_soon(client.call_tool, "start_episode", {"task": "t1"})
                while not (found := samples(get(server, "/metrics", server.token)))["queued",]:
                    await anyio.sleep(0.02)
                group.cancel_scope.cancel()
        assert [get(server, "/metrics", token).status_code for token in (None, started["agent_token"])] == [
            401
        ] * 2
        assert get(server, "/healthz").json() == {"status": "ok"}
    expected = {
        ("episodes", "running"): 1,
        ("episodes", "starting"): 1,
        ("episodes_ended_total", "scored"): 1,
        ("episodes_ended_total", "unscored"): 0,
        ("sandboxes",): 1,
        ("tool_calls_total", "bash", "ok"): 1,
        ("tool_calls_total", "bash", "error"): 1,
        ("tool_calls_total", "error", "other"): 1,
        ("tool_call_seconds_count", "bash"): 2,
    }
    assert {name: found[name] for name in expected} == expected
    assert found["tool_call_seconds_bucket", "0.05", "bash"] < 2
    assert not [name for name, *_ in found if name.endswith("_created")]
    assert found["tool_call_seconds_sum", "bash"] > 0.06


async def test_the_log_is_json_and_neither_it_nor_the_store_holds_a_credential(
    tmp_path, home, folder_image, monkeypatch
):
    source = write_toy(tmp_path, {"image": folder_image, "secret": "the-gold-answer"}, {"ask": 3})
    monkeypatch.setenv("TASKBAY_JUDGE_API_KEY", "the-judges-key")
    arguments = (source, "--sandbox", "local", "--log-level", "debug")
    with (tmp_path / "log").open("w") as log, http_server(*arguments, stderr=log) as server:
        async with http_client(server.url, server.token) as client:
            started = await ask(client, "start_episode", task="t0")
            async with http_client(started["agent_url"], started["agent_token"]) as agent:
                assert "PATH=" in await ask(agent, "bash", command="env")
                (tmp_path / "crash").touch()
                await ask(agent, "submit")
        get(server, f"/?token={server.token}")
        headers = {"Authorization": f"Bearer {server.token}", "Content-Type": "application/json"}
        httpx2.post(server.url, content=f"{{{server.token}", headers=headers, trust_env=False)
    lines = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    assert {"info", "warning", "error"} <= {line["level"] for line in lines}
    (ended,) = [line for line in lines if "episode" in line]
    assert (ended["episode"], ended["status"], ended["reward"]) == (started["episode"], "unscored", None)
    written = b"".join(path.read_bytes() for path in [tmp_path / "log", *home.rglob("*")] if path.is_file())
    assert b"PATH=" in written
    for secret in (server.token, started["agent_token"], "the-judges-key"):
        assert secret.encode() not in written
    assert "the-gold-answer" not in (tmp_path / "log").read_text()


def test_a_secret_that_a_library_logs_is_taken_out(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-a.b+c-123456")
    agents = Access("127.0.0.1", None).agent_token("ep-6b2e8f100123456789")
    error = KeyError("the-gold-answer")
    fields = {
        "msg": "%s, sk-a.b+c-123456, operators-token",
        "args": (agents,),
        "exc_info": (KeyError, error, None),
    }
    line = json.loads(JsonFormatter(["operators-token"]).format(logging.makeLogRecord(fields)))
    assert (line["message"], line["error"]) == (
        "ep-6b2e8f100123456789.[secret], [secret], [secret]",
        "KeyError",
    )
    assert "gold" not in str(line)


def test_a_generated_token_is_shown_at_the_start_and_is_in_no_log_line(tmp_path):
    command = [*TASKBAY, "serve", write_toy(tmp_path), "--http", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        greeting = ""
        while '"serving"' not in (line := server.stderr.readline()) and line:
            greeting += line
        server.terminate()
        token = greeting.partition("?token=")[2].split()[0]
        assert (f"Bearer {token}" in greeting, token in line + server.stderr.read()) == (True, False)


def test_a_log_that_nobody_reads_stalls_nothing():
    script = """
import logging
from taskbay.cli import logs
logs._MOST_WAITING, logs._CLOSING_SECONDS = 100, 0.1
with logs.json_logs("info"):
    for _ in range(1000):
        logging.getLogger("taskbay").info("x" * 5000)
"""
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE) as process:
        assert process.wait(60) == 0
