import json
from urllib.parse import parse_qs, urlsplit

from taskbay.runs.reports.summary import Outcomes
from tests.explorer.samples import ATTACK, ODD, PNG, SECRET, Html, read


def named(page, path, parameter):
    return [parse_qs(urlsplit(link).query)[parameter][0] for link in page.links(f"{path}?")]


def is_narrow_list(link):
    """Filters combine without end."""
    return urlsplit(link).path.endswith(("/tasks", "/episodes")) and link.count("&") > 1


async def test_every_link_works_and_no_page_has_foreign_markup_or_a_secret(serve, hostile_row):
    site = await serve(hostile_row, {"facets": {"level": ["easy"]}})
    episode = (await site.bay.start_episode(ODD, run=ODD + ATTACK, notes={"agent": ATTACK})).episode
    await site.bay.call(episode, "look", **{ATTACK: ATTACK * 200})
    call = {"function": {"name": ATTACK, "arguments": ATTACK}}
    chat = {"messages": [{"role": ATTACK, "content": ATTACK * 200, "tool_calls": [call]}]}
    await site.bay.grade(ODD, "wrong", run=ATTACK)
    await site.bay.grade("t1", "wrong", run=ATTACK)
    notes = {
        ATTACK: {ATTACK: 1},
        "audit": [{"check": ATTACK, "evidence": ATTACK}],
        "settings": {"stop": ATTACK},
    }
    files = {
        "agent.log": ATTACK,
        "private/log": SECRET,
        "patch.diff": ATTACK,
        "transcript.json": json.dumps(chat),
        f"{ODD}.html": ATTACK,
    }
    await site.bay.annotate_episode(episode, notes, {n: t.encode() for n, t in files.items()})
    await site.bay.submit(episode, ATTACK)
    await site.bay.solve(ODD)

    waiting, seen = ["/"], {"/"}
    while waiting:
        response = await site.client.get(waiting.pop(), follow_redirects=True)
        assert response.status_code == 200, response.url
        assert SECRET not in response.text
        assert response.headers["content-security-policy"].startswith("default-src 'none'")
        assert response.headers["x-content-type-options"] == "nosniff"
        if response.headers["content-type"].startswith("text/html"):
            page = Html(response.text)
            assert len(page.all("script")) == len(page.all("h1")) == 1
            assert not any({"onerror", "style"} & attributes.keys() for _, attributes in page.elements)
            assert all(link.startswith(("/", "#")) for link in page.links(""))
            fresh = {link for link in page.links("/") if not is_narrow_list(link)} - seen
            seen |= fresh
            waiting += fresh
    tabs = ["prompt", "files", "file", "raw", "tables", "table", "systems", "episodes"]
    assert {urlsplit(link).path for link in seen} == {
        *("/", "/tasks", "/random", "/task", *(f"/task/{tab}" for tab in tabs), "/runs", "/run"),
        *("/episodes", "/episode", "/episode/step", "/episode/raw", "/episode/messages"),
        *("/episode/message", "/episode/log", "/run/tasks", "/run/facets", "/compare", "/compare/episodes"),
    }
    await read(site, "/episode/raw", 404, id=episode, name="private/log")


async def test_tiles_tell_of_rows_that_failed_to_load(serve):
    page = await read(await serve({"facets": {"level": ["easy"]}}, {"ask": 7}), "/")
    assert "1 task in 1 set" in page.text
    assert "1 row failed to load" in page.text and "ask: must be text" in page.text
    assert "No episodes yet" in page.text


async def test_search_filters_paging_and_a_random_pick(serve):
    levels = ("easy", "medium", "hard")
    site = await serve(
        *({"ask": f"问题 number{n}x", "facets": {"level": [levels[n % 3]]}} for n in range(60))
    )
    refs, address = [], "/tasks?q=问题&f.level=easy&f.level=hard"
    while address:
        page = await read(site, address)
        refs, address = refs + named(page, "/task", "ref"), page.related("next")
    assert sorted(refs) == sorted(f"toy/t{n}" for n in range(60) if n % 3 != 1)
    assert "40 matching tasks" in page.text and "easy 20 medium 20 hard 20" in page.text
    assert (await site.client.get("/random?q=number7x")).headers["location"] == "/task?ref=toy/t7"
    assert "No task matches" in (await read(site, "/tasks?q=absent&f.level=easy")).text
    assert (await read(site, "/tasks", offset=999)).related("prev") == "/tasks?offset=35"


async def test_the_task_page_has_its_neighbours_tables_and_episodes(serve, hostile_row):
    site = await serve({}, hostile_row, {"unrunnable": "it has no image"})
    episode = (await site.bay.grade(ODD, "wrong")).episode
    page = await read(site, (await read(site, "/task", ref="t0")).related("next"))
    assert f"toy/{ODD}" in page.text and ATTACK in page.text and "Exact match." in page.text
    assert "It cannot run here: it has no image" in (await read(site, page.related("next"))).text
    (table,) = (await read(site, "/task/tables", ref=ODD)).links("/task/table?")
    assert f"note price gone {ATTACK} 2.5 NULL" in (await read(site, table)).text
    assert named(await read(site, "/task/episodes", ref=ODD), "/episode", "id") == [episode]


async def test_only_raster_images_are_served_as_what_they_are(serve, hostile_row):
    site = await serve(hostile_row)
    for name in ("page.html", "drawing.svg", "fake.png", "文档 #1?/a&b %2F.txt"):
        response = await site.client.get("/task/raw", params={"ref": ODD, "path": name})
        assert ATTACK in response.text
        assert response.headers["content-type"] == "application/octet-stream"
        assert response.headers["content-disposition"].startswith("attachment")
        assert "sandbox" in response.headers["content-security-policy"]
    response = await site.client.get("/task/raw", params={"ref": ODD, "path": "real.png"})
    assert (response.headers["content-type"], response.content) == ("image/png", PNG)
    for page in ("/task/raw", "/task/file", "/task/files"):
        assert SECRET not in (await read(site, page, 400, ref=ODD, path="../toy")).text


async def test_a_long_file_is_read_in_windows(serve, tmp_path):
    (tmp_path / "w").mkdir()
    (tmp_path / "w" / "long.txt").write_text("文" * 10_000)
    site = await serve({"files": str(tmp_path / "w")})
    first = await read(site, "/task/file", ref="t0", path="long.txt")
    second = await read(site, first.related("next"))
    assert first.text.count("文") + second.text.count("文") == 10_000
    assert second.related("next") is None


async def test_a_workspace_is_copied_out_of_its_image_only_on_request(serve, tmp_path):
    (tmp_path / "image").mkdir()
    (tmp_path / "image" / "inside.txt").touch()
    site = await serve({"image": str(tmp_path / "image")})
    page = await read(site, "/task/files", ref="t0")
    assert (await site.bay.get_task("t0")).files is None
    assert "inside.txt" in (await read(site, page.links("/task/files")[-1])).text


async def test_a_long_transcript_is_paged_and_a_long_step_can_be_had_whole(serve):
    site = await serve({"systems": {"shop": ["look"]}})
    episode = (await site.bay.start_episode("t0")).episode
    for _ in range(100):
        await site.bay.call(episode, "look")
    await site.bay.call(episode, "look", at="x" * 20_000 + "END")
    page = await read(site, (await read(site, "/episode", id=episode)).related("next"))
    assert "101–101 of 101 steps" in page.text and "END" not in page.text
    assert "xEND" in (await site.client.get(page.links("/episode/step")[0])).text


async def test_a_run_shows_the_reports_figures_and_follows_a_regrade(serve):
    site = await serve(*({"facets": {"level": [level]}} for level in ("easy", "easy", "hard", "hard")))
    assert "No runs yet" in (await read(site, "/runs")).text
    for task, answer in [("t0", "42"), ("t1", "42"), ("t2", "0")]:
        await site.bay.grade(task, answer, run="r", sample=0)
    (outage := site.source.with_name("outage")).touch()
    unscored = (await site.bay.grade("t3", "42", run="r", sample=0)).episode
    page = await read(site, "/run", name="r")
    low, high = Outcomes(await site.bay.run_results("r")).summary().interval
    assert f"0.667 {low:.3f} to {high:.3f}" in page.text and "the grader is down 1" in page.text
    assert "easy 2 1.000" in (await read(site, "/run/facets", name="r")).text
    assert [dot["cy"] for dot in page.all("circle") if "%" in dot["cy"]] == ["0.0%", "0.0%", "100.0%"]
    assert named(await read(site, "/episodes", run="r", status="unscored"), "/episode", "id") == [unscored]
    outage.unlink()
    await site.bay.regrade(unscored)
    assert "0.750" in (await read(site, "/runs")).text


async def test_a_long_run_is_summed_up_only_once_it_is_opened(serve, monkeypatch):
    for module in ("run_pages", "figures"):
        monkeypatch.setattr(f"taskbay.surfaces.explorer.{module}.QUICK_EPISODES", 2)
    monkeypatch.setattr("taskbay.surfaces.explorer.figures._SETTLING_SECONDS", 10**6)
    site = await serve()
    for answer in ("42", "0", "0", "0", "0"):
        await site.bay.grade("t0", answer, run="long")
    assert "0.200" not in (await read(site, "/runs")).text
    page = await read(site, "/run", name="long")
    assert "Mean reward 0.200" in page.text and "Live" not in page.text
    assert "0.200" in (await read(site, "/runs")).text

    (last,) = (await site.bay.list_episodes(limit=1)).episodes
    await site.bay.annotate_episode(last.episode, {"cost": 7})
    monkeypatch.setattr("taskbay.surfaces.explorer.figures._SETTLING_SECONDS", -1)
    for path in ("/run", "/runs"):
        assert "$7.00" in (await read(site, path, name="long")).text
    moved = await site.client.get("/run?name=long&by=level")
    assert moved.headers["location"] == "/run/facets?name=long&by=level"


async def test_an_episode_of_a_task_that_is_no_longer_served_still_shows(serve):
    site = await serve({"id": "old"})
    episode = (await site.bay.grade("old", "42")).episode
    page = await read(await serve({"id": "new"}), "/episode", id=episode)
    assert "Reward 1" in page.text and "Graded answer 42" in page.text
    assert not page.links("/task?")


async def test_errors_are_pages_that_name_the_cause(serve, monkeypatch):
    site = await serve()
    for address, status, cause in [
        ("/nothing", 404, "no page"),
        ("/task", 400, "needs ?ref="),
        ("/task?ref=toy/t9", 404, "toy/t9"),
        ("/task?ref=%00%ff", 404, "No task"),
        ("/tasks?taskset=toys", 404, "Did you mean 'toy'?"),
        ("/tasks?f.colour=red", 400, "colour"),
        ("/tasks?offset=-1", 400, "whole number"),
        ("/random?q=absent", 404, "No task matches"),
        ("/episodes?status=score", 400, "Did you mean 'scored'?"),
        ("/episode?id=nope", 404, "nope"),
        ("/run?name=nope", 404, "nope"),
    ]:
        assert cause in (await read(site, address, status)).text
    monkeypatch.setattr("tests.support.toy.Toy.grading", lambda *_: {}[SECRET])
    page = await read(site, "/task", 500, ref="t0")
    assert "KeyError" in page.text and SECRET not in page.text
