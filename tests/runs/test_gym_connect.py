import ssl
import subprocess
import sys
import time
import venv
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distribution
from urllib.parse import urlsplit

import httpx2
import pytest

from taskbay import Bay
from taskbay.model import InfraError, InputError, NotFoundError
from taskbay.surfaces import gym as endpoint
from taskbay.surfaces.http import listen
from taskbay.training import Gym, compute_score
from tests.support import machine
from tests.support.gyms import faulty_proxy, gym_server, started
from tests.support.servers import http_server
from tests.support.toy import Toy, ToySession, write_toy

CUTS = ["before", "half-request", "during", "after", "half-reply", "gateway"]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    (folder / "image").mkdir()
    source = write_toy(folder, {}, {"id": "box", "image": str(folder / "image")})
    with gym_server(source, format=Toy, sandbox="local", home=folder / "home") as server:
        yield server


@pytest.fixture
def proxy(served):
    with faulty_proxy(served.url) as proxy:
        yield proxy


@pytest.mark.parametrize("cut", CUTS)
def test_a_cut_connection_costs_nothing_and_repeats_nothing(served, proxy, cut, monkeypatch):
    monkeypatch.setattr(ToySession, "can_fork", True)
    gym = Gym.connect(proxy.url, served.token)
    env = gym.tool_env(run=cut)

    def with_cuts(verb, *arguments, **more):
        proxy.faults = [cut, cut]
        result = verb(*arguments, **more)
        assert not proxy.faults
        return result

    with_cuts(env.reset, "box")
    assert with_cuts(env.call, "bash", command="sleep 0.05; printf 4 >> answer.txt; cat answer.txt") == "4"
    (fork,) = with_cuts(env.fork, 1)
    with_cuts(env.call, "bash", command="printf 2 >> answer.txt")
    with_cuts(env.call, "submit")
    assert (env.reward, with_cuts(fork.give_up)) == (1, 0)
    assert [each.step_count for each in gym.call(Bay.list_episodes, run=cut).episodes] == [1, 3]


def test_a_try_that_arrives_after_its_repeat_is_not_carried_out(served, proxy):
    with started(Gym.connect(proxy.url, served.token), "box") as env:
        proxy.faults = ["late"]
        env.call("bash", command="printf x >> log")
        env.call("bash", command="true")
        proxy.held.pop()()
        assert env.call("bash", command="cat log") == "x"


def test_a_long_call_is_asked_for_again_and_runs_once(served, proxy, monkeypatch):
    monkeypatch.setattr(endpoint, "PENDING_SECONDS", 0.02)
    with started(Gym.connect(proxy.url, served.token), "box") as env:
        proxy.requests.clear()
        assert env.call("bash", command="printf x >> log; sleep 0.2; cat log") == "x"
        assert len(proxy.requests) > len({request["id"] for request in proxy.requests}) == 1


def test_a_request_that_may_have_been_forgotten_is_refused(served, proxy, monkeypatch):
    env = started(Gym.connect(proxy.url, served.token), "box")
    monkeypatch.setattr(endpoint, "REMEMBERED_SECONDS", 0.01)
    proxy.faults = ["before", "before"]
    env.call("bash", command="true")
    assert (env.done, env.reward, "forgotten" in env.reason) == (True, None, True)


def test_a_long_outage_gives_nulls_and_leaves_no_episode_open(served, proxy):
    gym = Gym.connect(proxy.url, served.token, retry_seconds=0.1)
    working, closing, fresh = started(gym, "box", auto_submit=True), started(gym, "box"), gym.tool_env()
    proxy.usual_fault = "before"
    assert working.call("bash", command="true").startswith("Error")
    proxy.requests.clear()
    fresh.reset("box")
    assert len(proxy.requests) == 1, "each call has waited out the outage anew"
    closing.close()
    gym.pause()
    assert [(env.done, env.reward) for env in (working, fresh)] == [(True, None)] * 2
    assert gym.score("t0", "42") is None
    proxy.usual_fault = None
    assert started(gym, "t0").finish("42") == 1
    ended = [gym.call(Bay.view_episode, env.episode, None) for env in (working, closing)]
    assert [(view.is_over, view.reward) for view in ended] == [(True, None)] * 2


@pytest.mark.parametrize(("faults", "reward"), [([], 0), (["before"] * 2, None)])
def test_time_that_runs_out_is_no_zero_after_an_outage(served, proxy, faults, reward):
    gym = Gym.connect(proxy.url, served.token)
    env = started(gym, "t0", timeout_minutes=0.001)
    gym.call(Bay.view_episode, env.episode, None)
    proxy.faults = [*faults]
    assert env.finish("42") == reward == gym.call(Bay.view_episode, env.episode).reward


def test_an_episode_that_was_lost_to_an_outage_keeps_no_zero_in_the_store(served, proxy):
    gym = Gym.connect(proxy.url, served.token, retry_seconds=0)
    env = started(gym, "t0", timeout_minutes=0.001)
    gym.call(Bay.view_episode, env.episode, None)
    proxy.usual_fault = "before"
    assert env.finish("42") is None
    proxy.usual_fault = None
    assert gym.call(Bay.view_episode, env.episode).status == "unscored"


def test_what_a_proxy_finds_too_large_is_the_models_failure(served, proxy):
    proxy.max_body = 10_000
    gym = Gym.connect(proxy.url, served.token)
    env = started(gym, "box")
    assert "too long" in env.call("write_file", path="big", content="x" * 8_000_000)
    assert (env.give_up(), started(gym, "t0").finish("x" * 20_000)) == (0, 0)


def test_a_wrong_url_or_token_is_told_at_once(served, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: seconds and pytest.fail("it waited"))
    for url, token, told in [
        (served.url, "wrong", "token"),
        (served.url, None, "token"),
        (served.url, "two\nlines", "printable"),
        (served.url.replace("/mcp", "/agent/mcp"), served.token, "/mcp URL"),
        (served.url.removeprefix("http://"), served.token, "http://HOST"),
        ("http://127.0.0.1:port/mcp", served.token, "port"),
    ]:
        with pytest.raises(InputError, match=told):
            Gym.connect(url, token)
    with listen("127.0.0.1", 0) as ours:
        port = ours.getsockname()[1]
    with pytest.raises(InfraError, match="refused"):
        Gym.connect(f"http://127.0.0.1:{port}/mcp", served.token)


def test_a_server_offers_only_safe_verbs_and_unpickles_nothing(served):
    gym = Gym.connect(served.url, served.token)
    assert gym.call(Bay.grade, "t0", "42").reward == gym.call("grade", "t0", answer="42")["reward"] == 1
    assert compute_score("", "42", "t0", url=served.url, token=served.token) == {"score": 1, "scored": 1}
    with pytest.raises(NotFoundError):
        gym.call(Bay.get_task, "absent")
    with pytest.raises(InputError, match="bad argument"):
        gym.call(Bay.get_task, ["t0"])
    for verb in Bay.all_episode_files, Bay.export_task, "key_digests", "_find", started:
        with pytest.raises(InputError, match="does not offer"):
            gym.call(verb, "t0")
    request = {"id": "1", "verb": "call_pickled", "arguments": {}, "age": 0, "answered": [], "owed": []}
    with httpx2.Client(headers={"Authorization": f"Bearer {served.token}"}, trust_env=False) as client:
        url = served.url.replace("/mcp", "/gym")
        assert "has no verb" in client.post(url, json=request).json()["message"]
        assert (client.post(url, content=b"\x80").status_code, client.get(url).status_code) == (400, 405)


def test_closing_a_gym_ends_only_its_own_episodes(served):
    with started(Gym.connect(served.url, served.token), "t0") as others:
        with Gym.connect(served.url, served.token) as gym:
            ours = started(gym, "t0", auto_submit=True)
        assert (ours.finish("42"), others.finish("42")) == (None, 1)


async def test_https_behind_a_prefix_checks_the_certificate(served, tmp_path, monkeypatch):
    machine.require_program("openssl")
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    make = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=localhost -addext subjectAltName=DNS:localhost"
    subprocess.run([*make.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with faulty_proxy(served.url, tls) as proxy:
        with pytest.raises(InfraError, match="certificate"):
            Gym.connect(proxy.url, served.token)
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        env = started(Gym.connect(proxy.url, served.token), "t0")
        proxy.faults = ["after"]
        assert await env.afinish(" " * 300_000 + "42") == 1


def test_a_killed_and_restarted_server_costs_only_nulls(tmp_path, image, monkeypatch):
    monkeypatch.setenv("TASKBAY_TOKEN", "kept")
    arguments = write_toy(tmp_path, {}, {"id": "box", "image": image}), "--sandbox=local", "--log-level=error"
    log, hold = tmp_path / "log", tmp_path / "hold"
    with ThreadPoolExecutor() as pool, http_server(*arguments) as first:
        gym = Gym.connect(first.url)
        idle, working = (started(gym, "box", auto_submit=True) for _ in range(2))
        submitting, later = started(gym, "t0"), gym.tool_env()
        hold.touch()
        command = f"echo once >> {log}; while [ -e {hold} ]; do sleep 0.05; done"
        calls = [pool.submit(working.call, "bash", command=command), pool.submit(submitting.finish, "42")]
        while not (log.exists() and gym.call(Bay.list_episodes, status="grading").total):
            time.sleep(0.02)
        first.kill()
        first.wait()
        hold.unlink()
        calls.append(pool.submit(later.reset, "t0"))
        with http_server(*arguments, "--http", urlsplit(first.url).port):
            for call in calls:
                call.result()
            idle.call("submit")
            assert [(env.done, env.reward) for env in (idle, working)] == [(True, None)] * 2
            assert (submitting.reward, later.finish("42"), log.read_text()) == (1, 1, "once\n")


def test_the_client_installs_alone(served, tmp_path):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout

    venv.create(tmp_path / "env", symlinks=True)
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    pip = (sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index")
    run(*pip, "--no-compile", "--target", packages, machine.ROOT / "client")
    for name in "pydantic", "pydantic-core", "annotated-types", "typing-extensions", "typing-inspection":
        installed = distribution(name)
        for top in {file.parts[0] for file in installed.files} - {"__pycache__"}:
            (packages / top).symlink_to(installed.locate_file(top))
    code = """
import sys, importlib.util, taskbay.integrations
from taskbay.training import Gym
env = Gym.connect(*sys.argv[1:]).tool_env()
env.reset("t0")
print(importlib.util.find_spec("mcp"), env.finish("42"))
try:
    Gym("source")
except Exception as error:
    print(error)
"""
    played, refused = run(
        tmp_path / "env/bin/python", "-I", "-c", code, served.url, served.token
    ).splitlines()
    assert (played, "Install taskbay" in refused) == ("None 1.0", True)
