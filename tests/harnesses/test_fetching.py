"""Naming a harness, and fetching it with the real npm from a registry of the test's own."""

import base64
import hashlib
import io
import tarfile

import anyio
import pytest
from starlette.responses import JSONResponse, Response

from taskbay.model import InfraError
from taskbay.runs.harnesses.base import find_harness
from taskbay.runs.harnesses.packages import Npm, PackageCache
from taskbay.runs.harnesses.platforms import Platform
from taskbay.surfaces import http
from tests.harbor.tasks import write_task
from tests.support import machine
from tests.support.runs import SQL, cli, lines

PACKAGES = [Npm("tool", "1.0.0", "own")]
ENDPOINT = ("--model", "m", "--base-url", "http://127.0.0.1:9/v1")


def tarball(text):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w:gz") as archive:
        for name, data in {"package.json": b'{"name": "tool", "version": "1.0.0"}', "run": text}.items():
            entry = tarfile.TarInfo(f"package/{name}")
            entry.size, entry.mode = len(data), 0o700
            archive.addfile(entry, io.BytesIO(data))
    return file.getvalue()


class Registry:
    def __init__(self):
        self.published = self.served = tarball(b"good")
        self.paths = []

    async def __call__(self, scope, receive, send):
        self.paths.append(scope["path"])
        integrity = "sha512-" + base64.b64encode(hashlib.sha512(self.published).digest()).decode()
        dist = {"tarball": f"{self.url}/tool.tgz", "integrity": integrity}
        index = {"name": "tool", "versions": {"1.0.0": {"name": "tool", "version": "1.0.0", "dist": dist}}}
        response = Response(self.served) if scope["path"] == "/tool.tgz" else JSONResponse(index)
        await response(scope, receive, send)


@pytest.fixture
async def registry(tmp_path, monkeypatch):
    machine.require_program("npm")
    served = Registry()
    with http.listen("127.0.0.1", 0) as listener:
        async with http.listening(served, listener) as served.url:
            monkeypatch.setenv("npm_config_registry", served.url)
            monkeypatch.setenv("npm_config_cache", str(tmp_path / "npm"))
            monkeypatch.setenv("npm_config_fetch_retries", "0")
            yield served


async def test_a_tampered_package_is_refused_and_a_sound_one_is_fetched_once(registry, home, caplog):
    caplog.set_level("INFO", "taskbay.progress")
    registry.served = tarball(b"evil")
    with pytest.raises(InfraError, match=r"(?s)tool@1.0.0 cannot be fetched: npm exited.*(?i:integrity)"):
        await PackageCache(home).fetch("tool@1.0.0", PACKAGES)
    assert not PackageCache(home).labels()

    registry.served, registry.paths = registry.published, []
    async with anyio.create_task_group() as group:
        for _ in range(3):
            group.start_soon(PackageCache(home).fetch, "tool@1.0.0", PACKAGES)
    program = PackageCache(home).folder("tool@1.0.0", PACKAGES) / "own" / "run"
    assert (program.read_bytes(), program.stat().st_mode & 0o005) == (b"good", 0o005)
    assert registry.paths.count("/tool.tgz") == 1 and caplog.text.count("fetching tool") == 2


def test_doctor_and_clean_know_the_cache(home, monkeypatch, outside_harnesses):
    monkeypatch.setattr("shutil.which", lambda name, **_: None)
    codex = find_harness("codex")
    PackageCache(home).folder(str(codex), codex.packages(codex.version, Platform.usual())).mkdir(parents=True)
    result = cli("doctor", "--json")
    reasons = {line["check"]: line["reason"] for line in lines(result)}
    assert reasons["harness codex"] is None and f"holds {codex}" in result.stderr
    assert "needs npm" in reasons["harness opencode"] and "micromamba" in reasons["harness mini-swe-agent"]
    assert "no_such_module" in reasons["harness broken"]
    cli("clean")
    assert not PackageCache(home).labels()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["claude", *ENDPOINT], "Did you mean 'claude-code'?"),
        (["codex@latest", *ENDPOINT], "exact version"),
        (["codex@", *ENDPOINT], "exact version"),
        (["odd", *ENDPOINT], "is not a taskbay.runs.harnesses.base.Harness"),
        (["codex"], "give --model"),
        (["codex", "--agent", "true", *ENDPOINT], "not both"),
        (["codex", "--protocol", "text", *ENDPOINT], "--protocol is for"),
        (["codex", "--sandbox", "local", *ENDPOINT], "a sandbox that isolates"),
    ],
)
def test_bad_options_are_explained(arguments, message, tmp_path, outside_harnesses):
    result = cli("run", write_task(tmp_path / "task"), "--harness", *arguments)
    assert result.exit_code == 2 and message in result.stderr


def test_tasks_with_no_sandbox_are_refused():
    result = cli("run", SQL, "--harness", "codex", *ENDPOINT)
    assert result.exit_code == 2 and "answered without one" in result.stderr


def test_a_failed_fetch_stops_the_run_before_any_episode(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    result = cli("run", write_task(tmp_path / "task"), "--harness", "codex@0.1.2", *ENDPOINT, "--json")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "codex@0.1.2 needs npm on this machine" in result.stderr


def test_each_platform_gets_its_own_build():
    def names(harness, *platform):
        return [
            f"{each.name}@{each.version}" for each in find_harness(harness).packages("1", Platform(*platform))
        ]

    assert names("claude-code", "aarch64", "musl") == ["@anthropic-ai/claude-code-linux-arm64-musl@1"]
    assert names("opencode", "x86_64", "musl")[0] == "opencode-linux-x64-baseline-musl@1"
    assert names("codex", "aarch64", None) == ["@openai/codex@1-linux-arm64"]
    assert not names("codex", "riscv64", "glibc") and not names("mini-swe-agent", "x86_64", "musl")
