"""Runs each file of `cases/` in its trainer's environment, which `.ci/install integrations` builds."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support import machine
from tests.trainers.tasks import write_config

ENVIRONMENTS = {
    "inspect": "shared",
    "mini_swe_agent": "shared",
    "skyrl": "shared",
    "verifiers": "verifiers",
    "openenv": "openenv",
}
QUIET = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "MSWEA_CONFIGURED": "true",
    "PRIME_RUNS_MODE": "disabled",
}


def client_package(folder):
    """This checkout's, which may be newer than the one that is installed."""
    machine.require_module("hatchling")
    from hatchling.builders.wheel import WheelBuilder

    (wheel,) = WheelBuilder(str(machine.ROOT / "client")).build(directory=str(folder), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "client")
    return folder / "client"


@pytest.mark.timeout(900)
@pytest.mark.parametrize("trainer", ENVIRONMENTS)
def test_its_cases_pass(trainer, tmp_path):
    tools = os.environ.get("TASKBAY_TEST_INTEGRATIONS")
    machine.require(
        tools and os.geteuid() == 0, "root, and the trainers' environments in TASKBAY_TEST_INTEGRATIONS"
    )
    if ENVIRONMENTS[trainer] == "shared":
        packages = [machine.ROOT / "server", machine.ROOT / "tools"]
    else:
        packages = [client_package(tmp_path)]
    variables = {
        **QUIET,
        **{name: os.environ[name] for name in ("PATH", "TASKBAY_HOME")},
        "HOME": str(tmp_path),
        "PYTHONPATH": os.pathsep.join(map(str, [*packages, machine.ROOT])),
        "TASKBAY_TEST_CONFIG": str(write_config(tmp_path)),
        "TASKBAY_TEST_PYTHON": sys.executable,
    }
    cases = Path(__file__).with_name("cases")
    python = Path(tools, ENVIRONMENTS[trainer], "bin", "python")
    flags = ["-q", "--tb=short", "-p", "no:cacheprovider", "-c", os.devnull, "--confcutdir", cases]
    command = [*machine.LOOPBACK_ALONE, python, "-m", "pytest", *flags, cases / f"{trainer}_cases.py"]
    ran = subprocess.run(command, env=variables, cwd=tmp_path, capture_output=True, text=True, timeout=840)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert "skipped" not in ran.stdout.splitlines()[-1]
