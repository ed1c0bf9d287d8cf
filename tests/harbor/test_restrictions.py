"""Compose keys that only take rights away."""

import json

import pytest

from tests.harbor.tasks import dockerfile, play, rewarding, script, serve, write_task


def compose(**services):
    return json.dumps({"services": services})


@pytest.mark.usefixtures("no_engine")
async def test_each_sandbox_of_a_task_gets_its_own_restrictions(root):
    main = {
        "platform": "linux/arm64",
        "cap_drop": ["cap_net_raw"],
        "security_opt": ["no-new-privileges"],
        "pids_limit": 64,
        "mem_limit": "1g",
        "deploy": {"resources": {"limits": {"cpus": 2}}},
        "privileged": False,
        "tmpfs": ["/run/:size=1m", "/tests"],
    }
    side = {
        "image": "i",
        "cap_drop": ["ALL"],
        "cap_add": ["CHOWN"],
        "read_only": True,
        "volumes": ["v:/data"],
    }
    judge = {"read_only": True, "pids_limit": -1, "security_opt": ["no-new-privileges:false"]}
    files = {
        "environment/docker-compose.yaml": compose(main=main, side=side),
        "tests/docker-compose.yaml": compose(main=judge),
        "tests/Dockerfile": dockerfile(),
    }
    write_task(root, files, {"storage": "2G"}, verifier={"environment": {"storage_mb": 100}})
    async with serve(root) as bay:
        agent, verifier = await bay.task_specs("task")
    assert (agent.platform, agent.cap_drop, agent.no_new_privileges) == ("linux/arm64", ("NET_RAW",), True)
    assert (agent.max_processes, agent.memory_mb, agent.cpus, agent.disk_mb) == (64, 1024, 2, 2048)
    assert (agent.tmpfs, agent.read_only) == (("/run:size=1m", "/tests:exec"), False)
    service = agent.services[0].spec
    assert (service.read_only, service.writable, service.disk_mb) == (True, ("/data",), 2048)
    assert "KILL" in service.cap_drop and "CHOWN" not in service.cap_drop
    assert (verifier.disk_mb, verifier.max_processes, verifier.no_new_privileges) == (100, 4096, False)
    assert verifier.writable == ("/logs", "/solution", "/tests")


@pytest.mark.usefixtures("engine")
@pytest.mark.parametrize("mode", ["shared", "separate"])
async def test_a_task_is_graded_under_all_of_them(root, mode):
    main = {"cap_drop": ["ALL"], "security_opt": ["no-new-privileges:true"], "read_only": True}
    restricted = "grep -q 'CapBnd:.0*$' /proc/self/status && grep -q 'NoNewPrivs:.1' /proc/self/status"
    files = {
        "environment/docker-compose.yaml": compose(main=main),
        "solution/solve.sh": script(f"{restricted} && echo 42 > /logs/artifacts/answer"),
        "tests/test.sh": rewarding("grep -qx 42 /logs/artifacts/answer && ! touch /etc/probe"),
    }
    write_task(root, files, {"workdir": "/"}, agent={"user": "nobody"}, verifier={"environment_mode": mode})
    async with serve(root) as bay:
        assert (await bay.solve("task")).reward == 1
        assert (await play(bay, "echo 1 > /logs/verifier/reward.txt")).reward == 0
