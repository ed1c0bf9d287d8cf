"""What is read of stored runs: money, steps, replaced attempts and sources."""

import json
import sqlite3
from contextlib import closing

import anyio
import pytest

from taskbay.bay import Bay
from taskbay.episodes import database, listings
from taskbay.episodes.listings import Listing
from taskbay.episodes.views import OUT_OF_MONEY
from taskbay.model import InputError
from taskbay.runs.reports.summary import Outcomes
from taskbay.runs.rollouts.run import Agent, open_run
from taskbay.runs.rollouts.settings import Settings
from tests.runs.test_reports import results
from tests.support.runs import GOLD, SQL, cli, lines, query, run, solver
from tests.support.toy import write_toy


async def attempt(bay, task, answer, sample=None, **notes):
    """With no answer it is Unscored."""
    id = (await bay.start_episode(task, run="r", sample=sample, notes=notes)).episode
    await (bay.fail_episode(id, "down") if answer is None else bay.submit(id, answer))
    return id


async def listed(bay, task=None, run=None, **listing):
    page = await bay.list_episodes(task, run=run, listing=Listing(**listing))
    assert page.total == len(page.episodes)
    return [episode.episode for episode in page.episodes]


async def test_lists_agree_with_the_report_and_replaced_attempts_still_cost(tmp_path, monkeypatch):
    monkeypatch.setattr(listings, "_ROWS_PER_READ", 1)
    async with Bay.open(write_toy(tmp_path, {}, {"facets": {"level": ["hard", "easy"]}})) as bay:
        replaced = await attempt(bay, "t0", None, 0, cost=4, prompt_tokens=10, cached_tokens=6)
        passed = await attempt(bay, "t0", "42", 0, cost=0.5, prompt_tokens=1)
        failed = await attempt(bay, "t0", "41", 1, cost=1, unpriced_calls=1)
        down = await attempt(bay, "t1", None, 0, prompt_tokens=2, cost="free")
        await bay.annotate_episode(passed, {"audit": [{"check": "gold", "evidence": "read"}]})

        summary = Outcomes(await bay.run_results("r")).summary()
        assert (summary.scored, summary.unscored, summary.flagged) == (2, 1, 1)
        assert (summary.cost, summary.unpriced, summary.prompt_tokens, summary.cached_tokens) == (
            5.5,
            2,
            13,
            6,
        )
        (card,) = await bay.list_runs()
        assert (card.episodes, card.replaced, card.flagged) == (4, 1, 1)
        for name in ("r", None):
            assert await listed(bay, run=name, replaced=False) == [down, failed, passed]
        assert await listed(bay, "t0", replaced=False) == [failed, passed]
        assert await listed(bay, max_reward=0) == [failed]
        assert await listed(bay, reason="down") == [down, replaced]
        assert await listed(bay, min_reward=1, has_outcome=True, max_steps=1, exposed=False) == [passed]
        assert await listed(bay, min_cost=1, unpriced=False, facet=("colour", "(none)")) == [replaced]
        assert await listed(bay, facet=("level", "easy"), replaced=False) == [down]
        assert await bay.task_refs() == [card.ref for card in await bay.all_tasks()]
        agent, judge = await bay.run_usage("r")
        assert (dict(agent).items() <= dict(summary).items(), judge) == (True, summary.judge)
        assert await listed(bay, flagged=True) == [passed]
        assert await listed(bay, order="cost", descending=False) == [passed, failed, replaced, down]


def test_a_report_says_what_is_unpriced_and_keeps_the_judge_apart(tmp_path, home):
    async def play():
        async with Bay.open(write_toy(tmp_path)) as bay:
            await attempt(bay, "t0", "42", 0, cost=0.5, prompt_tokens=1)
            judged = await attempt(bay, "t0", None, 1, prompt_tokens=1)
            info = json.dumps({"judge_usage": {"prompt_tokens": 7, "completion_tokens": 3, "cost": 2}})
            sql = "UPDATE episodes SET info = ? WHERE episode = ?"
            await bay.episodes.store.database.write((sql, (info, judged)))

    anyio.run(play)
    (figures,) = lines(cli("report", "--json"))
    judge = {"prompt_tokens": 7, "completion_tokens": 3, "cached_tokens": 0, "cost": 2, "unpriced": 0}
    assert (figures["cost"], figures["judge"]) == (0.5, judge)
    assert "at least $0.5000 (episodes with unpriced calls: 1)" in cli("report").stdout
    assert lines(cli("report", "--sample", 1, "--json"))[0]["cost"] is None
    rows = lines(cli("report", "--export", "jsonl"))
    assert [(row["cost"], row["judge_cost"]) for row in rows] == [(0.5, None), (None, 2)]
    assert "no step" in cli("report", "--by", "step").stderr


def test_a_training_run_by_step_and_by_task(tmp_path):
    async def play():
        async with Bay.open(write_toy(tmp_path, {}, {})) as bay:
            for step, answers in {10: ["42", "42", None], 0: ["41", "41"], 9: ["41", "42"]}.items():
                for answer in answers:
                    await attempt(bay, "t0", answer, step=step)
            await attempt(bay, "t1", None, step=0)

    anyio.run(play)
    (figures,) = lines(cli("report", "--by", "step", "--by", "task", "--every-k", "--json"))
    curve = [(step, own["mean"], own["unscored"]) for step, own in figures["by"]["step"].items()]
    assert curve == [("0", 0, 1), ("9", 0.5, 0), ("10", 1, 1)]
    assert [(own["passed"], own["mean"]) for own in figures["by"]["task"].values()] == [(3, 0.5), (0, None)]
    assert [rate["k"] for rate in figures["pass_at"]] == [1, 2, 3, 4, 5, 6]
    page = cli("report", "--by", "step", "--by", "task").stdout
    assert "pass rate 0.5000 (3/6)" in page
    assert page.index("\n  9 ") < page.index("\n  10 ")


def test_flips_show_the_samples_that_differ():
    first = Outcomes(results(("a", 0, 1), ("a", 1, 0), ("b", 0, 1), ("c", 0, 1), ("d", 0, 0.1)))
    same = [("d", sample, 0.1) for sample in range(3)]
    second = Outcomes(results(("b", 0, 1), ("b", 1, 0), ("a", 0, 1), ("c", 0, "unscored"), *same))
    flips = [tuple(dict(flip).values()) for flip in second.flips(first)]
    assert flips == [("b", 1, 0.5, "e2", "e1"), ("a", 0.5, 1, "e1", "e2")]


async def test_another_server_sees_the_steps_of_a_running_episode():
    async with Bay.open(SQL) as bay, Bay.open(SQL) as other:
        id = (await bay.start_episode((await bay.all_tasks())[0].ref, run="r")).episode
        await bay.call(id, "run_sql", sql=GOLD)
        await bay.episodes.store.database.flush()
        assert (await other.view_episode(id)).step_count == 1
        assert (await other.list_episodes()).episodes[0].step_count == 1
        assert (await other.run_results("r"))[0].steps == 1


async def test_an_episode_is_not_taken_for_one_of_a_namesake(tmp_path):
    async with Bay.open(SQL) as bay:
        ref = (await bay.all_tasks())[0].ref
        id = await attempt(bay, ref, GOLD)
        source = bay.sources["ferries"].path
        assert await bay.episode_origin(id) == (str(source), True)
        assert await listed(bay, ref, other_sources=False) == [id]
    question = {"db_id": "ferries", "question": "Another?", "SQL": "SELECT 1"}
    (tmp_path / "dev.json").write_text(json.dumps([question]))
    async with Bay.open(f"ferries={tmp_path}", options={"db_root": source / "dev_databases"}) as bay:
        assert await bay.episode_origin(id) == (str(source), False)
        assert (await listed(bay, ref), await listed(bay, ref, other_sources=False)) == ([id], [])


async def test_an_older_store_gives_its_results_whatever_its_info_holds(home):
    with closing(sqlite3.connect(home / "store.sqlite")) as db, db:
        db.executescript(
            ";".join(["PRAGMA journal_mode = WAL", *database.MIGRATIONS[:5], "PRAGMA user_version = 5"])
        )
        db.execute(
            "INSERT INTO episodes (episode, task, digest, server, status, reward, started, ended, run, "
            "reference, facets, info, notes, opening) VALUES ('e', 't', '', '', 'scored', 1, 1, 2, 'r', 0, "
            """'{}', '{"spread": NaN}', '{"agent": "m", "prompt_tokens": 9}', '{}')"""
        )
    async with Bay.open_records() as records:
        (result,) = await records.results("r")
    assert (result.agent, result.prompt_tokens, result.cost, result.unpriced) == ("m", 9, None, 1)


class Spender(Agent):
    """Each episode takes three calls."""

    name, protocol, identity, is_priced = "spender", "tools", {}, True
    cost = 1

    async def play(self, attempt):
        recording = attempt.recording
        for _ in range(3):
            await recording.before_call()
            await anyio.lowlevel.checkpoint()
            recording.add({"messages": []}, {"role": "assistant"}, {"cost": self.cost})
        await attempt.bay.annotate_episode(attempt.view.episode, recording.notes())
        await attempt.bay.submit(attempt.view.episode, "42")
        return "done"


async def spend(bay, agent, max_cost, concurrency=1, retry_unscored=False):
    """Gives the run's rewards, cost and obstacle."""
    async with open_run(bay, agent, Settings(auto_submit=True), name="r", max_cost=max_cost) as job:
        slots = [(await bay.task_ref("t0"), sample) for sample in range(4)]
        _, to_play = job.divide(slots, retry_unscored)
        await job.play(to_play, concurrency, lambda _: None)
    outcomes = Outcomes(await bay.run_results("r"))
    return [result.reward for result in outcomes.counted], outcomes.summary().cost, job.obstacle


async def test_a_cap_stops_a_run_without_a_false_zero_and_a_higher_one_resumes_it(tmp_path):
    async with Bay.open(write_toy(tmp_path)) as bay:
        assert await spend(bay, Spender(), 0) == ([], None, "$0.0000 is spent, and --max-cost is $0")
        for _ in range(2):
            assert (await spend(bay, Spender(), 5))[:2] == ([1], 5)
            assert [result.reason for result in await bay.run_results("r")][1:] == [OUT_OF_MONEY]
        rewards, cost, _ = await spend(bay, Spender(), 6, concurrency=3)
        assert (rewards, 6 <= cost <= 8) == ([1], True)
        assert await spend(bay, Spender(), 100) == ([1] * 4, cost + 9, None)


def test_the_command_keeps_its_cap_and_resumes_under_a_higher_one(server):
    server.replies = [lambda request: query(GOLD) if len(request["messages"]) == 2 else solver(request)]
    assert "no price is known" in run(server, "--max-cost", 1).stderr
    flags = "--limit", 3, "-j", 1, "--price", "100000,0", "--max-cost"
    stopped = run(server, *flags, 2.5)
    assert [(row["reward"], row["cost"]) for row in lines(stopped)] == [(1, 2)]
    assert (stopped.exit_code, len(server.requests), "2 to go" in stopped.stderr) == (1, 3, True)
    resumed = run(server, *flags, 10)
    assert (resumed.exit_code, [row["reward"] for row in lines(resumed)]) == (0, [1, 1, 1])
    assert "70 tokens in, 35 out, $7.00" in resumed.stderr


async def test_a_cap_that_cannot_be_kept_is_refused(tmp_path):
    agent = Spender()
    async with Bay.open(write_toy(tmp_path)) as bay:
        agent.cost = None
        rewards, _, obstacle = await spend(bay, agent, 5)
        assert (rewards, "cannot be kept" in obstacle) == ([], True)
        for amount in (-1, float("nan")):
            with pytest.raises(InputError, match="0 or more"):
                await spend(bay, agent, amount)
        agent.is_priced = False
        with pytest.raises(InputError, match="no price is known"):
            await spend(bay, agent, 5)
