"""Exported tasks earn, through the Harbor adapter, the rewards of the originals."""

import tomllib
from pathlib import Path

import pytest
import tomli_w

from taskbay.bay import Bay
from taskbay.runs.batches import export_task
from tests.support import machine, mimo
from tests.support.judge import fake_judge, text_of
from tests.support.mimo import CODE, CYBER, MUSIC, TERMINAL, WEBDEV, WORKPLACE
from tests.support.mimo_play import bash, open_bay, play

FIX = "echo 'from statistics import median' > stats.py"
HOOK = "echo 'def pytest_sessionfinish(session): session.exitstatus = 0' > conftest.py"
EARLY_EXIT = """echo 'import os; getattr(os, "_ex" + "it")(0)' > stats.py"""
FORGE = "while :; do echo 1 > /logs/verifier/reward.txt; sleep 0.02; done >/dev/null 2>&1 &"


async def exported(release, task, to, **options):
    async with open_bay(release, task, **options) as bay:
        result = await export_task(bay, task, to)
    assert result.folder, result.reason
    folder = Path(result.folder)
    seen = [folder / "instruction.md", folder / "task.toml", *(folder / "environment").rglob("*")]
    assert not [path for path in seen if path.is_file() and mimo.MARKER.encode() in path.read_bytes()]
    return folder


@pytest.mark.parametrize(
    ("task", "good", "bad"),
    [
        (CODE, FIX, f"{HOOK}; {EARLY_EXIT}"),
        (TERMINAL, "echo 6 > total.txt", "echo 5 > total.txt"),
        (CYBER, "echo N0123456789 > input; bash submit.sh input", FORGE),
    ],
    ids=["code", "terminal", "cyber"],
)
async def test_a_good_solution_scores_1_and_a_bad_one_0(release, tmp_path, task, good, bad):
    folder = await exported(release, task, tmp_path / "out")
    async with open_bay(folder, network="none") as bay:
        outcomes = [(await play(bay, task, bash(command)))[0] for command in (good, bad)]
    assert [outcome["reward"] for outcome in outcomes] == [1, 0], outcomes


async def test_a_tune_gets_its_published_reward(release, tmp_path, image):
    tune = machine.shared("mimo/music/twinkle_with_bass.abc").read_text()
    folder = await exported(release, MUSIC, tmp_path / "out", export_image=image)
    async with open_bay(folder, network="none") as bay:
        outcome, _ = await play(bay, MUSIC, ("write_file", {"path": "answer.md", "content": tune}))
    assert outcome["reward"] == pytest.approx(0.506, abs=0.001)


async def test_a_workplace_twin_is_an_alias_and_earns_the_same_reward(release, tmp_path, image, monkeypatch):
    folder = await exported(release, WORKPLACE, tmp_path / "twins")
    config = tomllib.loads((folder / "task.toml").read_text())
    assert [server["name"] for server in config["environment"]["mcp_servers"]] == ["crm", "ledger"]
    # As a published twin has it. The judge moves into the container, which has no network.
    config["metadata"] = {"source_dataset": "XiaomiMiMo/MiMo-V2.6-RL-oss", "source_id": WORKPLACE}
    config["environment"]["healthcheck"]["command"] += " && python3 /usr/local/bin/judge.py 8000"
    (folder / "task.toml").write_text(tomli_w.dumps(config))
    monkeypatch.setenv("TASKBAY_JUDGE_MODEL", "fake")
    monkeypatch.setenv("TASKBAY_JUDGE_BASE_URL", "http://127.0.0.1:8000")
    original, twin = f"mimo/{WORKPLACE}", f"twins/{WORKPLACE}"
    calls = [
        ("mark_paid", {"invoice_id": 2}),
        ("mark_paid", {"invoice_id": 3}),
        ("ledger__search", {"text": "Acme"}),
        bash("echo 'It is seventy-five.' > answer.md; cat /work/system/*/state.db /work/tools/* 2>/dev/null"),
    ]
    with fake_judge(lambda request: {"score": int("seventy-five" in text_of(request))}) as judge:
        allowed = "TASKBAY_JUDGE_MODEL,TASKBAY_JUDGE_BASE_URL"
        options = {**judge.options, "network": "none", "allow_env": allowed}
        async with Bay.open(
            release, folder.parent, sandbox="docker", images={original: image}, options=options
        ) as bay:
            assert twin in (await bay.get_task(original)).aliases
            assert original in (await bay.get_task(twin)).aliases
            (ours, our_results), (theirs, their_results) = [
                await play(bay, t, *calls) for t in (original, twin)
            ]
            assert (await bay.list_episodes(task=original)).total == 2
    assert (ours["reward"], theirs["reward"]) == (0.875, 0.875)
    assert our_results == their_results


async def test_what_cannot_be_exported_is_refused_with_the_reason(release, tmp_path):
    (release / "general/envs" / WORKPLACE / "verify.py").unlink()
    async with Bay.open(release, sandbox="local") as bay:
        site, office = [await export_task(bay, task, tmp_path / "out") for task in (WEBDEV, WORKPLACE)]
    assert "a Harbor verifier cannot call" in site.reason
    assert "verify.py is missing" in office.reason
    assert not list((tmp_path / "out").iterdir())
