import anyio

from taskbay import Bay, demo
from taskbay.cli.episode_logs import _conversation
from taskbay.llm.recording import Recording
from tests.support import machine
from tests.support.judge import tool_calls
from tests.support.runs import SQL, cli, lines, play, submit


def test_logs_show_the_models_words_the_steps_and_why_it_scored_0(server):
    look = tool_calls(("run_sql", {"sql": "SELECT nope"}), content="Let me \x1b[2J look.")
    server.replies = [look, submit("SELECT 0")]
    outcome = play(server)
    text = cli("logs", outcome["episode"]).stdout
    assert "Let me \ufffd[2J look." in text and "1. run_sql (failed" in text
    assert text.count("no such column: nope") == 1
    assert f"== Outcome ==\nreward 0: {outcome['reason']}" in text
    assert cli("logs").stdout == cli("logs", outcome["task"]).stdout == text
    (found,) = lines(cli("logs", "--json"))
    assert [step["tool"] for step in found["steps"]] == ["run_sql", "submit"]


def test_logs_show_the_agents_log_the_patch_and_the_graders_output():
    async def fail_a_task():
        async with Bay.open(demo.FOLDERS["demo-code"], sandbox="local", options={"controls": False}) as bay:
            episode = (await bay.start_episode("timespan-12")).episode
            await bay.call(episode, "bash", command="echo hello > new.txt; seq 500")
            await bay.annotate_episode(episode, {}, {"agent.log": b"giving up"})
            await bay.submit(episode)

    machine.require_program("git")
    anyio.run(fail_a_task)
    text = cli("logs").stdout
    for part in (
        "== agent.log ==\n    giving up",
        "+hello",
        "== test_output.txt ==",
        "FAILED",
        "lines are cut",
    ):
        assert part in text
    assert "    250\n" not in text and "    250\n" in cli("logs", "--full").stdout


def test_free_form_tool_calls_and_results_in_the_users_words_are_shown():
    call = {"type": "custom", "custom": {"name": "apply_patch", "input": "*** Begin"}}
    messages = [{"role": "user", "content": "Go."}, {"role": "assistant", "tool_calls": [call]}]
    messages.append({"role": "user", "content": "exit 1"})
    assert list(_conversation(messages, set())) == ["apply_patch(*** Begin)", "-> exit 1"]


def test_logs_show_what_the_model_did_after_a_compaction():
    async def play_in_two_conversations():
        recording = Recording()
        for prompt, said in (("Count them.", "Before."), ("A summary.", "After.")):
            request = {"messages": [{"role": "user", "content": prompt}]}
            recording.add(request, {"role": "assistant", "content": said}, {})
        async with Bay.open(SQL) as bay:
            episode = (await bay.grade("0", "SELECT 1")).episode
            await bay.annotate_episode(episode, recording.notes(), recording.files())

    anyio.run(play_in_two_conversations)
    assert "    Before.\n\n    -> A summary.\n\n    After." in cli("logs").stdout


def test_an_unknown_episode_is_bad_input():
    result = cli("logs", "ep-0")
    assert result.exit_code == 2 and "ep-0" in result.stderr
