"""Rewards from a verifier with a sandbox of its own."""

import io
import tarfile
from contextlib import suppress

import pytest

from taskbay.grading.faults import Fault, Run
from taskbay.grading.reward_script.verifier import Verifier
from taskbay.model import TaskbayError
from taskbay.sandboxes.base import Result, SandboxFileError
from taskbay.sandboxes.shell import ShellSandbox
from tests.harbor.tasks import (
    ANSWER,
    dockerfile,
    outcome,
    play,
    play_steps,
    rewarding,
    script,
    serve,
    write_steps,
    write_task,
)

pytestmark = pytest.mark.usefixtures("engine")

SEPARATE = {"environment_mode": "separate"}


async def test_only_artifacts_cross_over(root):
    checks = [
        "grep -qx 42 /app/answer",
        "[ -x /out/deep/run ] && [ ! -e /out/junk.log ] && [ ! -L /out/stolen ] && [ -L /out/near ]",
        "[ -e /logs/artifacts/note ] && grep -q hooked /app/hook && [ ! -e /app/other ]",
        "[ $(date -r /out/deep/run +%Y) = 2001 ] && touch /app/built",
    ]
    artifacts = [
        "/app/answer",
        "hook",
        "/missing",
        {"source": "/out", "exclude": ["*.log"], "destination": "kept"},
    ]
    verifier = {**SEPARATE, "user": "nobody", "collect": [{"command": "echo hooked > /app/hook"}]}
    write_task(
        root, {"tests/test.sh": rewarding(" && ".join(checks))}, artifacts=artifacts, verifier=verifier
    )
    async with serve(root) as bay:
        view = await play(
            bay,
            f"{ANSWER}; touch other /logs/artifacts/note; mkdir -p /out/deep; cd /out",
            "cd /out; install /dev/null deep/run; touch junk.log; ln -s ../tests stolen; ln -s deep near",
            "touch -d 2001-06-01 /out/deep/run",
        )
        stored = await bay.episodes.store.file(view.episode, "artifacts/kept.tar")
    assert view.reward == 1
    with tarfile.open(fileobj=io.BytesIO(stored)) as archive:
        assert "deep/run" in archive.getnames()


async def test_tests_in_an_image_of_their_own_saved_on_windows(root):
    files = {
        "tests/Dockerfile": dockerfile("COPY test.sh expected /tests/"),
        "tests/expected": "42\n",
        "tests/test.sh": "\ufeff" + rewarding("cmp /app/answer /tests/expected").replace("\n", "\r\n"),
    }
    write_task(root, files, artifacts=["/app/answer"], verifier=SEPARATE)
    async with serve(root) as bay:
        assert (await bay.solve("task")).reward == 1
        linked = await play(bay, "ln -s /tests/expected /app/answer")
    assert linked.reward == 0
    assert "is a link" in linked.reason


async def test_an_artifact_that_crashes_the_verifier_is_a_0(root):
    files = {"tests/test.sh": script("[ -e /app/answer ] || echo 0 > /logs/verifier/reward.txt")}
    write_task(root, {**files, "solution/solve.sh": None}, artifacts=["/app/answer"], verifier=SEPARATE)
    view = await outcome(root, "echo garbage > /app/answer")
    assert view.reward == 0
    assert "wrote neither" in view.reason


async def test_a_verifier_that_fails_once_is_tried_again_in_a_fresh_sandbox(root, monkeypatch):
    verify, used = Verifier.verify, []

    async def failing_every_other_time(verifier):
        used.append(verifier.sandbox.handle)
        return Run(reason="crashed", failure=Fault.NO_VERDICT) if len(used) % 2 else await verify(verifier)

    monkeypatch.setattr(Verifier, "verify", failing_every_other_time)
    write_steps(root, {"name": "one"}, {"name": "two"}, artifacts=["/app"], verifier=SEPARATE)
    async with serve(root) as bay:
        assert (await play_steps(bay, "touch one", "touch two")).reward == 1
    assert len(set(used)) == 4


async def test_a_failed_verifier_build_is_unscored_and_can_be_graded_again(root):
    write_task(root, {"tests/Dockerfile": "SECRET-WORD\n"}, artifacts=["/app/answer"], verifier=SEPARATE)
    async with serve(root) as bay:
        view = await play(bay, ANSWER)
        assert view.reward is None
        assert "SECRET-WORD" not in view.reason
        (root / "tests/Dockerfile").unlink()
        assert (await bay.regrade(view.episode)).reward == 1


async def test_a_chore_or_download_that_fails_once_costs_nothing(root, monkeypatch):
    run, download, failed = ShellSandbox.run, ShellSandbox.download, set()

    async def flaky_run(sandbox, command, **options):
        for chore in ("kind:link", "Empties each"):
            if chore in command and (chore, sandbox.handle) not in failed:
                failed.add((chore, sandbox.handle))
                return Result(1, b"fork: Resource temporarily unavailable")
        return await run(sandbox, command, **options)

    async def flaky_download(sandbox, path, **options):
        if path not in failed:
            failed.add(path)
            raise SandboxFileError("Input/output error")
        return await download(sandbox, path, **options)

    monkeypatch.setattr(ShellSandbox, "run", flaky_run)
    monkeypatch.setattr(ShellSandbox, "download", flaky_download)
    write_steps(root, {"name": "one"}, {"name": "two", "verifier": SEPARATE, "artifacts": ["/app"]})
    async with serve(root) as bay:
        assert (await play_steps(bay, "touch one", "touch two")).reward == 1
    assert "/app" in failed


async def test_downloads_that_stop_working_are_null(root, monkeypatch):
    async def failing(*_, **__):
        raise SandboxFileError("Input/output error")

    write_task(root, artifacts=["/app/answer"], verifier=SEPARATE)
    async with serve(root) as bay:
        assert (await play(bay, "true")).reward == 0
        monkeypatch.setattr(ShellSandbox, "download", failing)
        assert (await play(bay, ANSWER)).reward is None


async def test_busy_processes_cannot_starve_an_earlier_steps_verifier_twice(root, monkeypatch):
    verify, run, hogs = Verifier.verify, ShellSandbox.run, []

    async def noting_hogs(sandbox, command, **options):
        if "yes >" in command:
            hogs.append(sandbox)
        return await run(sandbox, command, **options)

    async def starved_by_hogs(verifier):
        with suppress(TaskbayError):
            if hogs and (await hogs[0].run("grep -qx yes /proc/[0-9]*/comm", timeout=60)).ok:
                return Run(reason="too slow", failure=Fault.STARVED)
        return await verify(verifier)

    monkeypatch.setattr(ShellSandbox, "run", noting_hogs)
    monkeypatch.setattr(Verifier, "verify", starved_by_hogs)
    write_steps(root, {"name": "one", "verifier": SEPARATE}, {"name": "two"}, artifacts=["/app"])
    async with serve(root) as bay:
        view = await play_steps(bay, "yes >/dev/null 2>&1 &", "touch two")
    assert (view.reward, "all were ended" in view.reason) == (0.5, True)
