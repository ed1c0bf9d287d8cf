import pytest

from taskbay.adapters.mimo import webdev
from taskbay.bay import Bay
from tests.support import machine
from tests.support.judge import fake_judge, text_of
from tests.support.mimo import MUSIC, WEBDEV
from tests.support.mimo_play import bash, open_bay, play, require_browser

PAGE = "<!DOCTYPE html><h1>Pots</h1>"


async def test_a_site_in_dist_is_judged_and_one_outside_scores_0(release, monkeypatch):
    require_browser()
    monkeypatch.setattr("taskbay.adapters.mimo.webdev.render.PACE", 0)
    built_elsewhere = bash(f"rmdir dist && mkdir out && ln -s out dist && echo '{PAGE}' > out/index.html")
    with fake_judge({**dict.fromkeys(webdev.DIMENSIONS, 0.6), "reason": "plain"}) as judge:
        async with open_bay(release, WEBDEV, **judge.options) as bay:
            good, _ = await play(bay, WEBDEV, built_elsewhere)
            bad, _ = await play(bay, WEBDEV, bash(f"rmdir dist && echo '{PAGE}' > index.html"))
    assert (good["reward"], bad["reward"]) == (pytest.approx(0.6), 0)
    assert "screenshot.jpg" in good["files"]
    assert ["for a potter" in text_of(request) for request in judge.requests] == [True]


async def test_a_tune_gets_its_published_reward_and_prose_0(release):
    machine.require_program("abc2midi")
    tune = machine.shared("mimo/music/twinkle_with_bass.abc").read_text()
    async with Bay.open(release, sandbox="local") as bay:
        good, _ = await play(bay, MUSIC, answer=f"Here it is.\n```abc\n{tune}```")
        bad, _ = await play(bay, MUSIC, answer="A merry jig.")
        assert (await bay.grade("music/train/0", tune)).reward == good["reward"]
    assert (good["reward"], bad["reward"]) == (pytest.approx(0.506, abs=0.001), 0)
