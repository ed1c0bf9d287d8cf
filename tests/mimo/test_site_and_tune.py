import io

import pytest

from taskbay.adapters.mimo.kinds.webdev import DIMENSIONS
from taskbay.adapters.mimo.webdev import render
from taskbay.bay import Bay
from taskbay.grading.faults import GradingError
from tests.support import machine
from tests.support.judge import fake_judge, text_of
from tests.support.mimo import MUSIC, WEBDEV
from tests.support.mimo_play import bash, open_bay, play, require_browser

PAGE = "<!DOCTYPE html><h1>Pots</h1>"


async def test_a_site_in_dist_is_judged_and_one_outside_scores_0(release, monkeypatch):
    require_browser()
    monkeypatch.setattr("taskbay.adapters.mimo.webdev.render.PACE", 0)
    built_elsewhere = bash(f"rmdir dist && mkdir out && ln -s out dist && echo '{PAGE}' > out/index.html")
    with fake_judge({**dict.fromkeys(DIMENSIONS, 0.6), "reason": "plain"}) as judge:
        async with open_bay(release, WEBDEV, **judge.options) as bay:
            good, _ = await play(bay, WEBDEV, built_elsewhere)
            bad, _ = await play(bay, WEBDEV, bash(f"rmdir dist && echo '{PAGE}' > index.html"))
    assert (good["reward"], bad["reward"]) == (pytest.approx(0.6), 0)
    assert "screenshot.jpg" in good["files"]
    assert ["for a potter" in text_of(request) for request in judge.requests] == [True]


@pytest.mark.parametrize(
    ("failures", "reward", "pages"),
    [(1, 0.6, "site site"), (2, 0, "site site plain"), (3, None, "site site plain plain")],
    ids=["killed once", "broken by the page", "broken for every page"],
)
async def test_a_broken_browser_is_0_only_if_it_renders_a_plain_page(
    release, tmp_path, monkeypatch, failures, reward, pages
):
    require_browser()
    from PIL import Image

    Image.new("RGB", (40, 30)).save(jpeg := io.BytesIO(), "JPEG")
    rendered = []

    async def render_page(job):
        rendered.append("site" if "Pots" in (job.site / "index.html").read_text() else "plain")
        if len(rendered) <= failures or reward is None:
            raise GradingError("the page broke the browser")
        return render.Rendering(screenshot=jpeg.getvalue(), small_screenshot=jpeg.getvalue(), info={})

    monkeypatch.setattr(render, "_render", render_page)
    (tmp_path / "empty").mkdir()
    images = {WEBDEV: str(tmp_path / "empty")}
    with fake_judge(dict.fromkeys(DIMENSIONS, 0.6)) as judge:
        async with Bay.open(release, sandbox="local", images=images, options=judge.options) as bay:
            outcome, _ = await play(bay, WEBDEV, bash(f"echo '{PAGE}' > dist/index.html"))
    assert (outcome["reward"], rendered) == (reward, pages.split())
    assert len(judge.requests) == (1 if reward else 0)


async def test_a_tune_gets_its_published_reward_and_prose_0(release):
    machine.require_program("abc2midi")
    tune = machine.shared("mimo/music/twinkle_with_bass.abc").read_text()
    async with Bay.open(release, sandbox="local") as bay:
        good, _ = await play(bay, MUSIC, answer=f"Here it is.\n```abc\n{tune}```")
        bad, _ = await play(bay, MUSIC, answer="A merry jig.")
        assert (await bay.grade("music/train/0", tune)).reward == good["reward"]
    assert (good["reward"], bad["reward"]) == (pytest.approx(0.506, abs=0.001), 0)
