"""`allowed_hosts` in whole episodes. Every name under .test leads to a server of ours on loopback."""

import json
import shlex
import socket
from pathlib import Path
from types import SimpleNamespace

import anyio
import httpx2
import psutil
import pytest
import tomli
import tomli_w

from taskbay.adapters.export_hosts import allow_hosts
from taskbay.adapters.harbor.config import read_config
from taskbay.bay import Bay
from taskbay.model import InputError, ToolError
from taskbay.sandboxes.archives import unpack
from taskbay.sandboxes.base import Mount
from taskbay.surfaces.access import Access
from taskbay.surfaces.explorer.app import Explorer
from tests.harbor.tasks import busybox_environment, play, rewarding, script, serve, write_steps, write_task
from tests.sandboxes.test_oci import require_oci
from tests.support import machine, websites

LOOPBACK = "127.0.0.1"
OFFLINE = {"network_mode": "no-network"}


def listing(*hosts):
    return {"network_mode": "allowlist", "allowed_hosts": [*hosts, LOOPBACK]}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    (folder / "page").write_text("42\n")
    with websites.serve(folder) as site:
        site.folder = folder
        yield site


@pytest.fixture
def site(served, monkeypatch):
    def look_up(host, *_, **__):
        assert host.endswith(b".test")
        return [(0, 0, 0, "", (LOOPBACK, 0))]

    names = SimpleNamespace(getaddrinfo=look_up, SOCK_STREAM=socket.SOCK_STREAM)
    monkeypatch.setattr("taskbay.sandboxes.egress.proxy.socket", names)
    return served


@pytest.fixture(scope="module")
def busybox(tmp_path_factory):
    return busybox_environment(tmp_path_factory.mktemp("image"))


def reach(site):
    """Prints which of the hosts a to d answer, as one word."""
    fetch = f'wget -qO /dev/null "http://$host.test:{site.port}/page" 2>/dev/null'
    return f"for host in a b c d; do {fetch} && printf $host; done; echo ."


def reaches(site, hosts):
    return rewarding(f'[ "$({reach(site)})" = {hosts}. ]')


async def first_line(bay, episode, command):
    return (await bay.call(episode, "bash", command=command)).partition("\n")[0]


async def test_each_phase_of_each_step_has_its_own_list(root, site, busybox):
    steps = [
        {"name": "one"},
        {"name": "two", "agent": listing("c.test"), "verifier": OFFLINE},
        {
            "name": "three",
            "agent": OFFLINE,
            "verifier": {"environment_mode": "separate", **listing("a.test", "b.test")},
        },
    ]
    files = {
        "steps/one/tests/test.sh": reaches(site, "d"),
        "steps/two/workdir/setup.sh": f"{{ {reach(site)}; }} > baseline",
        "steps/two/tests/test.sh": reaches(site, ""),
        "steps/three/tests/test.sh": reaches(site, "ab"),
    }
    phases = {"agent": listing("b.test"), "verifier": listing("d.test")}
    write_steps(root, *steps, files=files, environment=busybox | listing("a.test"), **phases)
    async with Bay.open(root, sandbox="bubblewrap") as bay:
        episode = (await bay.start_episode("task")).episode
        assert await first_line(bay, episode, reach(site)) == "b."
        await bay.submit(episode)
        assert await first_line(bay, episode, "cat baseline") == "a."
        [fork] = (await bay.fork_episode(episode, 1)).episodes
        assert await first_line(bay, fork.episode, reach(site)) == "c."
        await bay.submit(fork.episode)
        assert await first_line(bay, fork.episode, reach(site)) == "."
        assert (await bay.submit(fork.episode)).reward == 1


@pytest.mark.parametrize(
    ("own", "agent", "verifier"),
    [(OFFLINE, "a", ""), (listing("b.test"), "ab", "b"), ({"network_mode": "public"}, "a", "a")],
)
async def test_the_task_sets_list_combines_with_the_tasks(root, site, busybox, own, agent, verifier):
    write_task(root, {"tests/test.sh": reaches(site, verifier)}, busybox | own)
    async with Bay.open(root, sandbox="bubblewrap", options={"allowed_hosts": f"a.test,{LOOPBACK}"}) as bay:
        episode = (await bay.start_episode("task")).episode
        assert await first_line(bay, episode, reach(site)) == f"{agent}."
        assert await first_line(bay, episode, "grep -c : /proc/net/dev") == "1"
        assert (await bay.submit(episode)).reward == 1
        setup = (await bay.get_task("task")).setup
        assert setup["network"] == "allowlist"
        assert sorted(setup["allowed_hosts"]) == [LOOPBACK, *(f"{host}.test" for host in agent)]
        assert f"option names `a.test`, `{LOOPBACK}`" in await bay.get_grading("task")


@pytest.mark.parametrize(
    ("hosts", "direct", "servers"),
    [(["a.test"], "localhost,127.0.0.1,::1,0.0.0.0", ""), (["127.0.0.0/8"], "localhost,::1,0.0.0.0", "42")],
)
async def test_loopback_is_the_sandboxs_own_and_then_the_servers(root, site, busybox, hosts, direct, servers):
    """BusyBox's wget asks the proxy whatever `no_proxy` says."""
    write_task(root, environment=busybox | {"network_mode": "allowlist", "allowed_hosts": hosts})
    async with Bay.open(root, sandbox="bubblewrap") as bay:
        episode = (await bay.start_episode("task")).episode
        assert await first_line(bay, episode, "echo $no_proxy") == direct
        fetch = f'echo "$(wget -qO- http://{LOOPBACK}:{site.port}/page 2>/dev/null)"'
        assert await first_line(bay, episode, fetch) == servers
        await bay.call(episode, "bash", command=f"echo own > page; httpd -p {site.port}")
        for name in (LOOPBACK, "localhost"):
            assert await first_line(bay, episode, fetch.replace(LOOPBACK, name)) == "own"


async def test_a_list_can_come_between_public_phases(root, site, busybox):
    require_oci()
    machine.require_program("slirp4netns")
    is_public = 'grep -q tap0 /proc/net/dev && [ -z "$http_proxy" ]'
    environment = busybox | {"network_mode": "public"}
    write_task(root, {"tests/test.sh": rewarding(is_public)}, environment, agent=listing("b.test"))
    async with Bay.open(root, sandbox="oci") as bay:
        episode = (await bay.start_episode("task")).episode
        assert await first_line(bay, episode, "grep -c : /proc/net/dev") == "1"
        assert await first_line(bay, episode, reach(site)) == "b."
        assert (await bay.submit(episode)).reward == 1


async def test_a_refusal_is_told_and_kept_but_a_control_runs_is_not(root, site, busybox):
    solution = f"wget -q http://secret.test/; wget -qO answer http://a.test:{site.port}/page"
    write_task(root, {"solution/solve.sh": script(solution)}, busybox | listing("a.test"))
    before = psutil.Process().num_fds(), set(psutil.Process().children())
    async with Bay.open(root, sandbox="bubblewrap") as bay:
        episode = (await bay.start_episode("task")).episode
        told = await bay.call(episode, "bash", command="wget -q https://b.test/ 2>/dev/null; echo done")
        assert told == "done\n[network access refused: b.test is not in allowed_hosts]"
        assert await bay.call(episode, "bash", command="echo again") == "again\n"
        view = await bay.submit(episode)
        explorer = httpx2.ASGITransport(Explorer(bay, Access(LOOPBACK, None)))
        async with httpx2.AsyncClient(transport=explorer, base_url=f"http://{LOOPBACK}:1") as client:
            page = await client.get("/episode", params={"id": episode})
    assert "Hosts that were refused:</b> <code>b.test</code>" in page.text
    assert (view.reward, view.info["refused_hosts"]) == (0, ["b.test"])
    with anyio.fail_after(60):
        while set(psutil.Process().children()) - before[1]:
            await anyio.sleep(0.02)
    assert psutil.Process().num_fds() <= before[0]


async def test_the_loss_of_the_proxy_is_null_and_beyond_the_agent(root, site, busybox):
    write_task(root, environment=busybox | listing("a.test"))
    async with Bay.open(root, sandbox="bubblewrap") as bay:
        earlier = set(psutil.Process().children())
        episode = (await bay.start_episode("task")).episode
        with pytest.raises(ToolError, match="killed its shell"):
            await bay.call(episode, "bash", command="kill -9 -1 $$")
        assert await first_line(bay, episode, reach(site)) == "a."
        [relay] = [it for it in set(psutil.Process().children()) - earlier if "utf8" in it.cmdline()]
        relay.kill()
        with pytest.raises(ToolError):
            await bay.call(episode, "bash", command="sleep 40")
        view = await bay.submit(episode)
    assert view.reward is None
    assert "the proxy for allowed_hosts failed" in view.reason


async def test_a_later_server_grades_a_held_sandbox_with_the_verifiers_list(root, site, busybox, monkeypatch):
    write_task(
        root, {"tests/test.sh": reaches(site, "b")}, busybox | listing("a.test"), verifier=listing("b.test")
    )
    with monkeypatch.context() as patch, anyio.CancelScope() as stopping:
        patch.setattr("taskbay.adapters.harbor.adapter.HarborAdapter.grade", lambda *_: anyio.sleep_forever())
        async with Bay.open(root, sandbox="bubblewrap") as bay:
            episode = (await bay.start_episode("task")).episode
            await bay.call(episode, "bash", command="wget -q http://early.test/")
            await bay.submit(episode, wait_seconds=0)
            stopping.cancel()
    async with Bay.open(root, sandbox="bubblewrap") as bay:
        view = await bay.regrade(episode)
    assert (view.reward, view.info["refused_hosts"]) == (1, ["early.test", "a.test", "c.test", "d.test"])


async def test_on_docker_with_a_warm_pool_and_a_side_service(root, site, engine):
    fetch = f"from urllib.request import urlopen; print(urlopen('http://a.test:{site.port}/page').read())"
    side = {
        "image": machine.BASE_IMAGE,
        "command": [
            "sh",
            "-c",
            f'cd /tmp; (until python -c "{fetch}" > got; do sleep 0.2; done) & exec python -m http.server',
        ],
    }
    compose = {"environment/docker-compose.yaml": json.dumps({"services": {"main": {}, "side": side}})}
    write_task(root, compose, listing("a.test"))
    read = shlex.quote("from urllib.request import urlopen; print(urlopen('http://side:8000/got').read())")
    async with Bay.open(root, sandbox="docker", warm=1) as bay:
        for _ in range(2):
            view = await play(
                bay,
                f"until python -c {read} | grep -q 42; do sleep 0.2; done",
                f'env -u no_proxy -u NO_PROXY python -c {read} && python -c "{fetch}" | grep -o 42 > answer',
            )
            assert (view.reward, view.info.get("refused_hosts")) == (1, None)
        assert await bay.provider.clean() == 1  # The relay's image.


PUBLISH = """
set -e
mkdir -p site/{simple/hello,npm,apt} wheel/hello-1.dist-info package deb/DEBIAN deb/usr/share repo
(cd wheel; echo 'print("pip")' > hello.py; touch hello-1.dist-info/RECORD
 printf 'Metadata-Version: 2.1\nName: hello\nVersion: 1\n' > hello-1.dist-info/METADATA
 printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' > hello-1.dist-info/WHEEL
 python -m zipfile -c ../site/simple/hello/hello-1-py3-none-any.whl *)
echo '{"name": "hello", "version": "1.0.0"}' > package/package.json
echo 'console.log("npm")' > package/index.js
tar -czf site/npm/hello.tgz package
echo '{"name": "hello", "dist-tags": {"latest": "1.0.0"},
 "versions": {"1.0.0": {"name": "hello", "version": "1.0.0",
 "dist": {"tarball": "'$S'/npm/hello.tgz"}}}}' > site/npm/hello
printf 'Package: hello\nVersion: 1\nArchitecture: all\nMaintainer: m\nDescription: d\n' > deb/DEBIAN/control
echo apt > deb/usr/share/hello; dpkg-deb -b deb site/apt/hello.deb
{ cat deb/DEBIAN/control; echo Filename: ./hello.deb; echo Size: $(wc -c < site/apt/hello.deb)
  echo SHA256: $(sha256sum site/apt/hello.deb | cut -c-64); } > site/apt/Packages
(cd repo; git init -q; echo git > hello; git add .; git -c user.name=n -c user.email=e commit -qm c)
git clone -q --bare repo site/repo.git; git -C site/repo.git update-server-info
"""
CLIENTS = {
    "pip": """
        python "$(echo /usr/share/python-wheels/pip*.whl)/pip" install --cert /ca.pem -i $S/simple -t . hello
        python -m hello""",
    "npm": """
        node=/opt/node/bin/node npm=/opt/node/lib/node_modules/npm/bin/npm-cli.js
        $node $npm install --cafile /ca.pem --no-audit --no-update-notifier --registry $S/npm/ hello
        $node node_modules/hello""",
    "apt": """
        echo "deb [trusted=yes] $P/apt ./" > /etc/apt/sources.list
        apt-get update && apt-get install -y hello && cat /usr/share/hello""",
    "git": "GIT_SSL_CAINFO=/ca.pem git clone $S/repo.git clone; cat clone/hello",
}


async def test_pip_npm_apt_and_git_work_through_it(root, site):
    require_oci()
    node = Path(machine.require_program("node")).resolve().parents[1]
    machine.require((node / "lib/node_modules/npm").is_dir(), "npm beside node")
    write_task(root, environment={"docker_image": str(machine.base_rootfs())} | listing("a.test"))
    urls = f"export S=https://a.test:{site.tls_port} P=http://a.test:{site.port}\n"
    async with Bay.open(root, sandbox="oci") as bay:
        view = await bay.start_episode("task", mounts=[Mount(source=node, target="/opt/node", key="node")])
        sandbox = bay.episode_sandbox(view.episode)
        await sandbox.write("/ca.pem", site.certificate.encode())
        published = await sandbox.run(urls + PUBLISH, timeout=120, cwd="/tmp")
        assert published.ok, published.text
        unpack(await sandbox.download("/tmp/site"), site.folder)
        for name, command in CLIENTS.items():
            output = await bay.call(view.episode, "bash", command=urls + command, timeout_seconds=200)
            assert output.endswith(f"\n{name}\n"), output
        refused = await bay.call(view.episode, "bash", command="git clone https://b.test/repo.git")
        assert refused.endswith("[network access refused: b.test is not in allowed_hosts]")


async def test_a_bad_entry_names_its_place(root):
    write_task(root, agent={"network_mode": "allowlist", "allowed_hosts": ["a.test", "b.test:443"]})
    with pytest.raises(InputError, match=r"agent\.allowed_hosts\.1: 'b\.test:443' is not a host name"):
        read_config(root / "task.toml")
    with pytest.raises(InputError, match=r"allowed_hosts\.0: .*'https://a\.test' is not a host name"):
        async with serve(write_task(root), allowed_hosts=["https://a.test"]) as bay:
            await bay.get_task("task")


@pytest.mark.parametrize(
    ("exported", "verifier"),
    [
        ({"environment": OFFLINE}, OFFLINE),
        ({"environment": {}}, {}),
        ({"verifier": {"environment": OFFLINE}}, {"environment": OFFLINE}),
        ({"verifier": {"environment": {"network_mode": "public"}}}, {"environment": listing()}),
    ],
)
def test_an_export_keeps_the_task_sets_list(tmp_path, exported, verifier):
    (tmp_path / "task.toml").write_text(tomli_w.dumps(exported))
    allow_hosts(tmp_path, (LOOPBACK,))
    assert tomli.loads((tmp_path / "task.toml").read_text()) == {
        "environment": listing(),
        "verifier": verifier,
    }


async def test_another_format_takes_the_option_and_exports_it(site, tmp_path):
    source, options = machine.ROOT / "server/taskbay/demo/code", {"allowed_hosts": ["a.test", LOOPBACK]}
    fetch = f"import urllib.request as web; print(web.urlopen('http://a.test:{site.port}/page').read())"
    async with Bay.open(source, sandbox="local", options=options) as bay:
        episode = (await bay.start_episode("timespan-12")).episode
        assert await first_line(bay, episode, f'python -c "{fetch}"') == r"b'42\n'"
        await bay.export_task("timespan-12", tmp_path / "twin")
    config = read_config(tmp_path / "twin/task.toml")
    assert config.environment.allowed_hosts == ("a.test", LOOPBACK)
    assert config.verifier.environment.network_mode == "no-network"
