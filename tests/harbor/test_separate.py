"""Rewards from a verifier with a sandbox of its own."""

import io
import tarfile

import pytest

from taskbay.grading.faults import Fault, Run
from taskbay.grading.reward_script.verifier import Verifier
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
