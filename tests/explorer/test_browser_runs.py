"""Runs, comparisons and episodes in the browser."""

import json
import re

import pytest

from taskbay.bay import Bay
from taskbay.episodes.verdicts import Finding, Verdict
from taskbay.llm.recording import Recording
from taskbay.model import ToolError
from taskbay.runs.reports.summary import Outcomes
from tests.explorer.samples import ATTACK, follow, read, visit
from tests.support.toy import Toy, ToySession, write_toy

LEVELS = [{"facets": {"level": [level]}} for level in ("easy", "easy", "hard", "hard")]
LONG_NAME = "r" * 120


async def play(bay, task, answer, run="r", sample=0, steps=0, **notes):
    """With no answer, the harness fails."""
    episode = (await bay.start_episode(task, run=run, sample=sample, notes=notes)).episode
    for _ in range(steps):
        with pytest.raises(ToolError):
            await bay.call(episode, "absent")
    await (bay.submit(episode, answer) if answer else bay.fail_episode(episode, "the endpoint is down"))
    return episode


async def words(page, selector):
    return [" ".join(text.split()) for text in await page.locator(selector).all_inner_texts()]


async def listed(page):
    rows = await page.locator("tbody tr").evaluate_all("rows => rows.map(row => row.id)")
    return [row.removeprefix("episode-") for row in rows]


async def test_every_count_of_a_resumed_run_leads_to_as_many(serve, page):
    site = await serve(*LEVELS, {})
    bay, audit = site.bay, [{"check": "peeked", "evidence": "it read the tests"}]
    replaced = await play(bay, "t0", None, exposed=True, audit=audit, prompt_tokens=5)
    await play(bay, "t0", "42", cost=0.5, exposed=True, audit=audit)
    for task, sample, answer in [
        ("t0", 1, "0"),
        ("t0", 2, "0"),
        ("t1", 0, "42"),
        ("t2", 0, "0"),
        ("t4", 0, "0"),
    ]:
        await play(bay, task, answer, sample=sample)
    await play(bay, "t3", None)
    await bay.start_episode("t1", run="r", sample=1)
    for task in ("t0", "t1", "t2"):
        await play(bay, task, "42", run="other")
    summary = Outcomes(await bay.run_results("r")).summary()
    assert (summary.scored, summary.unscored, summary.unfinished) == (6, 1, 1)

    counts = {}
    for path, query in [
        ("/", {}),
        ("/runs", {}),
        ("/run", {"name": "r"}),
        ("/run/tasks", {"name": "r"}),
        ("/run/facets", {"name": "r"}),
        ("/compare", {"first": "r", "second": "other"}),
    ]:
        await visit(page, site, path, **query)
        found = "links => links.map(link => [link.getAttribute('href'), link.textContent])"
        for href, text in await page.locator("a.count").evaluate_all(found):
            counts[href] = int(re.search(r"\d+", text)[0])
    assert len(counts) > 30 and counts["/episodes?run=r"] == 8 and counts["/episodes?run=r&replaced=1"] == 9
    for href, count in counts.items():
        rows = (await read(site, href)).all("td")
        assert sum(row.get("class") in ("lead", "task") for row in rows) == count, href

    await visit(page, site, "/run", name="r")
    assert await words(page, "#pass-at tbody tr") == ["1 0.333 4", "2 0.667 1", "3 1.000 1"]
    assert "Cost at least $0.5000" in await words(page, ".verdict p")
    await visit(page, site, "/run/tasks", name="r", order="best")
    assert await words(page, "tbody .squares") == ["1 …", "1 0 0", "0", "0", "?"]
    await visit(page, site, "/task/episodes", ref="t0")
    assert len(shown := await listed(page)) == 4 and replaced not in shown
    await visit(page, site, "/episode", id=replaced)
    assert await words(page, ".audit li") == ["peeked it read the tests"]
    await follow(page, "another attempt")
    assert await words(page, "[role=status]") == ["Reward 1"]


async def test_episodes_are_filtered_and_sorted(serve, page):
    site = await serve()
    cheap = await play(site.bay, "t0", "0", sample=0, steps=2, cost=0.00001)
    dear = await play(site.bay, "t0", "42", sample=1, cost=2)
    unpriced = await play(site.bay, "t0", "0", sample=2, steps=1, prompt_tokens=9)
    unscored = await play(site.bay, "t0", None, sample=3)
    await visit(page, site, "/episodes", run="r")
    await follow(page, "Cost")
    assert await words(page, "td.cost") == ["$2.00", "<$0.0001", "", "no price"]
    await follow(page, "Steps")
    assert await listed(page) == [cheap, unpriced, dear, unscored]
    await follow(page, "the endpoint is down")
    assert await listed(page) == [unscored]
    await follow(page, "Reason the endpoint")
    await follow(page, "Zero")
    await follow(page, "Steps")
    assert await listed(page) == [unpriced, cheap]
    await visit(page, site, "/episodes")
    await page.click("#more summary")
    await page.get_by_label("Most reward").fill("0")
    await page.get_by_label("Least steps").fill("3")
    async with page.expect_navigation():
        await page.keyboard.press("Enter")
    assert await listed(page) == [cheap]
    for bad in ("min_reward=nan", "max_steps=1.5", f"step={2**63}", "order=luck", "outcome=won"):
        await read(site, f"/episodes?{bad}", 400)


async def test_a_comparison_opens_flipped_tasks_side_by_side_and_fits_a_phone(serve, page):
    site = await serve(*LEVELS)
    for run, answers in [("old", ["42", "0", "0", "42"]), (LONG_NAME, ["no", "42", "42", "42"])]:
        for task, answer in enumerate(answers):
            await play(site.bay, f"t{task}", answer, run, agent="a" * 90, cost=12345.0, unpriced_calls=1)
    await play(site.bay, "t0", "0", "old")  # A score is final, so this one does not stand.
    low, high = (
        Outcomes(await site.bay.run_results(LONG_NAME))
        .against(Outcomes(await site.bay.run_results("old")))
        .interval
    )
    await page.set_viewport_size({"width": 360, "height": 700})

    async def fits():
        overflows = "boxes => boxes.filter(box => box.scrollWidth > box.clientWidth).length"
        return await page.locator("html, .card, .scroll").evaluate_all(overflows) == 0

    for path in ("/runs", "/episodes", "/run/tasks", "/run/facets", "/run"):
        await visit(page, site, path, name=LONG_NAME, run=LONG_NAME)
        assert await fits(), path
    await follow(page, "Compare")
    async with page.expect_navigation():
        await page.get_by_role("button", name="Compare").click()
    assert f"+0.250 {low:+.3f} to {high:+.3f}" in await page.text_content(".verdict")
    assert await words(page, ".change") == ["-1.000", "+1.000", "+1.000"] and await fits()
    await follow(page, "toy/t0")
    assert await words(page, "[role=status]") == ["Reward 1", "Reward 0"]
    assert await words(page, ".step .input") == ["42", "no"] and await fits()


async def test_another_process_and_another_source_of_the_same_name(serve, page, tmp_path):
    site = await serve({"ask": "The served question"})
    (tmp_path / "elsewhere").mkdir()
    source = write_toy(tmp_path / "elsewhere", {"ask": "Another question", "systems": {"shop": ["look"]}})
    async with Bay.open(source, sandbox="local") as other:
        episode = (await other.start_episode("t0", run="r", sample=0)).episode
        for _ in range(2):
            await other.call(episode, "look")
        await other.get_episode(episode)
        await visit(page, site, "/episodes")
        assert await words(page, "td.steps-made") == ["2"]
    await follow(page, "toy/t0")
    text = await page.inner_text("main")
    assert "The served question" not in text and "Open the task" not in text and str(source) in text
    await visit(page, site, "/run/tasks", name="r", show="unfinished")
    assert await words(page, "td.task") == ["toy/t0"]
    await visit(page, site, "/task/episodes", ref="t0")
    assert await listed(page) == []


async def test_an_episode_shows_its_own_settings_and_its_rejected_calls(serve, page):
    site = await serve({"limits": {"max_steps": 9}})
    settings = {"max_steps": 3, "timeout_minutes": 7, "seed": 10_000}
    started = await site.bay.start_episode("t0", 0, 0, run="r", sample=2, notes={"settings": settings})
    for arguments in ({"query": "42"}, {}):
        with pytest.raises(ToolError):
            await site.bay.call_tool(started.episode, "submit", arguments)
    await site.bay.expire_episode(started.episode, "it gave up")
    await visit(page, site, "/episode", id=started.episode)
    assert {"Max steps 3", "Timeout minutes 7", "Seed 10002"} <= set(await words(page, ".facts > div"))
    assert await words(page, ".step.failed h3") == ["submit", "submit"]
    await visit(page, site, "/run", name="r")
    assert {"Max steps 3", "Seed 10000"} <= set(await words(page, ".facts > div"))


async def test_an_agent_inside_its_sandbox_is_shown_by_its_model_calls(serve, page, monkeypatch):
    grade = Toy.grade

    async def with_info(*given):
        info = {"refused_hosts": ["example.org"], "judge_usage": {"prompt_tokens": 70, "cost": 0.25}}
        return (await grade(*given)).model_copy(update={"info": info})

    monkeypatch.setattr(Toy, "grade", with_info)
    site = await serve()
    episode = (await site.bay.start_episode("t0", run="r", sample=0)).episode
    recording, asked = Recording(), {"messages": [{"role": "user", "content": "Go"}], "tools": [{}]}
    call = {"function": {"name": "Bash", "arguments": json.dumps({"command": ATTACK})}}
    recording.add(
        {"messages": [{"role": "user", "content": "A title?"}]}, {"role": "assistant"}, {"prompt_tokens": 3}
    )
    recording.add(asked, None, {"error": "overloaded"})
    recording.add(asked, {"role": "assistant", "tool_calls": [call]}, {"prompt_tokens": 1200, "cost": 0.5})
    await site.bay.annotate_episode(
        episode, recording.notes(), {**recording.files(), "agent.log": b"\x1b[1mhello"}
    )
    await site.bay.submit(episode, "42")

    await visit(page, site, "/episode", id=episode)
    assert await words(page, "#messages .card") == [
        "User Go",
        f"Assistant 1,200 in · $0.5000 Bash command: {ATTACK}",
    ]
    assert await words(page, "#log pre, .refused code") == ["example.org", "hello"]
    await follow(page, "Model calls")
    assert "overloaded" in await page.inner_text("#failures")
    await follow(page, "A title?")
    assert await words(page, ".message .card") == ["User A title?", "Assistant 3 in · no price"]
    for path, query in [("/episode", {"id": episode}), ("/run", {"name": "r"})]:
        await visit(page, site, path, **query)
        costs = [fact for fact in await words(page, ".facts > div") if fact.startswith("Cost")]
        assert costs == ["Cost at least $0.5000", "Cost $0.2500"]
    await site.bay.annotate_episode(episode, {"cost": "free", "audit": [7]}, {"transcript.json": b"[1"})
    await read(site, "/episode", id=episode)
    await read(site, "/episode/messages", 400, id=episode)


async def test_forks_a_training_curve_and_a_tasks_findings(serve, page, monkeypatch):
    monkeypatch.setattr(ToySession, "can_fork", True)
    site = await serve({}, {})
    for step, answers in [(10, ["0", "0"]), (2, ["42", "0"]), (30, ["42", "42"])]:
        for task, answer in enumerate(answers):
            await play(site.bay, f"t{task}", answer, sample=None, step=step)
    await visit(page, site, "/run", name="r")
    assert await page.locator("#curve title").all_text_contents() == [
        "Step 2: 0.5",
        "Step 10: 0",
        "Step 30: 1",
    ]
    async with page.expect_navigation():
        await page.locator("#curve circle").last.click()
    assert await words(page, "tbody .pill") == ["Reward 1"] * 2

    parent = (await site.bay.start_episode("t0")).episode
    forks = [fork.episode for fork in (await site.bay.fork_episode(parent, 2)).episodes]
    await visit(page, site, "/episode", id=forks[0])
    await follow(page, "Open its parent")
    await follow(page, "2 forks")
    assert sorted(await listed(page)) == sorted(forks)

    finding = Finding(check="leak", evidence=ATTACK)
    await site.bay.record_verdict(Verdict(task="toy/t0", command="audit", ok=False, findings=(finding,)))
    await visit(page, site, "/task", ref="t0")
    assert await words(page, ".notice") == [f"Failed taskbay audit just now leak {ATTACK}"]
